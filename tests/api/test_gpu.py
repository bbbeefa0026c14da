"""Whole steps on a GPU. The checks of numbers also run on the CPU, which tests their own logic."""

import math
import os
import subprocess
import sys

import pytest
import torch

import fzero as fz
from tests import reference as ref

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def check_parity(device, stage, *extra):
    options = {"lr": 0.01, "weight_decay": 0.1}
    tx = fz.chain(
        fz.accumulate(2), fz.clip(0.5), fz.adamw(**options), fz.shard_optimizer(fz.zero(stage)), *extra
    )
    batches = [ref.rows(step) for step in range(5)]
    state, history = ref.train(tx, ref.mlp(), ref.mse, map(ref.mine, batches), device=device)
    model, expected = ref.train_reference(
        ref.mlp(), lambda m: torch.optim.AdamW(m.parameters(), **options), ref.mse, batches, 0.5
    )
    assert state.device.type == device
    ref.assert_same_history(history, expected, 1e-5)
    ref.assert_same_weights(state, model, 1e-5)


@DEVICES
@pytest.mark.parametrize("stage", [0, 3])
def test_a_step_matches_torch(device, stage):
    check_parity(device, stage)


@DEVICES
def test_a_captured_update_matches_torch(device):
    check_parity(device, 0, fz.capture_update())


def check_bf16_resume(device, folder):
    """Every layout follows fp32 torch as closely as bf16 allows, and resumes bit for bit."""
    batches, host = [ref.rows(step) for step in range(3)], fz.Host()
    _, expected = ref.train_reference(
        ref.mlp(), lambda m: torch.optim.AdamW(m.parameters()), ref.mse, batches
    )
    for spec in (*map(fz.zero, range(4)), fz.zero(3, offload_optimizer=host, offload_params=host)):
        tx = fz.chain(fz.mixed_precision(torch.bfloat16), fz.adamw(), fz.shard_optimizer(spec))
        params, apply = fz.from_module(ref.mlp())
        step = fz.make_step(tx, lambda p, batch, apply=apply: ref.mse(lambda x: apply(p, x).float(), batch))
        state = fz.init(tx, params, device=device)
        for batch in batches[:2]:
            state, _ = step(state, ref.mine(batch))
        fz.save(folder, state, keep=1)
        resumed = fz.load(folder, fz.init(tx, params, device=device), donate=True)
        (state, metrics), (resumed, _) = (step(each, ref.mine(batches[2])) for each in (state, resumed))
        assert float(metrics.loss) == pytest.approx(float(expected[2][0]), rel=2**-7)
        ref.assert_same_bits(fz.full_params(resumed), fz.full_params(state))


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [fz.adamw, fz.lamb])
@pytest.mark.parametrize("stage", [0, 3])
def test_a_step_never_waits_for_the_device_even_to_skip(stage, optimizer):
    tx = fz.chain(
        fz.mixed_precision(torch.float16, loss_scale=fz.DynamicScale(16, hysteresis=1)),
        fz.accumulate(2),
        fz.clip(1.0),
        optimizer(fz.schedules.cosine(0.01, 10)),
        fz.shard_optimizer(fz.zero(stage)),
    )
    params, apply = fz.from_module(ref.mlp())

    def loss_fn(params, batch, factor):
        count = batch["x"].isfinite().sum()
        return fz.Loss(ref.mse(lambda x: apply(params, x), batch) * count * factor, count, {"count": count})

    step = fz.make_step(tx, loss_fn)
    state, _ = step(fz.init(tx, params, device="cuda"), ref.rows(0), 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for factor in (1.0, math.inf, 1.0, 1.0):
            state, _ = step(state, ref.rows(0), factor)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (int(state.step), float(state.loss_scale)) == (4, 8)


@pytest.mark.parametrize(
    ("device", "ranks"),
    [
        ("cpu", 1),
        pytest.param("cuda", 1, marks=pytest.mark.gpu),
        pytest.param("cuda", 2, marks=pytest.mark.gpu),
    ],
)
def test_the_native_collectives_match_torch_under_torchrun(device, ranks, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    launch = [
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        str(ranks),
        "-m",
        __name__,
        device,
        str(tmp_path),
    ]
    environment = os.environ | {"FZERO_COLLECTIVES": "native"}
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch], env=environment, check=True, timeout=200
    )


if __name__ == "__main__":
    from fzero.comm.collectives import traffic

    for stage in range(4):
        before = traffic.collectives
        check_parity(sys.argv[1], stage)
        assert traffic.collectives > before + 10
    check_bf16_resume(*sys.argv[1:])
    table = torch.arange(4096, dtype=torch.int16)  # a type that NCCL does not know
    state = fz.init(fz.shard_optimizer(fz.zero(3)), {"table": fz.Frozen(table)}, device=sys.argv[1])
    assert fz.evaluate(lambda params: params["table"].tolist(), state) == table.tolist()
