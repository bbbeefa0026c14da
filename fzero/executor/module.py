"""Turns an `nn.Module` into a dict of tensors and a pure function."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fzero.errors import FzeroError
from fzero.executor.call import running
from fzero.executor.lazy import Lazy, materialized, untraced
from fzero.executor.lent import Lent, Role, let_go
from fzero.executor.skeleton import Skeleton, initializer, is_compiled
from fzero.layout.tree import Buffer, Frozen, Origin, as_patterns, no_match, origins


def from_module(
    module: nn.Module, *, training: bool | None = None, materialize: str | Iterable[str] = ()
) -> tuple[dict[str, Any], "Apply"]:
    """Returns `(params, apply)`. The module is left untouched, and `apply` holds none of its weights.

    `params` has torch's dotted names, a tied weight once. Parameters that need no gradient are `Frozen`, and
    buffers are `Buffer`s. The module may be on the meta device: `init` then makes or loads the values.

    `apply` runs in training mode in a step, and in eval mode in `evaluate` and on read-only states, unless
    `training` fixes the mode. Submodules that match `materialize`, compiled ones and RNNs get weights with
    real memory while they run.

    >>> params, apply = fz.from_module(torch.nn.Linear(3, 2))
    >>> list(params), apply(params, torch.ones(5, 3)).shape
    (['weight', 'bias'], torch.Size([5, 2]))
    """
    if not isinstance(module, nn.Module):
        raise FzeroError(
            f"from_module takes an nn.Module, not a {type(module).__name__}; give a pytree to fz.init"
        )
    names: dict[int, list[str]] = defaultdict(list)
    params: dict[str, Any] = {}
    found: dict[str, tuple[Tensor, nn.Module]] = {}
    for prefix, each in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (*each._parameters.items(), *each._buffers.items()):
            name = f"{prefix}.{attribute}".lstrip(".")
            if tensor is None:
                continue
            if nn.parameter.is_lazy(tensor):
                raise FzeroError(f"{name!r} has no shape yet; run the module once before from_module")
            names[id(tensor)].append(name)
            if len(names[id(tensor)]) == 1:
                found[name] = (tensor, each)
                if attribute in each._buffers:
                    params[name] = Buffer(tensor, attribute not in each._non_persistent_buffers_set)
                else:
                    params[name] = tensor if tensor.requires_grad else Frozen(tensor)
    apply = Apply(module, {name: tensor for name, (tensor, _) in found.items()}, training, materialize)
    scratch = cache(lambda: apply._skeleton.copy(list(apply._metas.values()))[0])
    for name, (tensor, layer) in found.items():
        aliases, embedding = tuple(names[id(tensor)][1:]), isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        origins[tensor] = Origin(name, aliases, embedding, initializer(scratch, name), _is_mixed(layer))
    return params, apply


class Apply:
    """`apply(params, *args, **kwargs)` is the module's forward. `apply.bind(params)` is a module."""

    def __init__(
        self, module: nn.Module, tensors: dict[str, Tensor], training: bool | None, materialize: Any
    ) -> None:
        # On the meta device, a weight that binding has missed fails loudly.
        self._metas = {name: _meta(tensor) for name, tensor in tensors.items()}
        metas = list(self._metas.values())
        bare = Skeleton(module, list(tensors.values())).copy(metas)[0]
        modules = dict(bare.named_modules())
        self._skeleton, self._training, self._modules = (
            Skeleton(bare, metas),
            training,
            list(modules.values()),
        )
        # A part in eval mode within a training model, such as a frozen norm, stays in it by default.
        self._follow_mode = [each for each in self._modules if each.training or not module.training]
        self._blocks = [each for each in self._modules if is_compiled(each) or isinstance(each, nn.RNNBase)]
        for pattern in as_patterns("from_module(materialize=...)", materialize):
            if not (matched := [each for name, each in modules.items() if fnmatchcase(name, pattern)]):
                raise no_match("from_module(materialize=...)", pattern, list(modules))
            self._blocks += [each for each in matched if each not in self._blocks]
        self._layers = [m for m in self._modules if m._parameters and not m._modules and not _is_mixed(m)]
        self._with_buffers = [each for each in self._modules if each._buffers]
        # A copy that outlives its last reference is a cycle, which only the garbage collector frees.
        trial = [weakref.ref(each) for each in self._skeleton.copy(metas)[0].modules()]
        self._cyclic = bool(self._blocks) or any(each() is not None for each in trial)

    def __call__(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        module, dtype = self._binding(params)
        if dtype is not None:
            args, kwargs = _cast((args, kwargs), dtype)
        return module(*args, **kwargs)

    def bind(self, params: Mapping[str, Any], *, training: bool | None = None) -> nn.Module:
        """A module that holds these tensors, for methods other than the forward, such as `.generate()`."""
        tensors = self._tensors(params)
        return self._bind(tensors, _role(tensors), training)

    @untraced  # or a compiled loss would be compiled again for each step's new tensors
    def _binding(self, params: Mapping[str, Any]) -> tuple[nn.Module, torch.dtype | None]:
        """The bound module and the dtype of its inputs. A call binds once."""
        tensors = self._tensors(params)
        bindings, ids = running[-1].bindings if running else {}, tuple(map(id, tensors))
        if bindings.get(self, (None,))[0] != ids:
            role = _role(tensors)
            bindings[self] = (ids, (self._bind(tensors, role, None), role and role.input_dtype))
        return bindings[self][1]

    def _tensors(self, params: Mapping[str, Any]) -> list[Tensor]:
        if not isinstance(params, Mapping):
            raise FzeroError(
                f"apply takes the params first, not a {type(params).__name__}: apply(params, *inputs)"
            )
        try:
            values = [params[name] for name in self._metas]
        except KeyError as error:
            raise FzeroError(
                f"params lacks {error.args[0]!r}; pass the dict that belongs to this module"
            ) from None
        return [value.value if type(value) in (Frozen, Buffer) else value for value in values]

    def _bind(self, tensors: list[Tensor], role: Role | None, training: bool | None) -> nn.Module:
        bound, memo = self._skeleton.copy(tensors)
        modes = (training, self._training, None if role is None else role.training)
        if (training := next((mode for mode in modes if mode is not None), None)) is not None:
            for each in self._follow_mode if training and modes[:2] == (None, None) else self._modules:
                if each.training != training:
                    object.__setattr__(memo[id(each)], "training", training)
        if role is not None and role.input_dtype not in (None, torch.float32):
            for layer in (memo[id(each)] for each in self._layers):
                if all(w is None or w.dtype == torch.float32 for w in layer._parameters.values()):
                    layer.register_forward_pre_hook(_widen)
                    layer.register_forward_hook(partial(_narrow, role.input_dtype))
        for block in (memo[id(each)] for each in self._blocks):
            if isinstance(block, nn.RNNBase):  # on a GPU this method would move the weights out of the state
                vars(block)["flatten_parameters"] = _do_nothing
            if any(isinstance(weight, Lazy) for weight in block.parameters()):
                call = block._compiled_call_impl or block._call_impl
                vars(block)["_compiled_call_impl"] = partial(_with_memory, block, call)
        if self._cyclic and running:
            weakref.finalize(running[-1], let_go, [x for x in tensors if type(x) is Lent])
        for table in (memo[id(each)]._buffers for each in self._with_buffers if running):
            running[-1].tables += [(table, name, x) for name, x in table.items() if x is not None]
        return bound


def _do_nothing() -> None:
    pass


def _is_mixed(layer: nn.Module) -> bool:
    """Whether its kernel takes 16-bit inputs, but wants its weights in fp32 like its running statistics."""
    mean = layer._buffers.get("running_mean")
    return isinstance(layer, _NormBase) and mean is not None and mean.dtype == torch.float32


def _meta(tensor: Tensor) -> Tensor:
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else meta


def _role(tensors: list[Tensor]) -> Role | None:
    lent = next((tensor.role for tensor in tensors if isinstance(tensor, Lent) and tensor.role), None)
    return lent or (running[-1].loans[0].role if running else None)


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    def castable(value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype

    if not any(map(castable, optree.tree_leaves(tree))):
        return tree
    return optree.tree_map(lambda value: value.to(dtype) if castable(value) else value, tree)


# A layer that keeps fp32 weights in a 16-bit model computes in fp32.
def _widen(layer: nn.Module, args: Any) -> Any:
    return _cast(args, torch.float32)


def _narrow(dtype: torch.dtype, layer: nn.Module, args: Any, output: Any) -> Any:
    return _cast(output, dtype)


def _with_memory(block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    modules = list(block.modules())
    tables: list[Any] = [each._parameters for each in modules]
    places = [(table, name, x) for table in tables for name, x in table.items() if isinstance(x, Lazy)]
    lazies = {id(lazy): lazy for _, _, lazy in places}
    with materialized(list(lazies.values())) as copies:
        real = dict(zip(lazies, copies, strict=True))
        try:
            for table, name, lazy in places:
                table[name] = real[id(lazy)]
            return call(*args, **kwargs)
        finally:
            for table, name, lazy in places:
                table[name] = lazy
            for rnn in (each for each in modules if isinstance(each, nn.RNNBase)):
                rnn._update_flat_weights()  # it has listed the copies
