"""What each operation, kernel, collective and copy of a dry run costs on the clock."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from fzero._torch import FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD, Operator
from fzero.planner.clock import Clock, Transfer
from fzero.planner.rates import Rates

_COPIES = {"clone", "copy_", "_to_copy"}
_FREE = {"_unsafe_view", "set_", "new_empty", "new_empty_strided", "_local_scalar_dense"}
# Of their first argument, these read nothing, or only what they return.
_WRITE_ONLY = {"copy_", "zero_", "fill_", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like"}
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}


class Costs:
    """Charges work to its `clock`. An operation is bound by its arithmetic or by its bytes.

    With `autocast`, which the meta device lacks, fp32 products count as 16-bit ones.
    """

    def __init__(self, rates: Rates, autocast: bool) -> None:
        self.clock, self._rates, self._autocast = Clock(), rates, autocast
        self._flop_formulas = FlopCounterMode(display=False).flop_registry

    def operation(self, func: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name, rates = func.__name__.partition(".")[0], self._rates
        inputs, outputs = list(_tensors(args)), list(_tensors([result]))
        if name in _FREE or not outputs:
            return
        read = inputs[1:] if name in _WRITE_ONLY else inputs[1:] + outputs if name in _LOOKUPS else inputs
        # An expanded tensor is read once.
        nbytes = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in read + outputs)
        if not any(x.is_meta for x in outputs):
            self.clock.idle("host", name, nbytes / rates.host_memory)
            return
        kind, flops = self._arithmetic(func, name, args, kwargs, result)
        rate = rates.attention if kind == "attention" else rates.matmul
        if flops and not self._autocast and outputs[0].itemsize > 2:
            rate = rates.matmul_fp32
        self.clock.compute(kind, name, max(flops / rate, nbytes / rates.memory))

    def kernel(self, name: str, nbytes: int, on_host: bool) -> None:
        if on_host:
            self.clock.idle("host", name, nbytes / self._rates.host_memory)
        else:
            self.clock.compute("kernels", name, nbytes / self._rates.memory)

    def collective(self, lane: str, name: str, ranks: Sequence[int], rank: int, sent_bytes: int) -> Transfer:
        if name == "all_to_all":  # all pairs talk at once
            busy = self._rates.all_to_all_seconds(ranks, rank, sent_bytes)
            return self.clock.start(lane, name, busy, self._rates.latency)
        hops = (len(ranks) - 1) * (2 if name == "all_reduce" else 1)
        busy = self._rates.ring_seconds(ranks, rank, sent_bytes)
        return self.clock.start(lane, name, busy, hops * self._rates.latency)

    def copy(self, source: str, target: str, nbytes: int, after: Transfer | None) -> Transfer:
        """Between two of "device", "host" and "disk". Each direction of the bus is a link of its own."""
        name, busy = f"{source} to {target}", {}
        if "device" in (source, target):
            busy["bus in" if target == "device" else "bus out"] = nbytes / self._rates.bus
        if "disk" in (source, target):
            busy["disk"] = nbytes / self._rates.disk
        return self.clock.start(name, name, busy, self._rates.latency, after)

    def _arithmetic(
        self, func: Operator, name: str, args: Any, kwargs: dict[str, Any], result: Any
    ) -> tuple[str, float]:
        """The operation's kind, and how many multiplications and additions it makes."""
        if func is FUSED_ATTENTION:
            return "attention", _attention_flops(args[:3], causal=any(args[4:5]))
        if func is FUSED_ATTENTION_BACKWARD:  # five products, where the forward has two
            return "attention", 2.5 * _attention_flops(args[1:4], causal=args[7])
        if name == "_grouped_mm":  # of experts: each row meets one of them
            return "matmul", 2 * args[0].numel() * args[1].shape[-1]
        if formula := self._flop_formulas.get(func.overloadpacket):
            return "matmul", formula(*args, **kwargs, out_val=result)
        return "copies" if name in _COPIES else "other", 0


def _attention_flops(operands: Sequence[Tensor], causal: bool) -> float:
    query, key, value = operands
    pairs = math.prod(query.shape[:-1]) * key.shape[-2] * (0.5 if causal else 1)
    return 2 * pairs * (query.shape[-1] + value.shape[-1])


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            yield value
