"""Collects gradients into one flat bucket a unit as backward makes them, and sends full buckets off."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

import fzero_kernels as kernels
from fzero._torch import concatenate
from fzero.comm.agenda import Agenda
from fzero.errors import FzeroError
from fzero.layout.units import Segment, Unit
from fzero.params.state_view import StateView

# For a unit of many tiny leaves, hooks cost more than an early start of its reduction gains.
_MANY, _TINY = 16, 1 << 13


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


class Buckets:
    """The buckets of one state in one step. `codes` names each unit's reduction on the agenda.

    A unit that is reduced in place uses its grad slab as its bucket, and goes out after the last microbatch.
    Any other borrows a bucket in each microbatch. Reductions add up, so a gradient that comes after its
    unit has gone out simply starts another bucket.
    """

    def __init__(self, view: StateView, agenda: Agenda, codes: Mapping[Unit, int]) -> None:
        self._store, self._agenda, self._codes = view.store, agenda, codes
        self._in_place = {unit for unit, how in view.store.plan.reductions.items() if how.in_place}
        self.last_microbatch = False
        self.any_arrived = False
        self.sent: set[Unit] = set()  # units that have gone out at least once; the same on all ranks
        self._open: dict[Unit, _Bucket] = {}
        # The segments that came since this rank last asked for their unit's reduction, oldest unit first.
        self._arrived: dict[Unit, set[int]] = defaultdict(set)
        self._weight: Tensor | float | None = None
        self._hooks: list[RemovableHandle] = []
        self._unhooked: dict[Unit, Sequence[Tensor]] = {}
        for unit in codes:
            leaves = view.leaves[unit]
            if unit in self._in_place and len(leaves) >= _MANY and unit.numel < _TINY * len(leaves):
                self._unhooked[unit] = leaves
                continue
            for index, leaf in enumerate(leaves):
                self._hooks.append(leaf.register_post_accumulate_grad_hook(partial(self._take, unit, index)))

    @contextmanager
    def collecting(self, weight: Tensor | float) -> Iterator[None]:
        """Surrounds a backward whose gradients count `weight` times."""
        for unit, leaves in self._unhooked.items():
            if stray := [index for index, leaf in enumerate(leaves) if leaf.grad is not None]:
                raise _stray_backward(unit.segments[stray[0]])
        self._weight = weight
        try:
            yield
            for unit, leaves in self._unhooked.items():
                self._take_all(unit, leaves, weight)
        finally:
            self._weight = None

    def flush(self) -> None:
        """Ends a microbatch: sends the units that some leaf's missing gradient has held up."""
        for unit in list(self._arrived):
            if self.last_microbatch or unit not in self._in_place:
                self._send(unit)

    def pop(self, unit: Unit) -> Tensor:
        """The unit's bucket, for a reduction that some rank asked for. Missing gradients are zeros."""
        bucket = self._bucket(unit)
        if len(bucket.written) < len(unit.segments):
            for index, segment in enumerate(unit.segments):
                if index not in bucket.written:
                    self._blank(bucket.flat[segment.start : segment.stop])
        del self._open[unit]
        return bucket.flat

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _take(self, unit: Unit, index: int, leaf: Tensor) -> None:
        """The hook on each leaf: moves its gradient into the bucket, which frees it."""
        grad, leaf.grad, segment = leaf.grad, None, unit.segments[index]
        if self._weight is None:
            raise _stray_backward(segment)
        if grad is None:
            return
        arrived, bucket = self._arrive(unit), self._bucket(unit)
        part, grad = bucket.flat[segment.start : segment.stop], grad.to_dense().contiguous()
        kernels.scale_into_(part, grad, self._weight, add=index in bucket.written)
        bucket.written.add(index)
        if unit not in self._in_place or (self.last_microbatch and self._store.plan.sharding.overlap):
            arrived.add(index)
            if len(arrived) == len(unit.segments):
                self._send(unit)

    def _take_all(self, unit: Unit, leaves: Sequence[Tensor], weight: Tensor | float) -> None:
        """Takes all the gradients of a unit in two operations, however many there are."""
        grads = [leaf.grad for leaf in leaves]
        if all(grad is None for grad in grads):
            return
        zeros, parts, end = leaves[0].new_zeros(unit.numel), [], 0
        for segment, leaf, grad in zip(unit.segments, leaves, grads, strict=True):
            if grad is not None:
                if segment.start > end:
                    parts.append(zeros[end : segment.start])
                parts.append(grad.to_dense() if grad.is_sparse else grad)
                leaf.grad, end = None, segment.stop
        self._arrive(unit)
        bucket = self._bucket(unit)
        kernels.scale_into_(bucket.flat, concatenate([*parts, zeros[end:]]), weight, add=bool(bucket.written))
        bucket.written.update(range(len(leaves)))

    def _arrive(self, unit: Unit) -> set[int]:
        """Notes that a gradient has come."""
        self.any_arrived = True
        if unit not in self._arrived and unit not in self._in_place:
            self._make_room(unit)
        return self._arrived[unit]

    def _make_room(self, unit: Unit) -> None:
        """Sends older buckets early, or unused leaves would pile them up."""
        borrowed = [other for other in self._arrived if other not in self._in_place]
        room = self._store.plan.budgets.bucket_numel - unit.numel
        while borrowed and sum(other.numel for other in borrowed) > room:
            self._send(borrowed.pop(0))

    def _blank(self, flat: Tensor) -> None:
        flat.zero_()

    def _send(self, unit: Unit) -> None:
        del self._arrived[unit]
        if unit in self._open:
            self._agenda.need(self._codes[unit])
        else:  # it went out when another rank needed this unit
            self._agenda.note(self._codes[unit])

    def _bucket(self, unit: Unit) -> _Bucket:
        if unit not in self._open:
            if unit in self._in_place and unit not in self.sent:
                flat = self._store.grad(unit).get(range(unit.numel))
            else:
                flat = self._store.grad_pool.take(unit.numel, self._store.plan.reductions[unit].dtype)
            self._open[unit] = _Bucket(flat)
        return self._open[unit]
