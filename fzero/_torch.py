"""Every use of torch's private API. When a new torch changes one, tests/test_torch.py names it."""

import os
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache, partial, wraps
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._ops import OpOverload as Operator
from torch._utils import _flatten_dense_tensors as concatenate
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

__all__ = ["NormBase", "Operator", "TorchDispatchMode", "concatenate", "is_in_torch_dispatch_mode"]

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C  # its stubs leave most of these out
shares_memory: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
times_written: Callable[[Tensor], int] = attrgetter("_version")
holders: Callable[[Tensor], int] = _C.TensorBase._use_count  # references to it from C++, such as autograd's
copy_on_write: Callable[[Tensor], Tensor] = torch._lazy_clone
make_subclass, make_wrapper_subclass = Tensor._make_subclass, Tensor._make_wrapper_subclass
no_torch_function, without_torch_function = _C._disabled_torch_function_impl, _C.DisableTorchFunctionSubclass
forbid_data_ptr: Callable[[Tensor], None] = _C._set_throw_on_mutable_data_ptr

# A module's own tables, in which a write takes effect. Dtypes and names are not checked.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
unsaved_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
own_modules: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
state_dict_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_state_dict_hooks")
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"  # their names in `vars(module)`
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # the names under which torch's wrappers hold a module
# The entries of `vars(module)` that only serve state dicts, or that follow from other entries.
IDLE_TABLES = frozenset(
    [name for name in vars(nn.Module()) if re.search("state_dict|hooks_|is_full|non_persistent", name)]
    + ["_flat_weights", "_flat_weight_refs"]
)


def memory_users(tensor: Tensor) -> int:
    """How many tensors share this one's memory, itself among them."""
    storage = tensor.untyped_storage()
    return _C._storage_Use_Count(storage._cdata) - 1  # that object counts too


def without_wrappers(path: str) -> str:
    """A tensor's name if its modules were neither compiled nor wrapped for recomputation."""
    return ".".join(step for step in path.split(".") if step not in WRAPPED)


def gradient_hooks(tensor: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The tables of `register_hook` and `register_post_accumulate_grad_hook`. Later hooks enter them too."""
    tables = []
    may_train = tensor.requires_grad or isinstance(tensor, nn.Parameter)  # a frozen one may be unfrozen
    for name in _HOOK_TABLES:
        if getattr(tensor, name) is None and tensor.is_leaf and may_train:
            setattr(tensor, name, OrderedDict())  # as the first hook would
        table = getattr(tensor, name)
        tables.append({} if table is None else table)
    return tables[0], tables[1]


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """From now on, a hook on either tensor is one on both."""
    for name in _HOOK_TABLES:
        if (table := getattr(source, name)) is not None:
            setattr(target, name, table)


def has_own_operators(kind: type) -> bool:
    """Whether a subclass of Tensor changes what operations do."""
    own = [vars(base) for base in kind.__mro__ if base not in nn.Parameter.__mro__]
    functions = (each.get("__torch_function__", no_torch_function) for each in own)
    return any("__torch_dispatch__" in each for each in own) or any(
        f is not no_torch_function for f in functions
    )


def as_parameter(tensor: Tensor) -> Tensor:
    """Marks a subclass as `nn.Parameter(tensor)` does, but without detaching the tensors in it."""
    if not isinstance(tensor, nn.Parameter):
        tensor._is_param = True  # type: ignore[attr-defined]
    return tensor


def add_input_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Adds a last pre-hook with kwargs. Unlike torch's method it is quick, and its key is always the same."""
    state = vars(module)
    for name, value in (("_forward_pre_hooks", hook), ("_forward_pre_hooks_with_kwargs", True)):
        state[name] = table = state[name].copy()
        table[-1] = value


def untraced(function: F) -> F:
    """Hides a function from torch.compile, without the seconds that importing the compiler takes."""
    hidden = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    # All these wrappers share one code object, which would be compiled for each, up to the recompile limit.
    return cast(F, _skip_frames(call, callees="DEFAULT"))


def never_compiled(function: F) -> F:
    """Like `untraced`, at no cost for each call, for a function that only torch's C++ calls."""
    return _skip_frames(function, callees="SKIP")


def _skip_frames(function: F, callees: str) -> F:
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, getattr(frames._FrameAction, callees))
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


_UNPROFILED = nullcontext()


def profiled(name: str) -> AbstractContextManager[object]:
    """Names a block in torch's profiler. Unlike `record_function`, it is free while that is off."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"fzero::{name}")
    return _UNPROFILED


@contextmanager
def before_compiling(callback: Callable[[], None]) -> Iterator[None]:
    """In this block, this thread's torch.compile calls `callback` whenever it is about to trace."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    handler, thread = torch._dynamo.callback_handler, threading.get_ident()

    def start(_: object) -> None:
        if threading.get_ident() == thread:
            callback()

    handler.register_start_callback(start)
    try:
        yield
    finally:
        with suppress(ValueError):  # torch.compiler.reset has removed it
            handler.remove_start_callback(start)


