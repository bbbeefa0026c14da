"""Every use of the private API of transformers and peft. It is imported only once their models are at hand.

When a new version changes one, tests/hf/test_versions.py names it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel, core_model_loading, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import logging

from fzero.errors import FzeroError
from fzero.layout.deferred import Deferred
from fzero.layout.formulas import dense_meta

StateDict = dict[str, Tensor]


class Loader(NamedTuple):
    open_files: Callable[[Sequence[str]], StateDict]
    bitsandbytes: Callable[[], Any]  # makes the operation that quantises and deserialises for that library
    notify: Callable[[Any], object]  # gets each model


_loader: ContextVar[Loader | None] = ContextVar("loader", default=None)
_patching = threading.RLock()


@contextmanager
def loading_with(loader: Loader) -> Iterator[None]:
    """Has this thread's `from_pretrained` get the tensors of a model's files from `loader`.

    Its `state_dict=` would need no patch, but then it resolves neither names nor configs nor remote code.
    """

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **kwargs: Any) -> Any:
        if state_dict is not None or not checkpoint_files or (current := _loader.get()) is None:
            return original(model, state_dict, checkpoint_files, load_config, **kwargs)
        current.notify(model)
        if quantisation(load_config) == "bitsandbytes":
            _replace_bitsandbytes(load_config, current.bitsandbytes())
        # With a device map, it would reserve the whole model's memory on a GPU.
        load_config = replace(load_config, device_map=None)
        with _without_progress_bars():
            return original(
                model, current.open_files(checkpoint_files), checkpoint_files, load_config, **kwargs
            )

    with _patching:
        original, token = vars(PreTrainedModel)["_load_pretrained_model"], _loader.set(loader)
        try:
            PreTrainedModel._load_pretrained_model = staticmethod(load)  # type: ignore[assignment]
            yield
        finally:
            PreTrainedModel._load_pretrained_model = original  # type: ignore[method-assign]
            _loader.reset(token)


def quantisation(holder: Any) -> str | None:
    """The method by which a model is quantised, or is about to be."""
    if (quantizer := getattr(holder, "hf_quantizer", None)) is None:
        return None
    method = quantizer.quantization_config.quant_method
    return getattr(method, "value", method)


def _replace_bitsandbytes(config: Any, operation: Any) -> None:
    from transformers.integrations.bitsandbytes import Bnb4bitDeserialize, Bnb8bitDeserialize

    config.hf_quantizer.get_quantize_ops = lambda: operation
    for rule in config.weight_mapping:
        for step in getattr(rule, "operations", ()):
            if isinstance(step, Bnb4bitDeserialize | Bnb8bitDeserialize):
                vars(step)["convert"] = operation.convert  # the step itself tells transformers not to cast


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Nothing is read yet, so transformers' bar would mislead."""
    previous = logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


class Report(NamedTuple):
    """Of one load. What the model declares that it does not need is left out."""

    missing: set[str]
    mismatched: dict[str, tuple[int, ...]]  # with the stored shapes
    unused: set[str]


def load_into(model: Any, stored: StateDict) -> Report:
    """Converts and ties deferred tensors as `from_pretrained` does. What they lack stays as it is."""
    rules: Any = get_model_conversion_mapping(model)
    config = modeling_utils.LoadStateDictConfig(weight_mapping=rules)
    with _without_progress_bars():
        info, _ = core_model_loading.convert_and_load_state_dict_in_model(model, stored, config)
    for name, error in info.conversion_errors.items():
        raise FzeroError(f"transformers cannot make {name!r} of the tensors in the files: {error}")
    loaded = [x for x in model.state_dict(keep_vars=True).values() if isinstance(x, Deferred)]
    used = {formula for x in loaded for formula in x.term.formulas()}
    info.unexpected_keys = {name for name, x in stored.items() if cast(Deferred, x).term.formula not in used}
    if not info.mismatched_keys:
        if not model.is_custom_code():
            model.initialize_weights()  # it skips what was loaded, but some models zero a padding row
        # A tie that is absent altogether would make transformers call the files corrupted.
        ties = model.get_expanded_tied_weights_keys(all_submodels=True)
        present = {source for pair in ties.items() for source in pair[1:] if set(pair) - info.missing_keys}
        model.all_tied_weights_keys = {target: source for target, source in ties.items() if source in present}
        model.tie_weights(missing_keys=info.missing_keys, recompute_mapping=False)
    model._adjust_missing_and_unexpected_keys(info)
    mismatched = {name: tuple(shape) for name, shape, _ in info.mismatched_keys}
    return Report(set(info.missing_keys), mismatched, set(info.unexpected_keys))


def kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """The weights that stay in fp32 when the model is loaded in `dtype`."""
    if not (plan := model._get_dtype_plan(dtype)):
        return []
    pattern = core_model_loading.build_glob_alternation(list(plan))[0]
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [name for name, x in tensors if pattern.search(name) and x.is_floating_point()]


def map_pickled(file: Path) -> StateDict:
    """The tensors of a .bin file, which stay on the disk until they are read."""
    return modeling_utils.load_state_dict(file)


class HubFiles(NamedTuple):
    tensors: StateDict
    metadata: dict[str, str]


def hub_state_dict(model: Any) -> HubFiles:
    """What `save_pretrained` would write: a tie once, and under the names and in the shapes of the hub."""
    tensors, metadata = model.state_dict(), {}
    if quantisation(model) == "torchao":  # it flattens its subclasses, and refuses any other
        plain = {name: x for name, x in tensors.items() if isinstance(x, Deferred)}
        stand_in = SimpleNamespace(state_dict=lambda: tensors | {n: dense_meta(x) for n, x in plain.items()})
        flat, metadata = model.hf_quantizer.get_state_dict_and_metadata(stand_in)
        tensors = flat | plain
    ignored = model._keys_to_ignore_on_save or ()
    tensors = {name: x for name, x in tensors.items() if name not in ignored}
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )
    metas = {name: dense_meta(x) for name, x in tensors.items() if name in own}
    kept = modeling_utils.remove_tied_weights_from_state_dict(metas, model)
    tensors = {name: x for name, x in tensors.items() if name in kept or name not in own}
    return HubFiles(core_model_loading.revert_weight_conversion(model, tensors), metadata)


def attention_of(config: Any) -> str:
    return config._attn_implementation or "eager"


def set_attention(config: Any, name: str) -> None:
    """For this config alone. The property's setter would also change its sub-configs."""
    config._attn_implementation_internal = name


def save_code(model: Any, folder: str) -> None:
    if model.is_remote_code():
        custom_object_save(model, folder, config=model.config)


def saves_model_alone(callback: Any) -> bool:
    """Whether a logger has rank 0 save the model at the end of training, through a Trainer of its own."""
    from transformers.integrations import DVCLiveCallback, WandbCallback

    if isinstance(callback, WandbCallback):
        return callback._log_model.is_enabled
    return isinstance(callback, DVCLiveCallback) and callback._log_model is True


def has_own_adapters(model: Any) -> bool:
    """Whether transformers itself holds peft's adapters, as after `add_adapter`."""
    return isinstance(model, PreTrainedModel) and getattr(model, "_hf_peft_config_loaded", False)


def generate_in_step(model: Any, any_rank: Callable[[bool], bool]) -> None:
    """Has `generate` go on running the model until all ranks have finished, as `any_rank(unfinished)` says.

    transformers would ask torch.distributed, which blocks while other ranks wait for fzero's collectives.
    """
    model.generate = partial(_generate_synced, model.generate)
    model._has_unfinished_sequences = lambda finished, *_, **__: any_rank(not finished)


def _generate_synced(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The mask of a rank that has finished grows on while its tokens do not, and so fits only a cache.
    return generate(*args, **kwargs | {"synced_gpus": True, "use_cache": True})
