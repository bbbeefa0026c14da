"""Takes quantised weights apart into plain tensors, which a state can shard, and puts them together again.

A weight of bitsandbytes is its codes, with scales in attributes. One of torchao is a subclass around inner
tensors. Their kernels are operators, so they gather sharded parts by themselves, in backward too.
"""

import copy
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from fzero._torch import as_parameter, make_subclass, own_parameters
from fzero.errors import FzeroError
from fzero.nn.skeleton import Skeleton
from fzero.nn.wrappers import named_tensors
from fzero.params.lazy import Lazy
from fzero.params.views import ParamView

Parts = dict[str, Tensor]  # by a suffix for the weight's name
_SETTINGS = ("blocksize", "compress_statistics", "quant_type", "quant_storage", "bnb_quantized")


class Packed(NamedTuple):
    """A quantised weight whose parts are parameters of its layer."""

    layer: str
    attribute: str
    suffixes: tuple[str, ...]
    build: Callable[[Any, Parts], Tensor]  # of the layer and the parts

    @property
    def names(self) -> list[str]:
        return [f"{self.layer}.{self.attribute}{suffix}".removeprefix(".") for suffix in self.suffixes]

    def assemble(self, layer: nn.Module) -> None:
        table = own_parameters(layer)
        parts = {suffix: table.pop(self.attribute + suffix) for suffix in self.suffixes}
        table[self.attribute] = self.build(layer, parts)


def taken_apart(module: nn.Module) -> tuple[nn.Module, list[Packed]]:
    """A copy with plain, frozen parameters in the place of quantised ones; or the module, if it has none."""
    tensors = list(dict.fromkeys(named_tensors(module).values()))
    if not any(map(is_quantised, tensors)):
        return module, []
    module, packed = Skeleton(module, tensors).copy(tensors)[0], []
    frozen: dict[tuple[int, str], Tensor] = {}  # a tied weight has its parts once
    for path, layer in module.named_modules():
        table = own_parameters(layer)
        for attribute, weight in list(table.items()):
            if weight is None or (split := _splitter(weight)) is None:
                continue
            name = f"{path}.{attribute}".removeprefix(".")
            if weight.requires_grad:
                raise FzeroError(
                    f"{name!r} is quantised, and cannot be trained; freeze it, and add an adapter"
                )
            parts, build = split(name, layer, table.pop(attribute))
            for suffix, part in parts.items():
                table[attribute + suffix] = frozen.setdefault(
                    (id(weight), suffix), nn.Parameter(part.data, False)
                )
            packed.append(Packed(path, attribute, tuple(parts), build))
    return module, packed


def with_parts(layer: nn.Module, attribute: str, change: Callable[[str, Tensor], Tensor]) -> Tensor:
    """A layer's quantised weight, around `change(suffix, part)` of its parts. The layer must then get it."""
    weight = own_parameters(layer)[attribute]
    split = _splitter(weight)
    assert split is not None
    parts, build = split(attribute, layer, weight)
    made = build(layer, {suffix: change(suffix, part) for suffix, part in parts.items()})
    return as_parameter(made)


def is_quantised(weight: Tensor) -> bool:
    return _splitter(weight) is not None


def _splitter(weight: Tensor) -> Callable[[str, Any, Any], tuple[Parts, Callable[..., Tensor]]] | None:
    if type(weight).__module__.startswith("torchao."):
        return _split_subclass
    return {"Params4bit": _split_4bit, "Int8Params": _split_8bit}.get(type(weight).__name__)


def _split_subclass(name: str, layer: Any, weight: Any) -> tuple[Parts, Callable[..., Tensor]]:
    parts: Parts = {}

    def flatten(tensor: Any, suffix: str) -> Callable[[Parts], Tensor]:
        if not type(tensor).__module__.startswith("torchao."):
            parts[suffix] = tensor
            return lambda given: given[suffix]
        inner, context = tensor.__tensor_flatten__()
        builders = {each: flatten(getattr(tensor, each), f"{suffix}_{each}") for each in inner}
        unflatten, shape, stride = type(tensor).__tensor_unflatten__, tensor.shape, tensor.stride()
        return lambda given: unflatten(
            {x: build(given) for x, build in builders.items()}, context, shape, stride
        )

    build = flatten(weight, "")
    return parts, lambda _, given: build(given)


def parts_of_4bit(codes: Tensor, state: Any) -> Parts:
    parts = {"": codes, "_absmax": state.absmax, "_quant_map": state.code}
    if state.nested:
        inner = state.state2
        parts |= {
            "_nested_absmax": inner.absmax,
            "_nested_quant_map": inner.code,
            "_nested_offset": state.offset,
        }
    return parts


