"""Forward and backward over the microbatches of one step."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fzero.comm.agenda import Rounds, Task
from fzero.comm.control import Extremes
from fzero.errors import FzeroError
from fzero.grads.batch import to_device
from fzero.grads.handle import GradHandle, Outcome
from fzero.grads.hooks import TensorHooks
from fzero.grads.loss import Loss, LossSums, read_loss
from fzero.grads.phases import phase
from fzero.grads.reduce import Reducer
from fzero.params.context import CallContext
from fzero.params.dtype_hint import dtype_hint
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
        reductions = [(unit, how) for v in self._views for unit, how in v.store.plan.reductions.items()]
        # Sums weighted by token counts would overflow fp16, so there they are divided by a guess of Σcount.
        in_fp16 = any(torch.float16 in (unit.policy.grad_dtype, how.dtype) for unit, how in reductions)
        self._guess = torch.zeros_like(self._scale) if in_fp16 else None
        self._count: Tensor | float = 0.0  # this rank's part in the guess
        self._guessing = context.agenda.add(Task(self._guess_count))
        self._communicates = context.lazy or in_fp16 or not all(how.in_place for _, how in reductions)

    def run(self, microbatches: Sequence[Any]) -> list[GradHandle]:
        memory = dict(self._lead.history.rounds)
        # Each microbatch is a round of the agenda if it holds collectives. Otherwise one round holds all.
        rounds = [[i] for i in range(self._most)] if self._communicates else [list(range(len(microbatches)))]
        for indices in rounds:
            final = indices is rounds[-1]
            with self._context.round(memory, "last" if final else "early"):
                for index in indices:
                    for reducer in self._reducers:
                        reducer.buckets.last_microbatch = final and index == indices[-1]
                    if index < len(microbatches):
                        self._microbatch(index, microbatches[index])
                    for reducer in self._reducers:
                        reducer.buckets.flush()
        with phase("reduce"):
            squares = [reducer.finish() for reducer in self._reducers]
            hooks = TensorHooks(self._context.agenda.call, [view.store for view in self._views])
            votes = self._agree(hooks.digest)
            return hooks.run(self._handles(squares, memory), votes["hooks"].agreed)

    def _microbatch(self, index: int, batch: Any) -> None:
        context, lead, precision = self._context, self._lead, self._lead.plan.precision
        batch = to_device(batch, lead.device, precision.batch_dtype)
        before = [view.buffers.snapshot(context.buffer_slots) for view in self._views]
        seed = (lead.history.seed, lead.history.calls, lead.plan.rank, index)
        with seeded(lead.device, seed), torch.enable_grad():
            with phase("forward"), context.autocast(), dtype_hint(lead.plan):
                params = [view.params() for view in self._views]
                loss = read_loss(self._loss_fn(params, batch, *context.args()), lead.device)
            self._sums.add(loss)
            after = [view.buffers.snapshot(context.buffer_slots) for view in self._views]
            if isinstance(loss.count, Tensor) or loss.count > 0:
                self._counted = True
                if loss.total.requires_grad:
                    with phase("backward"):
                        self._backward(loss)
        # Recomputation has updated running statistics a second time.
        for view, new, old in zip(self._views, after, before, strict=True):
            view.buffers.keep(context.buffer_slots, loss.count, new, old)

    def _backward(self, loss: Loss) -> None:
        self._differentiable, weight = True, loss.count
        if self._guess is not None:
            self._count = loss.count
            self._context.agenda.need(self._guessing)
            self._count, weight = 0.0, torch.where(self._guess > 0, weight / self._guess, 0.0)
        # Backward runs on the mean, so fp16 holds it at any number of tokens; the weight follows in fp32.
        count = torch.where(loss.count > 0, loss.count, 1.0) if isinstance(loss.count, Tensor) else loss.count
        with ExitStack() as stack:
            for view, reducer in zip(self._views, self._reducers, strict=True):
                stack.enter_context(reducer.buckets.collecting(weight / view.store.plan.sharding.predivide))
            loss.total.backward((self._scale / count).to(loss.total))

    def _guess_count(self) -> None:
        assert self._guess is not None
        total = torch.zeros_like(self._guess) + self._count * self._most
        self._lead.topology.data.all_reduce(total)()
        self._guess = torch.where(self._guess > 0, self._guess, total)

    def _agree(self, hooks: int) -> dict[str, Extremes]:
        """The last vote before the update. It raises any error that a rank has held back."""
        arrived = any(reducer.buckets.any_arrived for reducer in self._reducers)
        votes = self._context.agenda.vote(
            aux=self._sums.digest,
            counted=self._counted,
            differentiable=self._differentiable,
            arrived=arrived,
            hooks=hooks,
        )
        if not votes["aux"].agreed:
            self._sums.agree_on_aux(self._context.agenda.control)
        if votes["counted"].high and not votes["arrived"].high:
            problem = "no trained leaf got a gradient on any rank; compute the loss from its params"
            if votes["differentiable"].high:
                raise FzeroError(f"{problem}, as in apply(params, x) rather than model(x)")
            warnings.warn(f"fzero: {problem}", stacklevel=2)
        return votes

    def _handles(self, squares: list[Tensor], rounds: Rounds) -> list[GradHandle]:
        """Sums the loss, the count, `aux` and the squares over the ranks, in one all-reduce."""
        own = self._sums.vector
        had_data = own[LossSums.COUNT] > 0
        parts = [own, had_data.to(own.dtype).view(1), *squares]
        self._lead.topology.world.all_reduce(joined := torch.cat(parts))()
        sums, ranks_with_data, *squares = joined.split([len(part) for part in parts])
        count, guess, handles = sums[LossSums.COUNT], 1.0 if self._guess is None else self._guess, []
        factor = torch.where(count > 0, guess / (count * self._scale), 0.0)
        for view, leaf_squares in zip(self._views, squares, strict=True):
            loss, aux = self._sums.means(sums, view.store.plan.report_dtype)
            buffers = view.buffers.merge(had_data, ranks_with_data[0])
            outcome = Outcome(loss, count, aux, self._scale, buffers, rounds)
            predivide = view.store.plan.sharding.predivide
            handles.append(GradHandle(view.store, factor * predivide, leaf_squares, outcome))
        return handles
