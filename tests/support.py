"""Compares training in which each rank does its own work with one process that does the work of all."""

import contextlib
import gc

import torch

import fzero as fz
from tests import reference as ref

# One leaf to a unit, none replicated and none kept: the most gathers, and the most reuse of their memory.
TIGHT = {"bucket_size": 1, "replicate_below": 0, "resident_bytes": 0}


def chain(stage, *rules, **sharding):
    return fz.chain(*(rules or [fz.sgd(0.1, momentum=0.9)]), fz.shard_optimizer(fz.zero(stage), **sharding))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def noise(step, rank, *shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(100 * step + rank), dtype=dtype)


def mean_over_ranks(loss_of):
    world = fz.world_size()
    return lambda model, step: sum(loss_of(model, step, rank) for rank in range(world)) / world


def check_module(model, loss_of, tx=None, *, twin=None, steps=3, tolerance=1e-9, **options):
    """`loss_of(forward, step, rank)` is one rank's loss. The reference trains `twin`, or else `model`."""
    tx = tx or chain(3, **TIGHT)
    params, apply = fz.from_module(model, **options)
    step = fz.make_step(tx, lambda p, n: loss_of(lambda *a, **k: apply(p, *a, **k), n, fz.rank()))
    state, history = fz.init(tx, params, device="cpu"), []
    for number in range(steps):
        state, metrics = step(state, number)
        history.append((metrics.loss.item(), metrics.grad_norm.item()))
    assert all(weight.grad is None for weight in model.parameters())
    trained, expected = ref.train_reference(twin or model, sgd, mean_over_ranks(loss_of), range(steps))
    ref.assert_same_history(history, expected, tolerance)
    whole = {name.replace("_orig_mod.", ""): value for name, value in fz.full_params(state).items()}
    for name, weight in trained.named_parameters():
        torch.testing.assert_close(whole[name], weight.detach(), rtol=tolerance, atol=tolerance)
    return state, apply, trained


def check_function(params, loss_of, tx=None, *, steps=3, tolerance=1e-9):
    """`loss_of(params, step, rank)` is one rank's loss, for a flat dict of tensors."""
    tx = tx or chain(3, **TIGHT)
    state, step = fz.init(tx, params, device="cpu"), fz.make_step(tx, lambda p, n: loss_of(p, n, fz.rank()))
    for number in range(steps):
        state, _ = step(state, number)
    mean = mean_over_ranks(loss_of)
    trained, _ = ref.train_reference(
        torch.nn.ParameterDict(params), sgd, lambda p, n: mean(dict(p.items()), n), range(steps)
    )
    expected = {name: weight.detach() for name, weight in trained.items()}
    torch.testing.assert_close(fz.full_params(state), expected, rtol=tolerance, atol=tolerance)
    return state


@contextlib.contextmanager
def without_collector():
    """So that memory which only a reference cycle holds shows."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def peak_allocated(run, ignore=()):
    """The most bytes that torch's allocator held for `run`, whoever asked for them, and its result."""
    with (
        without_collector(),
        torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile,
    ):
        result = run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    sizes = [size for size in sizes if abs(size) not in ignore]
    return int(torch.tensor(sizes).cumsum(0).max()), result
