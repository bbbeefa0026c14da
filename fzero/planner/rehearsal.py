"""Lowers a chain as `init` does, and watches the executor take two steps with it."""

import numbers
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from fzero._torch import fused_meta_attention, without_code_generation
from fzero.api.evaluate import evaluate
from fzero.api.step import make_step
from fzero.errors import FzeroError, check_count
from fzero.grads.batch import Microbatches, split
from fzero.layout.tree import describe
from fzero.lowering.plan import Plan
from fzero.planner.clock import COMPUTE, STALLS, Clock
from fzero.planner.costs import Costs
from fzero.planner.forecast import Bytes, Collective, Forecast, Kernel
from fzero.planner.meter import META, Meter
from fzero.planner.models import Workload, layer_by_layer, read_model
from fzero.planner.rates import Rates, read_rates
from fzero.planner.stand_ins import DryControl, DryKernels, Notes, dry_slabs
from fzero.planner.timing import Timing
from fzero.state.store import History, Store
from fzero.state.topology import Topology
from fzero.state.train_state import TrainState
from fzero.storage.pool import Pool
from fzero.transforms.recipe import Accumulate, Chain, Transform, recipe_of
from fzero.transforms.sharding import Sharding
from fzero_kernels.ops import stand_in

# The first microbatch and the last are special, and all those between them are alike.
_MICROBATCHES = 3


class Rehearsal(NamedTuple):
    forecast: Forecast
    activation_bytes: int  # what a forward leaves on the device for its backward


def plan(
    tx: Transform,
    params: Any,
    *,
    world_size: int,
    device: torch.device | str = "cuda",
    rank: int = 0,
    loss_fn: Callable[[Any, Any], Any] | None = None,
    batch: Any = None,
    tokens: int | None = None,
    sequence_length: int | None = None,
    recompute: bool = False,
    rates: str | Mapping[str, str | float] | None = None,
) -> Forecast:
    """One rank's memory, collectives and kernels. It needs no GPU, no other ranks and no room for the model.

    Args:
        tx: the chain, as for `init`.
        params: a pytree, on any device; a parameter count; or the path of a Hugging Face config.
        world_size: the number of ranks.
        device: "cuda" or "cpu", which differ in their buffers.
        rank: whose figures to give. Ranks differ only under rules that see whole leaves.
        loss_fn: runs on meta tensors, with `batch`, so that the figures include activations and its own
            order of gathers. By default each weight is used once, in the order of the tree.
        batch: one rank's, for one step.
        tokens: one rank's, for one step. The model of a count or a config runs on that many, in place of a
            `loss_fn`. With a `loss_fn`, they only give the tokens a second. A shared batch counts once.
        sequence_length: of those tokens; by default 4,096, or less if the model or a microbatch is shorter.
        recompute: whether that model runs each layer again in backward, rather than keep its activations.
        rates: how fast the hardware is, for a simulated `timing`: "a100", "h100" or "h200", or a dict such as
            `{"preset": "h100", "network": 25e9}`. It needs `tokens` or a `loss_fn`.

    >>> tx = fz.chain(fz.adam(1e-3), fz.shard_optimizer(fz.zero(3)))
    >>> forecast = fz.plan(tx, 1e8, world_size=8)
    >>> round(forecast.state_bytes / 1e6), forecast.fits(1e9)
    (200, True)
    >>> timing = fz.plan(tx, 1e8, world_size=8, tokens=4096, rates="h100").timing
    >>> timing.stall_seconds < timing.compute_seconds
    True
    """
    world_size, rank = check_count("plan", "world_size", world_size), check_count("plan", "rank", rank, low=0)
    if rank >= world_size:
        raise FzeroError(f"plan: rank must be below the world size of {world_size}, not {rank}")
    if (kind := str(device).partition(":")[0]) not in ("cuda", "cpu"):
        raise FzeroError(f"plan: device must be 'cuda' or 'cpu', not {device!r}")
    if loss_fn is None and batch is not None:
        raise FzeroError("plan: a batch needs the loss_fn that takes it; pass both, or neither")
    if rates is not None and kind != "cuda":
        raise FzeroError(
            "plan: the clock follows the rules of GPUs and NCCL; use device='cuda', or drop rates"
        )
    if loss_fn is not None and sequence_length is not None:
        raise FzeroError("plan: with a loss_fn, the batch has its own sequence_length; drop that argument")
    if loss_fn is not None and recompute:
        raise FzeroError("plan: a loss_fn recomputes what its own code says; drop recompute")
    tokens = None if tokens is None else check_count("plan", "tokens", tokens)
    recipe, speeds = recipe_of(tx), None if rates is None else read_rates(rates)
    if isinstance(params, numbers.Real | str | os.PathLike):
        if tokens and loss_fn is None:
            if recipe.get(Sharding).spec.split:
                raise FzeroError(
                    "plan: the model of a count or a config does not run on the blocks of a split; give the "
                    "params with a loss_fn and a batch, or run `fzero plan --meshes`"
                )
            work = Workload(tokens, sequence_length, recipe.get(Accumulate).k, recompute)
            params, loss_fn, batch = read_model(cast(Any, params), work)
        else:
            params = read_model(cast(Any, params), None).params
    if loss_fn is None and (recompute or (rates, tokens, sequence_length) != (None, None, None)):
        raise FzeroError(
            "plan: rates, tokens, sequence_length and recompute need a model that runs; give a loss_fn and a "
            "batch, or give tokens with a count or a config"
        )
    lowered = Plan(recipe, describe(params)[0], rank, world_size, kind)
    return rehearse(lowered, loss_fn, batch, speeds, tokens).forecast


