"""When ranks share memory, and what they cannot do to each other through it."""

import contextlib
import os
import resource
import subprocess
import sys
from unittest import mock

import pytest
import torch

import fzero as fz
from fzero.comm import reader, shared_memory
from fzero.state.train_state import store_of
from fzero.storage.arena import Arena, own_arena
from tests import reference as ref
from tests.support import chain, check_function, noise

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such memory")
WIDTH = 300  # a matrix of 720 kB, whose shards end in the middle of pages


def weights():
    return {
        "a": noise(0, 0, WIDTH, WIDTH) / WIDTH,
        "b": noise(0, 1, WIDTH, WIDTH) / WIDTH,
        "c": noise(0, 2, WIDTH),
    }


def loss_of(params, step, rank):
    return ((noise(step, rank, 2, WIDTH) @ params["a"]).tanh() @ params["b"] + params["c"]).square().mean()


def train(stage):
    state = check_function(weights(), loss_of, chain(stage))
    store = store_of(state)
    return fz.full_params(state), store.topology.arena is not None, store.gather_pool.peak_bytes


@pytest.mark.parametrize(("world", "stage"), [(2, 0), (2, 1), (3, 2), (3, 3)])
def test_large_tensors_are_shared_by_default_with_the_bits_of_gloo(ranks, monkeypatch, world, stage):
    monkeypatch.setenv("FZERO_COLLECTIVES", "")
    trained, shares, gathered_bytes = ranks(world, train, stage)[-1]
    assert shares and gathered_bytes == 0
    monkeypatch.setenv("FZERO_COLLECTIVES", "pairwise")
    expected, shares, gathered_bytes = ranks(world, train, stage)[-1]
    assert not shares and (gathered_bytes > 0) == (stage == 3)
    ref.assert_same_bits(trained, expected)


@contextlib.contextmanager
def files_are_limited():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with mock.patch.object(shared_memory, "own_arena", Arena):  # as in a new process
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def on_another_host():
    return mock.patch.object(shared_memory, "_tried_arena", lambda: own_arena().address._replace(token=1))


def check_fallback(obstacle):
    with obstacle() if fz.rank() == 1 else contextlib.nullcontext():
        assert not train(3)[1]
        os.environ["FZERO_COLLECTIVES"] = "shared"
        with pytest.raises(fz.FzeroError, match="FZERO_COLLECTIVES is 'shared', but"):
            train(3)
    assert train(3)[1]


@pytest.mark.parametrize("obstacle", [files_are_limited, on_another_host])
def test_all_use_gloo_if_one_rank_cannot_share(ranks, monkeypatch, obstacle):
    monkeypatch.setenv("FZERO_COLLECTIVES", "")
    ranks(2, check_fallback, obstacle)


def check_two_hosts():
    """Ranks 0 and 1 can share memory. Each other group of the mesh holds rank 3, or else 0 and 2."""
    tx = fz.chain(fz.sgd(0.1, momentum=0.9), fz.shard_optimizer(fz.zero(3, axis="b"), mesh={"a": 2, "b": 2}))
    with on_another_host() if fz.rank() == 3 else contextlib.nullcontext():
        store = store_of(check_function(weights(), loss_of, tx))
        unit = store.plan.locations["a"].unit
        return [bool(group.arena) for group in (store.topology.shards(unit), store.topology.replicas(unit))]


def test_each_group_has_its_own_transport(ranks, monkeypatch):
    monkeypatch.setenv("FZERO_COLLECTIVES", "")
    assert ranks(4, check_two_hosts) == [[True, True], [True, False], [False, True], [False, False]]


