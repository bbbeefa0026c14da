"""torch's operators on the simulated device: each queues the CPU's kernel, and returns poisoned outputs."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tests.accelerator.simulator import memory, streams
from tests.accelerator.simulator.memory import HOST, host_view, on_device

aten = torch.ops.aten
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_POINTERS = ("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor", "is_set_to")
# These take indices from the host too, and masks, whose number of hits the host has to know.
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)
# A number arrives where these want a tensor, and unlike `add` they do not take it back from Python.
_TENSORS_ONLY = [
    overload
    for packet in (aten.remainder, aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor)
    for overload in (packet.Tensor, packet.Tensor_out)
]
_LOW_PRECISION = ("linear", "matmul", "mm", "bmm", "addmm", "scaled_dot_product_attention")

generator = torch.Generator()  # the device's own; each random operator takes a seed from it at launch
_libraries = []  # a library's kernels last as long as it does
_rehearsals = {}


@dataclass(frozen=True, slots=True)
class Form:
    """What the host knows of a tensor without waiting for the device."""

    shape: tuple
    strides: tuple
    dtype: torch.dtype


class Traits(NamedTuple):
    """What an operator's schema and tags say about it."""

    writes: list  # the position and name of each argument that it writes to
    returns_written: bool
    random: bool
    indexes: bool
    reads_values: bool  # whether its result is a number, or has a shape that depends on values


def register():
    ours, fallback, autocast = (torch.library.Library(name, "IMPL") for name in ("aten", "_", "aten"))
    _libraries.extend([ours, fallback, autocast])
    kernels = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "_copy_from": _copy,
        "native_dropout": _dropout,
    }
    for name in _VIEWS + _POINTERS:
        kernels[name] = _as_on_cpu(name)
    for name, kernel in kernels.items():
        ours.impl(name, kernel, "PrivateUse1")
    fallback.fallback(_launch, "PrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _LOW_PRECISION:
        autocast.impl(name, _autocasting(getattr(aten, name).default), "AutocastPrivateUse1")


def _as_on_cpu(name):
    """For operators that touch no elements."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")
    return lambda *args, **kwargs: operator.redispatch(memory.CPU_KEY, *args, **kwargs)


def _autocasting(operator):
    def cast(value):
        eligible = on_device(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(torch.get_autocast_dtype("sim")) if eligible else value

    def run(*args, **kwargs):
        with torch.autocast("sim", enabled=False):
            return operator(*_map(cast, args), **kwargs)

    return run


def _empty(shape, dtype=None, memory_format=None, **_):
    return _empty_strided(shape, _dense_strides(tuple(shape), memory_format), dtype)


@cache
def _dense_strides(shape, memory_format):
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


def _empty_strided(shape, strides, dtype=None, **_):
    return memory.new_tensor(shape, strides, dtype or torch.get_default_dtype())


def _resize(tensor, shape, memory_format=None):
    if tuple(shape) != tensor.shape:
        if tensor.numel():
            raise NotImplementedError("the simulated device resizes only empty tensors")
        new = _empty(shape, tensor.dtype)
        memory.point_at(tensor, new.untyped_storage(), 0, new.shape, new.stride())
    return tensor


def _copy(src, dst, non_blocking=False):
    """As in CUDA, only a non-blocking copy from or to pinned memory touches the host's side late."""
    source, target = host_view(src), host_view(dst)
    if src.is_cpu and not memory.is_pinned(src):
        source = source.clone()
    streams.launch_copy(lambda: target.copy_(source))
    crosses = src.is_cpu or dst.is_cpu
    if crosses and (not non_blocking or (dst.is_cpu and not memory.is_pinned(dst))):
        streams.current_stream().synchronize()
    return dst


def _dropout(x, p, train):
    """The CPU's kernel takes no generator."""
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * mask * (1 / (1 - p) if p < 1 else 0), mask


@cache
def _traits(operator):
    schema, tags = operator._schema, set(operator.tags)
    aliases = [(index, each.name, each.alias_info) for index, each in enumerate(schema.arguments)]
    return Traits(
        writes=[(index, name) for index, name, alias in aliases if alias and alias.is_write],
        returns_written=any(each.alias_info for each in schema.returns),
        random=torch.Tag.nondeterministic_seeded in tags,
        indexes=operator.overloadpacket in _INDEXING,
        reads_values=bool(tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}),
    )


