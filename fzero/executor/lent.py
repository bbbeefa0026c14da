"""The tensors that a state lends to a caller's function. They refuse writes, and die with the call."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from fzero.errors import FzeroError

shares_memory: Callable[[Tensor, Any], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Role:
    """How a module should run on these weights."""

    training: bool
    input_dtype: torch.dtype | None


def written_error(path: str) -> FzeroError:
    return FzeroError(
        f"the parameter {path!r} must not be written to; work on a clone, mark it as fz.Buffer, "
        "or change it between steps with state.replace(params=...)"
    )


def expired_error(path: str) -> FzeroError:
    return FzeroError(
        f"the parameter {path!r} was used after the call that lent it had ended; keep a clone of it instead, "
        "or read it with fz.full_params(state)"
    )


class Lent(Tensor):
    """Like `nn.Parameter`, it costs operations nothing, and they return plain tensors."""

    path: str
    role: Role | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(values: Tensor, path: str, role: Role | None = None, requires_grad: bool = False) -> "Lent":
        lent: Any = Tensor._make_subclass(Lent, values, requires_grad)
        lent.path, lent.role = path, role
        return lent

    def check_writable(self) -> None:
        raise written_error(self.path)

    def _alias(self) -> Tensor:
        # Compiled code takes a subclass only as a Parameter whose `.data` is plain. A write to that is still
        # found, by its version.
        return self.detach() if is_in_torch_dispatch_mode() else Lent.of(self, self.path)

    _is_param = property(lambda self: self.role is not None)  # what isinstance(x, nn.Parameter) reads
    data = property(lambda self: self._alias(), lambda self, value: Lent.check_writable(self))  # type: ignore[assignment]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _guard(name: str) -> None:
    # Autograd refuses some writes by itself, but its error names no leaf.
    def method(self: Lent, *args: Any, **kwargs: Any) -> Any:
        self.check_writable()
        return getattr(Tensor, name)(self, *args, **kwargs)

    setattr(Lent, name, method)


for _name in dir(Tensor):
    if _name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__setitem__") or (
        _name.endswith("_") and _name[0] != "_" and _name not in ("requires_grad_", "detach_")
    ):
        _guard(_name)


class Expired(Tensor):
    """What a lent tensor turns into, as the next update changes the memory under it."""

    path: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = [*args, *(kwargs or {}).values()]
        values += [each for value in values if isinstance(value, list | tuple) for each in value]
        raise expired_error(next(value.path for value in values if isinstance(value, Expired)))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<expired {self.path!r}>"


def let_go(tensors: Iterable[Tensor]) -> None:
    """Parts expired tensors from the state's memory, which they would keep alive."""
    with torch._C.DisableTorchFunctionSubclass():
        for tensor in (each for each in tensors if isinstance(each, Expired)):
            tensor.data = tensor.new_empty(0)
