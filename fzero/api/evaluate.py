"""Runs a function of the weights without gradients, under any spec."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fzero._torch import untraced
from fzero.api.call import control_of, open_call
from fzero.comm.calls import Call, collective
from fzero.errors import FzeroError
from fzero.grads.batch import Microbatches, arguments_to_device, split_any, to_device
from fzero.grads.containers import map_tensors
from fzero.grads.loss import LossSums, read_loss
from fzero.grads.partners import align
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
    plan, numbers = store.plan, itertools.count()
    sums = LossSums(store.device, repeats=plan.data_grid.block > 0)
    key = (store.history.seed, store.history.calls, plan.data_grid.replica, "eval")

    def run(microbatches: Iterable[Any], filler: bool, params: Any, *args: Any) -> None:
        context = current_context()
        assert context is not None
        meetings = context.meetings()
        meetings.microbatch, meetings.filler = -1, filler
        for part in microbatches:
            meetings.microbatch += 1
            part = to_device(part, store.device, plan.precision.batch_dtype)
            own = context.views[0].params()  # new containers, as in a step
            with seeded(store.device, (*key, next(numbers))):  # not the loader: its draws are its own
                loss = read_loss(loss_fn(own, part, *args), store.device)
            if not filler:
                sums.add(loss)

    args = arguments_to_device(args, store.device)
    open_call(control, [store, *stores_in(args)], nests=not _needs_all_ranks(state, args))
    for microbatches, filler in _rounds(store, _microbatches(batches, plan.recipe.get(Accumulate).k)):
        _evaluate(partial(run, microbatches, filler), store, args, gather_once=False, in_round=True)
    if not control.vote(aux=sums.digest)["aux"].agreed:
        sums.agree_on_aux(control)
    store.topology.world.all_reduce(totals := sums.vector)()
    return sums.results(totals, sums.merged(store.topology.world, control), store.plan.report_dtype)


def _microbatches(batches: Iterable[Any], k: int) -> Iterator[Any]:
    if isinstance(batches, Mapping | Tensor):
        raise FzeroError("mean_loss takes a loader or a list of batches; put one batch in a list")
    for batch in batches:
        yield from split_any(batch, k) if isinstance(batch, Microbatches) else [batch]


def _rounds(store: Store, microbatches: Iterator[Any]) -> Iterator[tuple[Iterable[Any], bool]]:
    """The microbatches of each round, and whether they are fillers. Under a split, ranks go one by one."""
    if not store.plan.split_axes:
        yield microbatches, False
        return
    while True:
        with store.topology.control.together():
            own = list(itertools.islice(microbatches, 1))
        aligned = align(store.topology, own, read_devices=True)
        if not aligned.most:
            return
        yield aligned.microbatches, not own
