"""Saves, resumes at another stage, aggregates, exports, and starts a meta-device model from the export."""

import contextlib
import io
import runpy
import sys
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import fzero as fz


def build():
    return nn.Sequential(nn.Linear(6, 9), nn.LayerNorm(9), nn.Tanh(), nn.Linear(9, 6))


def chain(stage):
    return fz.chain(fz.adamw(0.01), fz.shard_optimizer(fz.zero(stage)))


def train(tx, state, batches):
    step = fz.make_step(tx, lambda params, x: (apply(params, x) - x).square().mean())
    for x in batches:
        state, _ = step(state, x.chunk(fz.world_size())[fz.rank()])
    return state


def command(line):
    """What `python -m fzero` prints, without the wait for another interpreter."""
    with mock.patch.object(sys, "argv", line.split()), contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module("fzero", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, line
    return output.getvalue()


torch.manual_seed(0)
model, batches = build(), torch.randn(4, 8, 6)
params, apply = fz.from_module(model)

tx = chain(3)
state = fz.load("run", fz.init(tx, params), missing_ok=True)
assert int(state.step) == 0 and state.extra is None, "run this in an empty directory"
state = train(tx, state, batches[:2])
assert fz.save("run", state, extra={"next": 2}).name == "ckpt-000001-step2"

tx = chain(1)
state = fz.load("run", fz.init(tx, params), donate=True)
state = train(tx, state, batches[state.extra["next"] :])
handle = fz.save("run", state, tag="last", keep=2, extra={"next": 4}, background=True)
assert handle.result().is_dir() and handle.done()
assert int(fz.load("run", state, tag="step2").step) == 2

optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for x in batches:
    optimizer.zero_grad()
    (model(x) - x).square().mean().backward()
    optimizer.step()
expected = dict(model.state_dict())
assert_close(fz.full_params(state), expected)
assert_close(fz.aggregate(state).weights(), expected)

whole = fz.aggregate("run")
assert (whole.step, whole.world_size, whole.extra) == (4, fz.world_size(), {"next": 4})
assert_close(whole.weights(), expected)
assert whole.weights(torch.bfloat16)["0.weight"].dtype == torch.bfloat16
for name, weight in model.named_parameters():
    assert_close(whole.moments()[name]["mu"], optimizer.state[weight]["exp_avg"])
    assert_close(whole.moments()[name]["nu"], optimizer.state[weight]["exp_avg_sq"])
    assert sum(piece.stop - piece.start for piece in whole.partitions()[name]["mu"].pieces) == weight.numel()

assert "3.weight" in command("fzero inspect run --verify")
out = f"out{fz.rank()}"  # a copy for each rank, so that none has to wait for another
command(f"fzero export run {out}")
assert_close(load_file(f"{out}/model.safetensors"), expected)

with torch.device("meta"):
    params, apply = fz.from_module(build())
state = fz.init(chain(3), params, weights=out)
assert_close(fz.evaluate(apply, state, batches[0], gather_once=True), model(batches[0]))
state = fz.init(chain(3), params, initializer=lambda path, tensor: tensor.fill_(len(path)))
assert_close(fz.full_params(state), {name: torch.full_like(w, len(name)) for name, w in expected.items()})
state = fz.load("run", state, only_weights=True)
assert int(state.step) == 0
assert_close(fz.full_params(state), expected)
