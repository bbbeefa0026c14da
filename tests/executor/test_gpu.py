"""Whole steps on a GPU. Each check also runs on the CPU, which tests its own logic."""

import contextlib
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


@contextlib.contextmanager
def no_sync(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@DEVICES
@pytest.mark.parametrize("optimizer", [fz.adamw, fz.lamb])
@pytest.mark.parametrize("stage", [0, 3])
def test_a_step_never_waits_for_the_device_even_to_skip(device, stage, optimizer):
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
    state, _ = step(fz.init(tx, params, device=device), ref.rows(0), 1.0)
    with no_sync(device):
        for factor in (1.0, math.inf, 1.0, 1.0):
            state, _ = step(state, ref.rows(0), factor)
    assert (int(state.step), float(state.loss_scale)) == (4, 8)


@pytest.mark.parametrize(
    ("device", "ranks"),
    [
        ("cpu", 1),
        pytest.param("cuda", 1, marks=pytest.mark.gpu),
        pytest.param("cuda", 2, marks=pytest.mark.gpu),
    ],
)
def test_the_native_collectives_match_torch_under_torchrun(device, ranks):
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
