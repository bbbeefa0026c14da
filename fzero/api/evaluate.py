"""Runs a function of the weights without gradients, under any spec."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import optree
import torch
from torch import Tensor

from fzero.api.call import open_call
from fzero.errors import FzeroError, RankError
from fzero.grads.batch import Microbatches, arguments_to_device, split_any, to_device
from fzero.grads.loss import LossSums, read_loss
from fzero.params.context import CallContext, map_leaves, stores_in
from fzero.params.dtype_hint import dtype_hint
from fzero.state.store import Store
from fzero.state.train_state import TrainState, store_of
from fzero.transforms.recipe import Accumulate


def evaluate(fn: Callable[..., Any], state: TrainState, *args: Any, gather_once: bool = False) -> Any:
    """Returns this rank's `fn(params, *args)`, run without gradients and with modules in eval mode.

    If parameters are sharded, all ranks call it, but each `fn` may do any amount of work. `gather_once` holds
    the whole model on each rank for the call, so that a decode needs no collectives. A `TrainState` among
    `args` arrives as its params.

    >>> state = fz.init(fz.shard_optimizer(fz.zero(3)), {"w": torch.tensor([1.0, 2.0])})
    >>> fz.evaluate(lambda params, x: params["w"] @ x, state, torch.ones(2))
    tensor(3.)
    """
    if not callable(fn):
        raise FzeroError(
            f"evaluate takes a function first and the state second, not a {type(fn).__name__} first"
        )
    store = store_of(state)
    return _evaluate(fn, store, to_device(args, store.device, store.plan.precision.batch_dtype), gather_once)


def _evaluate(fn: Callable[..., Any], store: Store, args: tuple[Any, ...], gather_once: bool) -> Any:
    stores = [store, *stores_in(args)]
    lazy = any(unit.lazy for each in stores for unit in each.plan.units)
    if lazy or any(unit.divided for each in stores if each.stale for unit in each.plan.trained):
        gather_once = bool(open_call(store.topology.control, "evaluate", stores, bool(gather_once)))
    for each in stores:
        if each.stale:  # nothing of it is divided, so this rank needs no other
            each.cast_weights(each.plan.trained)
            each.stale = False
    with torch.no_grad(), CallContext("evaluate", [store], args, training=False) as context:

        def copy_out(leaf: Any) -> Any:
            lent = isinstance(leaf, Tensor) and any(view.owns(leaf) for view in context.views)
            return leaf.clone() if lent else leaf

        if gather_once:
            for view in context.views:
                view.gatherer.hold_all()
        round = context.round(store.topology.eval_rounds, str(gather_once), repeats=True)
        with round if lazy else nullcontext(), context.autocast(), dtype_hint(store.plan):
            result = fn(context.views[0].params(), *context.args())
            context.check()
            result = map_leaves(copy_out, result)
    return result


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
    store = store_of(state)
    precision, k, sums = store.plan.precision, store.plan.recipe.get(Accumulate).k, LossSums(store.device)

    def run(params: Any, *args: Any) -> None:
        if isinstance(batches, Mapping | Tensor):
            raise FzeroError("mean_loss takes a loader or a list of batches; put one batch in a list")
        for batch in batches:
            for part in split_any(batch, k) if isinstance(batch, Microbatches) else [batch]:
                part = to_device(part, store.device, precision.batch_dtype)
                own = optree.tree_map(lambda leaf: leaf, params)  # new containers, as in a step
                sums.add(read_loss(loss_fn(own, part, *args), store.device))

    error = None
    try:
        _evaluate(run, store, arguments_to_device(args, store.device), False)
    except RankError:  # all ranks have it
        raise
    except Exception as raised:
        error = raised
    if not store.topology.control.vote("mean_loss", error=error, aux=sums.digest)["aux"].agreed:
        sums.agree_on_aux(store.topology.control)
    store.topology.data.all_reduce(totals := sums.vector)()
    return sums.means(totals, store.plan.report_dtype)
