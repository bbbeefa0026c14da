"""The train state: an immutable pytree over a store that steps update in place."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor

from fzero._torch import copy_on_write
from fzero.errors import FzeroError, check_count, check_number
from fzero.layout.named import values_by_path
from fzero.layout.nodes import register_node
from fzero.state.redistribute import as_share
from fzero.state.store import History, Store
from fzero.state.tensors import LogicalTensor
from fzero.state.topology import Topology
from fzero.transforms.hyperparams import check_values

_PARTS = ("params", "opt_state", "counters")
_REPLACEABLE = ("params", "opt_state", "hyperparams", "step", "loss_scale", "extra")
_CONSUMED = """this state was consumed by a step, which reused its memory. Use the one it returned:

    state, metrics = step(state, batch)

To keep the old state too, use fz.make_step(tx, loss_fn, donate=False). `load` and `replace` also consume a
state, if given donate=True."""


@dataclass(frozen=True)
class _Frame:
    """What a pytree holds besides its leaves. States of one layout can be mapped over together."""

    digest: int
    topology: Topology = field(compare=False, repr=False)
    history: History = field(compare=False, repr=False)
    extra: Any = field(compare=False, repr=False)


class TrainState:
    """Weights, optimizer state and counters. `init` and `load` make one; it is an optree pytree.

    `params` and `opt_state` are copies of this rank's share, by path. A leaf that is divided among ranks is
    flat, and may be empty here; one that is only split is its block. Reading a state never communicates.

    >>> state = fz.init(fz.adam(1e-3), {"w": torch.ones(2)})
    >>> state = state.replace(params={"w": torch.zeros(2)})
    >>> int(state.step), state.params, state.shapes
    (0, {'w': tensor([0., 0.])}, {'w': (2,)})
    """

    __slots__ = ("__weakref__", "_copies", "_frame", "_parts", "_store")

    def __init__(self, store: Store, extra: Any = None) -> None:
        self._frame = _Frame(store.plan.digest, store.topology, store.history, extra)
        self._store: Store | None = store
        self._parts: dict[str, Any] = {}  # the leaves that `tree_map` made, until they are packed in a store
        self._copies: dict[LogicalTensor, Tensor] = {}

    @property
    def params(self) -> dict[str, Tensor]:
        """The masters of trained leaves, the frozen leaves and the buffers."""
        return self._part("params")

    @property
    def opt_state(self) -> dict[str, dict[str, Tensor]]:
        """The state of optimizers and rules, by path and then by slot."""
        return self._part("opt_state")

    @property
    def step(self) -> Tensor:
        """The number of updates applied. It lies on the device, as skips are decided there."""
        return self._part("counters")["step"]

    @property
    def loss_scale(self) -> Tensor:
        """The scale at which the next backward runs."""
        return self._part("counters")["loss_scale"]

    @property
    def calls(self) -> int:
        """The number of steps tried, skipped ones included."""
        return self._frame.history.calls

    @property
    def hyperparams(self) -> dict[str, float]:
        """The present value of each `Hyperparam` in the chain."""
        return {**self._frame.topology.plan.hyperparams, **self._frame.history.hyperparams}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The whole shape of each leaf."""
        return {leaf.path: leaf.shape for leaf in self._frame.topology.plan.tree.leaves}

    @property
    def device(self) -> torch.device:
        """Where this rank computes."""
        return self._frame.topology.device

    @property
    def extra(self) -> Any:
        """What was saved as `extra` with the checkpoint that this run was loaded from, or None."""
        return self._frame.extra

    def as_tree(self, by_path: Mapping[str, Any] | None = None) -> Any:
        """`params`, or any dict by path such as gradients, in the structure that `init` was given.

        A leaf that the dict lacks is None. Shares stay shares: for whole tensors, pass `fz.unshard`'s result.

        >>> state = fz.init(fz.sgd(0.1), {"layer": [torch.ones(1), fz.Frozen(torch.zeros(1))]})
        >>> state.as_tree(), state.as_tree({"layer.0": "trained"})
        ({'layer': [tensor([1.]), tensor([0.])]}, {'layer': ['trained', None]})
        """
        plan = self._frame.topology.plan
        values = self.params if by_path is None else by_path
        if not isinstance(values, Mapping):
            raise FzeroError(f"as_tree takes a dict by path, not a {type(values).__name__}")
        if unknown := [path for path in values if path not in plan.locations]:
            raise FzeroError(
                f"as_tree: there is no leaf {unknown[0]!r}; the paths are like {list(plan.locations)[:3]}"
            )
        return plan.tree.build({path: values.get(path) for path in plan.locations})

    def replace(self, *, donate: bool = False, **changes: Any) -> "TrainState":
        """A copy with other `params`, `opt_state`, `hyperparams`, `step`, `loss_scale` or `extra`.

        Name only the leaves that change. Each may be this rank's share or the whole tensor.
        `params` is a dict by path, or has the structure that `init` was given.
        `donate` consumes this state and reuses its memory, unless a frozen leaf changes.
        """
        if unknown := sorted(changes.keys() - set(_REPLACEABLE)):
            raise FzeroError(f"replace takes {', '.join(_REPLACEABLE[:-1])} and extra, not {unknown}")
        counters: dict[str, float] = {}
        if "step" in changes:
            counters["step"] = check_count("replace", "step", _number(changes["step"]), low=0)
        if "loss_scale" in changes:
            scale = _number(changes["loss_scale"])
            counters["loss_scale"] = check_number("replace", "loss_scale", scale, open_low=True)
        old = store_of(self)
        hyperparams = check_values(old.plan.recipe.rules, changes.get("hyperparams", {}))
        params = values_by_path(old.plan.tree, changes.get("params", {}), "params", same_constants=True)
        shares = _shares(old, params, changes.get("opt_state", {}))
        # Other states may hold the same frozen slabs, so a write to those needs a copy.
        frozen = any(old.tensors[key].kind == "frozen" for key in shares)
        store = old if donate and not frozen else old.copy(share_frozen=not frozen)
        if donate:
            consume(self)
        _fill(store, shares, counters)
        store.history = replace(store.history, hyperparams={**store.history.hyperparams, **hyperparams})
        if "step" in counters and store.history.births:
            store.set_births({})  # so that all rules count from the new step
        return TrainState(store, changes.get("extra", self.extra))

    def __repr__(self) -> str:
        if self._store is None and not self._parts:
            return "TrainState(consumed)"
        plan = self._frame.topology.plan
        leaves = plan.tree.leaves
        return (
            f"TrainState({len(leaves)} leaves, {sum(leaf.numel for leaf in leaves):,} elements, "
            f"{self.calls} steps tried, rank {plan.rank} of {plan.world_size} on {self.device})"
        )

    def __deepcopy__(self, memo: object = None) -> "TrainState":
        return self.replace()

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise FzeroError("a TrainState cannot be pickled, as it is one rank's share; use fz.save(dir, state)")

    def _part(self, name: str) -> Any:
        """A new copy of one of `_PARTS`, which nothing else refers to."""
        if self._store is None and self._parts:
            return optree.tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, self._parts[name])
        store = store_of(self)
        if name == "counters":
            return {key: value.clone() for key, value in store.counters._asdict().items()}
        if name == "params":
            return {path: self._copy(x) for (path, slot), x in store.tensors.items() if slot == "param"}
        slots: dict[str, dict[str, Tensor]] = {}
        for (path, slot), tensor in store.tensors.items():
            if slot != "param":
                slots.setdefault(path, {})[slot] = self._copy(tensor)
        return slots

    def _copy(self, tensor: LogicalTensor) -> Tensor:
        copy = self._copies.get(tensor)
        copy = tensor.share().view(tensor.local_shape).clone() if copy is None else copy
        # Each `state.params[path]` reads every leaf, so a CPU copies once and then shares until a write.
        return copy_on_write(self._copies.setdefault(tensor, copy)) if copy.is_cpu else copy


