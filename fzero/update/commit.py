"""The update: decides whether to skip, prepares everything that can fail, and only then writes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fzero.grads.handle import GradHandle
from fzero.grads.phases import phase
from fzero.transforms.hyperparams import Clock
from fzero.update.fused import prepare_fused
from fzero.update.rules import PreparedUpdate
from fzero.update.skips import Verdict, advance_counters, check_skip_limit, judge


class _MetricsFields(NamedTuple):
    loss: Tensor
    grad_norm: Tensor
    lr: Tensor
    loss_scale: Tensor
    skipped: Tensor
    aux: Any


class Metrics(_MetricsFields):
    """What a step reports: 0-d tensors on the state's device, the same on every rank.

    Attributes:
        loss: Σtotal / Σcount over all microbatches and ranks.
        grad_norm: of the mean gradient, unscaled and before clipping.
        lr: of the last optimizer in the chain that has one, or else NaN.
        loss_scale: the one that backward ran at.
        skipped: whether the update was left out, as the gradient was not finite or nothing was counted.
        aux: the loss's `aux`, averaged or merged as `Aux` asks, or None.

    >>> tx = fz.sgd(0.5)
    >>> state = fz.init(tx, {"w": torch.ones(())})
    >>> state, metrics = fz.make_step(tx, lambda params, x: params["w"] * x)(state, 3.0)
    >>> float(metrics.loss), float(metrics.grad_norm), float(metrics.lr), bool(metrics.skipped)
    (3.0, 3.0, 0.5, False)
    """

    # The trained paths, their squares and the gradient's factor. It is no field, as programs unpack the six.
    _squares: tuple[tuple[str, ...], Tensor, Tensor] | None = None
    _norms: dict[str, Tensor] | None = None

    @property
    def grad_norms(self) -> dict[str, Tensor]:
        """Like `grad_norm`, for each trained leaf by path. It needs no pass over the gradients.

        >>> tx = fz.sgd(0.5)
        >>> state = fz.init(tx, {"w": torch.ones(4), "b": torch.ones(())})
        >>> fz.make_step(tx, lambda params, x: x * params["w"].sum() + params["b"])(state, 3.0)[1].grad_norms
        {'w': tensor(6.), 'b': tensor(1.)}
        """
        if self._squares is None:
            raise AttributeError("these Metrics were built from fields; read grad_norms from the step's own")
        if self._norms is None:
            paths, squares, factor = self._squares
            norms = (squares.sqrt() * factor).to(self.grad_norm.dtype)
            self._norms = dict(zip(paths, norms.unbind(), strict=True))
        return self._norms

    def _replace(self, /, **changes: Any) -> Self:  # type: ignore[override]
        new = super()._replace(**changes)
        new._squares = self._squares
        return new


def report(grads: GradHandle, verdict: Verdict) -> Metrics:
    plan, outcome, norm = grads.store.plan, grads.outcome, grads.norm
    rates = [rate for bound in plan.rules if (rate := getattr(bound.rule, "lr", None)) is not None]
    lr = Clock(grads.store.counters.step, grads.store.hyperparams).value(rates[-1]) if rates else math.nan
    numbers = (outcome.loss, norm, torch.zeros_like(norm) + lr, outcome.loss_scale)
    loss, norm, lr, scale = (number.to(plan.report_dtype, copy=True) for number in numbers)
    metrics = Metrics(loss, norm, lr, scale, verdict.skip.clone(), outcome.aux)
    metrics._squares = (tuple(plan.leaf_index), grads.squares, grads.factor)
    return metrics


def update(handles: Sequence[GradHandle], retire: Callable[[], None]) -> list[Metrics]:
    """Changes the handles' stores in place. Until the first write, an error leaves them all as they were.

    `retire` runs after the last write, while the stores still refuse use, to give up the old states.
    """
    with phase("update"), torch.no_grad():
        stores, verdict = [grads.store for grads in handles], judge(handles)
        prepared = [PreparedUpdate(grads, verdict.skip) for grads in handles]
        with stores[0].topology.control.together():  # no rank writes unless all can
            metrics = [report(grads, verdict) for grads in handles]
            counters = [advance_counters(store, verdict) for store in stores]
            kernels = [prepare_fused(x.store, x.clock, x.factors, verdict.skip) for x in prepared]
            for each in prepared:
                each.rehearse()
            check_skip_limit(stores, counters, verdict)
            for store in stores:
                store.settle()
        for store in stores:
            store.broken = "an update stopped half-way through it"
        for grads, rest, run_kernels, advanced in zip(handles, prepared, kernels, counters, strict=True):
            store = grads.store
            run_kernels()
            rest.write()
            store.gather_weights()
            store.counters = advanced
            store.history = replace(store.history, calls=store.history.calls + 1, rounds=grads.outcome.rounds)
        retire()
        for store in stores:
            store.broken = None
    return metrics
