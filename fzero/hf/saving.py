"""Writes the folder that a model's own `save_pretrained` would, a few leaves at a time."""

import copy
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from fzero import _transformers
from fzero.checkpoint import files
from fzero.checkpoint.export import write_whole
from fzero.checkpoint.formats import as_path
from fzero.comm.calls import collective
from fzero.hf.tensors import adapter_tensors, has_adapters, in_turn, model_of, note_rounding
from fzero.layout.deferred import Deferred, computed
from fzero.nn.module import Apply
from fzero.state.train_state import TrainState, store_of

_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.new)?")


@collective("save")
def save_pretrained(
    dir: str | os.PathLike[str],
    state: TrainState,
    apply: Apply,
    *,
    tokenizer: Any = None,
    merge: bool = False,
    max_shard_size: int | str = "50GB",
) -> None:
    """Writes what the model's own `save_pretrained` would. All ranks call it, and rank 0 writes.

    Of a peft model that is the adapters, or with `merge` the base model with the active adapter merged in.
    The state is not changed. `tokenizer` may also be a processor.
    """
    folder, store = as_path("save_pretrained", dir), store_of(state)
    store.topology.control.vote()
    writes, model = store.plan.rank == 0, model_of(state, apply, merge=merge)
    if writes:
        with files.naming("write", folder):
            folder.mkdir(parents=True, exist_ok=True)
    if has_adapters(model):
        model = _with_real_adapters(model, state, apply)
        if writes:
            model.save_pretrained(folder)
    else:
        note_rounding(state, apply)
        _save_weights(model, folder, max_shard_size, writes)
        if writes:
            _save_configs(model, folder)
    if writes and tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _with_real_adapters(model: Any, state: TrainState, apply: Apply) -> Any:
    """The same model, but with values in the leaves that peft saves. They are few, so peft writes them."""
    leaves: dict[str, Any] = {}
    model = model_of(state, apply, source=leaves.setdefault)
    saved = [x for name in model.peft_config for x in adapter_tensors(model, name).values()]
    needed = {formula for x in saved if isinstance(x, Deferred) for formula in x.term.formulas()}
    # Rank 0 saves alone. It runs a prompt's encoder, which is trained, and reads quantised layers' scalars.
    paths = {path for path, x in leaves.items() if x.term.formula in needed}
    paths |= {path for path, meta in apply.metas.items() if meta.requires_grad or meta.ndim == 0}
    return model_of(state, apply, source=lambda path, x: computed(x) if path in paths else x)


def _save_weights(model: Any, folder: Path, max_shard_size: int | str, writes: bool) -> None:
    tensors, header = _transformers.hub_state_dict(model)
    # Views of one tensor, such as a layer's experts, stay in one file.
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_id=lambda x: x.term.formula if isinstance(x, Deferred) else None,
        get_storage_size=lambda x: (x.term.formula.layout if isinstance(x, Deferred) else x).nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    metadata = {"total_parameters": model.num_parameters(), **split.metadata}
    index = {"metadata": metadata, "weight_map": split.tensor_to_filename} if split.is_sharded else None
    # An earlier model stays until all of this one is written.
    staged = {file: folder / f"{file}.new" for file in split.filename_to_tensors}
    with ExitStack() as cleanup:
        for file, names in split.filename_to_tensors.items():
            # All ranks must gather in the order in which the file is written: the widest dtype first.
            ordered = {name: tensors[name] for name in sorted(names, key=lambda n: -tensors[n].itemsize)}
            values = in_turn(ordered.values())
            if writes:
                cleanup.callback(staged[file].unlink, missing_ok=True)
                streams = [files.Stream(n, x.shape, x.dtype, _next_flat(values)) for n, x in ordered.items()]
                write_whole(staged[file], streams, header)
            else:
                for _ in values:
                    pass
        if writes:
            _replace_weights(folder, staged, index)


def _next_flat(values: Iterator[Tensor]) -> Iterator[Tensor]:
    return map(torch.flatten, islice(values, 1))


def _replace_weights(folder: Path, staged: dict[str, Path], index: dict[str, Any] | None) -> None:
    """An old index could name a mix of old and new shards, and an old single file would hide new ones."""
    with files.naming("write", folder):
        (folder / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)
        for file, path in staged.items():
            path.replace(folder / file)
        if index is not None:
            text = json.dumps(index, indent=2, sort_keys=True) + "\n"
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(text, encoding="utf-8")
        for path in folder.iterdir():
            if _WEIGHT_FILES.fullmatch(path.name) and path.name not in staged:
                path.unlink()
        files.sync_directory(folder)


def _save_configs(model: Any, folder: Path) -> None:
    model.config = config = copy.deepcopy(model.config)  # the caller's model has the same object
    config.dtype, config.architectures = str(model.dtype).removeprefix("torch."), [type(model).__name__]
    _transformers.save_code(model, os.fspath(folder))
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
