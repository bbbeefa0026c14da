"""How much each microbatch weighs, so that the gradients add up to that of Σtotal / Σcount."""

import torch
from torch import Tensor

from fzero.comm.agenda import Task
from fzero.comm.meetings import Wish
from fzero.params.context import CallContext

Number = Tensor | float  # on the device, or on the host


class Weighting:
    """Backward runs on total · scale / n, and each gradient is multiplied by n again as it enters a bucket.

    n is the microbatch's count, so that fp16 holds its gradients at any number of tokens. But a collective in
    the loss adds up terms of several ranks, which must then share one n: the mean of their counts.

    Sums that are kept in fp16 are also divided by `divisor`, a guess of Σcount that all ranks share. A
    reproducible step, of `numbered` microbatches, guesses from the first that counts.
    """

    def __init__(self, context: CallContext, most_microbatches: int, numbered: int | None) -> None:
        stores = [view.store for view in context.views if view.bindings.training]
        self._context, self._most, self._topology = context, most_microbatches, stores[0].topology
        self.scale = torch.stack([store.counters.loss_scale for store in stores]).min()
        reductions = [(unit, how) for store in stores for unit, how in store.plan.reductions.items()]
        self.guesses = any(torch.float16 in (unit.policy.grad_dtype, how.dtype) for unit, how in reductions)
        self.divisor = torch.full_like(self.scale, not self.guesses)  # 0 until something has counted
        self._own_guess: Number = 0.0
        self._numbered = numbered
        self._guessing = context.agenda.add(Task(self._guess))

    def agree(self, count: Number) -> None:
        """Follows each forward, on all ranks that have the microbatch."""
        if self.guesses and self._numbered:
            own = (torch.zeros_like(self.scale) + count).view(1, 1)
            counts = self._context.meetings().join(Wish.ALL_GATHER, own).values.view(-1)
            first = counts.gather(0, (counts > 0).int().argmax().view(1))[0]
            self.divisor = torch.where(self.divisor > 0, self.divisor, first * self._numbered)

    def weigh(self, count: Number, crosses_ranks: bool) -> tuple[Tensor, Number]:
        """The seed of a backward, and the weight of its gradients. A weight of 0 wipes out NaN."""
        n, zero = count, torch.zeros_like(self.scale)
        if crosses_ranks:
            counts = self._context.meetings().join(Wish.COUNT, (zero + count).view(1, 1))
            n = counts.values[0, 0] / counts.ranks
        seed = torch.where(zero + count > 0, self.scale / n, 0.0) if _may_be_zero(count) else self.scale / n
        if not self.guesses:
            return seed, n
        if not self._numbered:
            self._own_guess = n * self._most
            self._context.agenda.need(self._guessing)
            self._own_guess = 0.0
        return seed, torch.where(self.divisor > 0, n / self.divisor, 0.0)

    def factor(self, count: Tensor) -> Tensor:
        """What turns the summed gradients into the mean, for Σcount. All ranks call it."""
        if self.guesses and self._numbered:  # an idle rank has missed the guess
            self._topology.world.all_reduce(self.divisor, "MAX")()
        return torch.where(count > 0, self.divisor / (count * self.scale), 0.0)

    def _guess(self) -> None:
        total = torch.zeros_like(self.divisor) + self._own_guess
        self._topology.world.all_reduce(total)()
        self.divisor = torch.where(self.divisor > 0, self.divisor, total)


def _may_be_zero(count: Number) -> bool:
    return isinstance(count, Tensor) or count == 0


def may_communicate(total: Tensor) -> bool:
    """Whether the backward of `total` could make a collective. Only custom autograd functions do."""
    seen, nodes = set(), [total.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name():
                return True
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return False
