"""A small residual network and its data, in float64."""

import optree
import torch

import fzero as fz

LAYERS = 3


def make_params(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return (0.5 * torch.randn(shape, generator=generator, dtype=torch.float64)).to(dtype)

    return {"layers": [{"w": draw(3, 3), "b": draw(3)} for _ in range(LAYERS)], "head": draw(3)}


def make_rows(count):
    # With this seed the two largest eigenvalues of each layer lie well apart, so power iteration is quick.
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(6), dtype=torch.float64)


def loss_fn(params, rows, gates=(1,) * LAYERS):
    x = rows[:, :3].to(params["head"].dtype)
    for layer, gate in zip(params["layers"], gates, strict=True):
        if gate:
            x = x + gate * torch.tanh(x @ layer["w"] + layer["b"])
    return fz.Loss((x @ params["head"] - rows[:, 3]).square().sum(), len(rows))


def sharded(stage, **offload):
    """Every leaf in a bucket of its own, and none kept whole, so that stage 3 gathers layer by layer."""
    return fz.shard_optimizer(fz.zero(stage, **offload), bucket_size=1, replicate_below=0)


def sgd_step(params, lr, mean_loss):
    grads = torch.func.grad(mean_loss)(params)
    return optree.tree_map(lambda param, grad: param - lr * grad, params, grads)
