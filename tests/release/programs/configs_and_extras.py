"""Trains from a DeepSpeed config with its loader and a monitor, plans a job, and uses the other extras."""

import contextlib
import csv
import io
import json
import math
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fzero as fz

DEEPSPEED = {
    "train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": 0.1}},
    "zero_optimization": {"stage": 2},
}


def command(line):
    """What `python -m fzero` prints, without the wait for another interpreter."""
    with mock.patch.object(sys, "argv", line.split()), contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module("fzero", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, line
    return output.getvalue()


torch.manual_seed(0)
model, data = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6)), torch.randn(21, 6)
params, apply = fz.from_module(model)

config = fz.from_deepspeed(DEEPSPEED, auto={"lr": 0.01})
assert (config.micro_batch_size, config.accumulation_steps) == (4 // fz.world_size(), 2)
assert config.values["optimizer.params.lr"].value == 0.01
state, loader = fz.init(config.tx, params, device=config.device), config.loader(data, shuffle=False)
step = fz.make_step(config.tx, lambda params, x: fz.Loss((apply(params, x) - x).square().sum(), len(x)))
with fz.extras.Monitor(csv="logs") as monitor, fz.extras.Preemption() as preemption:
    watched = monitor.watch(step)
    for batch in loader:
        state, _ = watched(state, batch)
        assert not preemption.requested()
assert loader.epoch == 1 and loader.position["sample"] == 0

optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1), []
for x in data.split(8):
    optimizer.zero_grad()
    loss = (model(x) - x).square().sum() / len(x)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    losses.append(loss.item())
assert_close(fz.full_params(state), dict(model.state_dict()))
if fz.rank() == 0:
    _, *rows = csv.reader(Path("logs/Train_Samples_train_loss.csv").read_text().splitlines())
    assert_close([float(row[1]) for row in rows], losses, rtol=1e-5, atol=0)

file = Path(f"config{fz.rank()}.json")
file.write_text(json.dumps(DEEPSPEED))
assert "fz.zero(2)" in command(f"fzero check {file} --world-size 2 --auto lr=0.01")
assert fz.from_ort({"batch": {"gradient_accumulation_steps": 4}}, "lamb").accumulation_steps == 4

# Adam in fp32 holds 16 bytes a parameter, and stage 3 divides them all among the ranks.
forecast = fz.plan(fz.chain(fz.adam(), fz.shard_optimizer(fz.zero(3))), 1e6, world_size=4)
assert forecast.parameters == 10**6 and math.isclose(forecast.state_bytes, 16e6 / 4, rel_tol=0.05)
assert forecast.fits(1e9) and not forecast.fits(1e6)
(row,) = json.loads(command("fzero plan 1M --world-size 4 --stage 3 --dtype fp32 --device-memory 1GB --json"))
assert row["fits"] and row["state"] == forecast.as_dict()["state"]
assert command("fzero --version").split() == ["fzero", fz.__version__]

attend = fz.extras.SparseAttention("bslongformer", block=2)
q, k, v = torch.randn(3, 2, 2, 10, 4)
mask = attend.layout(heads=2, length=10).repeat_interleave(2, 1).repeat_interleave(2, 2)
assert not mask.all()
assert_close(attend(q, k, v), F.scaled_dot_product_attention(q, k, v, attn_mask=mask))

eigenvalue = fz.extras.Eigenvalue("layers", tol=1e-6)
values = eigenvalue(lambda p, x: (x @ p["layers"][0]).square().sum() / 2, {"layers": [torch.ones(6)]}, data)
assert math.isclose(values["layers.0"], torch.linalg.eigvalsh(data.T @ data)[-1], rel_tol=1e-3)

drop = fz.extras.LayerDrop(theta=0.5, gamma=0.1)
assert math.isclose(drop.theta_at(11), 0.5 + 0.5 * math.exp(-1)) and drop.gate(None, 1, 2) == 1