def store_of(state: TrainState) -> Store:
    """The store behind a usable state. One that `tree_map` made gets its store here."""
    if not isinstance(state, TrainState):
        kind = type(state).__name__
        raise FzeroError(f"expected the TrainState that fz.init or a step returned, not a {kind}")
    if state._store is None:
        if not state._parts:
            raise FzeroError(_CONSUMED)
        store = Store(state._frame.topology, state._frame.history)
        parts = state._parts
        _fill(store, _shares(store, parts["params"], parts["opt_state"]), parts["counters"])
        state._store, state._parts = store, {}
    if fault := state._store.fault:
        raise FzeroError(f"this state cannot be used: {fault}. Load a checkpoint into a new state")
    if (arena := state._store.topology.arena) and arena.inherited:
        raise FzeroError(
            "this state lies in memory that the ranks share, where a forked process would see it change; "
            "fork with a copy from fz.full_params, or set FZERO_COLLECTIVES=pairwise"
        )
    return state._store


def topology_of(state: TrainState) -> Topology:
    """Unlike `store_of`, it also serves a state that is consumed or broken."""
    return state._frame.topology


def consume(state: TrainState) -> None:
    state._store, state._parts, state._copies = None, {}, {}


def _number(value: object) -> object:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _shares(store: Store, params: object, opt_state: Any) -> dict[tuple[str, str], Tensor]:
    """Checks new values, and gives this rank's share of each by path and slot."""
    nested = isinstance(opt_state, Mapping) and all(isinstance(x, Mapping) for x in opt_state.values())
    if not (nested and isinstance(params, Mapping)):
        raise FzeroError("params and opt_state must be dicts by path, like those that the state gives")
    values = {(path, "param"): value for path, value in params.items()}
    values |= {(path, slot): value for path, slots in opt_state.items() for slot, value in slots.items()}
    shares = {}
    for (path, slot), value in values.items():
        what = f"params[{path!r}]" if slot == "param" else f"opt_state[{path!r}][{slot!r}]"
        if (tensor := store.tensors.get((path, slot))) is None:
            raise FzeroError(f"the state has no {what}; its paths are like {list(store.plan.locations)[:3]}")
        shares[path, slot] = as_share(tensor, value, what)
    return shares


def _fill(store: Store, shares: Mapping[tuple[str, str], Tensor], counters: Mapping[str, Any]) -> None:
    for key, share in shares.items():
        store.tensors[key].write(store.tensors[key].start, share)
    store.set_counters(counters)
    store.stale |= any(slot == "param" for _, slot in shares)


def _unflatten(frame: _Frame, children: Iterable[Any]) -> TrainState:
    # The leaves may be anything, such as shapes, so they are packed only when the state is used.
    state = object.__new__(TrainState)
    consume(state)
    state._frame, state._parts = frame, dict(zip(_PARTS, children, strict=True))
    return state


def _flatten(state: TrainState) -> tuple[list[Any], _Frame, tuple[str, ...]]:
    return [state._part(name) for name in _PARTS], state._frame, _PARTS


register_node(TrainState, _flatten, _unflatten)
