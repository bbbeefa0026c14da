"""Tensor parallelism: each rank holds and computes a block of the layers that the `tp_plan` names."""

import math
from collections import Counter
from glob import escape
from typing import NamedTuple

from peft import PeftModel, PeftType
from peft.tuners import lora
from torch import Tensor, nn

from fzero import _peft
from fzero._torch import own_parameters
from fzero.errors import FzeroError
from fzero.hf.parallel.feature_trace import trace_features
from fzero.hf.parallel.styles import COLUMNS, add_bias_once, drop_as_whole, hook_layer
from fzero.hf.parallel.tensor_plan import PlannedLayer, heads_of, planned, reader_of
from fzero.layout.spec import Split
from fzero.nn.wrappers import named_tensors

_USUAL_DEGREE = 8
# The plans of these layers cut the heads, but leave whole something that has a part for each head.
_LEFT_WHOLE = {"DogeAttention": "A", "EsmcAttention": "q_norm", "NeoMMEAttention": "exclusive_self_attention"}


class _SplitWeight(NamedTuple):
    weight: Tensor
    dim: int


def split_layers(model: nn.Module, axis: str) -> dict[str, Split]:
    """Changes `model` in place."""
    _check_prompts(model)
    entries = planned(model)
    use = trace_features(model, entries)
    # Where the code between the layers needs all features, they gather their outputs and split their inputs.
    entries = [x.closed() if x.path in use.mixed else x for x in entries]
    for entry in entries:
        _check(entry)
    entries = _worth_cutting(model, entries)
    splits: dict[Tensor, Split] = {}
    for entry in entries:
        splits |= {weight: Split(axis, dim, heads=heads_of(entry)) for weight, dim in _cuts(entry)}
        if isinstance(entry.target, nn.Module):
            _hook(entry, axis)
    for dropout in use.dropouts:
        drop_as_whole(dropout, axis)
    # A tied weight stands under each of its names, as `init` unties what the files store apart.
    return {escape(name): splits[weight] for name, weight in named_tensors(model).items() if weight in splits}


def _check_prompts(model: nn.Module) -> None:
    for each in model.modules():
        configs = each.peft_config.values() if isinstance(each, PeftModel) else ()
        for config in configs:
            if config.peft_type in (PeftType.PREFIX_TUNING, PeftType.CARTRIDGE):
                raise FzeroError(
                    f"parallelize: {type(config).__name__} makes keys and values for all heads, and under "
                    "tensor= a rank has only some; use LoRA or prompt tuning, or leave tensor= out"
                )


def _check(entry: PlannedLayer) -> None:
    for layer in entry.target.modules() if isinstance(entry.target, nn.Module) else ():
        if any(name.startswith("weight_") for name in own_parameters(layer)):  # `from_module` made the parts
            raise FzeroError(
                f"parallelize cannot cut {entry.path!r}, as it is quantised; load the model without that, or "
                "leave tensor= out and let fz.zero(3) shard it"
            )
    if not entry.style.closed and (obstacle := _obstacle(entry)):
        raise FzeroError(f"parallelize cannot cut {entry.path!r}, as {obstacle}, or leave tensor= out")


def _obstacle(entry: PlannedLayer) -> str | None:
    """Why the layer would compute something else with a block of its weight, and what would help."""
    layer, kind = entry.target, entry.style.kind
    if isinstance(layer, Tensor):
        return None if entry.style == COLUMNS else "it is a bare parameter; give it the style 'colwise'"
    for parent in (type(each).__name__ for each in entry.parents):
        if parent in _LEFT_WHOLE:
            return (
                f"the {_LEFT_WHOLE[parent]} of {parent} needs all heads; take attention out of model.tp_plan"
            )
    if reader := reader_of(entry):
        return f"{reader} reads its weight directly; take it out of model.tp_plan"
    if type(layer) is lora.Linear:
        if layer.lora_variant:
            return f"it has LoRA's {type(next(iter(layer.lora_variant.values()))).__name__}; use plain LoRA"
        layer = layer.base_layer
    if isinstance(layer, _peft.LAYERS):
        return f"it has an adapter of {type(layer).__module__}; use LoRA"
    if not isinstance(layer, kind) or own_parameters(layer).keys() - {"bias"} != {"weight"}:
        return f"its {type(layer).__name__} is no plain {kind.__name__}; take it out of model.tp_plan"
    if isinstance(layer, nn.Embedding) and (layer.max_norm is not None or layer.scale_grad_by_freq):
        return "it has max_norm or scale_grad_by_freq; turn those off"
    return None


def _worth_cutting(model: nn.Module, entries: list[PlannedLayer]) -> list[PlannedLayer]:
    """A closed layer stays whole if cutting it would be wrong, or would rule out a degree.

    The degree is not known before `init`. It must divide the other layers, so a vocabulary is cut only if
    all that divides those divides it too.
    """
    needed = [entry for entry in entries if not entry.style.closed]
    heads = list(filter(None, map(heads_of, needed)))
    widest = math.gcd(*map(_width, needed), *(heads or [_USUAL_DEGREE]))
    entries = [x for x in entries if not x.style.closed or (not _obstacle(x) and _width(x) % widest == 0)]
    # All layers that hold a tied weight must expect the same block of it.
    holders = Counter(weight for layer in model.modules() for weight in own_parameters(layer).values())
    while True:
        agreeing = Counter(cut for entry in entries for cut in _cuts(entry))
        apart = {x.path for x in entries if any(agreeing[cut] < holders[cut.weight] for cut in _cuts(x))}
        if stuck := next((entry for entry in needed if entry.path in apart), None):
            raise FzeroError(
                f"parallelize cannot cut {stuck.path!r}, as it is tied to a layer that the tp_plan cuts "
                "otherwise or not at all; untie them, or leave tensor= out"
            )
        if not apart:
            break
        entries = [entry for entry in entries if entry.path not in apart]
    if not entries:
        raise FzeroError(
            f"parallelize: the tp_plan of this {type(model).__name__} names no layer that can be cut; leave "
            "tensor= out, or add layers to model.tp_plan before from_module"
        )
    return entries


def _width(entry: PlannedLayer) -> int:
    weight, dim = _cuts(entry)[0]
    return weight.shape[dim]


def _cuts(entry: PlannedLayer) -> list[_SplitWeight]:
    """The layer's own weight comes first. Of LoRA's two matrices, one faces the features that are cut."""
    layer, dim = entry.target, entry.style.dim
    if isinstance(layer, Tensor):
        return [_SplitWeight(layer, max(layer.ndim - 2, 0))]
    parts = [layer]
    if isinstance(layer, lora.Linear):
        parts = [layer.base_layer, *(layer.lora_A if dim else layer.lora_B).values()]
    weights = (x for part in parts for x in own_parameters(part).values() if x is not None)
    return [_SplitWeight(x, dim) for x in weights if x.ndim > dim]


def _hook(entry: PlannedLayer, axis: str) -> None:
    layer = entry.target
    hook_layer(layer, entry.style, axis)
    if entry.style.kind is not nn.Linear or entry.style.dim == 0:
        return
    # LoRA is linear, so one sum around it serves the base layer and all adapters.
    adapted = isinstance(layer, lora.Linear)
    for linear in [layer.base_layer, *layer.lora_B.values()] if adapted else [layer]:
        add_bias_once(linear, axis)
    for dropout in layer.lora_dropout.values() if adapted else ():
        drop_as_whole(dropout, axis)
