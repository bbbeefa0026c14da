"""Starts adapters that were made on the meta device, by having peft make them again over the real base."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fzero._torch import times_written, without_wrappers
from fzero.errors import FzeroError
from fzero.layout.deferred import Deferred
from fzero.layout.formulas import Formula
from fzero.layout.tree import Leaf
from fzero.nn.adapting import Adapting
from fzero.nn.libraries import has_adapters, outermost
from fzero.nn.pretrained import by_module
from fzero.nn.wrappers import bare, named_tensors, put, unwrapped
from fzero.state.sources import Sources
from fzero.storage.device import HOST, seeded

# With other values of these, the same tensors change the model in another way.
_MEANINGS = ("peft_type", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "init_lora_weights")
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def start_adapters(leaves: Sequence[Leaf], sources: Sources) -> None:
    """Gives `sources` the values of new and of saved adapters, and of the base weights that peft changes."""
    for (apply, prefix), group in by_module(leaves).items():
        saved = sources.found.files.adapter if sources.found else {}
        if not (saved or any(leaf.path in sources.metas for leaf in group)):
            continue
        if has_adapters(module := apply.meta_copy()):
            from fzero import _peft

            by_name = {
                without_wrappers(x.removeprefix(prefix)): y for y in group for x in (y.path, *y.aliases)
            }
            for at, model in list(outermost(unwrapped(module), _peft.has_configs)):
                own = {name.removeprefix(at): leaf for name, leaf in by_name.items() if name.startswith(at)}
                with seeded(HOST, (sources.seed, prefix + at)), torch.no_grad(), HOST:
                    _start(model, own, sources, saved)


def _start(model: Any, leaves: dict[str, Leaf], sources: Sources, saved: dict[str, Tensor]) -> None:
    from fzero import _peft

    configs, active, all_names = model.peft_config, _peft.active_adapter(model), set(named_tensors(model))
    base, names = bare(model)
    in_base = {leaves[name].path for name in names if name in leaves}
    added = {name: leaf for name, leaf in leaves.items() if leaf.path not in in_base}
    new = {name for name, leaf in added.items() if leaf.path in sources.metas}
    if not (new or saved):
        return
    tensors = {leaf.path: sources.deferred(leaf) for leaf in leaves.values() if leaf.path in in_base}
    formulas = {path: tensor.term.formula for path, tensor in tensors.items()}
    weights = {path: nn.Parameter(tensor, False) for path, tensor in tensors.items()}
    for name in names.keys() & leaves.keys():
        put(base, names[name], weights[leaves[name].path])
    with Adapting():
        twin = _peft.adapt_like(model, configs, base)
    made = named_tensors(twin)
    if strange := sorted(made.keys() ^ all_names):
        raise FzeroError(
            f"peft's config does not give the adapters that the model has, as with {strange[0]!r}, so they "
            "cannot start on the meta device; use hf.from_pretrained(peft=...), or a model with real weights"
        )
    if saved and sources.found:
        for folder in sources.found.files.adapter_folders:
            _check_config(configs[active], folder / "adapter_config.json")
        writes = {name: times_written(made[name]) for name in leaves}
        sources.found.adapter_unused = _peft.load_adapter(twin, saved, active)
        for name, leaf in leaves.items():
            if times_written(made[name]) > writes[name]:
                sources.found.tensors[leaf.path] = made[name]
                sources.assign(leaf, made[name])
    for name, leaf in leaves.items():
        tensor = made[name]
        if name in new and leaf.path in sources.metas:
            sources.assign(leaf, tensor, unless_initialized=True)
        elif leaf.path in in_base and not _has_formula(tensor, formulas[leaf.path]):
            sources.assign(leaf, tensor)


def _check_config(config: Any, file: Path) -> None:
    saved = json.loads(file.read_bytes()) if file.is_file() else {}
    for name in filter(saved.__contains__, _MEANINGS):
        values = saved[name], getattr(config, name, None)
        is_harmless = name == "init_lora_weights" and not any(
            str(each).lower().startswith(_STARTS_THAT_CHANGE_THE_BASE) for each in values
        )
        if values[0] != values[1] and not is_harmless:
            raise FzeroError(
                f"{file} has {name}={values[0]!r}, but the model's adapter has {values[1]!r}; make the "
                "adapter with peft.PeftConfig.from_pretrained of that folder"
            )


def _has_formula(tensor: Tensor, formula: Formula) -> bool:
    return isinstance(tensor, Deferred) and tensor.term.formula is formula