def _launch(operator, *args, **kwargs):
    """Every operator that has no kernel of its own above."""
    traits = _traits(operator)
    if operator in _TENSORS_ONLY:
        args = tuple(map(torch.as_tensor, args))
    if _must_wait(traits, args):
        streams.current_stream().synchronize()
        return _run_now(operator, args, kwargs)
    forms = _rehearse(operator, args, kwargs)
    if traits.returns_written:
        written = _written(traits, args, kwargs)
        for tensor, form in zip(written, _as_tuple(forms), strict=True):
            _resize(tensor, form.shape)
        results, targets = written[0] if len(written) == 1 else tuple(written), ()
    else:
        results = _map(_allocate, forms)
        targets = _as_tuple(_map(_to_host, results))
    host_args, host_kwargs = _map(_to_host, args), _map(_to_host, kwargs)
    if traits.random:
        seed = int(torch.randint(2**62, (), generator=generator, device=HOST))
        host_kwargs["generator"] = torch.Generator().manual_seed(seed)

    def work():
        values = operator(*host_args, **host_kwargs)
        for target, value in zip(targets, _as_tuple(values), strict=False):
            if isinstance(target, Tensor):
                target.copy_(value)

    streams.current_stream().launch(work)
    return results


def _must_wait(traits, args):
    if traits.indexes:
        return any(index.is_cpu or index.dtype == torch.bool for index in args[1] if index is not None)
    return traits.reads_values


def _run_now(operator, args, kwargs):
    traits = _traits(operator)
    values = operator(*_map(_to_host, args), **_map(_to_host, kwargs))
    if not traits.returns_written:
        return _map(lambda x: x.to("sim", non_blocking=True) if isinstance(x, Tensor) else x, values)
    (written,) = _written(traits, args, kwargs)
    return _resize(written, values.shape).copy_(values, non_blocking=True)


def _rehearse(operator, args, kwargs):
    """The forms of the results, from a run on blanks. So bad arguments raise at launch, as in CUDA."""
    key = (operator, _map(_describe, args), *_map(_describe, kwargs).items())
    if key not in _rehearsals:
        try:
            results = _run_on_blanks(operator, args, kwargs, 0)
        except RuntimeError:  # zeros are good indices, but bad divisors and probabilities
            results = _run_on_blanks(operator, args, kwargs, 1)
        _rehearsals[key] = _map(_form, results)
    return _rehearsals[key]


def _run_on_blanks(operator, args, kwargs, fill):
    def blank(value):
        if on_device(value):
            size = memory.span(value.shape, value.stride())
            flat = torch.full([size], fill, dtype=value.dtype, device=HOST)
            return flat.as_strided(value.shape, value.stride())
        if isinstance(value, Tensor) and value.ndim:
            raise RuntimeError(f"{operator}: Expected all tensors to be on the same device")
        return _to_host(value)

    if _traits(operator).random:
        kwargs = kwargs | {"generator": torch.Generator()}  # which leaves the host's own as it is
    return operator(*_map(blank, args), **_map(blank, kwargs))


def _map(function, value):
    if isinstance(value, (list, tuple)):
        return tuple([_map(function, each) for each in value])
    if isinstance(value, dict):
        return {name: _map(function, each) for name, each in value.items()}
    return function(value)


def _as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def _written(traits, args, kwargs):
    return [args[index] if index < len(args) else kwargs[name] for index, name in traits.writes]


def _to_host(value):
    if isinstance(value, Tensor):
        return value.clone() if value.is_cpu else host_view(value)  # a scalar on the host is read at launch
    return HOST if isinstance(value, torch.device) else value


def _describe(value):
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_cpu
    return type(value), value


def _form(value):
    return Form(value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value


def _allocate(form):
    return memory.new_tensor(form.shape, form.strides, form.dtype) if isinstance(form, Form) else form
