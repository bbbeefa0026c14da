"""Builds the model of a Hugging Face `config.json` on the meta device, and warns of keys that are ignored."""

import difflib
import itertools
import json
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fzero.errors import FzeroError
from fzero.planner.meter import META

_UNMASKED = "fzero_plan"
_MOST_BYTES = 2**26
_MOST_LAYERS = 10_000
_MOST_MODULES = 400_000
_LAYER_COUNT = re.compile(r"(.*_)?(n_layer|layers|blocks|depths?)")
_MAIN_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")
_MAIN_SIZES_OF_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_intermediate_size")


def build(file: Path) -> torch.nn.Module:
    try:
        import transformers
    except ImportError as error:
        raise FzeroError(
            f"reading {file} needs transformers; run `pip install transformers`, or give a parameter count"
        ) from error
    given = _read(file)
    try:
        # transformers reads only plain UTF-8, and only from a file does it apply all its conversions.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(given))
            # The attention that a file asks for may need a GPU or a download, and has no weights of its own.
            config = transformers.AutoConfig.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False, attn_implementation="eager"
            )
        notes = list(_ignored_sizes(given, config))
        name = (config.architectures or [""])[0]
        kind = getattr(transformers, name, None)
        with META, _few_modules(file):
            # The file may name a model's class, but not any other thing to call.
            if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
                model = kind(config)
            else:
                model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except FzeroError:
        raise
    except Exception as error:
        text = " ".join(str(error).replace(folder, str(file.parent)).split())
        raise FzeroError(  # The reason may quote the file.
            f"transformers cannot build a model from {file} ({text[:300]!r}); mend the file, or build the "
            "model on the meta device and give its params to fz.plan"
        ) from error
    if name and type(model) is not kind:
        notes.append(f"transformers has no model {name!r:.80}, so the plan is for {type(model).__name__}")
    for note in notes:
        warnings.warn(f"{file}: {note}", stacklevel=5)
    return model


def fuse_attention(model: Any) -> None:
    """Gives a model attention without a mask, which it would drop itself if meta tensors had values."""
    import transformers

    if _lacks_sdpa(model):
        warnings.warn(
            f"the plan assumes fused attention, but {type(model).__name__} has no sdpa, and its default "
            "takes far more memory and time on long sequences; load it with a fused attn_implementation=",
            stacklevel=6,
        )
    # transformers builds no mask for an implementation whose name it does not know.
    transformers.AttentionInterface.register(_UNMASKED, transformers.AttentionInterface()["sdpa"])
    model.set_attn_implementation(_UNMASKED)


def _lacks_sdpa(model: Any) -> bool:
    try:
        model.get_correct_attn_implementation("sdpa")
    except ValueError:  # a model without attention, such as Mamba, does not need it
        return bool(getattr(model.config.get_text_config(), "num_attention_heads", None))
    return False


def recompute_layers(model: Any) -> None:
    # The first is the newer name, in the versions of transformers that have it.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    try:
        enable({"use_reentrant": False})
    except ValueError as error:
        raise FzeroError(
            f"plan: transformers cannot recompute the layers of {type(model).__name__}; plan without that"
        ) from error


def positions(model: Any) -> int | None:
    """The longest sequence that a model's config allows, if it says."""
    count = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return count if isinstance(count, int) and count > 0 else None


def token_inputs(model: Any) -> list[str]:
    """The arguments that take token ids. Only a head over the vocabulary has them as its labels."""
    if model.get_output_embeddings() is not None:
        return ["input_ids", "labels"]
    return ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]


def _read(file: Path) -> dict[str, Any]:
    def checked(block: dict[str, Any]) -> dict[str, Any]:
        # Some configs list their layers as they are read, so this cannot wait for the model.
        for key in filter(_LAYER_COUNT.fullmatch, block):
            for count in block[key] if isinstance(block[key], list) else [block[key]]:
                if isinstance(count, int | float) and count > _MOST_LAYERS:
                    raise _too_large(file, f"{key!r} is {count:,}, over {_MOST_LAYERS:,} layers")
        for key in ("num_hidden_layers", "n_layer"):  # transformers would build a model with none
            if isinstance(block.get(key), int) and block[key] < 0:
                raise FzeroError(f"{file}: {key!r} is {block[key]}; give the number of layers")
        return block

    try:
        if file.stat().st_size > _MOST_BYTES:
            raise FzeroError(f"{file} is too large for a config.json; check the path")
        given = json.loads(file.read_bytes(), object_hook=checked)
    except (OSError, ValueError, RecursionError) as error:
        raise FzeroError(f"cannot read {file} as JSON ({error}); mend the file") from error
    if not isinstance(given, dict) or "model_type" not in given:
        raise FzeroError(f"{file} has no 'model_type'; give the config.json of a Hugging Face model")
    return given


@contextmanager
def _few_modules(file: Path) -> Iterator[None]:
    """Ends a build that would not end by itself, whichever key is to blame."""
    made, thread = itertools.count(), threading.get_ident()

    def count(*_: object) -> None:
        if threading.get_ident() == thread and next(made) > _MOST_MODULES:
            raise _too_large(file, f"the model has over {_MOST_MODULES:,} modules")

    with torch.nn.modules.module.register_module_module_registration_hook(count):
        yield


def _too_large(file: Path, reason: str) -> FzeroError:
    return FzeroError(f"{file}: {reason}, too many to plan; mend the file, or give a parameter count")


def _ignored_sizes(given: dict[str, Any], config: Any, prefix: str = "") -> Iterator[str]:
    """transformers keeps a key that it does not know, and takes its default for the size that was meant."""
    spellings = config.attribute_map
    known = {name for cls in type(config).__mro__ for name in getattr(cls, "__annotations__", ())}
    stated = {spellings.get(key, key) for key in given}
    absent = {name: getattr(config, name, None) for name in sorted(known - stated)}
    sizes = {name: value for name, value in absent.items() if isinstance(value, int | None)}
    spelled = dict.fromkeys(spellings.get(name, name) for name in _MAIN_SIZES + _MAIN_SIZES_OF_EXPERTS)
    main = [name for name in spelled if sizes.get(name)]
    sizes |= {name: sizes[size] for name, size in spellings.items() if size in sizes}
    for key, value in given.items():
        if isinstance(value, dict) and hasattr(inner := getattr(config, key, None), "attribute_map"):
            yield from _ignored_sizes(value, inner, f"{prefix}{key}.")
        elif isinstance(value, int | float) and key not in known and key in vars(config):
            unknown = f"{prefix + key!r:.80} is not a key of {type(config).__name__}"
            if near := difflib.get_close_matches(key.lower(), sizes, 1, cutoff=0.8):
                if (default := sizes[near[0]]) != value:
                    yield f"{unknown}; did you mean {near[0]}? The plan takes its default, {default}"
            elif main and type(value) is int and not key.endswith("_id"):
                yield f"{unknown}; the plan takes the defaults {', '.join(f'{n}={sizes[n]}' for n in main)}"
