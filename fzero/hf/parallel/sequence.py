"""Sequence parallelism: a decoder's layers run on this rank's part of the tokens.

The decoder itself gets the whole batch, so positions and masks are those of one process. Each layer cuts what
it is given, and the decoder's outputs are gathered, so that no caller ever sees a part.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from glob import escape
from typing import Any

import optree
import torch
from torch import Tensor, nn
from transformers import Cache

from fzero.errors import FzeroError
from fzero.hf.parallel.forwards import (
    by_name,
    decoder_layers,
    models_around,
    outermost_model,
    path_in,
    positional_names,
    surround,
    takes_keyword,
    wants_tuple,
)
from fzero.hf.parallel.locality import tensors_in
from fzero.hf.parallel.sequence_trace import Findings, trace
from fzero.hf.parallel.tensor_plan import OUTPUT_PROJECTIONS
from fzero.hf.parallel.ulysses import PARTITION, Partition, route_attention
from fzero.layout.spec import Split

# A keyword for the decoder: its caller can make do with this rank's part of `last_hidden_state`.
TAKES_PART = "fzero_takes_part"
# A decoder uses these before its first layer, or hands them to its layers, which check what they get. Any
# other tensor may meet a part between two layers, in code that the trace did not reach.
_WHOLE_INPUTS = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "sequence_id"),
    *("per_layer_inputs", "ple_input_ids", "moe_mm_token_type_ids", "pixel_values"),
    *("image_pixel_values", "image_sizes", "image_attention_mask"),
    *("audio_input_features", "audio_embed_sizes", "audio_attention_mask"),
)


def split_sequence(model: nn.Module, axis: str) -> dict[str, Split]:
    """Changes `model`, which must be on the meta device and have no collectives in it yet."""
    outer = outermost_model(model)
    if outer.config.is_encoder_decoder:
        raise FzeroError(
            f"sequence parallelism cannot split {type(outer).__name__}, whose decoder attends to another "
            "sequence; leave sequence= out"
        )
    layers = decoder_layers(outer)
    *wrappers, decoder = models_around(outer, layers[0])
    findings = trace(model, path_in(model, decoder), [path_in(model, layer) for layer in layers])
    route_attention(layers)
    for wrapper in wrappers:
        if takes_keyword(wrapper, "use_cache"):
            surround(wrapper, partial(_without_default_cache, positional_names(wrapper)))
    surround(decoder, partial(_decoder_forward, decoder.config, positional_names(decoder), axis, findings))
    for layer in layers:
        gathers = findings.gathers_early and layer is layers[-1]
        surround(layer, partial(_layer_forward, layer, positional_names(layer), findings, gathers))
    split = {
        _query_leaf(model, path): Split(axis, None, heads=heads) for path, heads in findings.heads.items()
    }
    return split or {"*": Split(axis, None)}


def _query_leaf(model: nn.Module, attention: str) -> str:
    """The leaf for which a tensor axis states the query heads too, so that `init` sees both axes."""
    names = [name for name, _ in model.get_submodule(attention).named_parameters()]
    outputs = [name for name in names if name.partition(".")[0] in OUTPUT_PROJECTIONS]
    return escape(f"{attention}.{(outputs or names)[0]}")


def _without_default_cache(
    names: tuple[str, ...], own: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A model may make a cache as its config says, which its decoder would take for the caller's."""
    named = by_name(names, args, kwargs)
    if named.get("use_cache") is None and not _has_cache(named):
        return own(**named | {"use_cache": False})
    return own(*args, **kwargs)


