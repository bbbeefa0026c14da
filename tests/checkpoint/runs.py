"""Short runs to save and load, shared by the tests of this folder."""

import torch

import fzero as fz
from tests import reference


def chain(stage=None, dtype=None, optimizer="adam", *rules, **offload):
    """`stage` None leaves the sharding out."""
    parts = [getattr(fz, optimizer)(0.01), *rules]
    parts += [fz.mixed_precision(dtype)] if dtype else []
    parts += [] if stage is None else [fz.shard_optimizer(fz.zero(stage, **offload))]
    return fz.chain(*parts)


def fresh(tx, model=None, seed=0):
    """By default a model with other weights than the one that `trained` starts from."""
    return fz.init(tx, fz.from_module(model or reference.mlp(seed=9))[0], seed=seed, device="cpu")


def advance(tx, state, steps, model=None):
    apply = fz.from_module(model or reference.mlp())[1]
    step = fz.make_step(tx, lambda params, batch: reference.mse(lambda x: apply(params, x), batch))
    for number in steps:
        state, _ = step(state, reference.mine(reference.rows(number)))
    return state


def trained(tx, model=None, steps=2):
    model = model or reference.mlp()
    return advance(tx, fresh(tx, model), range(steps), model)


def views(source):
    whole = fz.aggregate(source)
    return {"weights": whole.weights(), "moments": whole.moments(), "step": whole.step}


def failure(action, *args, **kwargs):
    """The message of the FzeroError that the call must raise."""
    try:
        action(*args, **kwargs)
    except fz.FzeroError as error:
        return str(error)
    raise AssertionError(f"{action.__name__} did not raise")


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def barrier():
    if fz.world_size() > 1:
        torch.distributed.barrier()
