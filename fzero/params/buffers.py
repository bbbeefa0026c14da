"""Buffers in a call: each rank updates a working copy, and a step merges the copies at its end."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.nodes import child_of
from fzero.layout.tree import Buffer
from fzero.layout.units import Location, Unit
from fzero.params.merge import Flats, Version, merge_versions
from fzero.params.views import BufferSlot
from fzero.state.store import Store


class _Lent(NamedTuple):
    buffer: Tensor  # what the loss was given
    location: Location
    memory: Tensor  # its part of the working copy, even after the loss has assigned to `buffer.data`

    @property
    def is_cache(self) -> bool:
        """Whether it is neither saved nor merged, so that a module may put anything in its place."""
        policy = self.location.unit.policy
        return not policy.persistent and policy.merge == "none"


class _Step(NamedTuple):
    """One step on the way from the root of the params to a buffer."""

    key: Any
    siblings: int  # the length of the container if it is a list, and otherwise 0


class Buffers:
    """The working copies of one state's buffers. The state itself stays as it is."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._flats: Flats = {}
        self._lent: dict[str, _Lent] = {}
        self._versions: list[Version] = []  # in a reproducible step: what each microbatch has left

    def lend(self, unit: Unit) -> list[Tensor]:
        self._flats[unit] = flat = self._store.weights(unit).get(range(unit.numel)).clone()
        buffers = [segment.view(flat).data for segment in unit.segments]
        for buffer, segment in zip(buffers, unit.segments, strict=True):
            self._lent[segment.leaf.path] = _Lent(buffer, Location(unit, segment), buffer.data)
        return buffers

    def snapshot(self, slots: Sequence[BufferSlot], params: Any = None) -> Flats:
        """The values as the loss has left them. It writes nothing, because backward still reads them.

        `params[key] = ...`, `self.buffer = ...` and `self.buffer.data = ...` are updates too.
        """
        copies = {unit: flat.clone() for unit, flat in self._flats.items()}
        in_params = self._assigned_in(params) if self._lent and params is not None else {}
        in_modules = {id(old): table.get(name) for table, name, old in slots if table.get(name) is not old}
        for path, lent in self._lent.items():
            if lent.is_cache and path not in in_params:
                continue
            new = in_params.get(path, lent.buffer)
            new, (unit, segment) = in_modules.get(id(new), new), lent.location
            if not isinstance(new, Tensor) or new.shape != lent.memory.shape:
                if lent.is_cache:
                    continue
                got = tuple(new.shape) if isinstance(new, Tensor) else f"a {type(new).__name__}"
                raise FzeroError(
                    f"the buffer {path!r} must keep its shape {segment.leaf.shape}, but became {got}; give "
                    "that value another name, or register a cache that changes shape with persistent=False"
                )
            if new is not lent.buffer or new.data_ptr() != lent.memory.data_ptr():
                _assign(segment.view(copies[unit]), new.detach())
        return copies

    def _assigned_in(self, params: Any) -> dict[str, Any]:
        """By path, what stands in the place of each buffer that the loss has replaced in `params`."""
        assigned = {}
        for path, way in self._store.derived(_ways_to_buffers):
            buffer = self._lent[path].buffer
            new = _follow(way, params, default=buffer)
            if isinstance(new, Buffer):
                new = new.value
            if isinstance(new, int | float | complex):
                new = torch.full_like(buffer, new)
            if new is not buffer:
                assigned[path] = new
        return assigned

    def keep(self, slots: Sequence[BufferSlot], count: Tensor | float, after: Flats, before: Flats) -> None:
        """Ends a microbatch with the values `after` its forward, or those `before` if it counted nothing.

        A reproducible step sets them aside instead, for `merge_microbatches`.
        """
        if self._store.plan.reproducible and after:
            counted = torch.zeros((), device=self._store.device) + count > 0
            self._versions.append(Version(_merged(after), counted))
            after = before
        for unit, new in after.items():
            old = before[unit]
            kept = choose(count > 0, new, old) if isinstance(count, Tensor) else new if count else old
            self._flats[unit].copy_(kept)
        tracked = [lent for lent in self._lent.values() if not lent.is_cache]
        for buffer, _, memory in tracked:
            buffer.data = memory
        own = {id(lent.buffer) for lent in tracked}
        for table, name, buffer in slots:
            if id(buffer) in own:
                table[name] = buffer

    def reset(self) -> None:
        """Gives all buffers the state's values again."""
        for unit, flat in self._flats.items():
            flat.copy_(self._store.weights(unit).get(range(unit.numel)))
        for buffer, _, memory in self._lent.values():
            buffer.data = memory

    def merge(self, had_data: Tensor) -> Flats:
        """The values after the step. All ranks call it."""
        store = self._store
        shared = _merged(self._flats)
        if store.topology.world.alone or not shared:
            return dict(self._flats)
        old = {unit: store.weights(unit).get(range(unit.numel)) for unit in shared}
        return self._flats | merge_versions(store.topology.world, old, [Version(shared, had_data)])

    def merge_microbatches(self, most: int, places: list[int]) -> Flats:
        """Like `merge`, as if each microbatch had run on a rank of its own. `places` are in their order."""
        if not (places and (old := _merged(self._flats))):
            return dict(self._flats)
        unused = Version(old, torch.zeros((), dtype=torch.bool, device=self._store.device))
        versions = self._versions + [unused] * (most - len(self._versions))
        return self._flats | merge_versions(self._store.topology.world, old, versions, places)


def choose(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """One of two flat tensors. As bytes, because torch 2.11 has no `where` for the wider unsigned dtypes."""
    return torch.where(condition, chosen.view(torch.uint8), other.view(torch.uint8)).view(chosen.dtype)


def _merged(flats: Flats) -> Flats:
    return {unit: flat for unit, flat in flats.items() if unit.policy.merge != "none"}


def _assign(target: Tensor, new: Tensor) -> None:
    new = new.to(target.device)
    if new.dtype != target.dtype and new.is_floating_point():
        # A mere cast for the loss's own use must not round the buffer.
        new = torch.where(new == target.to(new.dtype), target, new.to(target.dtype))
    target.copy_(new)


def _ways_to_buffers(store: Store) -> list[tuple[str, list[_Step]]]:
    """Each position of a buffer in the caller's tree: the buffer's path, and the way there."""
    tree = store.plan.tree
    buffers = {leaf.path for leaf in tree.leaves if leaf.kind == "buffer"}
    ways = zip(tree.positions, _ways(tree.treespec, []), strict=True)
    return [(each.path, way) for each, way in ways if each.path is not None and each.path in buffers]


def _ways(node: optree.PyTreeSpec, way: list[_Step]) -> Iterator[list[_Step]]:
    """The way to each leaf under `node`, to which `way` leads."""
    if node.is_leaf():
        yield way
    siblings = node.num_children if node.type is list else 0
    for key, child in zip(node.entries(), node.children(), strict=True):
        yield from _ways(child, [*way, _Step(key, siblings)])


def _follow(way: Sequence[_Step], node: Any, default: Any) -> Any:
    """What stands at the end of `way`, or `default` if the loss has taken the tree apart there."""
    for key, siblings in way:
        if isinstance(node, list) and siblings and len(node) != siblings:  # its items may have shifted
            return default
        try:
            node = child_of(node, key)
        except (LookupError, TypeError):
            return default
    return node
