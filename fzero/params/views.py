"""Weights as the caller's function sees them. They refuse writes, and expire with the call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from fzero import _torch
from fzero.errors import FzeroError
from fzero.layout.carried import Carried


class BufferSlot(NamedTuple):
    """A place where a bound module holds a buffer. Its forward may assign another tensor there."""

    table: dict[str, Tensor]
    name: str
    buffer: Tensor


class Bound(NamedTuple):
    module: nn.Module
    tensor_ids: tuple[int, ...]


@dataclass(eq=False)
class Bindings:
    """How modules run on one state's weights during one call, and the modules that are bound to them."""

    training: bool
    input_dtype: torch.dtype | None
    modules: dict[object, Bound] = field(default_factory=dict)  # the latest of each `Apply`
    buffer_slots: list[BufferSlot] = field(default_factory=list)
    in_cycles: list[Tensor] = field(default_factory=list)  # weights of modules that refer to themselves
    checks: dict[object, Callable[[], None]] = field(default_factory=dict)  # of each `Apply`'s latest module

    def close(self) -> None:
        """Lets go of the modules. Weights that a cycle keeps until the next collection lose their memory."""
        with _torch.without_torch_function():
            for tensor in self.in_cycles:
                if isinstance(tensor, Expired):
                    tensor.data = tensor.new_empty(0)
        self.modules, self.buffer_slots, self.in_cycles, self.checks = {}, [], [], {}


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


class ParamView(Tensor):
    """A view of a weight. As with `nn.Parameter`, operations pay nothing for it, and return tensors."""

    path: str
    bindings: Bindings | None = None
    carried: tuple[Carried, ...] = ()  # set if the caller's tensor has attributes or a subclass
    _made_parameter = False
    __torch_function__ = _torch.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(values: Tensor, path: str, bindings: Bindings | None = None, trains: bool = False) -> "ParamView":
        view = _torch.make_subclass(ParamView, values, trains)
        view.path, view.bindings = path, bindings
        return view

    def check_writable(self) -> None:
        raise written_error(self.path)

    def _alias(self) -> Tensor:
        # `.data` must refuse writes too. But torch.compile only takes a Parameter whose `.data` is plain;
        # `StateView.check` finds a write to that afterwards.
        return self.detach() if _torch.is_in_torch_dispatch_mode() else ParamView.of(self, self.path)

    @property
    def _is_param(self) -> bool:
        """What `isinstance(x, nn.Parameter)` reads, and `nn.Parameter(x)` sets on a detached `x`."""
        return self.bindings is not None or self._made_parameter

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        self._made_parameter = value

    data = property(lambda self: self._alias(), lambda self, value: ParamView.check_writable(self))  # type: ignore[assignment]

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _guard(name: str) -> None:
    # Autograd refuses some writes by itself, but its error names no leaf.
    def method(self: ParamView, *args: Any, **kwargs: Any) -> Any:
        # `register_parametrization`, which peft calls in each forward of experts, sets a weight to itself.
        if name == "set_" and len(args) == 1 and args[0] is self:
            return self
        self.check_writable()
        return getattr(Tensor, name)(self, *args, **kwargs)

    setattr(ParamView, name, method)


for _name in dir(Tensor):
    in_place = _name.endswith("_") and _name[0] != "_" and _name not in ("requires_grad_", "detach_")
    if in_place or _name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__setitem__"):
        _guard(_name)


class Expired(Tensor):
    """What a `ParamView` turns into after its call, as the next update changes the memory under it."""

    path: str

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: Any = (), kwargs: Any = None) -> NoReturn:
        values = [*args, *(kwargs or {}).values()]
        values += [each for value in values if isinstance(value, list | tuple) for each in value]
        raise expired_error(next(value.path for value in values if isinstance(value, Expired)))

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"<expired {self.path!r}>"
