"""Casts the inputs of a 16-bit module, and of those of its layers that would meet another dtype."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fzero._torch import NormBase, add_input_hook, own_buffers, own_parameters

# These layers raise unless their input has the dtype of their weights, so a cast changes no result.
_STRICT = (
    *(nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.LayerNorm, nn.GroupNorm, nn.PReLU),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell),
)
_STRICT_FORWARDS = {kind.forward for kind in _STRICT}
_OPERANDS = ("input", "input1", "input2", "hx", "query", "key", "value")  # and not the masks, which follow
_MOST_OPERANDS = 3


class LayerCasts:
    """Which of a skeleton's modules need a cast. Without `cast_inputs`, fp32 inputs reach its layers."""

    def __init__(
        self, modules: Sequence[nn.Module], cast_inputs: bool, kept: Mapping[int, tuple[torch.dtype, ...]]
    ) -> None:
        """`kept` has the weights, by id, that their model expects in fp32 when it runs in these dtypes."""
        self._kept = kept
        innermost = (m for m in modules if next(m.children(), None) is None)
        self._layers = [m for m in innermost if own_parameters(m) and not is_mixed(m)]
        self._strict = [m for m in modules if type(m).forward in _STRICT_FORWARDS]
        # The dtypes that can get into the activations. Norms keep their statistics to themselves.
        holders = (m for m in modules if not isinstance(m, NormBase))
        held = (x for m in holders for x in (*own_buffers(m).values(), *vars(m).values()))
        self._dtypes = {x.dtype for x in held if isinstance(x, Tensor) and x.is_floating_point()}
        if not cast_inputs:
            self._dtypes.add(torch.float32)

    def install(self, copies: dict[int, Any], dtype: torch.dtype) -> None:
        """Adds the casts to one copy of the skeleton, whose weights are mostly of `dtype`."""
        # A layer that keeps fp32 weights in a 16-bit model computes in fp32.
        for each in self._layers:
            layer = copies[id(each)]
            if all(w is None or w.dtype == torch.float32 for w in own_parameters(layer).values()):
                if any(dtype in self._kept.get(id(w), ()) for w in own_parameters(each).values()):
                    continue  # the model does its own casts, and may need the wider range afterwards
                layer.register_forward_pre_hook(_widen)
                layer.register_forward_hook(partial(_narrow, dtype))
        if self._dtypes - {dtype}:
            for layer in (copies[id(each)] for each in self._strict):
                weight = own_parameters(layer).get("weight")
                weight = next(layer.parameters(), None) if weight is None else weight
                if weight is not None and weight.dtype == dtype:
                    add_input_hook(layer, _MATCHERS[dtype])


def is_mixed(layer: nn.Module) -> bool:
    """Whether its kernel takes 16-bit inputs, but wants its weights in fp32 like its running statistics."""
    mean = own_buffers(layer).get("running_mean")
    return isinstance(layer, NormBase) and mean is not None and mean.dtype == torch.float32


def cast(tree: Any, dtype: torch.dtype) -> Any:
    def castable(value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype

    if not any(map(castable, optree.tree_leaves(tree))):
        return tree
    return optree.tree_map(lambda value: value.to(dtype) if castable(value) else value, tree)


def _widen(layer: nn.Module, args: Any) -> Any:
    return cast(args, torch.float32)


def _narrow(dtype: torch.dtype, layer: nn.Module, args: Any, output: Any) -> Any:
    return cast(output, dtype)


def _match_weights(dtype: torch.dtype, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Rounds as late as possible: sums with an fp32 buffer stay exact until a 16-bit weight meets them."""
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].dtype == dtype:
        return None
    operands = [_operand(x, dtype) for x in args[:_MOST_OPERANDS]]
    named = {name: _operand(x, dtype) if name in _OPERANDS else x for name, x in kwargs.items()}
    return (*operands, *args[_MOST_OPERANDS:]), named


# Made once, or a compiled model would see a new hook in each step.
_MATCHERS = {dtype: partial(_match_weights, dtype) for dtype in (torch.bfloat16, torch.float16)}


def _operand(value: Any, dtype: torch.dtype) -> Any:
    """Like `cast`, in a form that torch.compile can trace. An LSTM's state is a tuple."""
    if type(value) is tuple:
        return tuple(_operand(each, dtype) for each in value)
    data = value.data if isinstance(value, PackedSequence) else value
    floats = isinstance(data, Tensor) and data.is_floating_point()
    # The caller's own autocast may want the layer to run in fp32.
    return value.to(dtype) if floats and not torch.is_autocast_enabled(data.device.type) else value