def rehearse(lowered: Plan, loss_fn: Any, batch: Any, speeds: Rates | None, tokens: int | None) -> Rehearsal:
    costs = Costs(speeds, lowered.precision.autocast) if speeds else None
    notes = Notes(Meter(costs.operation if costs else None), costs)
    with _dry(notes):
        activation_bytes = _take_steps(lowered, DryControl(lowered, notes), notes, loss_fn, batch)
    timing = _timing(costs.clock, tokens and tokens * lowered.data_grid.replicas) if costs else None
    return Rehearsal(replace(_forecast(lowered, notes), timing=timing), activation_bytes)


@contextmanager
def _dry(notes: Notes) -> Iterator[None]:
    """Stands in for what meta tensors lack: fused kernels, and a compiler's generated code."""
    token = stand_in.set(DryKernels(notes))
    try:
        with without_code_generation(), fused_meta_attention():
            yield
    except NotImplementedError as error:
        reason = str(error).partition("\n")[0]
        raise FzeroError(
            f"plan: the loss or a rule cannot run on meta tensors ({reason}); plan without it"
        ) from error
    finally:
        stand_in.reset(token)


def _take_steps(plan: Plan, control: DryControl, notes: Notes, loss_fn: Any, batch: Any) -> int:
    """Leaves in `notes` the peak of two steps, and the rest of the second: the first cannot prefetch.

    Returns the bytes of a microbatch's activations.
    """
    k, precision = plan.recipe.get(Accumulate).k, plan.precision
    parts = split(batch, k) if loss_fn and plan.trained else [batch] * k
    loss_fn = loss_fn or layer_by_layer(plan.tree, precision.dtype if precision.autocast else None)
    if precision.autocast:  # which the meta device lacks
        plan = copy(plan)
        plan.precision = replace(precision, dtype=None, autocast=False)
    clock = notes.costs.clock if notes.costs else Clock()
    tallies: list[Counter[Any]] = [notes.events, clock.totals]
    marks: list[list[Counter[Any]]] = []  # the tallies at the start of each microbatch
    activations = [0]

    def marking(params: Any, microbatch: Any) -> Any:
        marks.append([tally.copy() for tally in tallies])
        loss = loss_fn(params, microbatch)
        activations.append(notes.meter.computed)
        return loss

    store = Store(Topology(plan, control, META), History(), dry_slabs(plan, notes))
    store.gather_pool.keeps = store.grad_pool.keeps = Pool(torch.device(plan.device_type)).keeps
    state, step = (
        TrainState(store),
        make_step(Chain((*plan.recipe.settings.values(), *plan.recipe.rules)), marking),
    )
    with notes.meter:
        for _ in range(2):
            # The clock runs on, so what the first step left under way holds up the second.
            for record in (notes.events, clock.totals, clock.spans):
                record.clear()
            if plan.trained:
                state, _ = step(state, Microbatches(parts[:_MICROBATCHES]))
            else:
                evaluate(loss_fn, state, batch)
    if plan.trained and (skipped := len(parts) - _MICROBATCHES) > 0:
        for tally, before, after in zip(tallies, *marks[-2:], strict=True):
            tally.update({key: amount * skipped for key, amount in (after - before).items()})
    return max(activations)


def _timing(clock: Clock, tokens: int | None) -> Timing:
    def seconds(lane: str) -> dict[str, float]:
        return {kind: each for (where, kind), each in clock.totals.most_common() if where == lane}

    return Timing(seconds(COMPUTE), seconds(STALLS), tokens, tuple(clock.spans))


def state_of(plan: Plan) -> dict[str, Counter[str]]:
    """The bytes of "params", "grads" and "optimizer", by tier."""
    state: dict[str, Counter[str]] = {"params": Counter(), "grads": Counter(), "optimizer": Counter()}
    for key, spec in plan.slabs.items():
        part = {"weights": "params", "grad": "grads"}.get(key.kind, "optimizer")
        state[part][plan.tier(spec)] += spec.nbytes
    return state


def _forecast(plan: Plan, notes: Notes) -> Forecast:
    state, peaks, on_cpu = state_of(plan), notes.meter.peaks, plan.device_type == "cpu"
    buffers = Counter(device=peaks["both"]) if on_cpu else Counter(device=peaks["device"], host=peaks["host"])
    events = sorted(notes.events.items())
    kernels: Counter[tuple[str, str, str]] = Counter()
    for (kind, *what), count in events:
        if kind in ("kernel", "elements"):
            kernels[kind, what[0], "device" if on_cpu else what[1]] += count
    return Forecast(
        sum(leaf.numel for leaf in plan.tree.leaves if leaf.kind != "buffer"),
        plan.world_size,
        plan.device_type,
        {name: Bytes(**part) for name, part in state.items()},
        Bytes(**sum(state.values(), buffers)),
        tuple(Collective(*what, count) for (kind, *what), count in events if kind == "collective"),  # type: ignore[call-arg]
        tuple(
            Kernel(name, on, calls, kernels["elements", name, on])
            for (kind, name, on), calls in kernels.items()
            if kind == "kernel"
        ),
        notes.events["vote",],
    )