def _decoder_forward(
    config: Any,
    names: tuple[str, ...],
    axis: str,
    findings: Findings,
    own: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    takes_part = kwargs.pop(TAKES_PART, False)
    named = by_name(names, args, kwargs)
    tokens = named["input_ids"] if named.get("input_ids") is not None else named.get("inputs_embeds")
    if tokens is None or _needs_whole(config, named):
        return own(*args, **kwargs)
    partition = Partition.of(axis, tokens.shape[1])
    if len(partition.lengths) == 1 or not all(partition.lengths):
        return own(*args, **kwargs)
    outputs = own(**_decoder_inputs(partition, names, named) | {PARTITION: partition, "return_dict": True})
    fields = {}
    for name, value in outputs.items():
        if isinstance(value, Cache):  # the layers have left it empty
            continue
        if name not in findings.outputs and tensors_in(value):
            raise FzeroError(f"sequence parallelism cannot gather the output {name}; do not ask for it")
        dim = findings.outputs.get(name)
        if dim is not None and not (takes_part and name == "last_hidden_state"):
            value = optree.tree_map(partial(_gathered, partition, len(tokens), dim), value)
        fields[name] = value
    outputs = type(outputs)(**fields)
    return outputs.to_tuple() if wants_tuple(config, named) else outputs


def _needs_whole(config: Any, named: dict[str, Any]) -> bool:
    """A cache, as in `generate`, and attention weights are of all tokens. Each rank then does all."""
    weights = named.get("output_attentions")
    weights = config.output_attentions if weights is None else weights
    kept = named.get("logits_to_keep")  # a decoder that gets it may drop tokens between its layers
    drops = isinstance(kept, Tensor) or kept
    return bool(weights or drops or named.get("use_cache") or _has_cache(named))


def _has_cache(named: dict[str, Any]) -> bool:
    return any(isinstance(x, Cache) for x in named.values())


def _decoder_inputs(partition: Partition, declared: tuple[str, ...], named: dict[str, Any]) -> dict[str, Any]:
    parts = _deepstack_parts(partition, named)
    for name in declared:
        if name not in (*_WHOLE_INPUTS, *parts) and tensors_in(named.get(name)):
            raise FzeroError(
                f"sequence parallelism cannot split a call in which the decoder gets {name}; leave it out, "
                "or leave sequence= out"
            )
    return named | parts


def _deepstack_parts(partition: Partition, named: dict[str, Any]) -> dict[str, Any]:
    """Qwen3-VL adds a row of image features to each marked token after each of its first layers."""
    marks, features = named.get("visual_pos_masks"), named.get("deepstack_visual_embeds")
    if marks is None or features is None or marks.ndim != 2:
        return {}
    is_own = torch.zeros_like(marks)
    partition.part(is_own, 1).fill_(True)
    rows = is_own[marks]
    return {
        "visual_pos_masks": partition.part(marks, 1),
        "deepstack_visual_embeds": [x[rows] for x in features],
    }


def _gathered(partition: Partition, batch: int, dim: int, x: Any) -> Any:
    """What was recorded before a layer cut it is whole already."""
    if not isinstance(x, Tensor):
        return x
    if x.ndim == -dim:  # the rows of the batch follow each other in it, as in router logits
        return _gathered(partition, batch, dim, x.unflatten(0, (batch, -1))).flatten(0, 1)
    return partition.gather(x, dim) if x.shape[dim] == partition.own else x


def _layer_forward(
    layer: nn.Module,
    names: tuple[str, ...],
    findings: Findings,
    gathers: bool,
    own: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (partition := kwargs.get(PARTITION)) is None:
        return own(*args, **kwargs)
    whole = by_name(names, args, kwargs)
    named = {name: _argument(partition, findings, name, name in names, x) for name, x in whole.items()}
    named[PARTITION] = replace(partition, positions=whole.get("position_ids"))
    hidden = named[names[0]]
    if hidden is not whole[names[0]]:  # a view would keep all tokens alive until backward
        named[names[0]] = hidden.clone(memory_format=torch.contiguous_format)
    with partition.own_randomness(hidden.device) if layer.training else nullcontext():
        output = own(*[named.pop(name) for name in names[: len(args)]], **named)
    if not gathers:
        return output
    dim = findings.arguments[names[0]]
    return (
        partition.gather(output, dim)
        if isinstance(output, Tensor)
        else (partition.gather(output[0], dim), *output[1:])
    )


def _argument(partition: Partition, findings: Findings, name: str, is_declared: bool, value: Any) -> Any:
    """Keywords that the layer does not declare go on to the attention function, which needs them whole."""
    if isinstance(value, Cache):
        return None
    if is_declared and name not in findings.arguments and tensors_in(value):
        raise FzeroError(
            f"sequence parallelism cannot split a call in which the layers get {name}; leave it out"
        )
    if (dim := findings.arguments.get(name)) is None:
        return value

    def part(x: Any) -> Any:
        is_whole = isinstance(x, Tensor) and x.ndim >= -dim and x.shape[dim] == partition.whole
        return partition.part(x, dim) if is_whole else x

    return optree.tree_map(part, value)
