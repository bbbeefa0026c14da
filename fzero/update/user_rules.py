"""Calls the rules that users write: brings each the tensors that it sees, and checks what it returns."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.lowering.rule_state import RuleCall, flatten_state
from fzero.lowering.rules import BoundRule
from fzero.state.redistribute import SHARES, Distribution, redistribute
from fzero.state.store import Store
from fzero.state.tensors import LogicalTensor
from fzero.storage.device import seeded, seeded_torch, upload
from fzero.transforms.rules import Tensors, UserRule

Writes = dict[LogicalTensor, Tensor]  # new flat shares


def read_masters(store: Store, paths: Iterable[str]) -> Tensors:
    """Copies of this rank's flat shares, on the device and in the dtype that rules compute in."""
    dtypes = {path: store.plan.locations[path].unit.policy.work_dtype for path in paths}
    with store.disk_errors():
        return {p: store.tensors[p, "param"].share().to(store.device, dtypes[p], copy=True) for p in dtypes}


def initialize_rules(store: Store) -> None:
    for bound in store.plan.rule_calls:
        rule, calls, seen = _describe(store, bound)
        params = _move(store, read_masters(store, bound.paths), SHARES, seen)
        with store.topology.control.together(), seeded(store.device, (store.history.seed, rule.label)):
            for call in calls:
                state = rule.init({path: params[path] for path in call.paths})
                for tensor, value in _state_writes(store, rule, call, state).items():
                    tensor.write(tensor.start, value)


def run_user_rule(store: Store, bound: BoundRule, updates: Tensors, writes: Writes) -> Tensors:
    """The rule's new updates, as flat shares like `updates`. Its new state is added to `writes`."""
    (rule, calls, seen), history = _describe(store, bound), store.history
    updates = _move(store, {path: updates[path] for path in bound.paths}, SHARES, seen)
    params = _move(store, read_masters(store, bound.paths), SHARES, seen)
    with store.topology.control.together():
        for call in calls:
            # Replicas must draw the same noise, and the shards of one leaf must not.
            start = 0 if seen.whole else store.tensors[call.paths[0], "param"].start
            with seeded_torch(store.device, (history.seed, history.calls, rule.label, call.paths[0], start)):
                updates |= _call(store, rule, call, updates, params, writes)
    return _move(store, updates, seen, SHARES)


def _describe(store: Store, bound: BoundRule) -> tuple[UserRule, list[RuleCall], Distribution]:
    """The rule, the calls of it that this rank makes, and how it sees tensors."""
    assert isinstance(bound.rule, UserRule)
    calls = store.plan.rule_calls[bound]
    owners = {call.paths[0]: call.owner for call in calls if call.owner is not None}
    return bound.rule, [call for call in calls if call.mine], Distribution(bound.rule.sees != "shard", owners)


def _move(store: Store, values: Tensors, source: Distribution, target: Distribution) -> Tensors:
    keyed = {store.tensors[path, "param"]: value for path, value in values.items()}
    return {tensor.path: x for tensor, x in redistribute(store.topology, keyed, source, target).items()}


def _call(
    store: Store, rule: UserRule, call: RuleCall, updates: Tensors, params: Tensors, writes: Writes
) -> Tensors:
    shares = {f: store.tensors[f.path, f.slot].share().to(store.device, copy=True) for f in call.fields}
    state = call.treespec.unflatten([x if f.flat else x.view(f.shape) for f, x in shares.items()])
    given = {path: updates[path] for path in call.paths}
    result = rule.update(dict(given), state, {path: params[path] for path in call.paths})
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
        raise FzeroError(
            f"the rule {rule.label!r} must return (updates, state), with the updates in a dict by path"
        )
    made, state = result
    for path, old in given.items():
        if not isinstance(new := made.get(path), Tensor) or new.shape != old.shape:
            found = f"shape {tuple(new.shape)}" if isinstance(new, Tensor) else repr(new)
            raise FzeroError(
                f"the rule {rule.label!r} gave {found} for {path!r}, not a tensor of shape {tuple(old.shape)}"
            )
    writes |= _state_writes(store, rule, call, state)
    return {path: made[path].detach().to(old).contiguous() for path, old in given.items()}


def _state_writes(store: Store, rule: UserRule, call: RuleCall, state: object) -> Writes:
    tensors, treespec = flatten_state(rule, state)
    if tensors.keys() != {f.key for f in call.fields}:
        raise FzeroError(
            f"the rule {rule.label!r} changed the structure of its state from {call.treespec} to {treespec}"
        )
    writes = {}
    for f in call.fields:
        value, shape = tensors[f.key], (len(f.span),) if f.flat else f.shape
        if value.shape != shape or not torch.can_cast(value.dtype, f.dtype):
            raise FzeroError(
                f"the state {f.slot!r} of {f.path!r} must stay {f.dtype} of shape {shape}, "
                f"but became {value.dtype} of shape {tuple(value.shape)}"
            )
        writes[store.tensors[f.path, f.slot]] = upload(value.detach(), store.device, f.dtype).reshape(-1)
    return writes
