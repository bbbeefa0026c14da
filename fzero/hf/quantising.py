"""Takes the place of transformers' steps for bitsandbytes, which need a weight's values at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fzero import _transformers
from fzero.errors import FzeroError
from fzero.layout.deferred import Deferred, computed
from fzero.layout.formulas import Formula, dense_meta
from fzero.nn.quantised import Parts, as_weight, is_quantised, parts_of_4bit, state_of_4bit

_SUPPORTED = ("bitsandbytes", "torchao")


def check_method(model: nn.Module) -> None:
    """Refuses a model, or one within it, whose quantised weights fzero cannot take apart."""
    for module in model.modules():
        if (method := _transformers.quantisation(module)) not in (None, *_SUPPORTED):
            raise FzeroError(
                f"this {type(module).__name__} is quantised with {method}, but fzero keeps only "
                f"{' and '.join(_SUPPORTED)} quantised; pass a quantization_config with dequantize=True, or "
                "load weights that are not quantised"
            )


def freeze_quantised(model: nn.Module) -> None:
    """transformers marks every weight with a float dtype as trained, and some quantised ones have one."""
    for weight in filter(is_quantised, model.parameters()):
        weight.requires_grad_(False)


class Bitsandbytes:
    """Makes a deferred, quantised weight of a plain one, or of the codes and scales in a file."""

    def __init__(self) -> None:
        self._latest: dict[Formula, Parts] = {}  # the parts of one weight are mostly needed in a row

    def __deepcopy__(self, memo: object) -> "Bitsandbytes":
        return self

    def convert(self, input_dict: dict[str, Any], **options: Any) -> dict[str, Any]:
        model, tensors = (
            options["model"],
            {n: x[0] if isinstance(x, list) else x for n, x in input_dict.items()},
        )
        if model.config.quantization_config.llm_int8_has_fp16_weight:
            raise FzeroError(
                "llm_int8_has_fp16_weight=True trains the int8 layers; turn it off, and use peft="
            )
        if "weight" not in tensors:
            return {name: self._quantised(_layer(model, name), x) for name, x in tensors.items()}
        if len(tensors) == 1:  # the file has this one as it is
            return input_dict
        return {"weight": _restored(_layer(model, options["full_layer_name"]), tensors)}

    def _quantised(self, layer: Any, value: Tensor) -> Tensor:
        from bitsandbytes import functional

        value, empty = value.T if issubclass(layer.source_cls, Conv1D) else value, layer.weight
        if type(empty).__name__ == "Int8Params":
            parts = self._deferred(_quantise_8bit, value)
            return _weight_8bit(parts[""], parts["_scales"])
        # bitsandbytes keeps a table from its first call, which must therefore not be on the meta device.
        functional.quantize_blockwise(torch.ones(256, device="cpu"), blocksize=256)
        names = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
        quantise: Any = partial(functional.quantize_4bit, **{name: getattr(empty, name) for name in names})
        parts = self._deferred(lambda x: parts_of_4bit(*quantise(x.contiguous())), value)
        return _weight_4bit(layer, parts[""], state_of_4bit(quantise(dense_meta(value))[1], parts))

    def _deferred(self, quantise: Callable[[Tensor], Parts], value: Any) -> Parts:
        term, latest = value.term, self._latest

        def part(suffix: str) -> Tensor:
            if key not in latest:
                latest.clear()
                latest[key] = quantise(term.evaluate())
            return latest[key][suffix]

        formulas = {
            s: Formula(dense_meta(x), partial(part, s)) for s, x in quantise(dense_meta(value)).items()
        }
        key = formulas[""]
        return {suffix: Deferred.of(formula) for suffix, formula in formulas.items()}


def _layer(model: Any, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def _quantise_8bit(weight: Tensor) -> Parts:
    from bitsandbytes import functional

    codes, scales, _ = functional.int8_vectorwise_quant(weight.contiguous().to(torch.float16))
    return {"": codes, "_scales": scales}


def _restored(layer: Any, stored: dict[str, Tensor]) -> Tensor:
    from bitsandbytes.functional import QuantState

    codes = stored.pop("weight")
    if "SCB" in stored:
        return _weight_8bit(codes, stored["SCB"])
    stored = {name: computed(x) if "quant_state" in name else x for name, x in stored.items()}
    return _weight_4bit(layer, codes, QuantState.from_dict(stored, codes.device))


def _weight_8bit(codes: Tensor, scales: Tensor) -> Tensor:
    return as_weight("Int8Params", codes, CB=codes, SCB=scales, has_fp16_weights=False)


def _weight_4bit(layer: Any, codes: Tensor, state: Any) -> Tensor:
    layer.quant_state = state
    settings = {
        "blocksize": state.blocksize,
        "compress_statistics": state.nested,
        "quant_type": state.quant_type,
    }
    return as_weight(
        "Params4bit", codes, quant_state=state, quant_storage=codes.dtype, bnb_quantized=True, **settings
    )
