"""Hugging Face models, loaded into a sharded state and saved from one. It needs `pip install fzero[hf]`."""

import importlib.util

if missing := [name for name in ("transformers", "peft") if not importlib.util.find_spec(name)]:
    raise ImportError(f"fzero.hf needs {' and '.join(missing)}; run pip install 'fzero[hf]'")

from fzero.hf.loading import from_pretrained
from fzero.hf.parallel import parallelize
from fzero.hf.saving import save_pretrained
from fzero.hf.tensors import whole_tensors
from fzero.hf.trainer import sharded

__all__ = ["from_pretrained", "parallelize", "save_pretrained", "sharded", "whole_tensors"]
