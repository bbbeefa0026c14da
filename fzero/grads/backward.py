"""Forward and backward over the microbatches of one step."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fzero.comm.agenda import Rounds
from fzero.comm.calls import on_all_ranks
from fzero.comm.meetings import Wish
from fzero.errors import FzeroError
from fzero.grads.batch import to_device
from fzero.grads.handle import GradHandle, Outcome
from fzero.grads.loss import Loss, LossSums, read_loss
from fzero.grads.phases import phase
from fzero.grads.reduce import Reducer
from fzero.lowering.plan import Plan
from fzero.params.context import CallContext
from fzero.storage.device import seeded


class Backward:
    """Runs the loss for the trained states of a call. `most` is the most microbatches that any rank has.

    `loss_fn` takes a list with the params of each state, a microbatch, and the call's further arguments.
    """

    def __init__(self, context: CallContext, loss_fn: Callable[..., Any], most: int) -> None:
        self._context, self._loss_fn, self._most = context, loss_fn, most
        self._views = [view for view in context.views if view.bindings.training]
        self._reducers = [Reducer(view, context.agenda) for view in self._views]
        for reducer in self._reducers:
            context.callback(reducer.close)
        self._lead = self._views[0].store
        self._scale = torch.stack([view.store.counters.loss_scale for view in self._views]).min()
        self._sums = LossSums(self._lead.device)
        self._counted = self._differentiable = False
        plans = [view.store.plan for view in self._views]
        reductions = [(unit, how) for plan in plans for unit, how in plan.reductions.items()]
        # Sums weighted by token counts would overflow fp16, so there they are divided by a guess of Σcount.
        sums_in_fp16 = any(torch.float16 in (unit.policy.grad_dtype, how.dtype) for unit, how in reductions)
        self._guess = torch.zeros_like(self._scale) if sums_in_fp16 else None
        self._narrow = sums_in_fp16 or any(_computes_in_fp16(view.store.plan) for view in context.views)
        self._communicates = context.lazy or not all(how.in_place for _, how in reductions)
        self._begun = 0  # microbatches

    def run(self, microbatches: Sequence[Any]) -> list[GradHandle]:
        memory = dict(self._lead.history.rounds)
        # Each microbatch is a round of the agenda if it holds collectives. Otherwise one round holds all.
        rounds = [[i] for i in range(self._most)] if self._communicates else [list(range(len(microbatches)))]
        for indices in rounds:
            final = indices is rounds[-1]
            name, ballot = ("last", self._ballot) if final else ("early", dict)
            with self._context.round(memory, name, ballot=ballot) as meetings:
                for index in indices:
                    for reducer in self._reducers:
                        reducer.buckets.last_microbatch = final and index == indices[-1]
                    if index < len(microbatches):
                        meetings.microbatch, self._begun = index, index + 1
                        self._microbatch(index, microbatches[index])
                    for reducer in self._reducers:
                        reducer.buckets.flush()
        if rounds:
            self._check_ballots()
        with phase("reduce"):
            squares = [reducer.finish() for reducer in self._reducers]
            if any(view.store.plan.offloads for view in self._views):
                self._context.agenda.vote()  # it raises any error that a disk has given
            return self._handles(squares, memory)

    def _microbatch(self, index: int, batch: Any) -> None:
        context, lead, precision = self._context, self._lead, self._lead.plan.precision
        batch = to_device(batch, lead.device, precision.batch_dtype)
        before = [view.buffers.snapshot(context.buffer_slots) for view in self._views]
        collectives = self._collectives()
        seed = (lead.history.seed, lead.history.calls, lead.plan.rank, index)
        with seeded(lead.device, seed), torch.enable_grad():
            with phase("forward"), context.autocast(), _dtype_hint(precision.dtype):
                params = [view.params() for view in self._views]
                loss = read_loss(self._loss_fn(params, batch, *context.args()), lead.device)
            self._sums.add(loss)
            trees = zip(self._views, params, strict=True)
            after = [view.buffers.snapshot(context.buffer_slots, tree) for view, tree in trees]
            # After a collective, other ranks' losses depend on this microbatch, even if it counts nothing.
            counts = 1.0 if self._collectives() != collectives else loss.count
            normaliser = self._normaliser(loss.count)
            self._counted |= isinstance(loss.count, Tensor) or loss.count > 0
            if loss.total.requires_grad and (isinstance(counts, Tensor) or counts > 0):
                with phase("backward"):
                    self._backward(loss, normaliser, counts)
        # Recomputation has updated running statistics a second time.
        for view, new, old in zip(self._views, after, before, strict=True):
            view.buffers.keep(context.buffer_slots, counts, new, old)

    def _collectives(self) -> int:
        """How many collectives the loss has made so far, with fzero or by itself."""
        foreign = self._context.agenda.control.foreign_collectives()
        return self._context.meetings().joined + sum(foreign.values())

    def _normaliser(self, count: Tensor | float) -> Tensor | float:
        """What backward divides the total by, and the gradients are multiplied by again in fp32.

        Collectives in the loss add up terms of several ranks, so all ranks must use one number. Only fp16
        needs it to be near the count, so that its gradients stay in range at any number of tokens.
        """
        if not self._narrow:
            return 1.0
        largest = (torch.zeros_like(self._scale) + count).view(1, 1)
        if not self._lead.topology.alone:
            largest = self._context.meetings().join(Wish.MAX, largest).values
        if self._guess is not None:
            guess = largest[0, 0] * self._most * self._lead.plan.world_size
            self._guess = torch.where(self._guess > 0, self._guess, guess)
        return largest[0, 0]

    def _backward(self, loss: Loss, normaliser: Tensor | float, counts: Tensor | float) -> None:
        self._differentiable = True
        seed = _if_positive(loss.count, self._scale / normaliser)
        weight = normaliser if self._guess is None else _if_positive(self._guess, normaliser / self._guess)
        weight = _if_positive(counts, weight)  # a weight of 0 also wipes out NaN
        with ExitStack() as stack:
            for view, reducer in zip(self._views, self._reducers, strict=True):
                stack.enter_context(reducer.buckets.collecting(weight / view.store.plan.sharding.predivide))
            loss.total.backward((torch.zeros_like(self._scale) + seed).to(loss.total))

    def _ballot(self) -> dict[str, int]:
        """What the ranks compare when their last round ends."""
        foreign = self._context.agenda.control.foreign_collectives()
        return {
            "aux": self._sums.digest,
            "counted": self._counted,
            "differentiable": self._differentiable,
            "arrived": any(reducer.buckets.any_arrived for reducer in self._reducers),
            "microbatches": self._begun,
            "foreign": sum(count for group, count in foreign.items() if group is dist.group.WORLD),
        }

    def _check_ballots(self) -> None:
        votes = self._context.agenda.votes
        # NCCL does not block the host, so it would pair such a collective with one of the next step.
        if not votes["foreign"].agreed and not votes["microbatches"].agreed:
            problem = "the loss calls torch.distributed, but the ranks have different numbers of microbatches"
            raise on_all_ranks(FzeroError(f"{problem}; use fz.collectives, which allow for that"))
        if not votes["aux"].agreed:
            self._sums.agree_on_aux(self._context.agenda.control)
        if votes["counted"].high and not votes["arrived"].high:
            problem = "no trained leaf got a gradient on any rank; compute the loss from its params"
            if votes["differentiable"].high:
                raise on_all_ranks(FzeroError(f"{problem}, as in apply(params, x) rather than model(x)"))
            warnings.warn(f"fzero: {problem}", stacklevel=2)

    def _handles(self, squares: list[Tensor], rounds: Rounds) -> list[GradHandle]:
        """Sums the loss, the count, `aux` and the squares over the ranks, in one all-reduce."""
        own = self._sums.vector
        had_data = own[LossSums.COUNT] > 0
        # Only a rank with data is sure to have seen the guess.
        guess = torch.ones_like(self._scale) if self._guess is None else self._guess
        parts = [own, torch.stack([had_data.to(own.dtype), had_data * guess]), *squares]
        self._lead.topology.world.all_reduce(joined := torch.cat(parts))()
        sums, (ranks_with_data, guesses), *squares = joined.split([len(part) for part in parts])
        count, guess, handles = sums[LossSums.COUNT], guesses / ranks_with_data, []
        factor = torch.where(count > 0, guess / (count * self._scale), 0.0)
        for view, leaf_squares in zip(self._views, squares, strict=True):
            loss, aux = self._sums.means(sums, view.store.plan.report_dtype)
            buffers = view.buffers.merge(had_data)
            outcome = Outcome(loss, count, aux, self._scale, buffers, rounds)
            predivide = view.store.plan.sharding.predivide
            handles.append(GradHandle(view.store, factor * predivide, leaf_squares, outcome))
        return handles


def _computes_in_fp16(plan: Plan) -> bool:
    """A loss scale is also a sign of it: the loss may have an autocast of its own."""
    dtypes = {plan.precision.dtype, *(unit.policy.dtype for unit in plan.units)}
    return torch.float16 in dtypes or plan.precision.loss_scale.maximum != 1


def _if_positive(test: Tensor | float, value: Tensor | float) -> Tensor | float:
    """`value` if `test` is above 0, and otherwise 0. A test on the device is not read."""
    if isinstance(test, Tensor):
        return torch.where(test > 0, torch.zeros_like(test) + value, 0.0)
    return value if test > 0 else 0.0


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
