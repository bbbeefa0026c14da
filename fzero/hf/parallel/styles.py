"""The styles of a `tp_plan`, and the hooks by which one layer computes with its block.

A collective's backward is its transpose, and whole weights sum their gradients over all ranks. So only the
forward needs hooks, and the styles that exist to repair gradients need none.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fzero._torch import own_parameters
from fzero.collectives.functions import all_to_all, axis_index, axis_size, psum


class LayerSplit(NamedTuple):
    kind: type[nn.Module]
    dim: int  # of the weight
    closed: bool  # its input and its output are whole, so the layer could also stay whole


COLUMNS, ROWS = LayerSplit(nn.Linear, 0, closed=False), LayerSplit(nn.Linear, 1, closed=False)
STYLES: dict[str, LayerSplit | None] = {
    "colwise": COLUMNS,
    "rowwise": ROWS,
    "unit_colwise": COLUMNS,
    "unit_rowwise": ROWS,
    "colwise_gather_output": COLUMNS._replace(closed=True),
    "colwise_rep": COLUMNS._replace(closed=True),
    "rowwise_split_input": ROWS._replace(closed=True),
    "rowwise_rep": ROWS._replace(closed=True),
    "embedding_rowwise": LayerSplit(nn.Embedding, 0, closed=True),
    "embedding_colwise": LayerSplit(nn.Embedding, 1, closed=True),
    **dict.fromkeys(["replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params"]),
}


def hook_layer(layer: nn.Module, style: LayerSplit, axis: str) -> None:
    """The caller's own hooks lie outside these, and see what the layers around this one see."""
    after = partial(layer.register_forward_hook, prepend=True)
    if style.kind is nn.Embedding and style.dim == 0:
        layer.register_forward_pre_hook(partial(_own_tokens, axis))
        after(partial(_sum_embeddings, axis))
    elif style.kind is nn.Linear and style.dim == 1:
        if style.closed:
            layer.register_forward_pre_hook(partial(_own_features, axis))
        after(partial(_sum, axis))
    elif style.closed:
        after(partial(_gather, axis))


def add_bias_once(linear: nn.Module, axis: str) -> None:
    """For a layer whose outputs are summed over the ranks."""
    if own_parameters(linear).get("bias") is not None:
        linear.register_forward_pre_hook(partial(_hide_bias, axis))
        linear.register_forward_hook(_restore_bias, prepend=True, always_call=True)


def drop_as_whole(dropout: nn.Module, axis: str) -> None:
    """For dropout on a block of features. All ranks draw alike, and would repeat one mask in each block."""
    if isinstance(dropout, nn.Dropout):
        dropout.register_forward_pre_hook(partial(_pad_features, axis))
        dropout.register_forward_hook(partial(_trim_features, axis), prepend=True)


def _block(axis: str, x: Tensor) -> Tensor:
    width = x.shape[-1] // axis_size(axis)
    return x.narrow(-1, axis_index(axis) * width, width)


def _own_features(axis: str, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return _block(axis, args[0]), *args[1:]


def _sum(axis: str, layer: nn.Module, args: object, output: Tensor) -> Tensor:
    return psum(output, axis)


def _gather(axis: str, layer: nn.Module, args: object, output: Tensor) -> Tensor:
    # An all-gather, but in backward a rank gets only the gradients of its own block: half the bytes of a sum.
    return all_to_all(output.expand(axis_size(axis), *output.shape), axis).movedim(0, -2).flatten(-2)


def _hide_bias(axis: str, linear: nn.Module, args: object) -> None:
    table = own_parameters(linear)
    vars(linear)["whole_bias"] = table["bias"]
    # Zeros and not None, so that all ranks gather and reduce the same leaves in the same order.
    table["bias"] = table["bias"] * (axis_index(axis) == 0)


def _restore_bias(linear: nn.Module, args: object, output: object) -> None:
    if "whole_bias" in vars(linear):
        own_parameters(linear)["bias"] = vars(linear).pop("whole_bias")


def _pad_features(axis: str, dropout: nn.Module, args: tuple[Tensor]) -> Tensor:
    width, index = args[0].shape[-1], axis_index(axis)
    return nn.functional.pad(args[0], (index * width, (axis_size(axis) - 1 - index) * width))


def _trim_features(axis: str, dropout: nn.Module, args: object, output: Tensor) -> Tensor:
    return _block(axis, output).contiguous()  # or autograd would keep the padding


def _own_tokens(axis: str, embedding: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Numbers the tokens from this rank's first row. Those of other ranks become row 0, until the sum."""
    tokens, rows = args[0], embedding.num_embeddings // axis_size(axis)
    start = axis_index(axis) * rows
    # A token outside the vocabulary stays out of range on the nearest rank, which raises as one process does.
    owner = torch.clamp(tokens // rows, 0, axis_size(axis) - 1)
    embedding.of_others = owner != axis_index(axis)
    padding = vars(embedding).setdefault("whole_padding_idx", embedding.padding_idx)
    embedding.padding_idx = padding - start if padding is not None and 0 <= padding - start < rows else None
    return (tokens - start).masked_fill(embedding.of_others, 0), *args[1:]


def _sum_embeddings(axis: str, embedding: Any, args: object, output: Tensor) -> Tensor:
    embedding.padding_idx = vars(embedding).pop("whole_padding_idx")
    return psum(output.masked_fill(vars(embedding).pop("of_others")[..., None], 0), axis)
