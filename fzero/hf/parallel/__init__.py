"""Tensor, expert and sequence parallelism for unchanged models of transformers.

Each kind changes a copy of the model in place, and says which leaves the layout must cut for that copy.
"""

import copy
import re
from collections import defaultdict
from fnmatch import filter as matching
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from fzero.errors import FzeroError
from fzero.hf.parallel.experts import split_experts
from fzero.hf.parallel.forwards import spare_patched_head
from fzero.hf.parallel.in_step import compare_inputs, sample_alike
from fzero.hf.parallel.layout_check import LayoutCheck
from fzero.hf.parallel.sequence import split_sequence
from fzero.hf.parallel.tensor import split_layers
from fzero.hf.parallel.tiled import tile_loss
from fzero.layout.spec import Split, Splits
from fzero.nn.libraries import is_pretrained
from fzero.nn.module import Apply
from fzero.nn.wrappers import named_tensors


def parallelize(
    apply: Apply,
    *,
    tensor: str | None = None,
    experts: str | None = None,
    sequence: str | None = None,
    tiled_loss: bool = False,
) -> tuple[Apply, dict[str, Split | tuple[Split, ...]]]:
    """Returns `(apply, split)`: the model as it runs on a mesh, and the `split=` that its layout needs.

    The keywords name axes of the mesh. The params stay as they are, and so does the `apply` passed in.

    Args:
        tensor: cuts the layers as the model's `tp_plan` says. Ranks along it pass the same batch.
        experts: gives each rank some of the experts. Ranks along it pass different batches.
        sequence: gives each rank a part of each sequence. Ranks along it pass the same, whole batch.
        tiled_loss: a causal language model that gets `labels` computes `.loss` without ever holding all
            logits, and has no `.logits`. It needs no axis.
    """
    axes = _checked_axes(tensor=tensor, experts=experts, sequence=sequence)
    if not (axes or tiled_loss):
        raise FzeroError("parallelize needs an axis of the mesh, as tensor=, experts= or sequence=")
    model = _changeable(apply)
    shared = tuple(axis for axis in (tensor, sequence) if axis is not None)
    sample_alike(model, shared)
    spare_patched_head(model)
    splits: list[Splits] = []
    # These two trace the model, so they come before those that put collectives in it.
    if sequence is not None:
        splits.append(split_sequence(model, sequence))
    if tiled_loss:
        tile_loss(model, sequence)
    if experts is not None:
        splits.append(split_experts(model, experts, tensor))
    if tensor is not None:
        splits.append(split_layers(model, tensor))
    for axis in shared:
        compare_inputs(model, axis)
    split = _merged(splits, list(named_tensors(model)))
    return apply.changed(model, LayoutCheck(model, axes, split) if axes else None), split


def _checked_axes(**kinds: str | None) -> dict[str, str]:
    axes = {kind: axis for kind, axis in kinds.items() if axis is not None}
    for kind, axis in axes.items():
        if not isinstance(axis, str):
            raise FzeroError(
                f"parallelize: {kind}= names an axis of the mesh, and cannot be {axis!r}; write "
                f"{kind}={kind!r}, and give its size in fz.shard_optimizer(mesh=...)"
            )
    if len(set(axes.values())) < len(axes):
        raise FzeroError(f"parallelize: each kind needs an axis of its own, but they are {axes}")
    return axes


def _changeable(apply: Apply) -> nn.Module:
    """A copy of the module with its own configs."""
    if not isinstance(apply, Apply):
        raise FzeroError(
            f"parallelize takes the apply of hf.from_pretrained or from_module, not a {type(apply).__name__}"
        )
    if apply.unchanged is not None:
        raise FzeroError("this apply comes from parallelize; name all axes in one call, on the first apply")
    model = apply.meta_copy()
    if not any(map(is_pretrained, model.modules())):
        raise FzeroError(
            f"parallelize needs a model of transformers, and {type(model).__name__} holds none; for other "
            "models use fz.Split and fz.collectives"
        )
    memo: dict[int, Any] = {}  # a sub-config stays one object, in its parent and in the layers that read it
    for module in model.modules():
        configs = {name: x for name, x in vars(module).items() if isinstance(x, PreTrainedConfig)}
        vars(module).update({name: copy.deepcopy(config, memo) for name, config in configs.items()})
    return model


def _merged(splits: list[Splits], names: list[str]) -> dict[str, Split | tuple[Split, ...]]:
    merged: dict[str, list[Split]] = defaultdict(list)
    for split in splits:
        for glob, each in _condensed(split, names).items():
            merged[_nestable(glob, names)] += each if isinstance(each, tuple) else [each]
    return {glob: each[0] if len(each) == 1 else tuple(each) for glob, each in merged.items()}


def _condensed(split: Splits, names: list[str]) -> Splits:
    """One glob for a leaf of all layers, where they are cut alike. Lowering tries each glob on each leaf."""
    groups: dict[str, list[str]] = defaultdict(list)
    for glob in split:
        groups[re.sub(r"\.\d+\.", ".*.", glob)].append(glob)
    condensed: dict[str, Any] = {}
    for wider, globs in groups.items():
        alike = len({split[glob] for glob in globs}) == 1 and len(matching(names, wider)) == len(globs)
        condensed |= {wider: split[globs[0]]} if alike else {glob: split[glob] for glob in globs}
    return condensed


def _nestable(glob: str, names: list[str]) -> str:
    """A leading star lets the params stand within a larger tree, unless it would match other leaves."""
    wider = f"*{glob.removeprefix('*')}"
    return glob if any(fnmatchcase(x, wider) and not fnmatchcase(x, glob) for x in names) else wider
