"""Runs a function of the weights without gradients, under any spec."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero._torch import untraced
from fzero.api.call import control_of, open_call
from fzero.comm.calls import Call, collective
from fzero.errors import FzeroError
from fzero.grads.batch import Microbatches, arguments_to_device, split_any, to_device
from fzero.grads.containers import map_tensors
from fzero.grads.loss import loss_sums, read_loss
from fzero.grads.numbering import Numbering, check_fixed, isolated
from fzero.grads.partners import align
from fzero.lowering.plan import Plan
from fzero.params.context import CallContext, current_context, states_in, stores_in
from fzero.params.dtype_hint import dtype_hint
from fzero.state.store import Store
from fzero.state.train_state import TrainState, store_of, topology_of
from fzero.storage.device import seeded
from fzero.transforms.recipe import Accumulate


@untraced  # a compiled loss may call it, and `mean_loss` too
@collective("evaluate")
def evaluate(fn: Callable[..., Any], state: TrainState, *args: Any, gather_once: bool = False) -> Any:
    """Returns this rank's `fn(params, *args)`, run without gradients and with modules in eval mode.

    If parameters are sharded or split, all ranks call it. Each `fn` may do any amount of work. `gather_once`
    holds the whole model on each rank for the call, so that a decode needs no collectives. A `TrainState`
    among `args` arrives as its params.

    >>> state = fz.init(fz.shard_optimizer(fz.zero(3)), {"w": torch.tensor([1.0, 2.0])})
    >>> fz.evaluate(lambda params, x: params["w"] @ x, state, torch.ones(2))
    tensor(3.)
    """
    return _open_and_evaluate(fn, state, args, gather_once=gather_once, nests=False)


@untraced
@collective("evaluate")
def evaluate_anywhere(fn: Callable[..., Any], state: TrainState, *, gather_once: bool = False) -> Any:
    """Like `evaluate`, but also inside a loss, if all ranks call it there in the same microbatch.

    It walks an agenda of its own, so a long decode does not end up on the list of every later step.
    """
    return _open_and_evaluate(fn, state, (), gather_once=gather_once, nests=True)


def _open_and_evaluate(
    fn: Callable[..., Any], state: TrainState, args: tuple[Any, ...], *, gather_once: bool, nests: bool
) -> Any:
    control, call = control_of([state]), Call.current()
    if not _needs_all_ranks(state, args):
        # Only a collective in `fn` would wait for this rank, so it must not pass for a sharded evaluate.
        call.name = "a collective in evaluate"
    if not callable(fn):
        raise FzeroError(
            f"evaluate takes a function first and the state second, not a {type(fn).__name__} first"
        )
    store = store_of(state)
    args = to_device(args, store.device, store.plan.precision.batch_dtype)
    if call.name == "evaluate":
        gather_once = bool(open_call(control, [store, *stores_in(args)], bool(gather_once), nests=nests))
    return _evaluate(fn, store, args, gather_once=gather_once, in_round=call.name == "evaluate")


def _needs_all_ranks(*trees: Any) -> bool:
    """Whether a state among them has sharded or split weights, or new masters that must be gathered."""
    for state in states_in(trees):
        plan = topology_of(state).plan
        if plan.split_axes or any(unit.lazy for unit in plan.units):
            return True
        if any(unit.divided for unit in plan.trained) and store_of(state).stale:
            return True
    return False


def _evaluate(
    fn: Callable[..., Any], store: Store, args: tuple[Any, ...], *, gather_once: bool, in_round: bool
) -> Any:
    for each in [store, *stores_in(args)]:
        if each.stale:  # nothing of it is divided, so this rank needs no other
            each.cast_weights(each.plan.trained)
            each.stale = False
    with torch.no_grad(), CallContext([store], args, training=False) as context:

        def copy_out(tensor: Tensor) -> Tensor:
            return tensor.clone() if any(view.owns(tensor) for view in context.views) else tensor

        if gather_once:
            for view in context.views:
                view.gatherer.hold_all()
        with ExitStack() as stack:
            if in_round:
                rounds = store.topology.eval_rounds if context.lazy else {}
                stack.enter_context(context.round(rounds, str(gather_once), repeats=True)).microbatch = 0
            with context.autocast(), dtype_hint(store.plan):
                result = fn(context.views[0].params(), *context.args())
            context.check()
            result = map_tensors(copy_out, result)
    return result


@untraced
@collective("mean_loss")
def mean_loss(
    loss_fn: Callable[..., Any], state: TrainState, batches: Iterable[Any], *args: Any
) -> tuple[Tensor, Any]:
    """The loss and `aux` over all ranks' `batches`, weighted as in a step, but in eval mode.

    All ranks call it, each with any number of batches. The result is the same on all.

    >>> state = fz.init(fz.sgd(0.1), {"w": torch.ones(())})
    >>> batches = [torch.ones(3), torch.zeros(1)]
    >>> fz.mean_loss(lambda params, x: fz.Loss((params["w"] * x).sum(), len(x)), state, batches)
    (tensor(0.7500), None)
    """
    control, store = control_of([state]), store_of(state)
    plan, sums = store.plan, loss_sums(store)
    key = (
        store.history.seed,
        store.history.calls,
        0 if plan.reproducible else plan.data_grid.replica,
        "eval",
    )

    def run(work: _Round, params: Any, *args: Any) -> None:
        context = current_context()
        assert context is not None
        meetings = context.meetings()
        meetings.microbatch, meetings.filler = -1, work.filler
        for number, part in work.numbered:
            meetings.microbatch += 1
            part = to_device(part, store.device, plan.precision.batch_dtype)
            own = context.views[0].params()  # new containers, as in a step
            with (
                isolated(context, part) as part,
                seeded(store.device, (*key, number)),  # not the loader: its draws are its own
            ):
                loss = read_loss(loss_fn(own, part, *args), store.device)
            if not work.filler:
                sums.add(loss, number)

    args = arguments_to_device(args, store.device)
    open_call(control, [store, *stores_in(args)], nests=not _needs_all_ranks(state, args))
    for work in _rounds(store, batches):
        _evaluate(partial(run, work), store, args, gather_once=False, in_round=True)
    if not control.vote(aux=sums.digest)["aux"].agreed:
        sums.agree_on_aux(control)
    return sums.results(sums.over_ranks(store.topology.world, control), plan.report_dtype)


class _Round(NamedTuple):
    numbered: Iterable[tuple[int, Any]]  # microbatches
    filler: bool = False


def _rounds(store: Store, batches: Iterable[Any]) -> Iterator[_Round]:
    """One round holds all microbatches, unless the ranks must agree on each batch or microbatch."""
    plan, control, split = store.plan, store.topology.control, _split(store.plan, batches)
    microbatches, done = itertools.chain.from_iterable(split), 0
    if not (plan.split_axes or plan.reproducible):
        yield _Round(enumerate(microbatches))
        return
    while True:
        with control.together():
            own = next(split, None) if plan.reproducible else list(itertools.islice(microbatches, 1)) or None
        if not control.vote(more=own is not None)["more"].high:
            return
        aligned = align(store.topology, own or [], read_devices=True)
        numbering = Numbering(aligned.counts, control.rank)
        numbers = [done + number for number in numbering.own] if plan.reproducible else [done]
        yield _Round(zip(numbers, aligned.microbatches, strict=False), filler=not own)
        done += numbering.total


def _split(plan: Plan, batches: Iterable[Any]) -> Iterator[list[Any]]:
    if isinstance(batches, Mapping | Tensor):
        raise FzeroError("mean_loss takes a loader or a list of batches; put one batch in a list")
    for batch in batches:
        if plan.reproducible:
            check_fixed(batch)
        yield split_any(batch, plan.recipe.get(Accumulate).k) if isinstance(batch, Microbatches) else [batch]
