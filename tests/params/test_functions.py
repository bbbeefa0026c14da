"""Whatever a loss does with its sharded weights, it gets the single-process gradient."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fzero as fz
from tests.support import TIGHT, chain, check_function, noise


def weights():
    shapes = {"a": (5, 5), "b": (5, 5), "c": (5,), "d": (), "e": (2, 5, 3)}
    return {name: noise(9, index, *shape) / 2 for index, (name, shape) in enumerate(shapes.items())}


def net(p, x):
    return ((x @ p["a"]).tanh() @ p["b"] + p["c"]).sin().sum() * p["d"]


def penalty(p, x):
    (slope,) = torch.autograd.grad(net(p, x.requires_grad_()), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def weight_penalty(p, x):
    slopes = torch.autograd.grad(net(p, x), [p["a"], p["b"]], create_graph=True)
    return net(p, x) + 0.01 * sum(slope.square().sum() for slope in slopes)


def inner_step(p, x):
    grads = func.grad(net)(p, x)
    return net({name: p[name] - 0.01 * grads[name] for name in p}, x)


def selective(p, x):
    def policy(context, op, *args, **kwargs):
        keep = op is torch.ops.aten.mm.default
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return checkpoint(
        net, p, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy)
    )


def write_to_cast(p, x):
    narrow = p["a"].float()
    wide = narrow.double()
    narrow[1].mul_(3)
    narrow += 1
    return net(p | {"a": wide, "b": narrow.double()}, x)


def read_in_inference_mode(p, x):
    with torch.inference_mode():
        target = net(p, x) + F.linear(x, p["a"].T.reshape(5, 5), p["c"]).sum() + p["b"].float()[0].sum()
    return (net(p, x) - target.clone()).abs()


def hooked(p, x):
    handle = p["a"].register_hook(lambda grad: 2 * grad)
    handle.remove()
    return net(p, x)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        return grad * weight, (grad * x).sum(0)


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda context, weight: weight)
    backward = staticmethod(lambda context, grad: -grad)


def saved_on_cpu(p, x):
    with torch.autograd.graph.save_on_cpu():
        return net(p, x)


LOSSES = {
    "many calls": lambda p, x: sum(net(p, x * n) for n in range(5)) / 5,
    "views": lambda p, x: (x @ p["a"].T[1:4].T * p["e"].flatten()[3:9:2] + p["b"].diagonal()[:3]).sin().sum(),
    "splits": lambda p, x: sum((x @ part).sin().sum() for part in (*p["e"].unbind(), *p["a"].chunk(2, 1))),
    "strides": lambda p, x: (p["b"][1].as_strided((2, 2), (1, 5)) @ x[:2] + p["c"].expand(2, 5)).sin().sum(),
    "windows": lambda p, x: (p["a"].unfold(0, 2, 1).sum(-1) @ x.T).sin().sum(),
    "lists": lambda p, x: (torch.cat([p["a"], p["b"], p["c"][None]]) @ x.T).sin().sum(),
    "foreach": lambda p, x: sum(torch._foreach_norm(list(p.values()))) + net(p, x),
    "einsum": lambda p, x: torch.einsum("ni,kij,il->nl", x, p["e"], p["a"]).sin().sum(),
    "indexing": lambda p, x: (p["a"][x.argmax(1)] * F.embedding(x.argmin(1), p["b"])).sum(),
    "masks": lambda p, x: p["a"][p["b"] > 0].sin().sum() + torch.where(x > 0, p["c"], p["d"]).sum(),
    "linalg": lambda p, x: torch.linalg.svdvals(p["a"]).sum() + torch.linalg.slogdet(p["b"])[1] / 9,
    "complex": lambda p, x: (torch.view_as_complex(p["e"].view(15, 2)).conj() * 1j).real.sin().sum(),
    "conv": lambda p, x: F.conv1d(x.T[None], p["e"], p["c"][:2]).sin().sum(),
    "numbers": lambda p, x: net(p, x) * (p["d"].item() + p["c"].tolist()[1] + p["a"].detach().numpy()[0, 0]),
    "copies": lambda p, x: net(p, x @ copy.deepcopy(p["a"]).detach() + p["c"].data + torch.ones_like(p["c"])),
    "the weight itself": lambda p, x: p["d"],
    "gradient penalty": penalty,
    "weight gradient penalty": weight_penalty,
    "vmap": lambda p, x: func.vmap(lambda row: net(p, row))(x).mean(),
    "vmap over weights": lambda p, x: func.vmap(lambda w: (x @ w).sin().sum())(p["e"]).sum(),
    "grad": lambda p, x: func.vmap(func.grad(lambda row: net(p, row)))(x).square().mean(),
    "grad of weights": inner_step,
    "per-sample gradients": lambda p, x: func.vmap(func.grad(net), (None, 0))(p, x)["a"].square().mean(),
    "jacrev": lambda p, x: func.jacrev(lambda row: (row @ p["a"]).tanh() @ p["b"])(x[0]).square().mean(),
    "jvp": lambda p, x: func.jvp(lambda rows: net(p, rows), (x,), (x.cos(),))[1].sin(),
    "jvp of weights": lambda p, x: func.jvp(lambda a: net(p | {"a": a}, x), (p["a"],), (p["b"],))[1].sin(),
    "hessian": lambda p, x: func.hessian(lambda row: net(p, row))(x[0]).trace().sin(),
    "recomputed": lambda p, x: checkpoint(net, p, x, use_reentrant=False),
    "reentrant": lambda p, x: checkpoint(lambda x: net(p, x), x.requires_grad_(), use_reentrant=True),
    "reentrant on weights": lambda p, x: checkpoint(
        lambda a: net(p | {"a": a}, x), p["a"], use_reentrant=True
    ),
    "selective": selective,
    "saved on cpu": saved_on_cpu,
    "write to a cast": write_to_cast,
    "inference mode": read_in_inference_mode,
    "hook": hooked,
    "custom function": lambda p, x: net(p, Scale.apply(x, p["c"])),
    "custom identity": lambda p, x: net(p | {"a": Identity.apply(p["a"])}, x),
    "materialized": lambda p, x: net(fz.materialize(p), x),
}


def check_loss(name, stage):
    def loss_of(p, step, rank):
        return LOSSES[name](p, noise(step, rank, 4, 5))

    check_function(weights(), loss_of, chain(stage, **TIGHT), tolerance=1e-5 if "cast" in name else 1e-9)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_may_use_its_weights_in_any_way(ranks, name):
    for stage in (2, 3):
        ranks(2, check_loss, name, stage)
