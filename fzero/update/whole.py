"""Calls the rules that see whole tensors: brings each its tensors, and takes the result apart again."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from fzero.lowering.rule_state import StateForm, whole_tile
from fzero.lowering.rules import BoundRule
from fzero.state.redistribute import SHARES, Distribution, redistribute
from fzero.state.store import Store
from fzero.storage.device import seeded, seeded_torch
from fzero.transforms.functions import Tensors
from fzero.transforms.hyperparams import Clock
from fzero.transforms.tile import Tile
from fzero.update.guard import private
from fzero.update.results import NewState, check_pair, check_state, check_updates


def initial_whole_state(store: Store, bound: BoundRule, clock: Clock) -> Iterator[NewState]:
    """All ranks call it. Nothing that follows its first result communicates."""
    params = _move(store, _masters(store, bound.paths), SHARES, _seen(store, bound))
    return _initial_states(store, bound, params, clock)


def _initial_states(store: Store, bound: BoundRule, params: Tensors, clock: Clock) -> Iterator[NewState]:
    for paths, form, tile in _calls(store, bound, params, clock):
        with seeded(store.device, (store.history.seed, bound.rule.name, paths[0])):
            state = bound.rule.init(tile)
        yield check_state(bound.rule, form, state, store.device)


def run_whole(store: Store, bound: BoundRule, clock: Clock, shares: Tensors) -> tuple[Tensors, NewState]:
    """The rule's new updates, as flat shares like the old ones, and its new state. All ranks call it."""
    rule, history, seen = bound.rule, store.history, _seen(store, bound)
    new_state: NewState = {}
    updates = _move(store, shares, SHARES, seen)
    params = _move(store, _masters(store, bound.paths), SHARES, seen)
    with store.topology.control.together():
        for paths, form, tile in _calls(store, bound, params, clock):
            held = [store.tensors[field.path, field.slot] for field in form.fields]
            state = form.treespec.unflatten(
                [x.share().to(store.device, copy=True).view(x.shape) for x in held]
            )
            given = {path: updates[path] for path in paths}
            # Replicas must draw the same noise.
            with seeded_torch(store.device, (history.seed, history.calls, rule.name, paths[0], 0)):
                result = rule.update(dict(given) if rule.scope == "tree" else given[paths[0]], state, tile)
            made, kept = check_pair(rule, result)
            by_path = made if isinstance(made, Mapping) and rule.scope == "tree" else {paths[0]: made}
            updates |= {path: check_updates(rule, path, by_path.get(path), given[path]) for path in paths}
            new_state |= check_state(rule, form, kept, store.device)
    return _move(store, updates, seen, SHARES), new_state


def _calls(
    store: Store, bound: BoundRule, params: Tensors, clock: Clock
) -> Iterator[tuple[tuple[str, ...], StateForm, Tile]]:
    """Those that this rank makes."""
    plan, owners = store.plan, store.plan.owners.get(bound, {})
    for paths in [bound.paths] if bound.rule.scope == "tree" else [(path,) for path in bound.paths]:
        if owners.get(paths[0]) in (None, plan.grid(plan.locations[paths[0]].unit).holder):
            leaves = [plan.locations[path].segment.leaf for path in paths]
            tile = whole_tile(bound.rule, leaves, params, clock, store.birth(bound, paths[0]))
            yield paths, plan.rule_forms[bound][paths[0]], private(tile, tile.params)


def _seen(store: Store, bound: BoundRule) -> Distribution:
    return Distribution(whole=True, owners=store.plan.owners.get(bound, {}))


def _masters(store: Store, paths: Iterable[str]) -> Tensors:
    """This rank's flat shares, in the dtype that rules compute in. Making them whole copies them."""
    dtypes = {path: store.plan.locations[path].unit.policy.work_dtype for path in paths}
    with store.disk_errors():
        return {path: store.tensors[path, "param"].share().to(store.device, dtypes[path]) for path in dtypes}


def _move(store: Store, values: Tensors, source: Distribution, target: Distribution) -> dict[str, Tensor]:
    keyed = {store.tensors[path, "param"]: value for path, value in values.items()}
    moved = {tensor.path: x for tensor, x in redistribute(store.topology, keyed, source, target).items()}
    # Math libraries may round differently at another alignment.
    return (
        {path: x.clone() for path, x in moved.items()} if store.plan.reproducible and target.whole else moved
    )
