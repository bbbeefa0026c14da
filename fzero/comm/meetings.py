"""Collectives inside a loss, as one more task of the agenda.

At that task the ranks tell each other, on the host, what they are doing: asking for a collective, passing by
on the way to a gather or a reduction, or done. A collective runs only once all its ranks have asked for the
same one, or are out of microbatches. A rank that finds others passing asks again.
"""

import inspect
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from fzero._torch import untraced
from fzero.comm.agenda import Agenda, Task
from fzero.comm.collectives import Group
from fzero.errors import FzeroError
from fzero.layout.mesh import Mesh

_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


class Wish(IntEnum):
    PASSING = 0
    DONE = 1
    CALL = 2  # to make a call of fzero, such as `mean_loss`, inside the loss
    COUNT = 3  # a sum over just those ranks whose microbatch has made a collective
    SUM = 4
    ALL_GATHER = 5
    ALL_TO_ALL = 6
    RAGGED = 7  # an all-to-all in which each rank says how many rows go to each other


class Request(NamedTuple):
    """What one rank says at a meeting. Ranks that take part in one collective agree up to `rows`."""

    wish: int
    microbatch: int  # the last that it began
    axis: int = 0  # 0 for all ranks, or else its place among the mesh's names, from 1
    dtype: int = 0
    width: int = 0  # elements in a row of its tensor
    signature: int = 0  # a digest of all else that must agree
    rows: int = 0
    differentiable: int = False

    def agrees(self, other: "Request") -> bool:
        return self._replace(rows=other.rows, differentiable=other.differentiable) == other

    def idle_in(self, other: "Request") -> bool:
        """Whether this rank has no microbatch for that collective, and so brings nothing to it."""
        if other.wish == Wish.COUNT:
            later = self.wish != Wish.PASSING and self.microbatch > other.microbatch
            return later or self.wish in (Wish.DONE, Wish.CALL)
        can_idle = other.wish not in (Wish.CALL, Wish.ALL_TO_ALL, Wish.RAGGED)
        return can_idle and self.wish in (Wish.DONE, Wish.CALL) and self.microbatch < other.microbatch


