"""Remembers the forms of results on the meta device. torch finds them in Python, and all layers ask alike."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero._torch import Operator, is_mutating

_PLAIN = (int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_MOST = 2**14


class _Form(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


_forms: dict[Hashable, _Form] = {}  # of the operations that return one new meta tensor


def recall(run: Callable[..., Any], func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Like `run(func, args, kwargs)`."""
    operands: list[Tensor] = []
    key = (func, _key((args, *kwargs.items()), operands), torch.get_default_dtype())
    if is_mutating(func) or not all(x.is_meta for x in operands):
        return run(func, args, kwargs)
    if form := _forms.get(key):
        return torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device="meta")
    result = run(func, args, kwargs)
    if type(result) is Tensor and result.is_meta and result.layout == torch.strided:
        storage = result.untyped_storage()
        if storage.nbytes() == result.nbytes and all(x.untyped_storage() is not storage for x in operands):
            if len(_forms) >= _MOST:
                _forms.clear()
            _forms[key] = _Form(result.shape, result.stride(), result.dtype)
    return result


def _key(value: Any, operands: list[Tensor]) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple([_key(each, operands) for each in value])
    if isinstance(value, Tensor) and value.layout == torch.strided:
        operands.append(value)
        return value.shape, value.stride(), value.dtype
    # 1, 1.0 and True are equal, but promote differently. Anything unusual equals nothing.
    return (type(value), value) if isinstance(value, _PLAIN) else object()
