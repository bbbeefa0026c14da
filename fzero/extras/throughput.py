"""How fast a run trains, by the wall clock: in samples, in tokens, and against the devices' peak."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from fzero.errors import FzeroError, check_count, check_number
from fzero.lowering.plan import Plan
from fzero.update.commit import Metrics

Tokens = int | Callable[[Metrics], Any]
# Operations for each weight and token: two in forward, two for the input's gradient, two for its own.
_FLOPS = {"trained": 6, "frozen": 4, "buffer": 0}


class Throughput:
    """The rates of the steps since the last report. The arguments are those of `Monitor`."""

    def __init__(
        self,
        batch_size: int | None,
        tokens_per_step: Tokens | None,
        flops_per_token: float | None,
        peak_flops: float | None,
    ) -> None:
        if not (tokens_per_step is None or callable(tokens_per_step)):
            tokens_per_step = check_count("Monitor", "tokens_per_step", tokens_per_step)
        for name, flops in (("flops_per_token", flops_per_token), ("peak_flops", peak_flops)):
            if flops is not None:
                check_number("Monitor", name, flops, open_low=True)
                if tokens_per_step is None or peak_flops is None:
                    raise FzeroError(
                        f"Monitor: {name} is for MFU, which needs tokens_per_step and peak_flops"
                    )
        self._batch_size, self._tokens_per_step = batch_size, tokens_per_step
        self._flops_per_token, self._peak_flops = flops_per_token, peak_flops
        self._mfu_per_rate = 0.0  # the MFU at one token a second
        self._since, self._steps, self._tokens = 0.0, 0, 0.0

    def start(self, plan: Plan) -> None:
        if self._peak_flops:
            flops = self._flops_per_token or sum(_FLOPS[leaf.kind] * leaf.numel for leaf in plan.tree.leaves)
            self._mfu_per_rate = flops / (self._peak_flops * plan.world_size)
        self._since, self._steps, self._tokens = time.monotonic(), 0, 0.0

    def add(self, steps: Sequence[Metrics]) -> None:
        """Counts steps, even if counting their tokens raises. This may wait for the device."""
        tokens = self._tokens_per_step or 0
        self._steps += len(steps)
        self._tokens += sum(float(tokens(metrics) if callable(tokens) else tokens) for metrics in steps)

    def report(self) -> dict[str, float]:
        """Call it once the device has caught up."""
        now, rates = time.monotonic(), {}
        if self._batch_size:
            rates["samples_per_second"] = self._steps * self._batch_size / (now - self._since)
        if self._tokens_per_step:
            rates["tokens_per_second"] = self._tokens / (now - self._since)
        if self._peak_flops:
            rates["mfu"] = rates["tokens_per_second"] * self._mfu_per_rate
        self._since, self._steps, self._tokens = now, 0, 0.0
        return rates
