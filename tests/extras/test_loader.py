import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fzero as fz
from fzero.extras import Loader
from fzero.grads.batch import split
from tests.extras.models import loss_fn, make_params, make_rows, sgd_step, sharded


def loaders(world, size, batch_size, **options):
    return [Loader(range(size), batch_size, rank=r, world_size=world, **options) for r in range(world)]


def global_batches(team):
    for shares in zip(*team, strict=True):
        yield [int(sample) for share in shares for micro in share for sample in micro]


@settings(max_examples=50)
@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_an_epoch_holds_each_sample_once_in_the_same_batches_at_any_world_size(size, batch, world, k, drop):
    drop = drop and size >= batch
    team = loaders(world, size, batch, accumulation_steps=k, drop_last=drop)
    batches = list(global_batches(team))
    assert batches == list(global_batches(loaders(1, size, batch, drop_last=drop)))
    assert [len(each) for each in batches] == [batch] * (size // batch) + [size % batch] * (
        size % batch and not drop
    )
    samples = list(itertools.chain(*batches))
    assert len(set(samples)) == len(samples) and len(batches) == len(team[0])
    for share in itertools.chain(*team):
        assert len(share) <= k and all(0 < len(micro) < batch / (world * k) + 1 for micro in share)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("taken", range(7))
def test_resuming_at_another_world_size_continues_the_same_batches(taken, drop_last):
    def endless(team):
        return itertools.chain.from_iterable(global_batches(team) for _ in itertools.count())

    first, second, unbroken = (loaders(world, 14, 6, drop_last=drop_last) for world in (2, 3, 1))
    seen = list(itertools.islice(endless(first), taken))
    assert first[0].position == first[1].position
    for loader in second:
        loader.seek(json.loads(json.dumps(first[0].position)))
    seen += itertools.islice(endless(second), 8 - taken)
    assert seen == list(itertools.islice(endless(unbroken), 8))


def test_another_batch_size_finishes_the_epoch_without_loss():
    first, second = loaders(1, 11, 4), loaders(1, 11, 3)
    seen = next(global_batches(first))
    second[0].seek(first[0].position)
    assert sorted(itertools.chain(seen, *global_batches(second))) == list(range(11))
    assert second[0].epoch == 1


def test_the_order_follows_seed_and_epoch_and_spares_the_global_generator():
    before, team = torch.get_rng_state(), loaders(1, 20, 20)
    orders = [next(global_batches(each)) for each in (team, team, loaders(1, 20, 20, seed=1))]
    assert len({*map(tuple, orders), tuple(range(20))}) == 4
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_read_ahead_do_not_move_the_position(persistent):
    team, plain = loaders(1, 20, 3, num_workers=1, persistent_workers=persistent), loaders(1, 20, 3)
    seen = [next(global_batches(team))]
    assert team[0].position["sample"] == 3
    seen += [*global_batches(team), *global_batches(team)]
    assert seen == [*global_batches(plain), *global_batches(plain)]


def microbatches_in_steps(loader, k):
    steps, tx = [], fz.chain(fz.accumulate(k), fz.sgd(0.1))

    def loss_fn(params, micro):
        steps[-1].append(micro)
        return params["w"].sum()

    state, step = fz.init(tx, {"w": torch.ones(1)}, device="cpu"), fz.make_step(tx, loss_fn)
    for batch in loader:
        steps.append([])
        state, _ = step(state, batch)
    return steps


def test_the_step_divides_a_batch_by_the_chains_k():
    steps = microbatches_in_steps(Loader(range(75), 32, shuffle=False), 4)
    assert [[len(micro) for micro in step] for step in steps] == [[8] * 4, [8] * 4, [8, 3]]
    assert torch.cat([*itertools.chain(*steps)]).tolist() == list(range(75))


@settings(max_examples=50)
@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 4), st.integers(1, 5), st.integers(0, 3))
def test_a_divided_share_equals_microbatches_that_were_collated_apart(size, batch, world, k, kind):
    data = [[(n, str(n)), {"x": n, "name": str(n)}, str(n), (str(n), f"not {n}")][kind] for n in range(size)]
    for rank in range(world):
        whole, apart = (
            Loader(data, batch, accumulation_steps=steps, rank=rank, world_size=world) for steps in (None, k)
        )
        assert repr([split(share, k) for share in whole]) == repr([list(share) for share in apart])


def padded(samples):
    return {"x": torch.nn.utils.rnn.pad_sequence(samples, batch_first=True), "sizes": [*map(len, samples)]}


@pytest.mark.parametrize("steps, widths", [(None, [4, 4]), (2, [2, 4])])
def test_padding_spans_the_share_unless_microbatches_are_collated_apart(steps, widths):
    data = [torch.ones(n) for n in (1, 2, 3, 4)]
    (parts,) = microbatches_in_steps(
        Loader(data, 4, accumulation_steps=steps, shuffle=False, collate_fn=padded), 2
    )
    assert [part["x"].shape[1] for part in parts] == widths
    assert (
        [part["x"].sum(1).tolist() for part in parts] == [part["sizes"] for part in parts] == [[1, 2], [3, 4]]
    )