def check_stray_write():
    @torch.library.custom_op("test_shared_memory::scribble", mutates_args=())
    def scribble(weight: torch.Tensor) -> torch.Tensor:
        weight.numpy()[:] = 7
        return torch.zeros(())

    def loss_fn(params, stray):
        return loss_of(params, 0, fz.rank()) + (scribble(params["b"].detach()) if stray else 0)

    tx = chain(3)
    step, state = fz.make_step(tx, loss_fn, donate=False), fz.init(tx, weights())
    expected = fz.full_params(step(state, False)[0])
    step = fz.make_step(tx, loss_fn)
    with pytest.raises(fz.FzeroError, match="an operator wrote to the parameter 'b'"):
        step(state, fz.rank() == 1)
    ref.assert_same_bits(fz.full_params(state), weights())
    ref.assert_same_bits(fz.full_params(step(state, False)[0]), expected)


def test_a_stray_write_is_an_error_and_changes_no_weight(ranks, monkeypatch):
    monkeypatch.setenv("FZERO_COLLECTIVES", "")
    ranks(2, check_stray_write)


def check_one_rank_copies():
    state, doubled = fz.init(chain(3), weights()), {path: 2 * x for path, x in weights().items()}
    assert torch.equal(fz.evaluate(lambda params: params["a"].clone(), state), weights()["a"])
    state = state.replace(params=doubled, donate=fz.rank() == 0)
    assert torch.equal(fz.evaluate(lambda params: params["a"].clone(), state), doubled["a"])


def test_a_shard_that_has_moved_on_one_rank_is_mapped_again(ranks, monkeypatch):
    monkeypatch.setenv("FZERO_COLLECTIVES", "")
    ranks(2, check_one_rank_copies)


def check_freed():
    def held():
        return os.fstat(own_arena().address.fd).st_blocks * 512

    before = held()
    state = check_function(weights(), loss_of, chain(3))
    assert held() > before + 8 * WIDTH * WIDTH
    del state
    fz.init(chain(3), {"w": torch.ones(1)})  # a vote, after which no rank reads any more
    assert held() <= before


def test_a_dropped_state_gives_its_memory_back(ranks, monkeypatch):
    monkeypatch.setenv("FZERO_COLLECTIVES", "")
    ranks(2, check_freed)


def check_failed_read():
    tx = chain(2)
    step = fz.make_step(tx, lambda params, number: loss_of(params, number, fz.rank()))
    expected = fz.full_params(step(fz.init(tx, weights()), 0)[0])
    state = fz.init(tx, weights())
    peer = store_of(state).topology.world._transport._arenas[0]
    failures = [fz.FzeroError("no more mappings")] * (fz.rank() == 1)

    def window(*args, real=peer.window):
        if failures:
            raise failures.pop()
        return real(*args)

    with mock.patch.object(peer, "window", window), pytest.raises(fz.FzeroError, match="no more mappings"):
        step(state, 0)
    ref.assert_same_bits(fz.full_params(step(state, 0)[0]), expected)


def test_a_read_that_fails_on_one_rank_is_an_error_on_all_and_can_be_repeated(ranks, monkeypatch):
    monkeypatch.setenv("FZERO_COLLECTIVES", "")
    ranks(2, check_failed_read)


def check_fork():
    state = fz.init(chain(1), weights())
    if (child := os.fork()) == 0:
        try:
            state.params["a"]
        except fz.FzeroError as error:
            os._exit("a forked process" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_forked_child_is_refused_a_state_that_would_change_under_it(ranks, monkeypatch):
    monkeypatch.setenv("FZERO_COLLECTIVES", "")
    ranks(2, check_fork)


def test_the_reader_outlives_the_main_thread():
    script = """
import runpy, sys, threading
Reader = runpy.run_path(sys.argv[1])["Reader"]
def late():
    threading.main_thread().join()
    reader.submit(lambda: print("read")).result()
reader = Reader()
threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script, reader.__file__], timeout=60) == b"read\n"


def test_an_unknown_transport_is_refused(monkeypatch):
    monkeypatch.setenv("FZERO_COLLECTIVES", "shm")
    with pytest.raises(fz.FzeroError, match="must be 'shared', 'pairwise' or 'native', not 'shm'"):
        fz.plan(fz.shard_optimizer(), 1e6, world_size=2, device="cpu")
