"""Runs a function of the weights without gradients, under any spec."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import reduce
from typing import Any

import optree
import torch

from fzero.errors import FzeroError
from fzero.executor.batch import place
from fzero.executor.call import lending, meet, stores_in
from fzero.executor.state import TrainState, store_of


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
    stores, precision = [store, *stores_in(args)], store.plan.precision
    lazy = any(unit.lazy for each in stores for unit in each.plan.units)
    stale = [each for each in stores if each.stale]
    if lazy or any(len(unit.owned) < unit.numel for each in stale for unit in each.plan.trained):
        gather_once = bool(meet(store.team, "evaluate", stores, bool(gather_once)))
    for each in (each for each in stores if each.stale):
        each.cast_weights()
        each.stale = False
    args = place(args, store.device, precision.dtype if precision.cast_batch else None)
    with torch.no_grad(), lending("evaluate", stores[:1], args, training=False) as lent:
        for loan in lent.loans if gather_once else ():
            loan.gatherer.hold_all()
        with (
            lent.round(store.site.passes, str(gather_once), repeats=True) if lazy else nullcontext(),
            lent.autocast(),
        ):
            result = fn(lent.loans[0].params(), *lent.args())
            lent.check()
            leaves, treespec = optree.tree_flatten(result, lambda node: isinstance(node, TrainState))
            copies = [reduce(lambda value, loan: loan.copy_out(value), lent.loans, leaf) for leaf in leaves]
    return (
        result
        if all(new is old for new, old in zip(copies, leaves, strict=True))
        else treespec.unflatten(copies)
    )