class Label(NamedTuple):
    """A collective as its caller knows it. It leaves its rank only for the error of a mismatch."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    backward: bool = False

    @staticmethod
    def of(name: str, x: Tensor) -> "Label":
        return Label(name, x.shape, x.dtype)


class Result(NamedTuple):
    values: Tensor  # a matrix of rows
    start: int  # how many rows the ranks before this one brought
    ranks: int  # how many ranks asked for it
    differentiable: bool  # whether any of them needs a gradient
    meeting: int  # which meeting of the call it was, the same on all its ranks
    sizes: tuple[int, ...] = ()  # if it is ragged: how many rows came from each rank


class _Asking(NamedTuple):
    request: Request
    matrix: Tensor | None = None
    label: Label | None = None
    sizes: tuple[int, ...] = ()


class Meetings:
    """The meetings of one call. Every rank makes this at the same point, as it adds a task."""

    def __init__(self, agenda: Agenda, mesh: Mesh, device: torch.device) -> None:
        self._agenda, self._mesh, self._device = agenda, mesh, device
        self._code = agenda.add(Task(self._hold))
        self.microbatch = -1  # the last that this rank began
        self.filler = False  # whether that one counts nothing, and only serves the blocks of this rank
        self.joined = 0  # collectives that this rank's loss has made
        self._held = 0
        self._asking: _Asking | None = None

    @untraced
    def join(
        self,
        wish: Wish,
        matrix: Tensor,
        axis: str | None = None,
        signature: int = 0,
        differentiable: bool = False,
        label: Label | None = None,
        sizes: tuple[int, ...] = (),
    ) -> Result:
        """Runs a collective on a contiguous matrix, which a sum overwrites. The ranks' rows may differ."""
        number = 0 if axis is None else 1 + self._mesh.names.index(axis)
        microbatch, dtype, (rows, width) = self.microbatch, _DTYPES.index(matrix.dtype), matrix.shape
        request = Request(wish, microbatch, number, dtype, width, signature, rows, differentiable)
        self._asking = _Asking(request, matrix, label, sizes)
        try:
            while (outcome := self._agenda.need(self._code)) is None:
                self._agenda.forget()
        finally:
            self._asking = None
        if isinstance(outcome, FzeroError):
            self._agenda.defer(outcome)  # so that it stands, even if the loss catches it
            raise outcome
        self.joined += wish > Wish.COUNT
        return outcome

    def _hold(self) -> Result | FzeroError | None:
        control, self._held = self._agenda.control, self._held + 1
        bystander = Request(Wish.DONE if self._agenda.done else Wish.PASSING, self.microbatch)
        # An error can leave a request behind, and the mismatch that it made would hide the error.
        asked = None if self._agenda.failed else self._asking
        own, matrix, label, sizes = asked or _Asking(bystander)
        table = [Request(*row) for row in control.gather(own)]
        sent = self._all_sizes(table, sizes)
        outcome, stuck = None, []
        progress = any(request.wish == Wish.PASSING for request in table)
        for axis in sorted({request.axis for request in table if request.wish >= Wish.CALL}):
            rows = self._mesh.rows(self._mesh.names[axis - 1] if axis else None).tolist()
            group = control.group(rows, self._device.type)  # on all ranks, as making it is collective
            for row in rows:
                asking = [rank for rank in row if table[rank].wish >= Wish.CALL and table[rank].axis == axis]
                if not asking:
                    continue
                lead = max(asking, key=lambda rank: (table[rank].wish > Wish.CALL, -table[rank].microbatch))
                wanted = table[lead]
                if absent := [r for r in row if not (_same(table[r], wanted) or table[r].idle_in(wanted))]:
                    stuck.append((lead, absent[0]))
                    continue
                progress = True
                if control.rank in row:
                    joins = _same(own, wanted)
                    result = self._run(group, wanted, [table[r] for r in row], matrix if joins else None)
                    if wanted.wish == Wish.RAGGED:
                        result = _send_rows(group, result, sizes, [sent[r][group.rank] for r in row])
                    outcome = result if joins else outcome
        if progress or not stuck:
            return outcome
        # All ranks have read the same table, so all get here.
        return _mismatch(control.exchange(self._describe(own, label)), *stuck[0])

    def _all_sizes(self, table: list[Request], own: tuple[int, ...]) -> list[list[int]]:
        """By rank, the rows that it would send in a ragged all-to-all. All ranks call it."""
        shape = (len(table), *self._mesh.shape)
        width = max((shape[request.axis] for request in table if request.wish == Wish.RAGGED), default=0)
        return self._agenda.control.gather([*own, *[0] * (width - len(own))]) if width else []

    def _describe(self, own: Request, label: Label | None) -> str:
        if label is None:
            if own.wish == Wish.CALL:
                return f"calls fzero inside its loss{_caller()}"
            return "has finished its forward" if own.wish == Wish.COUNT else "has finished its loss"
        axis = f" along {self._mesh.names[own.axis - 1]!r}" if own.axis else ""
        return (
            f"is in {label.name} ({'backward' if label.backward else 'forward'}){axis} of shape "
            f"{tuple(label.shape)} and {label.dtype} in microbatch {own.microbatch}{_caller()}"
        )

    def _run(self, group: Group, wanted: Request, members: list[Request], matrix: Tensor | None) -> Result:
        present = [member for member in members if _same(member, wanted)]
        rows = [member.rows if _same(member, wanted) else 0 for member in members]
        if matrix is None:
            shape = (0 if wanted.wish == Wish.ALL_GATHER else wanted.rows, wanted.width)
            matrix = torch.zeros(shape, dtype=_DTYPES[wanted.dtype], device=self._device)
        if wanted.wish in (Wish.SUM, Wish.COUNT):
            group.sum_now(matrix)
        elif wanted.wish == Wish.ALL_GATHER:
            padded = matrix.new_empty(group.size, max(rows), wanted.width)
            padded[group.rank, : len(matrix)] = matrix
            if padded.numel():
                group.all_gather(padded.view(-1).view(torch.uint8))()
            even = len(set(rows)) == 1
            matrix = (
                padded.flatten(0, 1)
                if even
                else torch.cat([x[:n] for x, n in zip(padded, rows, strict=True)])
            )
        elif wanted.wish == Wish.ALL_TO_ALL and matrix.numel():
            sizes = [matrix.nbytes // group.size] * group.size
            received = group.all_to_all(matrix.view(-1).view(torch.uint8), sizes, sizes)
            matrix = received.view(matrix.dtype).view(matrix.shape)
        needs_grad = any(member.differentiable for member in present)
        return Result(matrix, sum(rows[: group.rank]), len(present), needs_grad, self._held)


def _send_rows(group: Group, own: Result, sent: Sequence[int], received: Sequence[int]) -> Result:
    matrix = own.values
    row_bytes = matrix.shape[1] * matrix.itemsize
    sent_bytes, received_bytes = ([rows * row_bytes for rows in each] for each in (sent, received))
    data = group.all_to_all(matrix.view(-1).view(torch.uint8), sent_bytes, received_bytes)
    values = data.view(matrix.dtype).view(sum(received), matrix.shape[1])
    return own._replace(values=values, sizes=tuple(received))


def _same(request: Request, wanted: Request) -> bool:
    # Between batches, ranks that are about to make a call may have had different numbers of microbatches.
    if wanted.wish == Wish.CALL:
        return (request.wish, request.signature) == (wanted.wish, wanted.signature)
    return request.agrees(wanted)


def _caller() -> str:
    """The innermost line on this thread's stack that belongs to neither fzero nor torch."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("fzero", "torch"):
        frame = frame.f_back
    return f", called from {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def _mismatch(doings: list[str], lead: int, other: int) -> FzeroError:
    return FzeroError(
        f"the ranks do not make the same collectives: rank {lead} {doings[lead]}, but rank {other} "
        f"{doings[other]}. All ranks of an axis must make the same ones in the same order, with tensors "
        "of one shape and dtype, and the loss of each must use the results that any of them uses"
    )
