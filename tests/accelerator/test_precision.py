"""16-bit training on an accelerator, where skips are decided without the host."""

import math
from itertools import product

import pytest
import torch

import fzero as fz
from tests import reference as ref
from tests.accelerator import support
from tests.accelerator.support import cases, check_parity
from tests.offload.cases import spec

LAG = 2  # the host reads how a step went this many steps later


def sixteen_bit_reference(batches, dtype, autocast, scales, world):
    """Keeps fp32 masters by hand, and runs each microbatch in 16 bits. It skips a step that overflows."""
    masters = ref.mlp()
    for batch, scale in zip(batches, scales, strict=True):
        model = ref.mlp(dtype=torch.float32 if autocast else dtype)
        model.load_state_dict(masters.state_dict())
        totals = [torch.zeros_like(p) for p in masters.parameters()]
        for x, y in zip(batch["x"].chunk(2 * world), batch["y"].chunk(2 * world), strict=True):
            with torch.autocast("cpu", dtype, enabled=autocast):
                loss = ref.mse(model, {"x": x if autocast else x.to(dtype), "y": y})
            for total, grad in zip(
                totals, torch.autograd.grad(loss * scale, model.parameters()), strict=True
            ):
                total += grad.float()
        if all(total.isfinite().all() for total in totals):
            for p, total in zip(masters.parameters(), totals, strict=True):
                p.data -= 0.1 * total / (scale * 2 * world)
    return masters


def check_masters(placement, dtype, autocast):
    """In fp16 the last row of the second batch overflows, on one rank, which halves the scale."""
    batches, scales, loss_scale = [ref.rows(step) for step in range(3)], [1.0] * 3, 1.0
    if dtype == torch.float16:
        batches[1]["y"][-1] = 6e4
        scales, loss_scale = [128.0, 128.0, 64.0], fz.DynamicScale(128, hysteresis=1)
    precision = fz.mixed_precision(dtype, loss_scale=loss_scale, autocast=autocast)
    tx = fz.chain(precision, fz.accumulate(2), fz.sgd(0.1), fz.shard_optimizer(spec(placement, ".")))
    state, _ = support.train(tx, ref.mlp(), ref.mse, map(ref.mine, batches))
    assert (int(state.step), float(state.loss_scale)) == (2 if dtype == torch.float16 else 3, scales[-1])
    ref.assert_same_weights(state, sixteen_bit_reference(batches, dtype, autocast, scales, fz.world_size()))
    rounded = {name: p if autocast else p.to(dtype) for name, p in fz.full_params(state).items()}
    ref.assert_same_bits(fz.evaluate(lambda params: params, state), rounded)


@pytest.mark.parametrize(
    ("world", "placement", "dtype", "autocast"),
    cases(
        [(2, "1", torch.bfloat16, False), (2, "3", torch.float16, False), (2, "2", torch.bfloat16, True)],
        product([1, 2], ["0", "1", "2", "3", "3 host host"], [torch.bfloat16, torch.float16], [False, True]),
    ),
    ids=str,
)
def test_sixteen_bit_steps_update_fp32_masters_and_skip_overflows(sim, world, placement, dtype, autocast):
    sim(world, check_masters, placement, dtype, autocast)


def check_skip_limit():
    """Only rank 0 has NaN. A good step resets the run, and all ranks raise in the same, later call."""
    tx = fz.chain(fz.skip_limit(2), fz.sgd(0.1), fz.shard_optimizer(fz.zero(2)))
    state, step = fz.init(tx, {"w": torch.zeros(3)}), fz.make_step(tx, lambda p, x: (p["w"] * x).sum())
    good, bad = torch.ones(3), torch.full((3,), 1.0 if fz.rank() else math.nan)
    for batch in [bad, bad, good] + [bad] * (2 + LAG):
        state, _ = step(state, batch)
    with pytest.raises(fz.FzeroError, match=r"more than 2 steps.*'w'"):
        step(state, bad)
    assert torch.equal(fz.full_params(state, device="cpu")["w"], torch.full((3,), -0.1))


@pytest.mark.parametrize("world", cases([2], [1, 2]))
def test_the_skip_limit_is_enforced_two_steps_late(device_ranks, world):
    device_ranks(world, check_skip_limit)


def check_without_float64(stage):
    with pytest.raises(TypeError, match="no float64"):
        torch.ones(1, dtype=torch.float64, device="sim")
    check_parity(str(stage), "lamb")
    check_masters(str(stage), torch.float16, autocast=False)
    tx = fz.adamw(fz.schedules.cosine(0.5, total_steps=4))
    state, step = fz.init(tx, {"w": torch.ones(())}), fz.make_step(tx, lambda params, _: params["w"] * 1)
    _, metrics = step(step(state, None)[0], None)
    assert metrics.lr.item() == pytest.approx(0.25 * (1 + math.cos(math.pi / 4)))
    tx = support.fading_sign()
    state, step = fz.init(tx, {"w": torch.ones(())}), fz.make_step(tx, lambda params, _: params["w"] * 1)
    assert support.advance(state, step, [None] * 2)[0].params["w"].item() == pytest.approx(0.85)


@pytest.mark.parametrize(("world", "stage"), cases([(1, 3)], [(1, 3), (2, 0), (2, 3)]))
def test_a_device_without_float64_or_triton_trains(basic_sim, world, stage):
    basic_sim(world, check_without_float64, stage)
