"""Collects gradients as backward makes them, and sums them over microbatches and ranks."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

import fzero_kernels as kernels
from fzero.comm.agenda import Agenda, Task
from fzero.errors import FzeroError
from fzero.executor.spill import Spill
from fzero.executor.store import Store
from fzero.layout.spec import Sharded
from fzero.layout.units import Segment, Unit, cut

# For a unit of many tiny leaves, hooks cost more than an early start of its reduction gains.
_MANY, _TINY = 16, 1 << 13
_FLYING = 2  # with fewer, ranks stall on each other; more only cost memory


@dataclass
class _Bucket:
    """This rank's unsent gradients for one unit. Segments that are not `written` hold anything."""

    flat: Tensor
    written: set[int] = field(default_factory=set)


def _stray_backward(segment: Segment) -> FzeroError:
    return FzeroError(
        f"the loss function ran backward into {segment.leaf.path!r}; return the loss instead, "
        "and use torch.autograd.grad for a gradient that the loss needs"
    )


class Reducer:
    """Fills one state's "grad" slabs, for one step.

    A unit whose slab is whole and on the device accumulates there, and is reduced after the last microbatch.
    Any other goes through a borrowed bucket in each microbatch. Reductions add up, so a gradient that comes
    after its unit was reduced simply starts another bucket.
    """

    def __init__(self, store: Store, agenda: Agenda) -> None:
        self._store, self._agenda, self._pool = store, agenda, store.grad_pool
        units = store.plan.trained
        self._codes = {unit: agenda.add(Task(partial(self._start, unit))) for unit in units}
        self._homes = {unit: store.slab(unit, "grad").view(unit.owned, store.device) for unit in units}
        self._direct = {
            u for u in units if self._homes[u] is not None and len(store.slab(u, "grad").span) == u.numel
        }
        self.per_microbatch = len(self._direct) < len(units)
        self.last = False
        self.reached = False  # whether any gradient has come
        self.squares = torch.zeros(len(store.plan.numbers), dtype=torch.float64, device=store.device)
        self._buckets: dict[Unit, _Bucket] = {}
        self._weight: Tensor | float | None = None
        self._hooks: list[Any] = []
        self._unhooked: dict[Unit, Sequence[Tensor]] = {}
        # The segments that came since this rank last asked for their unit, oldest unit first.
        self._wanted: dict[Unit, set[int]] = {}
        self._filled: set[Unit] = set()
        # Reductions under way, and whether each holds borrowed memory.
        self._flying: deque[tuple[Callable[[], None], bool]] = deque()
        self._spill = Spill(store, agenda, self.squares)
        sizes = [unit.numel for unit in units]
        self._room = max(3 * max(sizes), sum(sizes) // 4)

    def watch(self, unit: Unit, leaves: Sequence[Tensor]) -> None:
        """Has the gradients of the leaves that stand for the unit's segments sent here."""
        if unit in self._direct and len(leaves) >= _MANY and unit.numel < _TINY * len(leaves):
            self._unhooked[unit] = leaves
        else:
            hooks = (partial(self._take, unit, index) for index in range(len(leaves)))
            self._hooks += [
                x.register_post_accumulate_grad_hook(h) for x, h in zip(leaves, hooks, strict=True)
            ]

    @contextmanager
    def weighing(self, weight: Tensor | float) -> Iterator[None]:
        """Surrounds a backward whose gradients count `weight` times."""
        for unit, leaves in self._unhooked.items():
            for index in (index for index, leaf in enumerate(leaves) if leaf.grad is not None):
                raise _stray_backward(unit.segments[index])
        self._weight = weight
        try:
            yield
            for unit, leaves in self._unhooked.items():
                self._collect(unit, leaves, weight)
        finally:
            self._weight = None

    def flush(self) -> None:
        """Ends a microbatch: asks for the units that some leaf's missing gradient has held up."""
        for unit in list(self._wanted):
            if self.last or unit not in self._direct:
                self._ask(unit)

    def wait(self) -> None:
        self._land(keep=0)
        self._spill.wait()

    def finish(self) -> None:
        """Leaves the sum over all ranks in the slabs. All ranks call it."""
        self.wait()
        site, waits = self._store.site, []
        for unit, home in self._homes.items():
            replicas = site.replicas(unit)
            spread = isinstance(unit.home, Sharded) and not replicas.alone
            if home is not None:
                if unit not in self._filled:
                    home.zero_()
                waits += [replicas.all_reduce(home)] if spread else []
            elif unit not in self._filled:
                zeros = self._pool.take(len(unit.owned), unit.style.grad_dtype).zero_()
                self._spill.land(unit, zeros, zeros, add=False)
            elif spread:
                total = self._spill.read(unit)
                replicas.all_reduce(total)()
                self._spill.land(unit, total, total, add=False)
        for wait in waits:
            wait()
        self.wait()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.wait()
        if self._pool.lent_bytes:  # the step failed
            self._pool.clear()

    def _take(self, unit: Unit, index: int, leaf: Tensor) -> None:
        grad, leaf.grad = leaf.grad, None
        segment = unit.segments[index]
        if self._weight is None:
            raise _stray_backward(segment)
        if grad is None:
            return
        bucket = self._bucket(unit)
        part, grad = bucket.flat[segment.start : segment.stop], grad.to_dense().contiguous()
        kernels.scale_into_(part, grad, self._weight, add=index in bucket.written)
        bucket.written.add(index)
        direct = unit in self._direct
        if self.last or not direct:
            arrived = self._wanted[unit]
            arrived.add(index)
            if len(arrived) == len(unit.segments) and (self._store.plan.sharding.overlap or not direct):
                self._ask(unit)

    def _collect(self, unit: Unit, leaves: Sequence[Tensor], weight: Tensor | float) -> None:
        """Takes all the gradients of a unit in two operations, however many there are."""
        grads = [leaf.grad for leaf in leaves]
        if all(grad is None for grad in grads):
            return
        zeros, parts, end = leaves[0].new_zeros(unit.numel), [], 0
        for segment, leaf, grad in zip(unit.segments, leaves, grads, strict=True):
            if grad is not None:
                parts += [zeros[end : segment.start]] if segment.start > end else []
                parts.append(grad.to_dense() if grad.is_sparse else grad)
                leaf.grad, end = None, segment.stop
        bucket, joined = self._bucket(unit), _flatten_dense_tensors([*parts, zeros[end:]])
        kernels.scale_into_(bucket.flat, joined, weight, add=bool(bucket.written))
        bucket.written.update(range(len(leaves)))

    def _bucket(self, unit: Unit) -> _Bucket:
        """The bucket for a gradient that has come."""
        self.reached = True
        if unit not in self._wanted:
            self._make_room(unit)
            self._wanted[unit] = set()
        return self._buckets.get(unit) or self._open(unit)

    def _make_room(self, unit: Unit) -> None:
        """Keeps units with unused leaves from piling up until the end of backward."""
        if unit not in self._direct:
            borrowed = [other for other in self._wanted if other not in self._direct]
            while borrowed and unit.numel + sum(other.numel for other in borrowed) > self._room:
                self._ask(borrowed.pop(0))

    def _ask(self, unit: Unit) -> None:
        del self._wanted[unit]
        if unit in self._buckets:
            self._agenda.need(self._codes[unit])
        else:  # it went out when another rank needed this unit
            self._agenda.note(self._codes[unit])

    def _open(self, unit: Unit) -> _Bucket:
        if unit in self._direct and unit not in self._filled:
            flat = self._store.slab(unit, "grad").get(range(unit.numel))
        else:
            flat = self._pool.take(unit.numel, self._store.plan.comm_dtype(unit))
        self._buckets[unit] = bucket = _Bucket(flat)
        return bucket

    def _start(self, unit: Unit) -> None:
        store, whole = self._store, range(unit.numel)
        bucket = self._buckets.get(unit) or self._open(unit)
        del self._buckets[unit]
        if len(bucket.written) < len(unit.segments):
            for index, segment in enumerate(unit.segments):
                if index not in bucket.written:
                    bucket.flat[segment.start : segment.stop].zero_()
        wire, dtype = bucket.flat, store.plan.comm_dtype(unit)
        if wire.dtype != dtype:
            wire = self._pool.take(unit.numel, dtype).copy_(wire)
        add, home = unit in self._filled, self._homes[unit]
        self._filled.add(unit)
        total, scratch = cut(wire, whole, unit.owned), wire[:0]
        landed = unit in self._direct and not add and wire is bucket.flat
        sharded = isinstance(unit.home, Sharded)
        group = store.site.shards(unit) if sharded else store.site.everyone
        if unit.style.sparse and not group.alone:
            summed = group.all_reduce_rows(unit.segments[0].view(wire).flatten(1))
        elif sharded:
            out = home if not (add or landed) and home is not None and home.dtype == dtype else None
            scratch = self._pool.take(group.scratch_size(unit.numel, out is None), dtype)
            summed = group.reduce_scatter(wire, out, scratch)
            landed |= out is not None
        else:
            summed = group.all_reduce(wire)

        def land() -> None:
            summed()
            self._pool.give(scratch)
            if home is None:
                return self._spill.land(unit, total, wire, add)
            if not landed:
                kernels.scale_into_(home, total, 1.0, add=add)
            self._pool.give(wire)

        self._flying.append((land, bool(len(scratch)) or not (unit in self._direct and landed)))
        # With nobody to wait for, an offloaded gradient can start on its way at once.
        self._land(keep=_FLYING if store.plan.sharding.overlap and not group.alone else 0)

    def _land(self, keep: int) -> None:
        """Waits for the oldest reductions until at most `keep` hold memory, or with 0 for all."""
        while self._flying and (not keep or sum(borrows for _, borrows in self._flying) > keep):
            self._flying.popleft()[0]()
