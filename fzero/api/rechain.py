"""Moves a live state to another chain, or to another set of trained leaves."""

from dataclasses import replace
from typing import Any

import torch

from fzero.api.call import control_of, open_call
from fzero.api.init import check_alike
from fzero.comm.calls import collective
from fzero.errors import FzeroError
from fzero.layout.tree import Leaf, Tree
from fzero.lowering.plan import Plan
from fzero.lowering.rules import BoundRule
from fzero.state.redistribute import SHARES, WHOLE, redistribute
from fzero.state.store import Store
from fzero.state.tensors import LogicalTensor
from fzero.state.topology import Topology
from fzero.state.train_state import TrainState, store_of
from fzero.state.traits import check_shared_memory
from fzero.storage.device import widest_dtype
from fzero.transforms.hyperparams import check_values
from fzero.transforms.partition import as_mask, select
from fzero.transforms.protocol import Rule
from fzero.transforms.recipe import Transform, recipe_of
from fzero.update.starting import start_missing

Slot = tuple[str, str]  # a path, and the name of a slot


@collective("rechain")
def rechain(tx: Transform, state: TrainState, *, trainable: Any = None) -> TrainState:
    """A copy of `state` for `tx`, which may have other rules, precision and sharding. All ranks call it.

    Weights, buffers and counters carry over, and so does the state of each rule that both chains have. Other
    rules start from the present weights, and count their own updates from 0.

    `trainable` chooses the weights that train from now on, and freezes the rest: globs, a function of a
    leaf's path and shape, or a pytree of booleans.

    >>> state = fz.init(fz.sgd(0.1), {"head": torch.ones(2), "body": fz.Frozen(torch.ones(2))})
    >>> state = fz.rechain(fz.adam(1e-3), state, trainable="*")
    >>> list(state.opt_state)
    ['head', 'body']
    """
    control = control_of([state])
    open_call(control, [old := store_of(state)])
    with control.together():
        recipe, tree = recipe_of(tx), _with_trainable(old.plan.given_tree, trainable)
    check_alike(control, recipe, tree, {})
    with control.together():
        plan = Plan(recipe, tree, control.rank, control.size, old.device.type, widest_dtype(old.device))
        # A value that the loop has set stays, unless the new chain starts from another.
        kept = {
            key: x
            for key, x in old.history.hyperparams.items()
            if plan.hyperparams.get(key) == old.plan.hyperparams[key]
        }
        history = replace(old.history, rounds={}, hyperparams=check_values(recipe.rules, kept))
    topology = Topology(plan, control, old.device)
    with control.together():
        new = Store(topology, history)
    same_scaler = plan.precision.loss_scale == old.plan.precision.loss_scale
    new.counters = old.counters if same_scaler else new.counters._replace(step=old.counters.step)
    sources = _sources(old.plan, plan)
    with torch.no_grad():
        for key, source in sources.items():
            _copy(old, old.tensors[source], new, new.tensors[key])
    new.stale = True
    start_missing(new, {key: old.history.births.get(source, 0) for key, source in sources.items()})
    return TrainState(new, state.extra)


def _with_trainable(tree: Tree, trainable: Any) -> Tree:
    if trainable is None:
        return tree
    # The scales of a quantised weight are floats too, but `exact` ones.
    weights = [x for x in tree.leaves if x.kind != "buffer" and not x.origin.exact]
    weights = [x for x in weights if x.dtype.is_floating_point or x.dtype.is_complex]
    if not (chosen := select("rechain: trainable", as_mask("rechain: trainable", trainable), weights)):
        raise FzeroError(
            "rechain: trainable chooses no weight; for inference, pass a chain without an optimizer"
        )

    def marked(leaf: Leaf) -> Leaf:
        return (
            leaf
            if leaf.kind == "buffer"
            else replace(leaf, kind="trained" if leaf.path in chosen else "frozen")
        )

    check_shared_memory(leaves := tuple(map(marked, tree.leaves)))
    return replace(tree, leaves=leaves)


def _sources(old: Plan, new: Plan) -> dict[Slot, Slot]:
    """For each tensor of the new state that carries over, its place in the old one."""
    sources = {(path, "param"): (path, "param") for path in new.locations}
    for path in filter(old.group_of.__contains__, new.group_of):
        for bound in new.group_of[path].rules:
            before, after = (_namesakes(plan, path, bound.rule) for plan in (old, new))
            if len(before) > 1 or len(after) > 1:  # only their arguments can tell them apart
                before = [each for each in before if each.rule == bound.rule]
            if len(before) == 1:
                held = {(field.key, field.shape): field for field in old.rule_forms[before[0]][path].fields}
                for field in new.rule_forms[bound][path].fields:
                    if source := held.get((field.key, field.shape)):
                        sources[field.path, field.slot] = source.path, source.slot
    return sources


def _namesakes(plan: Plan, path: str, rule: Rule) -> list[BoundRule]:
    return [x for x in plan.group_of[path].rules if (type(x.rule), x.rule.name) == (type(rule), rule.name)]


def _copy(old: Store, source: LogicalTensor, new: Store, target: LogicalTensor) -> None:
    with old.disk_errors():
        share = source.share()
    whole = redistribute(old.topology, {source: share}, SHARES, WHOLE)[source]
    with new.disk_errors():
        target.write(target.start, target.pick(whole))
