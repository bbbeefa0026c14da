"""`load` and `resume`: each rank reads its own ranges of any checkpoint into a new state."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fzero.api.init import allocate
from fzero.checkpoint import archives, background, formats, live, matching, visibility
from fzero.checkpoint.contents import Checkpoint, Stored, listing, runs
from fzero.checkpoint.manifest import Portion
from fzero.comm import job
from fzero.comm.calls import collective, on_all_ranks
from fzero.comm.control import ControlGroup
from fzero.errors import FzeroError
from fzero.state.found import note
from fzero.state.sources import Initializer
from fzero.state.store import Store
from fzero.state.tensors import LogicalTensor
from fzero.state.train_state import TrainState, consume, store_of
from fzero.state.weights import Source
from fzero.transforms.hyperparams import check_values
from fzero.transforms.optimizers import SLOTS
from fzero.transforms.recipe import Transform
from fzero.update.starting import start_missing

Sources = dict[LogicalTensor, Stored]


@collective("load")
def load(
    dir: formats.PathLike,
    like: TrainState,
    *,
    tag: str | int | None = None,
    missing_ok: bool = False,
    strict: bool = True,
    only_weights: bool = False,
    donate: bool = False,
) -> TrainState:
    """The newest checkpoint in `dir`, as a state in the layout of `like`. All ranks call it.

    The checkpoint may come from any world size, spec and precision, and from DeepSpeed or ORTTrainer.
    If it is damaged or does not fit, all ranks raise and `like` is unchanged.

    Args:
        tag: The checkpoint to take instead of the newest.
        missing_ok: Returns `like` if there is no checkpoint at all, so that one call starts or resumes a run.
        strict: False allows leaves and optimizers to differ. What the checkpoint lacks comes from `like`.
        only_weights: Keeps the built-in moments, the counters, the seed and `extra` of `like`, as for
            fine-tuning. Other rules start afresh.
        donate: Consumes `like` and reuses its memory, so that there need not be room for two states, but
            for frozen leaves that are loaded. The files are read twice, to check them first.

    >>> tx = fz.adam(0.1)
    >>> _ = fz.save("run", fz.init(tx, {"w": torch.ones(2)}), extra={"epoch": 3})
    >>> state = fz.load("run", fz.init(tx, {"w": torch.zeros(2)}), missing_ok=True, donate=True)
    >>> state.params, state.extra
    ({'w': tensor([1., 1.])}, {'epoch': 3})
    """
    old = store_of(like)
    control = old.topology.control
    if (location := _choose(control, "load", dir, tag, missing_ok)) is None:
        return like
    checkpoint, sources = _open(location, old, strict, only_weights)
    sources = _check_base(control, checkpoint, sources)
    with control.together():
        hyperparams = None if only_weights else _hyperparams(checkpoint, old)
        store = _successor(old, sources, donate)
        if donate:  # `like` is given up only after all ranks have their memory, and found their ranges whole.
            _read(sources, into=None)
    if donate:
        consume(like)
    _restore(store, checkpoint, sources, hyperparams)
    return TrainState(store, like.extra if only_weights else checkpoint.extra)


@collective("resume")
def resume(
    dir: formats.PathLike,
    tx: Transform,
    params: Any,
    *,
    seed: int = 0,
    device: torch.device | str | None = None,
    donate: bool = False,
    weights: Source | None = None,
    strict: bool = True,
    initializer: Initializer | None = None,
) -> TrainState:
    """The state of the newest checkpoint in `dir`, or if there is none that of `init`. All ranks call it.

    It gives what `load(dir, init(tx, params), missing_ok=True)` gives, but never makes or reads the first
    values of a leaf that the checkpoint holds, and needs no second state. The keywords are `init`'s, so
    `strict` concerns `weights`; for a checkpoint with other leaves or rules, use `load`.

    >>> tx = fz.adam(0.1)
    >>> _ = fz.save("run", fz.resume("run", tx, {"w": torch.ones(2)}), extra={"epoch": 3})
    >>> state = fz.resume("run", tx, {"w": torch.zeros(2)})
    >>> state.params, state.extra
    ({'w': tensor([1., 1.])}, {'epoch': 3})
    """
    blank = allocate(tx, params, seed, device, donate, weights, strict, initializer)
    store, control = blank.store, blank.store.topology.control
    if (location := _choose(control, "resume", dir, tag=None, missing_ok=True)) is None:
        note(f"there is no checkpoint in {os.fspath(dir)!r}, so the run starts afresh")
        return blank.start()
    checkpoint, sources = _open(location, store, strict=True, only_weights=False)
    with control.together():
        hyperparams = _hyperparams(checkpoint, store)
    blank.fill(skip=[x.path for x, saved in sources.items() if x.slot == "param" and saved.sample is None])
    store.stale = True
    _restore(store, checkpoint, _check_base(control, checkpoint, sources), hyperparams)
    return TrainState(store, checkpoint.extra)


def _choose(
    control: ControlGroup, call: str, dir: formats.PathLike, tag: str | int | None, missing_ok: bool
) -> Path | None:
    """Rank 0 chooses the checkpoint for all, as the others may see the directory at another moment."""
    with control.together():
        background.wait()
        root = formats.as_path(call, dir)
        found = formats.find(root, tag) if control.rank == 0 else None
        if control.rank == 0 and found is None and not missing_ok:
            raise FzeroError(f"{formats.nothing_in(root)}; pass missing_ok=True to start afresh in that case")
    chosen: Path | None = control.first(found and found.relative_to(root))
    if chosen is None:
        return None
    if control.rank:
        seconds = min(visibility.CACHED_SECONDS, job.timeout().total_seconds() / 2)
        visibility.soon(partial(visibility.shows, root / chosen), seconds)
    return root / chosen


def _open(location: Path, like: Store, strict: bool, only_weights: bool) -> tuple[Checkpoint, Sources]:
    control = like.topology.control
    ranges = {
        (name, held.slot): held.cover for held in like.tensors.values() for name in (held.path, *held.aliases)
    }
    with control.together():
        checkpoint, audit = formats.read_portion(location, Portion(control.rank, control.size, ranges))
        archives.check(checkpoint.archives[control.rank :: control.size])
    filled = control.collect(audit.filled if audit else [])
    with control.together():
        if audit and len(filled) == control.size:  # on rank 0, unless the other ranks are fake
            audit.finish(filled)
        sources = matching.match(checkpoint, like, strict=strict, only_weights=only_weights)
    return checkpoint, sources


def _check_base(control: ControlGroup, checkpoint: Checkpoint, sources: Sources) -> Sources:
    """Compares the frozen leaves that the checkpoint left out with the state's, and returns the others."""
    with control.together():
        differing = matching.other_base(sources)
    if names := list(dict.fromkeys(repr(path) for paths in control.exchange(differing) for path in paths)):
        error = FzeroError(
            f"{checkpoint.location} was saved without its frozen leaves, and the state has other values for "
            f"{listing(names)}; make the state from the same base model"
        )
        raise on_all_ranks(error)
    return {held: tensor for held, tensor in sources.items() if tensor.sample is None}


