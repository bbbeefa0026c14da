"""Finds the models of transformers and peft in a module, without importing either library."""

import re
import sys
from collections.abc import Callable, Iterator

import torch
from torch import nn

# Older versions have other internals. Their models are plain modules here.
_OLDEST = {"transformers": (5, 27), "peft": (0, 22)}


def _supported(library: str) -> bool:
    version = getattr(sys.modules.get(library), "__version__", "0")
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST[library]


def is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel) and _supported("transformers")


def has_adapters(module: nn.Module) -> bool:
    if not _supported("peft"):
        return False
    return any(type(each).__module__.partition(".")[0] == "peft" for each in module.modules())


def outermost(
    module: nn.Module, chosen: Callable[[nn.Module], bool], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """The chosen modules that lie in no other, each with the prefix of its tensors' names."""
    if chosen(module):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from outermost(child, chosen, f"{prefix}{name}.")


def kept_in_fp32(module: nn.Module) -> dict[str, tuple[torch.dtype, ...]]:
    """The weights that `from_pretrained` keeps in fp32, each with the 16-bit dtypes for which it does."""
    kept: dict[str, tuple[torch.dtype, ...]] = {}
    for prefix, model in outermost(module, is_pretrained):
        from fzero import _transformers

        for dtype in (torch.float16, torch.bfloat16):
            for name in _transformers.kept_in_fp32(model, dtype):
                kept[prefix + name] = (*kept.get(prefix + name, ()), dtype)
    return kept