def torch_node(kind: type) -> tuple[Callable[[Any], Any], Callable[[Any, Any], Any]] | None:
    """The flatten and unflatten of a type that is registered with torch's pytree, in optree's convention."""
    node = _pytree.SUPPORTED_NODES.get(kind)
    if node is None:
        return None

    def flatten(value: Any) -> tuple[Any, ...]:
        if node.flatten_with_keys_fn is None:
            return node.flatten_fn(value)
        pairs, context = node.flatten_with_keys_fn(value)
        return [child for _, child in pairs], context, [_plain_key(key) for key, _ in pairs]

    return flatten, lambda context, children: node.unflatten_fn(list(children), context)


def _plain_key(key: object) -> object:
    return next((getattr(key, name) for name in ("name", "key", "idx") if hasattr(key, name)), key)


# Of an operator. Each operation on a lazy tensor uses them, and neither makes a Python call.
native: Callable[[Operator], Callable[..., Any]] = attrgetter("_op")
is_mutating: Callable[[Operator], bool] = attrgetter("_schema.is_mutable")


@cache
def written_arguments(operator: Operator) -> dict[int, str]:
    """The names of the arguments that an operator writes to, by position."""
    arguments = enumerate(operator._schema.arguments)
    return {index: each.name for index, each in arguments if each.alias_info and each.alias_info.is_write}


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The tables of those before and after the forward."""
    return module._forward_pre_hooks, module._forward_hooks


def argument_defaults(operator: Operator) -> dict[str, Any]:
    """An operator's arguments in their order, each with its default or None."""
    return {each.name: each.default_value for each in operator._schema.arguments}


READ_NUMBER = torch.ops.aten._local_scalar_dense.default  # behind `item` and `bool`


def can_hook_saved_tensors() -> bool:
    """False under torch.func, which allows no such hooks, and where others are already in place."""
    hooks = _C._autograd
    return hooks._saved_tensors_hooks_is_enabled() and not hooks._top_saved_tensors_default_hooks(False)


FUSED_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
FUSED_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


@contextmanager
def fused_meta_attention() -> Iterator[None]:
    """Makes attention on meta tensors one operator, as on a real device, and not a matrix of all scores."""

    def attend(query: Tensor, key: Tensor, value: Tensor, *options: Any, **named: Any) -> Tensor:
        causal = any(options[2:3])  # after the mask and the dropout
        widths = (query.shape[-1], value.shape[-1])
        parts = [x if x.ndim == 4 else x.reshape(1, -1, *x.shape[-2:]) for x in (query, key, value)]
        mixed = FUSED_ATTENTION(*parts, 0.0, causal)[0].view(query.shape)
        return mixed if widths[0] == widths[1] else mixed[..., :1].repeat_interleave(widths[1], -1)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", attend, "AutogradMeta")
        yield


def without_code_generation() -> AbstractContextManager[object]:
    """In this block compiled code is traced as ever, but then runs as plain operators."""
    compiles = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance(force_backend="aot_eager") if compiles else nullcontext()


def is_compiled_function(value: object) -> bool:
    return type(value) is type(untraced) and hasattr(value, "_torchdynamo_orig_callable")


def compiled_inner(value: object) -> nn.Module | None:
    """The module inside `value`, if that is the wrapper which torch.compile puts around a module."""
    state = getattr(value, "__dict__", {})
    return state["_modules"]["_orig_mod"] if "dynamo_ctx" in state else None


def compile_like(wrapper: Any, inner: nn.Module) -> nn.Module:
    return type(wrapper)(inner, wrapper.dynamo_ctx)


def wrap_call(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Has a call of `module` run `wrapper(module, call, ...)`, outside its hooks and `module.compile()`."""
    call = module._compiled_call_impl or module._call_impl
    vars(module)["_compiled_call_impl"] = partial(wrapper, module, call)


def refresh_rnn(rnn: nn.RNNBase) -> None:
    """Has an RNN list its weights again, after they were swapped."""
    rnn._update_flat_weights()


def collectives_started(skip: Container[dist.ProcessGroup]) -> dict[dist.ProcessGroup, int]:
    """How many collectives this process has started in each group whose backend counts them."""
    counts = {}
    for group in list(dist.distributed_c10d._world.pg_map):
        if group not in skip:
            with suppress(RuntimeError):
                counts[group] = sum(b._get_sequence_number_for_group() for b in _backends(group))
    return counts


def lazy_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """A gloo backend that connects two ranks when they first send to each other. It is in no group."""
    gloo: Any = dist.ProcessGroupGloo
    options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    create = partial(gloo.create_device, interface=interface) if interface else gloo.create_default_device
    # Only Linux's TCP transport can wait. With the others, all pairs connect at once.
    lazy = sys.platform == "linux" and os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") == "TCP"
    options._devices, options._timeout, options._threads = [create(lazy_init=lazy)], timeout, 1
    return gloo(store, rank, size, options)


def abort_group(group: dist.ProcessGroup) -> None:
    """Ends a group's collectives on the device without waiting for its peers, which makes it useless."""
    for backend in _backends(group):
        with suppress(RuntimeError):
            backend.abort()


def abort_all_groups() -> None:
    """Like `abort_group`, for the whole job at once: one NCCL group may wait for another."""
    with suppress(AssertionError, ValueError):
        dist.distributed_c10d._abort_process_group()


def _backends(group: Any) -> set[Any]:
    return {group._get_backend(device) for device in group._device_types}
