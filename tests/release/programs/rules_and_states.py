"""optax's rules, torch's optimizers, a rule of one's own, and a chain that changes in mid-run."""

import copy

import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import fzero as fz
from fzero import optim

torch.manual_seed(0)
model, x = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 5)), torch.randn(8, 5)
mine = x.chunk(fz.world_size())[fz.rank()]
params, apply = fz.from_module(model)
layout = fz.shard_optimizer(fz.zero(3))


def loss_fn(params, x):
    return fz.Loss((apply(params, x) - x).square().sum(), len(x), aux={"rows": fz.Aux(len(x), "sum")})


def plain_step(module, optimizer):
    optimizer.zero_grad()
    ((module(x) - x).square().sum() / len(x)).backward()
    optimizer.step()


class UnitNorm(fz.Rule):
    def measure(self, updates, state, tile):
        return [tile.sum(updates.square())]

    def update(self, updates, state, tile):
        return updates / tile.spread(tile.totals[0].sqrt()), state


class UnitNormSGD(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad /= weight.grad.norm()
        super().step()


adamw = optim.chain(optim.scale_by_adam(), optim.add_decayed_weights(0.1), optim.scale_by_learning_rate(0.01))
for rules, cls, options in [
    (adamw, torch.optim.AdamW, {"weight_decay": 0.1}),
    (optim.sgd(optim.constant_schedule(0.01), momentum=0.9), torch.optim.SGD, {"momentum": 0.9}),
    (fz.from_torch(torch.optim.NAdam, lr=0.01), torch.optim.NAdam, {}),
    (fz.chain(UnitNorm(), optim.scale(-0.01)), UnitNormSGD, {}),
]:
    tx, reference = fz.chain(rules, layout), copy.deepcopy(model)
    state, optimizer = fz.init(tx, params), cls(reference.parameters(), lr=0.01, **options)
    for _ in range(2):
        state, metrics = fz.make_step(tx, loss_fn)(state, mine)
        plain_step(reference, optimizer)
    assert_close(fz.full_params(state), reference.state_dict())
    assert metrics.aux["rows"] == 8

tx, reference = fz.chain(fz.sgd(fz.Hyperparam("lr", 0.1)), layout), copy.deepcopy(model)
state = fz.resume("run", tx, params).replace(hyperparams={"lr": 0.05})
state, metrics = fz.make_step(tx, loss_fn)(state, mine)
plain_step(reference, torch.optim.SGD(reference.parameters(), 0.05))
assert_close(dict(metrics.grad_norms), {name: w.grad.norm() for name, w in reference.named_parameters()})
fz.save("run", state)
state = fz.resume("run", tx, params)
assert state.hyperparams == {"lr": 0.05} and fz.digest(state) == fz.digest("run")
if fz.rank() == 0:
    assert_close(load_file(fz.export("run", "out")), reference.state_dict())

tx = fz.chain(fz.adam(0.01), layout)
state, _ = fz.make_step(tx, loss_fn)(fz.rechain(tx, state, trainable="2.*"), mine)
plain_step(reference, torch.optim.Adam(reference[2].parameters(), 0.01))
assert_close(fz.full_params(state), reference.state_dict())
fz.check_replicas(state)
