"""Lets peft add adapters to a model of deferred weights, without the memory of the whole model."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fzero.layout.deferred import Deferred, computed, expands
from fzero.layout.formulas import constant

_PRODUCTS = (Tensor.matmul, Tensor.__matmul__, torch.matmul)
_SET_DATA = vars(Tensor.__base__)["data"].__set__


class Adapting(TorchFunctionMode):
    """Methods such as PiSSA subtract a product of low rank from each weight. This keeps only its factors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and not kwargs and _is_low_rank(*args):
            args = [x if isinstance(x, Deferred) else Deferred.of(constant(x), x.device) for x in args]
        elif func == _SET_DATA and not isinstance(args[0], Deferred):
            # An adapter that is a view of some factorisation would keep all of that.
            args = (args[0], computed(args[1]).clone())
        return func(*args, **(kwargs or {}))


def _is_low_rank(left: Tensor, right: Tensor) -> bool:
    if left.ndim != 2 or right.ndim != 2 or left.is_meta or right.is_meta:
        return False
    return expands([left, right], torch.empty(len(left), right.shape[1], device="meta"))
