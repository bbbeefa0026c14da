"""What a trainer's model holds in place of its weights: tensors that read and write a state when used."""

import copy
from typing import Any, NoReturn, Protocol

import optree
import torch
from torch import Tensor, nn

from fzero import _torch
from fzero._torch import Operator, written_arguments
from fzero.errors import FzeroError
from fzero.layout.formulas import view_like
from fzero.nn.quantised import as_weight, is_quantised


class Owner(Protocol):
    is_lent: bool

    def read(self, path: str) -> Tensor: ...
    def write(self, path: str, whole: Tensor) -> None: ...


class LiveWeight(Tensor):
    """A leaf of a state, or a view of one. Any other operation gathers it, so all ranks must make it."""

    __slots__ = ("_view", "owner", "path")
    __torch_function__ = _torch.no_torch_function  # type: ignore[assignment]
    owner: Owner
    path: str
    _view: Tensor  # the same view of a meta tensor

    @staticmethod
    def __new__(cls, owner: Owner, path: str, view: Tensor, device: torch.device) -> "LiveWeight":
        self = _torch.make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=device
        )
        _torch.forbid_data_ptr(self)
        self.owner, self.path, self._view = owner, path, view
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Operator, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    def _assign(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise FzeroError(
                f"{self.path!r} is sharded, and cannot change its shape, dtype or device; call "
                "trainer.unshard_model() first"
            )
        same = isinstance(value, LiveWeight) and (value.owner, value.path) == (self.owner, self.path)
        if not (same and value.stride() == self.stride()):
            self.detach().copy_(value.detach())

    data = property(lambda self: self.detach(), _assign)  # type: ignore[assignment]

    def whole(self) -> Tensor:
        """A plain copy, which is a parameter if this is."""
        values = self.detach().clone()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        whole = self.whole()
        if is_quantised(self):  # its attributes hold the scales
            whole = as_weight(type(self).__name__, whole, **copy.deepcopy(vars(self), memo))
        return memo.setdefault(id(self), whole)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"<sharded {self.path!r}, shape {tuple(self.shape)}, {self.dtype}>"

    def data_ptr(self) -> NoReturn:
        raise FzeroError(
            f"{self.path!r} is sharded and has no memory of its own; clone it, or call "
            "trainer.unshard_model() first, on all ranks"
        )

    storage = data_ptr  # safetensors asks for this once `untyped_storage()` has given it no address

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.detach().clone().numpy(force=force)


def _dispatch(func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    # Under inference mode, composite operations such as `to` and `reshape` arrive whole.
    result = func.decompose(*args, **kwargs) if torch.is_inference_mode_enabled() else NotImplemented
    if result is not NotImplemented:
        return result
    leaves, structure = optree.tree_flatten((args, kwargs))  # type: ignore[arg-type, var-annotated]
    live = [x for x in leaves if isinstance(x, LiveWeight)]
    for weight in live:
        if weight.owner.is_lent and weight.requires_grad and func is not torch.ops.aten.detach.default:
            raise FzeroError(
                f"the loss uses {weight.path!r} through a reference from before the step, which gets no "
                "gradient; take it from the model each time"
            )
    if func.is_view and func is not torch.ops.aten.view.dtype:
        base = args[0]
        with torch.inference_mode(base.is_inference()):
            views = func(base._view, *args[1:], **kwargs)
            return optree.tree_map(lambda view: LiveWeight(base.owner, base.path, view, base.device), views)
    # Two views of one leaf must share its copy, or a write to one would be lost.
    wholes = {(x.owner, x.path): x.owner.read(x.path) for x in live}
    real = [view_like(wholes[x.owner, x.path], x._view) if isinstance(x, LiveWeight) else x for x in leaves]
    arguments: Any = structure.unflatten(real)
    result = func(*arguments[0], **arguments[1])
    targets = [
        args[at] if at < len(args) else kwargs.get(name) for at, name in written_arguments(func).items()
    ]
    for target in optree.tree_leaves(targets):  # type: ignore[arg-type, var-annotated]
        if isinstance(target, LiveWeight):
            target.owner.write(target.path, wholes[target.owner, target.path])
    return targets[0] if len(targets) == 1 and isinstance(result, Tensor) else result