def state_of_4bit(like: Any, parts: dict[str, Any]) -> Any:
    """A `QuantState` with the settings of `like`, around these parts."""
    state = copy.copy(like)
    state.absmax, state.code = parts["_absmax"], parts["_quant_map"]
    if like.nested:
        state.state2, state.offset = copy.copy(like.state2), parts["_nested_offset"]
        state.state2.absmax, state.state2.code = parts["_nested_absmax"], parts["_nested_quant_map"]
    return state


def _split_4bit(name: str, layer: Any, weight: Any) -> tuple[Parts, Callable[..., Tensor]]:
    state = weight.quant_state
    if state is None:
        raise FzeroError(_not_yet(name))
    if getattr(state, "packing_format_for_cpu", False):
        raise FzeroError(
            f"{name!r} was repacked by inference on this CPU; call from_module before running it"
        )
    parts = parts_of_4bit(weight, state)
    layer.quant_state = None
    layer.support_avx512bf16_for_cpu = False  # or inference would repack the weight in place
    settings = {each: getattr(weight, each) for each in _SETTINGS}
    return parts, partial(_build_4bit, state_of_4bit(state, dict.fromkeys(parts)), settings)


def _build_4bit(like: Any, settings: dict[str, Any], layer: Any, parts: Parts) -> Tensor:
    vars(layer)["quant_state"] = state = state_of_4bit(like, parts)
    _protect_bias(layer)
    return as_weight("Params4bit", parts[""], quant_state=state, module=None, **settings)


def _split_8bit(name: str, layer: Any, weight: Any) -> tuple[Parts, Callable[..., Tensor]]:
    state = getattr(layer, "state", None)  # a forward moves the scales there
    scales = weight.SCB if weight.SCB is not None or state is None else state.SCB
    if scales is None:
        raise FzeroError(_not_yet(name))
    if state is not None:
        layer.state = copy.copy(state)
        layer.state.CB = layer.state.SCB = None
    return {"": weight, "_scales": scales}, _build_8bit


def _build_8bit(layer: Any, parts: Parts) -> Tensor:
    if hasattr(layer, "state"):
        vars(layer)["state"] = state = copy.copy(layer.state)
        state.CB, state.SCB = parts[""], parts["_scales"]
    _protect_bias(layer)
    return as_weight("Int8Params", parts[""], CB=None, SCB=parts["_scales"], has_fp16_weights=False)


def _protect_bias(layer: nn.Module) -> None:
    """The layer would round its bias in place, so each forward gets a cast of it."""
    if isinstance(own_parameters(layer).get("bias"), ParamView) and "_own_bias" not in vars(layer):
        layer.register_forward_pre_hook(_cast_bias)
        layer.register_forward_hook(_restore_bias, always_call=True)
        vars(layer)["_own_bias"] = None


def _cast_bias(layer: nn.Module, args: tuple[Any, ...]) -> None:
    vars(layer)["_own_bias"] = bias = own_parameters(layer)["bias"]
    own_parameters(layer)["bias"] = bias.to(getattr(layer, "compute_dtype", None) or args[0].dtype)


def _restore_bias(layer: nn.Module, args: object, output: object) -> None:
    own_parameters(layer)["bias"] = vars(layer)["_own_bias"]


def _not_yet(name: str) -> str:
    return (
        f"{name!r} is a weight of bitsandbytes that is not quantised; move the module to its device first, "
        "or load it with hf.from_pretrained(quantization_config=...)"
    )


def as_weight(kind: str, codes: Tensor, **attributes: Any) -> Tensor:
    """The codes as a parameter of bitsandbytes. Its classes need memory, so other tensors get a namesake."""
    weight: Any
    if isinstance(codes, ParamView):
        weight = codes.detach() if isinstance(codes, Lazy) else ParamView.of(codes, codes.path)
        weight.bindings = codes.bindings
    elif type(codes.data) is Tensor:
        weight = make_subclass(getattr(sys.modules["bitsandbytes.nn"], kind), codes, False)
    else:
        weight = nn.Parameter(codes.detach(), False)
    if type(weight).__name__ != kind:
        weight.__class__ = _namesake(kind, weight.__class__)
    vars(weight).update(attributes)
    return weight


@cache
def _namesake(name: str, base: Any) -> type:
    """peft and transformers know these weights by the names of their classes."""

    def assign(self: Tensor, value: Tensor) -> None:
        # Each forward of an int8 layer assigns the weight to itself.
        if not (isinstance(value, ParamView) and isinstance(self, ParamView) and value.path == self.path):
            base.data.fset(self, value)

    return type(name, (base,), {"__slots__": (), "data": property(base.data.fget, assign)})
