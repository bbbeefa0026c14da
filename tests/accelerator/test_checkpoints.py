"""Checkpoints of a state on an accelerator, taken while the device is steps behind the host."""

from itertools import product

import pytest
import torch

import fzero as fz
from tests import reference as ref
from tests.accelerator import support
from tests.accelerator.support import assert_same_run, cases
from tests.offload.cases import spec

BATCHES = [ref.rows(step) for step in range(3)]


def chain(placement, folder):
    return fz.chain(fz.adamw(0.01, eps=1e-4), fz.shard_optimizer(spec(placement, folder), bucket_size=80))


def last_step_of_the_reference():
    model, history = ref.train_reference(
        ref.mlp(), lambda m: torch.optim.AdamW(m.parameters(), 0.01, eps=1e-4), ref.mse, BATCHES
    )
    return model, history[-1:]


def check_resume(placement, background, folder):
    """The run goes on at once, so a save that reads the device late would hold the wrong step."""
    state, step = support.start(chain(placement, folder), ref.mlp(), ref.mse)
    for batch in BATCHES[:2]:
        state, _ = step(state, ref.mine(batch))
    saved = fz.save(folder / "run", state, background=background)
    state, _ = step(state, ref.mine(BATCHES[2]))
    if background:
        saved.result()
    like, _ = support.start(chain(placement, folder), ref.mlp(seed=1), ref.mse)
    resumed = support.advance(fz.load(folder / "run", like, donate=background), step, [ref.mine(BATCHES[2])])
    assert_same_run(resumed, last_step_of_the_reference())
    ref.assert_same_bits(ref.snapshot(resumed[0]), ref.snapshot(state))


@pytest.mark.parametrize(
    ("world", "placement", "background"),
    cases(
        [(2, "1", False), (2, "3", True)],
        product([1, 2], ["0", "1", "2", "3", "2 host", "3 disk disk"], [False, True]),
    ),
)
def test_a_run_resumes_bit_for_bit(device_ranks, tmp_path, world, placement, background):
    device_ranks(world, check_resume, placement, background, tmp_path)


def check_move(source, target, folder):
    params, apply = fz.from_module(ref.mlp())

    def start(place):
        """A place is "cpu" or "device", and a placement."""
        kind, placement = place.split(" ", 1)
        tx = chain(placement, folder)
        state = fz.init(tx, params, device="cpu" if kind == "cpu" else support.device())
        return state, fz.make_step(tx, lambda p, batch: ref.mse(lambda x: apply(p, x), batch))

    state, step = start(source)
    for batch in BATCHES[:2]:
        state, _ = step(state, ref.mine(batch))
    fz.save(folder / "run", state)
    like, step = start(target)
    resumed = support.advance(fz.load(folder / "run", like), step, [ref.mine(BATCHES[2])])
    assert resumed[0].device == like.device != state.device
    assert_same_run(resumed, last_step_of_the_reference())


MOVES = [
    ("device 3", "cpu 1"),
    ("cpu 2", "device 3"),
    ("cpu 0", "device 3 host disk"),
    ("device 2 disk", "cpu 3"),
]


@pytest.mark.parametrize(
    ("world", "source", "target"),
    cases([(2, *move) for move in MOVES[:2]], [(world, *move) for world in (1, 2) for move in MOVES]),
)
def test_a_checkpoint_moves_between_devices_and_layouts(device_ranks, tmp_path, world, source, target):
    device_ranks(world, check_move, source, target, tmp_path)