def _hyperparams(checkpoint: Checkpoint, store: Store) -> dict[str, float]:
    known = {key: x for key, x in checkpoint.hyperparams.items() if key in store.plan.hyperparams}
    return check_values(store.plan.recipe.rules, known)


def _restore(
    store: Store, checkpoint: Checkpoint, sources: Sources, hyperparams: dict[str, float] | None
) -> None:
    """Reads the sources into the store. Without `hyperparams`, it keeps its own and its counters."""
    step = int(store.counters.step)
    with store.topology.control.together():
        _read(sources, into=store)
        if hyperparams is not None:
            _restore_counters(store, checkpoint, hyperparams)
    # The moments that stay keep their age.
    shift = int(store.counters.step) - step
    kept = {key: store.history.births.get(key, 0) + shift for key in store.tensors if key[1] in SLOTS}
    start_missing(store, kept | {(held.path, held.slot): saved.birth for held, saved in sources.items()})


def _successor(old: Store, sources: Sources, donate: bool) -> Store:
    """A store that holds the values of `old` wherever there is no source."""
    # Other states may hold the same frozen slabs, so those are shared only if nothing is written to them.
    frozen = {old.weights(unit) for unit in old.plan.units if unit.policy.kind == "frozen"}
    written = {held.slab for held in sources}
    shared = {k: slab for k, slab in old.slabs.items() if (slab not in written if slab in frozen else donate)}
    try:
        store = Store(old.topology, old.history, shared)
    except (torch.OutOfMemoryError, FzeroError) as error:
        if donate:
            error.add_note("fzero: frozen leaves are loaded beside those of `like`; save with frozen=False")
        else:
            error.add_note(
                "fzero: load makes a second state beside `like`; pass donate=True to reuse its memory"
            )
        raise
    store.counters, store.stale = old.counters, True
    for before, held in zip(old.tensors.values(), store.tensors.values(), strict=True):
        if before not in sources and held.slab is not before.slab:
            for start, stop in runs(held.start, held.stop, held.dtype):
                held.write(start, before.read(start, stop))
    return store


def _read(sources: Sources, into: Store | None) -> None:
    """Reads and checks this rank's ranges."""
    for wanted, tensor in sources.items():
        held = into.tensors[wanted.path, wanted.slot] if into else None
        chunks = tensor.chunks(wanted.cover.start, wanted.cover.stop)
        if held is None:
            for chunk in chunks:
                chunk.read()
        elif _on_host(held) and held.dtype == tensor.dtype and not held.block.strided:
            for chunk in chunks:
                start = held.block.offset(chunk.span.start)
                if chunk.piece.fill:
                    chunk.piece.fill(chunk.start, held.read(start, start + len(chunk.span)))
                else:
                    held.write(start, chunk.read())
        else:
            held.write_covered((chunk.span.start, chunk.read()) for chunk in chunks)


def _on_host(held: LogicalTensor) -> bool:
    """Whether `held.read` gives the elements themselves, in host memory."""
    return held.slab.tensor is not None and held.slab.tensor.is_cpu


def _restore_counters(store: Store, checkpoint: Checkpoint, hyperparams: dict[str, float]) -> None:
    saved, scaler = dict(checkpoint.counters), store.plan.precision.loss_scale
    if "loss_scale" in saved and live.scales_dynamically(store):
        saved["loss_scale"] = min(max(saved["loss_scale"], scaler.floor), scaler.maximum)
    else:
        saved = {name: value for name, value in saved.items() if name not in live.SCALER}
    store.set_counters({name: saved[name] for name in store.counters._fields if name in saved})
    # The agenda's lists fix the order of sums. Their keys name a layout, so other layouts ignore them.
    rounds = {key: list(map(tuple, lists)) for key, lists in (checkpoint.schedules or {}).items()}
    store.history = replace(
        store.history,
        seed=saved.get("seed", store.history.seed),
        calls=saved["calls"],
        rounds=rounds or store.history.rounds,
        hyperparams=hyperparams,
    )
