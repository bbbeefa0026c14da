"""Parameter groups, schedules, a moving average and a user's own rules; then the kernels by themselves."""

import copy
import math

import torch
from torch import nn
from torch.testing import assert_close

import fzero as fz
import fzero_kernels as kernels

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6))
batches = torch.randn(4, 8, 6)
params, apply = fz.from_module(model)


def normalise(grads, state, params):
    norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
    return {path: grad / norm for path, grad in grads.items()}, state


def centre(grads, state, params):
    return {path: grad - grad.mean(-1, keepdim=True) for path, grad in grads.items()}, state


def zeros(params):
    return {path: torch.zeros_like(weight) for path, weight in params.items()}


def adagrad(grads, sums, params):
    sums = {path: sums[path] + grad.square() for path, grad in grads.items()}
    return {path: -0.05 * grad / (sums[path].sqrt() + 1e-10) for path, grad in grads.items()}, sums


reference = copy.deepcopy(model)
average = {name: weight.clone() for name, weight in reference.state_dict().items()}
adam = torch.optim.Adam([reference[0].weight], amsgrad=True)
sgd = torch.optim.SGD([reference[2].weight], momentum=0.5, nesterov=True)
biases = torch.optim.Adagrad([reference[0].bias, reference[2].bias], lr=0.05)
for count, x in enumerate(batches):
    reference.zero_grad()
    (reference(x) - x).square().mean().backward()
    norm = nn.utils.get_total_norm([weight.grad for weight in reference.parameters()])
    for weight in reference.parameters():
        weight.grad /= norm
    reference[2].weight.grad -= reference[2].weight.grad.mean(-1, keepdim=True)
    adam.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * count / 4)) / 2
    sgd.param_groups[0]["lr"] = 0.1 / (1 + count)
    for optimizer in (adam, sgd, biases):
        optimizer.step()
    average = {name: average[name].lerp(weight, 0.25) for name, weight in reference.state_dict().items()}

groups = {
    "*.bias": fz.elementwise(zeros, adagrad, name="adagrad"),
    "2.*": fz.chain(
        fz.rule(lambda params: (), centre, per_leaf=True, name="centre"),
        fz.sgd(lambda count: 0.1 / (1 + count), momentum=0.5, nesterov=True),
    ),
    "*": fz.adam(fz.schedules.cosine(0.01, 4), amsgrad=True),
}
rules = fz.chain(fz.rule(lambda params: (), normalise), fz.partition(groups), fz.ema(0.75))
for stage in (0, 3):
    tx = fz.chain(rules, fz.shard_optimizer(fz.zero(stage)))
    state, step = fz.init(tx, params), fz.make_step(tx, lambda p, x: (apply(p, x) - x).square().mean())
    for x in batches:
        state, _ = step(state, x.chunk(fz.world_size())[fz.rank()])
    assert_close(fz.full_params(state), dict(reference.state_dict()))
    assert_close(fz.full_params(state, slot="ema"), average)
    assert set(state.opt_state["0.weight"]) == {"mu", "nu", "max_nu", "ema"}
    assert_close(fz.full_params(state, slot="adagrad")["0.bias"], biases.state[reference[0].bias]["sum"])

assert [fz.schedules.warmup(1.0, 4)(n).item() for n in (0, 1, 9)] == [0.0, 0.25, 1.0]
assert [fz.schedules.linear(1.0, 6, warmup_steps=2)(n).item() for n in (1, 3, 6)] == [0.5, 0.75, 0.0]

start, grad = torch.randn(2, 5, 7)
for kernel, slots, optimizer_class, options in [
    (kernels.adam_, 2, torch.optim.AdamW, {"lr": 0.1, "weight_decay": 0.1}),
    (kernels.sgd_, 1, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
]:
    weight, expected = start.clone(), start.clone()
    moments, expected.grad = [[torch.zeros(5, 7)] for _ in range(slots)], grad
    optimizer = optimizer_class([expected], **options)
    for count in (1, 2):
        kernel([weight], [grad], *moments, step=count, **options)
        optimizer.step()
    assert_close(weight, expected)

# LAMB's first step moves along the sign of the gradient, by lr times the norm of the weight.
direction = grad / (grad.abs() + 1e-6)
expected, weight = start - 0.1 * start.norm() * direction / direction.norm(), start.clone()
kernels.lamb_([weight], [grad], [torch.zeros(5, 7)], [torch.zeros(5, 7)], step=1, lr=0.1)
assert_close(weight, expected)
tx = fz.chain(fz.lamb(0.1), fz.shard_optimizer(fz.zero(3)))
state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": start}), {"w": grad})
assert_close(fz.full_params(state)["w"], expected)

norm, overflowed = kernels.norm(kernels.TensorList([start, grad]))
assert_close(norm.float(), torch.cat([start, grad]).norm())
assert not overflowed
kernels.scale_into_(weight, grad, 0.5, add=True)
assert_close(weight, expected + 0.5 * grad)
