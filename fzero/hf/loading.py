"""Runs transformers' and peft's own loading on deferred tensors, so that `init` can stream the result."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.utils import CONFIG_NAME, find_adapter_config_file

from fzero import _transformers
from fzero.errors import FzeroError
from fzero.hf.quantising import Bitsandbytes, check_method, freeze_quantised
from fzero.layout.deferred import Deferred
from fzero.layout.formulas import Formula, dense_meta
from fzero.nn.adapting import Adapting
from fzero.nn.module import Apply, from_module
from fzero.state.stored import Entry, are_codes, deferred, entries_of

PathLike = str | os.PathLike[str]
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")
# These place the weights, which is the layout's job, or read them in another way.
PLACING_OPTIONS = ("device_map", "tp_plan", "tp_size", "device_mesh", "distributed_config", "gguf_file")


def from_pretrained(
    name_or_dir: PathLike,
    model_class: Any = AutoModelForCausalLM,
    *,
    peft: PeftConfig | PathLike | None = None,
    prepare: Callable[[Any], object] | None = None,
    **kwargs: Any,
) -> tuple[dict[str, Any], Apply]:
    """`(params, apply)` of what `model_class.from_pretrained(name_or_dir, **kwargs)` gives.

    The params hold no weights yet: `fz.init(tx, params)` streams them in.

    Args:
        peft: a peft config for a new adapter, or the name or folder of a saved one, to train further.
        prepare: called with the model before peft gets it, for changes such as `resize_token_embeddings`,
            `activation_checkpointing_enable` or freezing.
    """
    return from_module(load_model(name_or_dir, model_class, peft=peft, prepare=prepare, **kwargs))


def load_model(
    name_or_dir: PathLike,
    model_class: Any = AutoModelForCausalLM,
    *,
    peft: PeftConfig | PathLike | None = None,
    prepare: Callable[[Any], object] | None = None,
    **kwargs: Any,
) -> nn.Module:
    """The module behind `from_pretrained`. Its weights are `Deferred`, and it can be changed as usual."""
    for option in PLACING_OPTIONS:
        if kwargs.get(option) is not None:
            raise FzeroError(f"hf.from_pretrained does not take {option}=; the layout places the weights")
    if kwargs.get("output_loading_info"):
        raise FzeroError(
            "hf.from_pretrained does not take output_loading_info=; transformers logs that report"
        )
    name, hub = os.path.expanduser(name_or_dir), {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
    adapter_options, place = hub, {key: kwargs[key] for key in ("revision", "subfolder") if key in kwargs}
    if not os.path.isfile(os.path.join(name, CONFIG_NAME)) and find_adapter_config_file(name, **hub, **place):
        if peft is not None:
            raise FzeroError(f"{name} is an adapter, and so is peft=; name the base model, and one adapter")
        adapter_options, kwargs = hub | place, {key: x for key, x in kwargs.items() if key not in place}
        peft, name = name, _base_of(name, adapter_options)
    with deferred_loading():
        model = model_class.from_pretrained(name, **kwargs)
    check_method(model)
    freeze_quantised(model)
    if _transformers.has_own_adapters(model):
        model.set_adapter(model.active_adapters())  # transformers loads an adapter frozen
    if prepare is not None:
        prepare(model)
    training = model.training
    with Adapting():
        if isinstance(peft, PeftConfig):
            model = get_peft_model(model, peft)
        elif peft is not None:
            folder = os.path.expanduser(peft)
            model = PeftModel.from_pretrained(
                model, folder, is_trainable=True, torch_device="cpu", **adapter_options
            )
    # peft's wrapper starts in training mode, and then a base in eval mode would stay so in steps.
    return model if training else model.eval()


def deferred_loading(notify: Callable[[nn.Module], object] = lambda _: None) -> AbstractContextManager[None]:
    """In this block, every `from_pretrained` of transformers gives a model of deferred weights."""
    return _transformers.loading_with(_transformers.Loader(_open, Bitsandbytes, notify))


def _base_of(adapter: str, options: dict[str, Any]) -> str:
    if base := PeftConfig.from_pretrained(adapter, **options).base_model_name_or_path:
        return base
    raise FzeroError(f"the adapter {adapter} names no base model; pass the base, and peft={adapter!r}")


def _open(files: Sequence[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    entries: dict[str, Entry] = {}
    for file in map(Path, files):
        if file.suffix == ".safetensors":
            entries |= entries_of(file.absolute())
            continue
        for name, mapped in _transformers.map_pickled(file).items():
            codes = name if are_codes(mapped.dtype, scaled=True) else None
            tensors[name] = Deferred.of(
                Formula(dense_meta(mapped), partial(torch.detach, mapped), codes=codes)
            )
    return tensors | deferred(entries)
