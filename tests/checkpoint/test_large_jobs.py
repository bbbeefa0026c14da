"""What keeps a large job's start short: `resume`, a manifest that is read in part, and cached misses."""

import json
import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import fzero as fz
from fzero.checkpoint import manifest, piece_lists, visibility
from tests.checkpoint.runs import advance, barrier, chain, failure, fresh, trained, views
from tests.reference import assert_same_bits


def resume(root, stage, frozen):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5))
        model[0].requires_grad_(False)
    tx, params, made = chain(stage, torch.bfloat16, "adam", fz.ema(0.9)), fz.from_module(model)[0], []
    options = {"device": "cpu", "initializer": lambda path, tensor: made.append(path)}
    first = fz.resume(root, tx, params, seed=3, **options)
    assert_same_bits(views(first), views(fz.init(tx, params, seed=3, device="cpu")))
    state = advance(tx, first, [0, 1], model)
    fz.save(root, state, frozen=frozen, extra={"batch": 2})
    if not frozen:
        assert "same base model" in failure(fz.resume, root, tx, params, seed=4, device="cpu")
    made.clear()
    resumed = fz.resume(root, tx, params, seed=3, **options)
    assert (resumed.extra, resumed.calls) == ({"batch": 2}, 2)
    assert_same_bits(views(advance(tx, resumed, [2, 3], model)), views(advance(tx, state, [2, 3], model)))
    return made


@pytest.mark.parametrize(("stage", "frozen"), [(3, True), (1, True), (3, False)])
def test_resume_goes_on_with_the_same_bits_and_makes_only_what_was_not_saved(ranks, tmp_path, stage, frozen):
    made = [path for paths in ranks(2, resume, tmp_path, stage, frozen) for path in paths]
    assert sorted(made) == ([] if frozen else ["0.bias", "0.weight"])


def test_resume_refuses_a_checkpoint_that_lacks_a_leaf(tmp_path):
    fz.save(tmp_path, fz.init(chain(), {"w": torch.ones(2)}))
    assert "it lacks 'v'" in failure(fz.resume, tmp_path, chain(), {"w": torch.ones(2), "v": torch.ones(2)})


def piece(rank, start, stop):
    place = {"file": f"rank-{rank:05d}.safetensors", "offset": 8, "crc32": [rank] * (rank % 3)}
    return {"rank": rank, "start": start, "stop": stop, **place}


def compact(body):
    return json.dumps(body, separators=(",", ":")).encode()


@given(st.sets(st.integers(1, 2000), min_size=1, max_size=30), st.integers(0, 2100), st.integers(1, 300))
def test_bisection_finds_just_the_pieces_that_overlap(stops, start, length):
    edges = [0, *sorted(stops)]
    pieces = [piece(rank, edges[rank], edges[rank + 1]) for rank in range(len(stops))]
    found = piece_lists.loads(compact({"tensors": [{"path": "w", "pieces": pieces}]}))["tensors"][0]["pieces"]
    assert found.parse() == pieces
    expected = [each for each in pieces if each["stop"] > start and each["start"] < start + length]
    assert found.parse(range(start, start + length)) == expected


@pytest.mark.parametrize(
    "body",
    [
        {"extra": {"a": 1, "pieces": [piece(0, 0, 1)]}, "tensors": [{"a": 1, "pieces": [piece(1, 0, 2)]}]},
        {"tensors": [{"a": 1, "pieces": [piece(0, 0, 1) | {"later": [{"rank": 1}]}, piece(1, 1, 2)]}]},
        {"tensors": [{"path": compact({"a": 1, "pieces": [piece(0, 0, 1)]}).decode(), "pieces": "0"}]},
    ],
)
def test_what_only_looks_like_a_list_of_pieces_is_parsed_as_usual(body):
    assert piece_lists.loads(compact(body)) == body


def load_edited(root, index, kind):
    """The edit is in the last rank's piece, and the ranks take turns at checking the tensors."""
    tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(3), bucket_size=1, replicate_below=0))
    state = fz.init(tx, {name: torch.ones(48) for name in "abc"}, device="cpu")
    folder = fz.save(root, state)
    if fz.rank() == 0:
        body = json.loads((folder / manifest.NAME).read_text())
        tensor = body["tensors"][index]
        if kind == "tensor":
            body["tensors"].remove(tensor)
        elif kind == "piece":
            tensor["pieces"].pop()
        else:
            tensor["pieces"][-1]["offset"] = 2**40
        manifest.write(folder, {k: v for k, v in body.items() if k not in ("format", "version", "crc32")})
    barrier()
    return failure(fz.load, root, state, strict=False)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize(
    ("kind", "reason"), [("tensor", "accounts for"), ("piece", "hold the ranges"), ("offset", "lies outside")]
)
def test_the_ranks_together_check_every_piece(ranks, tmp_path, index, kind, reason):
    assert all(reason in message for message in ranks(2, load_edited, tmp_path, index, kind))


def save_ramp(root):
    fz.save(root, fz.init(chain(3), {name: torch.arange(64.0) for name in "ab"}, device="cpu"))


def load_as_one_of_two_fake_ranks(root):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        like = fz.init(chain(3), {name: torch.zeros(64) for name in "ab"}, device="cpu")
        return like.params, fz.load(root, like).params
    finally:
        dist.destroy_process_group()


def test_a_rank_whose_peers_are_fake_does_not_miss_their_checks(ranks, tmp_path):
    ranks(1, save_ramp, tmp_path)
    [(like, loaded)] = ranks(1, load_as_one_of_two_fake_ranks, tmp_path)
    assert loaded["a"].any()
    assert_same_bits(loaded["a"], torch.arange(float(len(like["a"]))))


@contextmanager
def cached_miss(path, *, until_opened):
    """As on NFS, `path` stays missing for 60 s, or until its parent is opened. Sleeping takes no time."""
    clock, opened, stat, scandir = [0.0], [], os.stat, os.scandir

    def cached(name, **options):
        if str(name).startswith(str(path)) and clock[0] < 60 and not (until_opened and path.parent in opened):
            raise FileNotFoundError(2, "No such file or directory", name)
        return stat(name, **options)

    def sleep(seconds):
        clock[0] += seconds

    with (
        mock.patch.object(visibility, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=sleep)),
        mock.patch("os.stat", cached),
        mock.patch("os.scandir", lambda name: opened.append(name) or scandir(name)),
        mock.patch.dict(os.environ, FZERO_TIMEOUT="1800"),
    ):
        yield clock


def save_and_load(root, stage, until_opened):
    state, waits = trained(chain(stage)), []
    if fz.rank() == 0:
        fz.save(root, state)
        barrier()
        return fz.load(root, fresh(chain(stage))).calls
    if stage == 0:
        barrier()  # rank 0 saves alone, and this clock would run out while it did
    for call in (fz.save, fz.load):
        like = state if call is fz.save else fresh(chain(stage))
        with cached_miss(root, until_opened=until_opened) as clock:
            result = call(root, like)
        waits.append(round(clock[0]))
        if stage and call is fz.save:
            barrier()
    assert result.calls == 2
    return waits


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize(("until_opened", "seconds"), [(True, 0), (False, 60)])
def test_a_first_save_and_a_load_get_past_a_cached_miss(ranks, tmp_path, stage, until_opened, seconds):
    assert ranks(2, save_and_load, tmp_path / "run", stage, until_opened) == [2, [seconds, seconds]]
