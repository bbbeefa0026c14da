"""How much each microbatch weighs, so that the gradients add up to that of Σtotal / Σcount."""

import torch
from torch import Tensor

from fzero.comm.meetings import Wish
from fzero.lowering.plan import Plan
from fzero.params.context import CallContext

Number = Tensor | float  # on the device, or on the host


class Weighting:
    """Backward runs on total · scale / n, and each gradient is multiplied by n again as it enters a bucket.

    Collectives in the loss add up terms of several ranks, so all ranks must use one n. It is 1, except in
    fp16, where it is the largest count of any rank: gradients then stay in range at any number of tokens.
    Sums that are kept in fp16 are also divided by `divisor`, a guess of Σcount.
    """

    def __init__(self, context: CallContext, most_microbatches: int) -> None:
        self._context = context
        stores = [view.store for view in context.views if view.bindings.training]
        self.scale = torch.stack([store.counters.loss_scale for store in stores]).min()
        reductions = [(unit, how) for store in stores for unit, how in store.plan.reductions.items()]
        self._sums_in_fp16 = any(torch.float16 in (u.policy.grad_dtype, how.dtype) for u, how in reductions)
        self._in_fp16 = self._sums_in_fp16 or any(_in_fp16(view.store.plan) for view in context.views)
        self._microbatches = most_microbatches * stores[0].plan.world_size
        self.divisor = torch.full_like(self.scale, not self._sums_in_fp16)  # 0 until something has counted

    def weigh(self, count: Number, matters: Number) -> tuple[Tensor, Number]:
        """The seed of a microbatch's backward, and the weight of its gradients. Every microbatch asks."""
        n: Number = 1.0
        if self._in_fp16:
            n = torch.zeros_like(self.scale) + count
            if not self._context.agenda.control.alone:
                n = self._context.meetings().join(Wish.MAX, n.view(1, 1)).values[0, 0]
        seed = torch.zeros_like(self.scale) + _if_positive(count, self.scale / n)
        if self._sums_in_fp16:
            self.divisor = torch.where(self.divisor > 0, self.divisor, n * self._microbatches)
            n = _if_positive(self.divisor, n / self.divisor)
        return seed, _if_positive(matters, n)  # a weight of 0 also wipes out NaN


def _in_fp16(plan: Plan) -> bool:
    """A loss scale is also a sign of it: the loss may have an autocast of its own."""
    dtypes = {plan.precision.dtype, *(unit.policy.dtype for unit in plan.units)}
    return torch.float16 in dtypes or plan.precision.loss_scale.maximum != 1


def _if_positive(test: Number, value: Number) -> Number:
    """`value` if `test` is above 0, and otherwise 0. A test on the device is not read."""
    if isinstance(test, Tensor):
        return torch.where(test > 0, torch.zeros_like(test) + value, 0.0)
    return value if test > 0 else 0.0