@pytest.mark.parametrize("collate", [torch.cat, lambda samples: types.SimpleNamespace(x=samples)])
def test_a_collated_batch_without_a_row_for_each_sample_asks_for_accumulation_steps(collate):
    data = [torch.ones(2)] * 4
    with pytest.raises(fz.FzeroError, match="accumulation_steps=2"):
        microbatches_in_steps(Loader(data, 4, collate_fn=collate), 2)
    assert len(microbatches_in_steps(Loader(data, 4, collate_fn=collate, accumulation_steps=2), 2)[0]) == 2
    assert len(microbatches_in_steps(Loader(data, 4, collate_fn=collate), 1)[0]) == 1


def validate():
    state = fz.init(fz.chain(fz.accumulate(2), fz.sgd(0.02), sharded(3)), make_params(), device="cpu")
    return fz.mean_loss(loss_fn, state, Loader(make_rows(22), 10))[0]


def test_mean_loss_over_a_loader_matches_one_process(ranks):
    expected = loss_fn(make_params(), make_rows(22)).total / 22
    torch.testing.assert_close(ranks(3, validate), [expected] * 3, rtol=0, atol=1e-12)


@pytest.mark.parametrize("taken", range(7))
def test_an_endless_loop_resumes_from_any_step(taken):
    def take(loader, steps):
        return [micro.tolist() for batch in itertools.islice(loader.endless(), steps) for micro in batch]

    first, second, by_epoch = (Loader(range(7), 3) for _ in range(3))
    seen = take(first, taken)
    second.seek(first.position)
    assert seen + take(second, 9 - taken) == [x.tolist() for _ in range(3) for (x,) in by_epoch]
    assert second.epoch == 3


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "method, ending",
    [
        ("fork", "exit"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("fork", "ctrl-c"), ("fork", "kill"), ("spawn", "exit"), ("forkserver", "kill")]
        ),
    ],
)
def test_workers_survive_signals_to_the_whole_job_and_end_with_their_parent(method, ending):
    command = [sys.executable, "-m", "tests.extras.workers_job", method]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True, **pipes) as job:
        try:
            workers = job.stdout.readline().split()
            for start, each in [(5001, signal.SIGTERM), (5011, signal.SIGUSR1)]:
                os.killpg(job.pid, each)
                print(10, file=job.stdin, flush=True)
                assert job.stdout.readline().split() == [str(n) for n in range(start, start + 10)]
            if ending == "exit":
                job.stdin.close()
            elif ending == "ctrl-c":
                os.killpg(job.pid, signal.SIGINT)
            else:
                job.kill()
            assert job.wait(30) == {"exit": 0, "ctrl-c": -signal.SIGINT, "kill": -signal.SIGKILL}[ending]
            deadline = time.monotonic() + 3
            while not all(map(has_ended, workers)) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert [has_ended(pid) for pid in workers] == [True, True]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def train(stage):
    tx = fz.chain(fz.accumulate(2), fz.sgd(0.02), sharded(stage))
    state, step = fz.init(tx, make_params(), device="cpu"), fz.make_step(tx, loss_fn)
    for batch in Loader(make_rows(22), 10, shuffle=False):
        state, _ = step(state, batch)
    return len(batch), fz.full_params(state)


@pytest.mark.parametrize("stage", [1, 3])
def test_training_through_a_last_batch_that_leaves_a_rank_empty_matches_one_process(ranks, stage):
    expected = make_params()
    for rows in make_rows(22).split(10):
        expected = sgd_step(expected, 0.02, lambda params, rows=rows: loss_fn(params, rows).total / len(rows))
    torch.testing.assert_close(
        ranks(3, train, stage), [(1, expected), (1, expected), (0, expected)], rtol=0, atol=1e-12
    )


@pytest.mark.parametrize(
    "why, call",
    [
        ("length", lambda: Loader(iter([1]), 1)),
        ("add samples", lambda: Loader([], 1)),
        ("drop_last off", lambda: Loader([1], 2, drop_last=True)),
        ("sampler", lambda: Loader([1], 1, sampler=[0])),
        ("rank", lambda: Loader([1], 1, rank=2, world_size=2)),
        ("position", lambda: Loader([1], 1).seek(None)),
        ("size=2", lambda: Loader([1], 1).seek(Loader([1, 2], 1).position)),
        ("seed=3", lambda: Loader([1], 1).seek(Loader([1], 1, seed=3).position)),
    ],
)
def test_bad_input_is_explained(why, call):
    with pytest.raises(fz.FzeroError, match=why):
        call()


def test_a_loop_that_was_overtaken_raises():
    loader = Loader(range(9), 2)
    older = iter(loader)
    next(older), next(iter(loader))
    with pytest.raises(fz.FzeroError, match="newer loop"):
        next(older)


def test_mean_loss_divides_a_share_as_a_step_does():
    sizes, state = [], fz.init(fz.chain(fz.accumulate(2), fz.sgd(0.1)), {"w": torch.ones(())})

    def loss_fn(params, x):
        sizes.append(len(x))
        return fz.Loss((params["w"] * x).sum(), len(x))

    assert float(fz.mean_loss(loss_fn, state, Loader(range(7), 4, shuffle=False))[0]) == 3
    assert sizes == [2, 2, 2, 1]
