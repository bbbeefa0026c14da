"""Turns shares into whole tensors."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.executor.call import meet, team_of
from fzero.executor.entries import Entry
from fzero.executor.state import TrainState, share_of, store_of
from fzero.executor.store import Store
from fzero.layout.units import Segment, Unit


def whole(store: Store, entry: Entry, share: Tensor) -> Tensor:
    """A copy of the whole tensor on the state's device. All ranks call it if `entry` is divided."""
    if not entry.divided:
        return share.to(store.device, copy=True).view(entry.shape)
    joined = torch.zeros(entry.numel, dtype=share.dtype, device=store.device)
    if entry.primary:
        joined[entry.start : entry.stop] = share
    # Each element comes from one rank alone, so a sum of integers carries its bits over exactly.
    store.site.everyone.all_reduce(joined.view(torch.int32 if share.itemsize % 4 == 0 else torch.uint8))()
    return joined.view(entry.shape)


def to_owners(store: Store, shares: Mapping[str, Tensor], owners: Mapping[str, int]) -> dict[str, Tensor]:
    """Joins each leaf's shares on the rank that holds the shard `owners[path]`."""
    joined = {}
    for unit, segments in _by_unit(store, owners).items():
        owned = [[s for s in segments if owners[s.leaf.path] == shard] for shard in range(unit.shards)]
        sizes = [
            [len(s.within(unit.span(unit.home, shard))) for s in owned[unit.shard]]
            for shard in range(unit.shards)
        ]
        nothing = shares[segments[0].leaf.path][:0]
        sent = [torch.cat([nothing, *(shares[s.leaf.path] for s in theirs)]) for theirs in owned]
        received = store.site.shards(unit).all_to_all(sent, [sum(each) for each in sizes])
        pieces = [part.split(each) for part, each in zip(received, sizes, strict=True)]
        for index, segment in enumerate(owned[unit.shard]):
            joined[segment.leaf.path] = torch.cat([each[index] for each in pieces]).view(segment.leaf.shape)
    return joined


def from_owners(
    store: Store, joined: Mapping[str, Tensor], owners: Mapping[str, int], like: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The reverse of `to_owners`. `like` holds shares of the right dtype."""
    shares: dict[str, Tensor] = {}
    for unit, segments in _by_unit(store, owners).items():
        owned = [[s for s in segments if owners[s.leaf.path] == shard] for shard in range(unit.shards)]
        sent = []
        for shard in range(unit.shards):
            parts = [(s, s.within(unit.span(unit.home, shard))) for s in owned[unit.shard]]
            pieces = [
                joined[s.leaf.path].reshape(-1)[part.start - s.start : part.stop - s.start]
                for s, part in parts
            ]
            sent.append(torch.cat([like[segments[0].leaf.path][:0], *pieces]))
        sizes = [[len(s.within(unit.owned)) for s in theirs] for theirs in owned]
        received = store.site.shards(unit).all_to_all(sent, [sum(each) for each in sizes])
        for theirs, part, each in zip(owned, received, sizes, strict=True):
            shares.update(zip((s.leaf.path for s in theirs), part.split(each) if each else (), strict=True))
    return shares


def _by_unit(store: Store, paths: Mapping[str, int]) -> dict[Unit, list[Segment]]:
    segments = defaultdict(list)
    for unit, segment in (store.plan.places[path] for path in paths):
        segments[unit].append(segment)
    return segments


def _join(
    state: TrainState, choose: Callable[[Store], dict[str, tuple[Entry, Tensor | None]]], device: Any
) -> dict[str, Tensor]:
    team, chosen, error = team_of([state]), {}, None
    try:
        chosen = choose(store_of(state))
    except FzeroError as raised:
        error = raised
    # Of a state that is divided nowhere, one rank may ask alone.
    divided = isinstance(state, TrainState) and any(
        len(u.owned) < u.numel for u in state._frame.site.plan.units
    )
    if not divided and error is not None:
        raise error
    if divided:
        meet(team, "unshard", [] if error else [store_of(state)], error=error)
        names = [
            (e.path, e.slot, str(e.dtype if share is None else share.dtype)) for e, share in chosen.values()
        ]
        lows, highs = team.vote("unshard", zlib.crc32(repr(names).encode()))
        if lows != highs:
            raise FzeroError("the ranks asked for different whole tensors; all must name the same leaves")
    store, joined = store_of(state), {}
    for path, (entry, share) in chosen.items():
        with store.reading("unshard") if divided else nullcontext():
            own = entry.share() if share is None else share
        joined[path] = whole(store, entry, own).to(device or store.device)
    return joined


def full_params(state: TrainState, *, slot: str = "param", device: torch.device | str | None = None) -> Any:
    """A copy of the whole tree, as plain tensors in master precision. All ranks call it.

    With `slot`, leaves that have optimizer state of that name give it instead: "ema", or Adam's "mu".
    Leaves are joined one at a time, so `device="cpu"` serves a model that does not fit on a GPU.

    >>> fz.full_params(fz.init(fz.sgd(0.1), {"layer": [torch.ones(2), fz.Frozen(torch.zeros(1))]}))
    {'layer': [tensor([1., 1.]), tensor([0.])]}
    """

    def choose(store: Store) -> dict[str, tuple[Entry, Tensor | None]]:
        entries = store.entries
        if not any((path, slot) in entries for path in store.plan.places):
            raise FzeroError(
                f"no leaf has the slot {slot!r}; there are {sorted({each for _, each in entries})}"
            )
        return {
            path: (entries.get((path, slot)) or entries[path, "param"], None) for path in store.plan.places
        }

    tensors = _join(state, choose, device)
    return store_of(state).plan.tree.build(tensors)


def unshard(state: TrainState, shares: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole tensors from shares by path that are laid out like `state.params`. All ranks call it.

    It serves gradients, single weights, and anything mapped from them.

    >>> state = fz.init(fz.sgd(0.1), {"w": torch.ones(2), "b": torch.zeros(1)})
    >>> fz.unshard(state, {"w": 2 * state.params["w"]})
    {'w': tensor([2., 2.])}
    """

    def choose(store: Store) -> dict[str, tuple[Entry, Tensor | None]]:
        if not isinstance(shares, Mapping) or any(path not in store.plan.places for path in shares):
            raise FzeroError(
                f"unshard takes a dict by path, and the paths are like {list(store.plan.places)[:3]}"
            )
        entries = {path: store.entries[path, "param"] for path in store.plan.places if path in shares}
        return {path: (entry, share_of(entry, shares[path], repr(path))) for path, entry in entries.items()}

    return _join(state, choose, None)
