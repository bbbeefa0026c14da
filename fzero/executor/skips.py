"""Raises after too long a run of skipped steps, without making a step wait for the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.executor import loss
from fzero.executor.store import Store
from fzero.storage.device import is_accelerator, pinned_like, record_event
from fzero.transforms.recipe import SkipLimit

# How many calls old a GPU's report is when it is read. It is fixed, so all ranks raise in the same call.
LAG = 2


@dataclass(frozen=True)
class _Report:
    values: Tensor  # on the host: how far the run is past its limit, the first bad leaf, and how many are bad
    copied: Any
    stores_paths: list[dict[str, int]]


def watch(stores: Sequence[Store], streaks: Sequence[Tensor], finite: Tensor) -> None:
    """`finite` has one flag for each trained leaf of each store."""
    limits = [store.plan.recipe.get(SkipLimit).limit for store in stores]
    excess = torch.stack([streak - limit for streak, limit in zip(streaks, limits, strict=True)]).max()
    values = torch.stack([excess, finite.int().argmin(), (~finite).sum()])
    lag, copied = 0 if loss.on_host(values) else LAG, None
    if is_accelerator(values.device):
        values = pinned_like(values).copy_(values, non_blocking=True)
        copied = record_event(stores[0].device)
    reports = stores[0].cache.setdefault("skips", [])
    reports.append(_Report(values, copied, [store.plan.numbers for store in stores]))
    if len(reports) <= lag:
        return
    report = reports.pop(0)
    if report.copied is not None and not report.copied.query():
        report.copied.synchronize()
    if report.values.is_meta:
        return
    excess, first, bad = report.values.tolist()
    if excess > 0 and bad:
        reports.clear()
        path = [path for paths in report.stores_paths for path in paths][first]
        others = f" and {bad - 1} other leaves" if bad > 1 else ""
        raise FzeroError(
            f"more than {min(limits)} steps in a row were skipped, the last for Inf or NaN in the gradient "
            f"of {path!r}{others}. None was applied, and the state is still usable; check the data and "
            "the loss, lower the learning rate, or allow more with fz.skip_limit"
        )
