"""Decides whether one operator treats each token by itself, from the shapes of its inputs and outputs.

The number of tokens is a prime that divides no other size, so a dimension holds tokens exactly if it is a
multiple of that prime. What is not known to be harmless is refused. Features that a tensor axis cuts are
judged in the same way, in the place of the tokens.
"""

import math
from typing import Any

import optree
import torch
from torch import Tensor

from fzero._torch import Operator, argument_defaults


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These may make tokens from nothing, or lose them: the result does not depend on a token's place.
_FILLS = _names("""
    empty empty_strided zeros ones full rand randn new_empty new_zeros new_ones new_full expand
""")
_RESHAPES = _names("view _unsafe_view _reshape_alias")
# These are harmless if every output has the tokens once. A product over the tokens loses them.
_KEEP_PLACES = _RESHAPES | _names("""
    t transpose permute unsqueeze squeeze stack alias detach clone copy _to_copy lift_fresh repeat
    empty_like zeros_like ones_like full_like rand_like randn_like fill zero bernoulli uniform normal
    exponential    native_dropout view_as_real view_as_complex complex polar masked_fill where floor_divide
    mm addmm bmm baddbmm mv embedding _prelu_kernel log_sigmoid_forward
""")
_NORMS = _names("native_layer_norm _fused_rms_norm")


def token_dims(x: Tensor, tokens: int) -> list[int]:
    """A dimension that holds the tokens twice over is listed twice."""
    return [dim for dim, size in enumerate(x.shape) for n in (1, 2) if size and size % tokens**n == 0]


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in optree.tree_leaves(tree) if isinstance(x, Tensor)]  # type: ignore[var-annotated]


def objection(func: Operator, args: Any, kwargs: dict[str, Any], result: Any, tokens: int) -> str | None:
    """What the operator does that a rank cannot do with a part of the tokens, if anything."""
    name = func.__name__.partition(".")[0].removesuffix("_")
    inputs = [x for x in tensors_in((args, kwargs)) if token_dims(x, tokens)]
    outputs = tensors_in(result)
    counts = [len(token_dims(x, tokens)) for x in outputs]
    if any(count > 1 for count in counts):
        return f"relates pairs of tokens outside the attention interface, with {name}"
    if name in _FILLS or not (inputs or any(counts)):
        return None
    if not inputs:
        return f"computes from the tokens' places in its part of the sequence, with {name}"
    named = dict(zip(argument_defaults(func), args, strict=False)) | kwargs
    if not (outputs and all(counts) and _keeps_places(func, name, named, result, tokens)):
        return f"mixes tokens outside the attention interface, with {name}"
    return None


def _keeps_places(func: Operator, name: str, named: dict[str, Any], result: Any, tokens: int) -> bool:
    first = tensors_in(list(named.values()))[0]
    dims = token_dims(first, tokens)
    if name in _RESHAPES:
        before, after = _tokens_before(first, tokens), _tokens_before(result, tokens)
        return None in (before, after) or before == after
    if name == "embedding":
        return not dims
    if name in _KEEP_PLACES or torch.Tag.pointwise in func.tags:
        return True
    if name in _NORMS:
        return all(dim < first.ndim - len(named["normalized_shape"]) for dim in dims)
    if name == "constant_pad_nd":
        return not any(any(named["pad"][2 * (first.ndim - 1 - dim) :][:2]) for dim in dims)
    if name in ("index", "index_put"):
        return all(index is None for dim in dims for index in named["indices"][dim : dim + 1])
    if name == "slice" and result.shape == first.shape:
        return True
    if (along := _dims_of(func, named)) is None:
        return False
    operands = named["tensors"] if name == "cat" else [first]
    return not any(dim % x.ndim in token_dims(x, tokens) for x in operands for dim in along)


def _dims_of(func: Operator, named: dict[str, Any]) -> list[int] | None:
    """The dimensions along which the operator works, or None if it does not say."""
    defaults = argument_defaults(func)
    along = next((named.get(key, defaults[key]) for key in ("dim", "dims") if key in defaults), None)
    return [along] if isinstance(along, int) else along or None


def _tokens_before(x: Tensor, tokens: int) -> int | None:
    """The size of all that precedes the tokens, if they have a dimension to themselves."""
    return math.prod(x.shape[: x.shape.index(tokens)]) if tokens in x.shape else None
