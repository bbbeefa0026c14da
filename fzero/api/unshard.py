"""Turns shares into whole tensors."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fzero.api.call import control_of, open_call
from fzero.comm.calls import Call, collective, on_all_ranks
from fzero.errors import FzeroError
from fzero.state.redistribute import SHARES, WHOLE, as_share, redistribute
from fzero.state.store import Store
from fzero.state.tensors import LogicalTensor
from fzero.state.train_state import TrainState, store_of, topology_of

Chosen = dict[LogicalTensor, Tensor | None]  # a share that is laid out like each, or None for its own values


def _join(state: TrainState, choose: Callable[[Store], Chosen], device: Any) -> dict[str, Tensor]:
    control, chosen, error = control_of([state]), {}, None
    # Of a state that is divided nowhere, one rank may ask alone.
    divided = isinstance(state, TrainState) and topology_of(state).plan.scattered
    Call.current().solitary |= not divided
    try:
        chosen = choose(store_of(state))
    except FzeroError as raised:
        if not divided:
            raise
        error = raised
    if divided:
        open_call(control, [] if error else [store_of(state)], error=error)
        names = [(t.path, t.slot, t.dtype if share is None else share.dtype) for t, share in chosen.items()]
        if not control.vote(names=zlib.crc32(repr(names).encode()))["names"].agreed:
            problem = "the ranks asked for different whole tensors; all must name the same leaves"
            raise on_all_ranks(FzeroError(problem))
    store, joined = store_of(state), {}
    for tensor, share in chosen.items():
        with store.disk_errors() if divided else nullcontext():
            own = {tensor: tensor.share() if share is None else share}
        whole = redistribute(store.topology, own, SHARES, WHOLE)[tensor]
        joined[tensor.path] = whole.to(device or store.device)
    return joined


@collective("unshard")
def full_params(state: TrainState, *, slot: str = "param", device: torch.device | str | None = None) -> Any:
    """A copy of the whole tree, as plain tensors in master precision. If it is sharded, all ranks call it.

    With `slot`, leaves that have optimizer state of that name give it instead: "ema", or Adam's "mu".
    It has a tied weight once; for a module's state dict, use `fz.aggregate(state).weights()`.
    Leaves are joined one at a time, so `device="cpu"` serves a model that does not fit on a GPU.

    >>> fz.full_params(fz.init(fz.sgd(0.1), {"layer": [torch.ones(2), fz.Frozen(torch.zeros(1))]}))
    {'layer': [tensor([1., 1.]), tensor([0.])]}
    """

    def choose(store: Store) -> Chosen:
        tensors, paths = store.tensors, store.plan.locations
        if not any((path, slot) in tensors for path in paths):
            raise FzeroError(f"no leaf has the slot {slot!r}; there are {sorted({s for _, s in tensors})}")
        return dict.fromkeys(tensors.get((path, slot)) or tensors[path, "param"] for path in paths)

    whole = _join(state, choose, device)
    return topology_of(state).plan.tree.build(whole)


@collective("unshard")
def unshard(state: TrainState, shares: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole tensors from shares by path that are laid out like `state.params`. All ranks call it.

    It serves gradients, single weights, and anything mapped from them.

    >>> state = fz.init(fz.sgd(0.1), {"w": torch.ones(2), "b": torch.zeros(1)})
    >>> fz.unshard(state, {"w": 2 * state.params["w"]})
    {'w': tensor([2., 2.])}
    """

    def choose(store: Store) -> Chosen:
        paths = store.plan.locations
        if not isinstance(shares, Mapping) or any(path not in paths for path in shares):
            raise FzeroError(f"unshard takes a dict by path, and the paths are like {list(paths)[:3]}")
        tensors = [store.tensors[path, "param"] for path in paths if path in shares]
        return {tensor: as_share(tensor, shares[tensor.path], repr(tensor.path)) for tensor in tensors}

    return _join(state, choose, None)


@collective("unshard")
def whole_leaf(state: TrainState, path: str) -> Tensor:
    """A copy of one leaf, without the copy of this rank's whole share that `state.params` makes."""
    return _join(state, lambda store: {store.tensors[path, "param"]: None}, None)[path]
