"""Names the traits of the caller's tensors that a state cannot keep."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fzero._torch import has_own_operators
from fzero.errors import FzeroError
from fzero.layout.deferred import Deferred
from fzero.layout.tree import Leaf

VIEW_ATTRIBUTES = (
    "path",
    "bindings",
    "source",
    "meta",
    "carried",
)  # the weights that a loss sees have their own
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def check_traits(leaves: Sequence[Leaf], tensors: Mapping[str, Tensor]) -> None:
    for leaf in leaves:
        _check_carried(leaf)
        _check_codes(leaf, tensors[leaf.path])
    check_shared_memory(leaves)
    if reordered := [path for path, tensor in tensors.items() if _is_channels_last(tensor)]:
        _warn(
            f"the state holds channels_last weights such as {reordered[0]!r} in contiguous order, with the "
            "same values; to run convolutions in that format, pass their inputs as channels_last"
        )


def _check_carried(leaf: Leaf) -> None:
    for carried in leaf.origin.carried:
        if carried.subclass and has_own_operators(carried.subclass):
            raise FzeroError(
                f"{leaf.path!r} is a {carried.subclass.__name__}, whose own __torch_function__ or "
                "__torch_dispatch__ a state cannot keep; pass a plain tensor, and do that work in the forward"
            )
        if taken := [name for name in VIEW_ATTRIBUTES if name in carried.attributes]:
            _warn(f"the loss does not see the attribute {taken[0]!r} of {leaf.path!r}; give it another name")


def _check_codes(leaf: Leaf, tensor: Tensor) -> None:
    codes = tensor.term.formula.codes if isinstance(tensor, Deferred) else None
    if (
        codes
        and leaf.kind != "buffer"
        and not leaf.origin.exact
        and leaf.dtype.is_floating_point
        and leaf.dtype.itemsize > 1
    ):
        raise FzeroError(
            f"{leaf.path!r} is {leaf.dtype}, but {codes!r} in the files holds quantised codes, which mean "
            "nothing without their scales; use hf.from_pretrained with the model's quantization_config, or "
            "weights that are not quantised"
        )


def check_shared_memory(leaves: Sequence[Leaf]) -> None:
    """A state gives each leaf its own memory, so the update of one no longer reaches the other."""
    kinds, followers = {leaf.path: leaf.kind for leaf in leaves}, []
    for leaf in leaves:
        if leaf.kind != "trained":
            continue
        for other in leaf.overlaps:
            if kinds[other] == "trained":
                raise FzeroError(
                    f"{leaf.path!r} and {other!r} are different tensors that share memory; to tie them, use "
                    "one tensor for both, as in b.weight = a.weight, and to part them, clone one"
                )
            followers.append((other, leaf.path))
    if followers:
        follower, trained = followers[0]
        _warn(
            f"{follower!r} shares memory with {trained!r}, but will not follow its updates; clone it if that "
            "is meant, or else detach the trained weight in the forward"
        )


def _is_channels_last(tensor: Tensor) -> bool:
    order = _FORMATS.get(tensor.ndim)
    return order is not None and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=order)


def _warn(message: str) -> None:
    warnings.warn(f"fzero: {message}", stacklevel=2)
