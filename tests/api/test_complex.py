"""Complex leaves train as in torch.optim."""

import pytest
import safetensors.torch
import torch

import fzero as fz
from tests import reference as ref
from tests.support import TIGHT, noise


def make_params(dtype):
    shapes = {"modes": (5, 3), "shift": (3,), "unused": (2,)}
    params = {name: noise(0, len(name), *shape, dtype=dtype) for name, shape in shapes.items()}
    return params | {"gain": noise(0, 0, 3, dtype=dtype.to_real())}


def fourier_loss(params, x):
    spectrum = torch.fft.rfft(x.to(params["modes"].dtype.to_real()))
    return ((spectrum @ params["modes"].conj() + params["shift"]).abs() * params["gain"]).square().mean()


def train(tx, state, steps):
    step = fz.make_step(tx, fourier_loss)
    for number in steps:
        state, metrics = step(state, ref.mine(noise(number, 0, 12, 8)))
    return state, metrics


def lamb(params, lr):
    """LAMB as its paper has it, with real and imaginary parts as separate elements."""
    adam, weights = torch.optim.Adam(params.values(), 1.0, eps=1e-6), list(params.values())

    @torch.no_grad()
    def step():
        before = [weight.clone() for weight in weights]
        torch.optim.Adam.step(adam)
        for weight, old in zip(weights, before, strict=True):
            if (update := old - weight).any():
                weight.copy_(old - lr * old.norm() / update.norm() * update)

    adam.step = step
    return adam


OPTIMIZERS = {
    "adamw": (
        fz.adamw(0.05, weight_decay=0.1),
        lambda p: torch.optim.AdamW(p.values(), 0.05, weight_decay=0.1),
    ),
    "sgd": (fz.sgd(0.05, momentum=0.9), lambda p: torch.optim.SGD(p.values(), 0.05, momentum=0.9)),
    "lamb": (fz.lamb(0.05, eps=1e-6, weight_decay=0.0), lambda p: lamb(p, 0.05)),
}


def check_parity(stage, name, dtype, offload, directory):
    def make(stage, **memory):
        sharding = fz.shard_optimizer(fz.zero(stage, **memory), **TIGHT)
        return fz.chain(fz.accumulate(2), fz.clip(1.0), OPTIMIZERS[name][0], sharding)

    disk = fz.Disk(directory)
    tx = make(stage, offload_optimizer=disk, offload_params=disk) if offload else make(stage)
    state, _ = train(tx, fz.init(tx, make_params(dtype), device="cpu"), range(2))
    fz.save(directory / "run", state)
    tx = make(3 - stage)
    state = fz.load(directory / "run", fz.init(tx, make_params(dtype), device="cpu"))
    state, metrics = train(tx, state, range(2, 4))
    model, history = ref.train_reference(
        torch.nn.ParameterDict(make_params(dtype)),
        OPTIMIZERS[name][1],
        lambda params, number: fourier_loss(params, noise(number, 0, 12, 8)),
        range(4),
        max_norm=1.0,
    )
    tolerance = 1e-5 if dtype == torch.complex64 else 1e-6
    ref.assert_same_weights(state, model, tolerance)
    ref.assert_same_history((metrics.loss.item(), metrics.grad_norm.item()), history[-1], tolerance)
    assert metrics.loss.dtype == dtype.to_real()


@pytest.mark.parametrize(
    ("stage", "name", "dtype", "offload"),
    [
        (0, "sgd", torch.complex64, False),
        (1, "adamw", torch.complex128, False),
        (2, "lamb", torch.complex64, False),
        (3, "adamw", torch.complex64, True),
        (3, "lamb", torch.complex128, True),
    ],
    ids=str,
)
def test_they_match_torch_across_a_resume_at_another_stage(ranks, stage, name, dtype, offload, tmp_path):
    ranks(3, check_parity, stage, name, dtype, offload, tmp_path)
    files = list(tmp_path.glob("run/*/*.safetensors"))
    assert files and all(safetensors.torch.load_file(file) is not None for file in files)


def check_precision(dtype):
    params = {name: x for name, x in make_params(torch.complex64).items() if name != "gain"}
    sharding = fz.shard_optimizer(fz.zero(3), comm_dtype=dtype, **TIGHT)
    tx = fz.chain(fz.mixed_precision(dtype, loss_scale=8.0), fz.accumulate(2), fz.sgd(0.01), sharding)
    state = fz.init(tx, params | {"gain": torch.ones(3)}, device="cpu")
    assert fz.evaluate(lambda p: (p["modes"].dtype, p["gain"].dtype), state) == (torch.complex64, dtype)
    rows = noise(0, 0, 12, 8).to(dtype).float()
    state, _ = fz.make_step(tx, fourier_loss)(state, ref.mine(rows))
    modes = params["modes"].clone().requires_grad_()
    fourier_loss(params | {"modes": modes, "gain": 1.0}, rows).backward()
    torch.testing.assert_close(fz.full_params(state)["modes"], params["modes"] - 0.01 * modes.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_and_comm_dtype_leave_them_exact(ranks, dtype):
    ranks(3, check_precision, dtype)
