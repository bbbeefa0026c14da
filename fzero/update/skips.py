"""Skipped steps: the verdict, the loss scale that follows it, and the limit. None waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.grads.handle import GradHandle
from fzero.state.store import Counters, SkipReport, Store
from fzero.storage.device import is_accelerator, pinned_like, record_event
from fzero.transforms.recipe import SkipLimit

# How many calls old an accelerator's report is when it is read. It is fixed, so all ranks raise together.
LAG = 2


class Verdict(NamedTuple):
    """Whether a step is skipped, and why, as flags on the device."""

    finite: Tensor  # for each trained leaf of each state
    overflow: Tensor
    skip: Tensor  # for an overflow, or because nothing was counted


def judge(handles: Sequence[GradHandle]) -> Verdict:
    """States that share a loss skip together."""
    finite = torch.cat([grads.squares for grads in handles]).isfinite()
    overflow = ~finite.all()
    return Verdict(finite, overflow, overflow | ~(handles[0].outcome.count > 0))


def advance_counters(store: Store, verdict: Verdict) -> Counters:
    """The counters that follow a step. One that counted nothing leaves the loss scale as it is."""
    old, scaler = store.counters, store.plan.precision.loss_scale
    overflow, skip = verdict.overflow, verdict.skip
    # While the scale can still fall, an overflow is no sign of trouble.
    stuck = overflow & (old.loss_scale <= scaler.floor)
    new = old._replace(step=old.step + ~skip, streak=torch.where(skip, old.streak + stuck, 0))
    if scaler.floor >= scaler.maximum:  # a fixed scale
        return new
    before, empty = (old.loss_scale, old.clean, old.grace), skip & ~overflow
    pairs = zip(before, scaler.advance(*before, overflow), strict=True)
    scale, clean, grace = (torch.where(empty, kept, moved) for kept, moved in pairs)
    return new._replace(loss_scale=scale, clean=clean, grace=grace)


def check_skip_limit(stores: Sequence[Store], counters: Sequence[Counters], verdict: Verdict) -> None:
    """Raises after too long a run of skipped steps: on a CPU at once, and on an accelerator `LAG` late."""
    limits = [store.plan.recipe.get(SkipLimit).limit for store in stores]
    excess = torch.stack([new.streak - limit for new, limit in zip(counters, limits, strict=True)]).max()
    values, arrived = torch.stack([excess, verdict.finite.int().argmin(), (~verdict.finite).sum()]), None
    if is_accelerator(stores[0].device):
        values = pinned_like(values).copy_(values, non_blocking=True)
        arrived = record_event(stores[0].device)
    reports = stores[0].skip_reports
    reports.append(SkipReport(values, arrived, [store.plan.leaf_index for store in stores]))
    if len(reports) <= (LAG if arrived else 0):
        return
    report = reports.pop(0)
    if report.arrived and not report.arrived.query():
        report.arrived.synchronize()
    past_limit, first, bad = (0, 0, 0) if report.values.is_meta else report.values.tolist()
    if past_limit > 0 and bad:
        reports.clear()
        path = [path for paths in report.paths for path in paths][first]
        others = f" and {bad - 1} other leaves" if bad > 1 else ""
        raise FzeroError(
            f"more than {min(limits)} steps in a row were skipped, the last for Inf or NaN in the gradient "
            f"of {path!r}{others}. None was applied; check the data, the loss and whether the weights are "
            "finite, lower the learning rate, or allow more with fz.skip_limit"
        )
