"""Forward and backward over the microbatches of one step."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fzero.comm.agenda import Rounds
from fzero.comm.calls import on_all_ranks
from fzero.errors import FzeroError
from fzero.grads.batch import to_device
from fzero.grads.handle import GradHandle, Outcome
from fzero.grads.hooks import TensorHooks
from fzero.grads.loss import Loss, LossSums, loss_sums, read_loss
from fzero.grads.norms import rounded
from fzero.grads.numbering import Numbering, isolated
from fzero.grads.ordered import OrderedReducer
from fzero.grads.partners import compare_losses
from fzero.grads.phases import phase
from fzero.grads.reduce import Reducer
from fzero.grads.weighting import Weighting, may_communicate
from fzero.params.context import CallContext
from fzero.params.dtype_hint import dtype_hint
from fzero.storage.device import seeded


class Backward:
    """Runs the loss for the trained states of a call. `most` is the most microbatches that any rank has.

    `loss_fn` takes a list with the params of each state, a microbatch, and the call's further arguments. A
    reproducible step has a `numbering`.
    """

    def __init__(
        self, context: CallContext, loss_fn: Callable[..., Any], most: int, numbering: Numbering | None = None
    ) -> None:
        self._context, self._loss_fn, self._most, self._numbering = context, loss_fn, most, numbering
        self._views = [view for view in context.views if view.bindings.training]
        kind = OrderedReducer if numbering else Reducer
        self._reducers = [kind(view, context.agenda) for view in self._views]
        for reducer in self._reducers:
            context.callback(reducer.close)
        self._lead = self._views[0].store
        self._weighting = Weighting(context, most, numbering.total if numbering else None)
        self._sums = loss_sums(self._lead)
        self._hooks = TensorHooks([view.store for view in self._views])
        self._counted = self._differentiable = False
        self._begun = 0  # microbatches
        reductions = (how for view in self._views for how in view.store.plan.reductions.values())
        self._communicates = (
            context.lazy or self._weighting.guesses or not all(r.in_place for r in reductions)
        )

    def run(self, microbatches: Sequence[Any], real: int) -> list[GradHandle]:
        """Microbatches after the first `real` are fillers."""
        memory = dict(self._lead.history.rounds)
        # Each microbatch is a round of the agenda if it holds collectives. Otherwise one round holds all.
        rounds = [[i] for i in range(self._most)] if self._communicates else [list(range(len(microbatches)))]
        for indices in rounds:
            final = indices is rounds[-1]
            name, ballot = ("last", self._ballot) if final else ("early", dict)
            for reducer in self._reducers:
                reducer.begin_round(final)
            with self._context.round(memory, name, ballot=ballot) as meetings:
                for index in indices:
                    for reducer in self._reducers:
                        reducer.buckets.last_microbatch = final and index == indices[-1]
                    if index < len(microbatches):
                        meetings.microbatch, self._begun = index, index + 1
                        meetings.filler = index >= real
                        with isolated(self._context, microbatches[index]) as batch:
                            self._microbatch(index, batch, meetings.filler)
                    for reducer in self._reducers:
                        reducer.buckets.flush()
        same_hooks = bool(rounds) and self._context.agenda.votes["hooks"].agreed
        if rounds:  # with none, no rank had a microbatch
            self._check_ballots()
        topology = self._lead.topology
        if topology.first_step and topology.plan.shared_axes and self._lead.device.type != "meta":
            compare_losses(topology, self._sums.vector[LossSums.TOTAL])
        topology.first_step = False
        with phase("reduce"):
            squares = [reducer.finish() for reducer in self._reducers]
            if any(view.store.plan.offloads for view in self._views):
                self._context.agenda.vote()  # it raises any error that a disk has given
            return self._hooks.run(self._handles(squares, memory), same_hooks)

    def _microbatch(self, index: int, batch: Any, filler: bool) -> None:
        context, lead, precision = self._context, self._lead, self._lead.plan.precision
        batch = to_device(batch, lead.device, precision.batch_dtype)
        before = [view.buffers.snapshot(context.buffer_slots) for view in self._views]
        collectives, joined = self._collectives(), context.meetings().joined
        place, number = lead.plan.data_grid.replica, index
        if self._numbering:
            place, number = 0, self._numbering.own[index]
        key = (lead.history.seed, lead.history.calls, place, number)
        with seeded(lead.device, key), torch.enable_grad():
            with phase("forward"), context.autocast(), dtype_hint(lead.plan), ExitStack() as stack:
                if index == 0:
                    for view in self._views:
                        stack.enter_context(view.first_forward())
                params = [view.params() for view in self._views]
                loss = read_loss(self._loss_fn(params, batch, *context.args()), lead.device)
            if filler:
                loss = Loss(loss.total, 0.0)
            else:
                self._sums.add(loss, number)
            trees = zip(self._views, params, strict=True)
            after = [view.buffers.snapshot(context.buffer_slots, tree) for view, tree in trees]
            # Other ranks' losses may then depend on this microbatch, even if it counts nothing itself.
            crosses_ranks = self._collectives() != collectives and may_communicate(loss.total)
            # Even without a gradient, as after frozen layers, its buffers may hold other ranks' statistics.
            shares_buffers = not filler and (crosses_ranks or context.meetings().joined != joined)
            counts = isinstance(loss.count, Tensor) or loss.count > 0
            self._counted |= counts
            self._weighting.agree(loss.count)
            if crosses_ranks or (counts and loss.total.requires_grad):
                with phase("backward"):
                    self._backward(loss, crosses_ranks)
        # Recomputation has updated running statistics a second time.
        for view, new, old in zip(self._views, after, before, strict=True):
            view.buffers.keep(context.buffer_slots, 1.0 if shares_buffers else loss.count, new, old)

    def _collectives(self) -> int:
        """How many collectives the loss has made so far, with fzero or by itself."""
        foreign = self._context.agenda.control.foreign_collectives()
        return self._context.meetings().joined + sum(foreign.values())

    def _backward(self, loss: Loss, crosses_ranks: bool) -> None:
        self._differentiable = True
        seed, weight = self._weighting.weigh(loss.count, crosses_ranks)
        with ExitStack() as stack:
            for view, reducer in zip(self._views, self._reducers, strict=True):
                stack.enter_context(reducer.buckets.collecting(weight / view.store.plan.sharding.predivide))
            loss.total.backward(seed.to(loss.total))

    def _ballot(self) -> dict[str, int]:
        """What the ranks compare when their last round ends."""
        foreign = self._context.agenda.control.foreign_collectives()
        return {
            "aux": self._sums.digest,
            "counted": self._counted,
            "differentiable": self._differentiable,
            "arrived": any(reducer.buckets.any_arrived for reducer in self._reducers),
            "hooks": self._hooks.digest,
            "microbatches": self._begun,
            "foreign": sum(foreign.values()),
        }

    def _check_ballots(self) -> None:
        votes = self._context.agenda.votes
        uneven = votes["foreign"].high and not votes["microbatches"].agreed
        if uneven and self._context.agenda.control.abort_unmatched():
            problem = "the loss calls torch.distributed, but the ranks have different numbers of microbatches"
            raise on_all_ranks(FzeroError(f"{problem}; use fz.collectives, which allow for that"))
        if self._numbering and votes["foreign"].high:
            problem = "fz.reproducible() cannot serve a loss that calls torch.distributed"
            raise on_all_ranks(
                FzeroError(f"{problem}, as its result depends on the ranks; drop one or the other")
            )
        if not votes["aux"].agreed:
            self._sums.agree_on_aux(self._context.agenda.control)
        if votes["counted"].high and not votes["arrived"].high:
            problem = "no trained leaf got a gradient on any rank; compute the loss from its params"
            if votes["differentiable"].high:
                raise on_all_ranks(FzeroError(f"{problem}, as in apply(params, x) rather than model(x)"))
            warnings.warn(f"fzero: {problem}", stacklevel=2)

    def _handles(self, squares: list[Tensor], rounds: Rounds) -> list[GradHandle]:
        """Sums the loss, the count, `aux` and the squares over the ranks, in one all-reduce."""
        had_data = self._sums.vector[LossSums.COUNT] > (math.inf if self._sums.repeats else 0)
        totals = self._sums.over_ranks(self._lead.topology.world, self._context.agenda.control, squares)
        count, scale, handles = totals.vector[LossSums.COUNT], self._weighting.scale, []
        factor = self._weighting.factor(count)
        for view, leaf_squares in zip(self._views, totals.riders, strict=True):
            loss, aux = self._sums.results(totals, view.store.plan.report_dtype)
            if self._numbering:
                buffers = view.buffers.merge_microbatches(self._numbering.most, self._numbering.places)
            else:
                buffers = view.buffers.merge(had_data)
            outcome = Outcome(loss, count, aux, scale, buffers, rounds)
            predivide, summed = view.store.plan.sharding.predivide, rounded(view.store.plan, leaf_squares)
            handles.append(GradHandle(view.store, factor * predivide, summed, outcome, loss))
        return handles
