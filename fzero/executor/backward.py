"""The first half of a step: forward and backward over the microbatches, and the sum over ranks."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fzero.comm.agenda import Task
from fzero.errors import FzeroError
from fzero.executor import buffers
from fzero.executor.batch import place
from fzero.executor.call import Lending
from fzero.executor.loss import Loss, Tally, read_loss
from fzero.executor.phases import phase
from fzero.executor.sweep import resident_squares
from fzero.layout.units import Unit
from fzero.storage.device import seeded


@dataclass(frozen=True)
class Outcome:
    """All that backward found for one state, but for the gradients, which are in its "grad" slabs."""

    loss: Tensor
    count: Tensor
    aux: Any
    loss_scale: Tensor
    factor: Tensor  # what turns the slabs into the mean gradient
    squares: Tensor  # of the slabs, for each leaf, over all ranks
    buffers: dict[Unit, Tensor]
    schedules: dict[str, Any]


class Backward:
    def __init__(self, lending: Lending, loss_fn: Callable[..., Any], several: bool, rounds: int) -> None:
        self._lending, self._loss_fn, self._rounds = lending, loss_fn, rounds
        self._loans = [loan for loan in lending.loans if loan.reducer]
        self._reducers = [loan.reducer for loan in lending.loans if loan.reducer]
        self._several = several
        self._lead = lead = self._loans[0].store
        self._scale = torch.stack([loan.store.counters["loss_scale"] for loan in self._loans]).min()
        self._tally = Tally(lead.device)
        self._ran = self._graphed = False
        # Sums weighted by token counts would overflow fp16, so there they are divided by a guess of Σcount.
        plans = [loan.store.plan for loan in self._loans]
        narrow = any(
            torch.float16 in (u.style.grad_dtype, plan.comm_dtype(u)) for plan in plans for u in plan.trained
        )
        self._guess = torch.zeros_like(self._scale) if narrow else None
        self._count: Any = 0.0
        self._guessing = lending.agenda.add(Task(self._guess_count))

    def run(self, microbatches: Sequence[Any]) -> list[Outcome]:
        lending, schedules = self._lending, dict(self._lead.history.schedules)
        lazy = any(unit.lazy for loan in lending.loans for unit in loan.store.plan.units)
        lockstep = (
            lazy or self._guess is not None or any(reducer.per_microbatch for reducer in self._reducers)
        )
        # Ranks meet after each microbatch only if it holds collectives.
        batches = [[i] for i in range(self._rounds)] if lockstep else [list(range(len(microbatches)))]
        for indices in batches:
            final = indices is batches[-1]
            with lending.round(schedules, "last" if final else "early"):
                for index in indices:
                    for reducer in self._reducers:
                        reducer.last = final and index == indices[-1]
                    if index < len(microbatches):
                        self._microbatch(index, microbatches[index])
                    for reducer in self._reducers:
                        reducer.flush()
        with phase("reduce"):
            for reducer in self._reducers:
                reducer.finish()
            self._settle()
            return self._outcomes(schedules)

    def _microbatch(self, index: int, batch: Any) -> None:
        lead, precision = self._lead, self._lead.plan.precision
        batch = place(batch, lead.device, precision.batch_dtype)
        before = buffers.snapshot(self._lending)
        with (
            seeded(lead.device, (lead.history.seed, lead.history.calls, lead.team.rank, index)),
            torch.enable_grad(),
        ):
            with phase("forward"), self._lending.autocast(), _dtype_hint(precision.dtype):
                params = (
                    tuple(loan.params() for loan in self._loans) if self._several else self._loans[0].params()
                )
                loss = read_loss(self._loss_fn(params, batch, *self._lending.args()), lead.device)
            self._tally.add(loss)
            after = buffers.snapshot(self._lending)
            if isinstance(loss.count, Tensor) or loss.count > 0:
                self._ran = True
                if loss.total.requires_grad:
                    with phase("backward"):
                        self._backward(loss)
        # Recomputation has updated running statistics a second time.
        buffers.restore(self._lending, loss.count, after, before)

    def _backward(self, loss: Loss) -> None:
        self._graphed, weight = True, loss.count
        if self._guess is not None:
            self._count = loss.count
            self._lending.agenda.need(self._guessing)
            self._count, weight = 0.0, torch.where(self._guess > 0, weight / self._guess, 0.0)
        # Backward runs on the mean, so fp16 holds it at any number of tokens; the weight follows in fp32.
        count = torch.where(loss.count > 0, loss.count, 1.0) if isinstance(loss.count, Tensor) else loss.count
        with ExitStack() as stack:
            for loan, reducer in zip(self._loans, self._reducers, strict=True):
                stack.enter_context(reducer.weighing(weight / loan.store.plan.sharding.predivide))
            loss.total.backward((self._scale / count).to(loss.total))

    def _guess_count(self) -> None:
        assert self._guess is not None
        total = torch.zeros_like(self._guess) + self._count * self._rounds
        self._lead.site.everyone.all_reduce(total)()
        self._guess = torch.where(self._guess > 0, self._guess, total)

    def _settle(self) -> None:
        reached = any(reducer.reached for reducer in self._reducers)
        lows, highs = self._lending.agenda.settle(self._tally.digest, self._ran, self._graphed, reached)
        if lows[0] != highs[0]:
            self._tally.agree_with(self._lead.team)
        if highs[1] and not highs[3]:
            problem = "no trained leaf got a gradient on any rank; compute the loss from its params"
            if highs[2]:
                raise FzeroError(f"{problem}, as in apply(params, x) rather than model(x)")
            warnings.warn(f"fzero: {problem}", stacklevel=2)

    def _outcomes(self, schedules: dict[str, Any]) -> list[Outcome]:
        own = self._tally.sums
        had_data = own[1] > 0
        squares = [
            resident_squares(loan.store, r.squares)
            for loan, r in zip(self._loans, self._reducers, strict=True)
        ]
        parts = [own, had_data.double().view(1), *squares]
        joined = torch.cat(parts)
        self._lead.site.everyone.all_reduce(joined)()
        sums, ranks, *squares = joined.split([len(part) for part in parts])
        count, outcomes = sums[1], []
        factor = torch.where(
            count > 0, (1.0 if self._guess is None else self._guess) / (count * self._scale), 0.0
        )
        for loan, leaves in zip(self._loans, squares, strict=True):
            loss, aux = self._tally.means(sums, loan.store.plan.report_dtype)
            merged = buffers.merge(loan, had_data, ranks[0])
            own_factor = factor * loan.store.plan.sharding.predivide
            outcomes.append(Outcome(loss, count, aux, self._scale, own_factor, leaves, merged, schedules))
        return outcomes


@contextmanager
def _dtype_hint(dtype: torch.dtype | None) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if dtype is not None and ("dtype" in str(error) or "scalar type" in str(error)):
            error.add_note(
                f"fzero: the weights are {dtype}; cast the inputs, or pass cast_batch=True to mixed_precision"
            )
        raise
