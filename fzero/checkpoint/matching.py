"""Decides which tensor of a checkpoint fills which tensor of a state, or says why they do not fit."""

import math
from collections import defaultdict

import torch

from fzero.checkpoint import live
from fzero.checkpoint.contents import Checkpoint, Stored, label, listing
from fzero.errors import FzeroError
from fzero.state.store import Store
from fzero.state.tensors import LogicalTensor
from fzero.transforms.optimizers import SLOTS

_ANYWAY = "pass strict=False to load what matches, or only_weights=True to start a new optimizer"


def match(
    checkpoint: Checkpoint, store: Store, *, strict: bool, only_weights: bool
) -> dict[LogicalTensor, Stored]:
    """The source of each held that has one. The others keep the values of `store`."""
    stored = {(name, t.slot): t for t in checkpoint.tensors for name in (t.path, *t.aliases)}
    ours = live.optimizers(store)
    only_weights = only_weights or not store.plan.trained  # A state for inference has nothing else.
    wanted = [held for held in live.saved_tensors(store) if held.slot == "param" or not only_weights]
    unused = {(t.path, t.slot): t for t in checkpoint.tensors if t.slot == "param" or not only_weights}
    for path, slot in store.tensors.keys() & unused.keys():
        if not store.tensors[path, slot].persistent:
            del unused[path, slot]
    sources: dict[LogicalTensor, Stored] = {}
    faults: list[str] = []  # Nothing makes these loadable.
    gaps: dict[str, list[str]] = defaultdict(list)
    for held in wanted:
        found = [
            stored[name, held.slot] for name in (held.path, *held.aliases) if (name, held.slot) in stored
        ]
        for tensor in found:
            unused.pop((tensor.path, tensor.slot), None)
        if not found:
            # DeepSpeed creates moments in the first update.
            if held.slot == "param" or checkpoint.step or checkpoint.schedules is not None:
                gaps["it lacks"].append(label(held.slot, held.path))
        elif held.slot != "param" and (other := _other_optimizer(checkpoint, found[0], ours.get(held.path))):
            gaps[f"it has {other} where the state has {ours[held.path]}, for"].append(repr(held.path))
        elif fault := _fault(held, found[0]):
            faults.append(fault)
        elif len({t.path for t in found if t.kind in ("trained", "frozen")}) > 1 and strict:
            gaps["it has separate weights for the tied"].append(repr(held.path))
        else:
            sources[held] = found[0]
    if unused:
        gaps["the state lacks"] = [label(tensor.slot, tensor.path) for tensor in unused.values()]
    if faults:
        raise FzeroError(f"{checkpoint.location} does not fit the state: {listing(faults)}")
    if not any(held.slot == "param" for held in sources):
        names = [
            listing([repr(t.path) for t in ts if t.slot == "param"], 3) for ts in (checkpoint.tensors, wanted)
        ]
        raise FzeroError(
            f"{checkpoint.location} has none of the state's leaves: it has {names[0]}, not {names[1]}"
        )
    if gaps and strict:
        found_gaps = "; ".join(
            f"{what} {listing(list(dict.fromkeys(names)))}" for what, names in gaps.items()
        )
        raise FzeroError(f"{checkpoint.location} does not fit the state: {found_gaps}; {_ANYWAY}")
    return sources


def _other_optimizer(checkpoint: Checkpoint, tensor: Stored, ours: str | None) -> str | None:
    theirs = checkpoint.optimizers.get(tensor.path)
    return theirs if ours and theirs != ours and tensor.slot in SLOTS else None


def _fault(held: LogicalTensor, tensor: Stored) -> str | None:
    name = label(held.slot, held.path)
    if tensor.shape != held.shape:
        return f"{name} was saved with shape {tensor.shape}, not {held.shape}"
    dtypes = (tensor.dtype, held.dtype)
    castable = all(x.is_floating_point for x in dtypes) or all(x.is_complex for x in dtypes)
    if tensor.dtype != held.dtype and not castable:
        return f"{name} was saved as {tensor.dtype}, not {held.dtype}"
    return None


def other_base(sources: dict[LogicalTensor, Stored]) -> list[str]:
    """The leaves that the checkpoint left out, and that had other values when it was saved."""
    paths = []
    for held, tensor in sources.items():
        if tensor.sample is not None:
            # Runs of different precision hold the same base, rounded differently.
            formats = [torch.finfo(t.dtype) for t in (held, tensor) if held.dtype != tensor.dtype]
            relative, floor = sum(f.eps for f in formats), sum(f.eps * f.tiny for f in formats)
            pairs = ((value, tensor.sample[number]) for number, value in live.sample(held).items())
            if not all(math.isclose(*pair, rel_tol=relative, abs_tol=floor) for pair in pairs):
                paths.append(held.path)
    return paths
