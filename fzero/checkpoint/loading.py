"""`load`: each rank reads its own ranges of any checkpoint into a new state."""

from dataclasses import replace
from pathlib import Path

import torch

from fzero.checkpoint import archives, background, formats, live, matching
from fzero.checkpoint.contents import Checkpoint, Stored, listing, runs
from fzero.comm.calls import collective, on_all_ranks
from fzero.errors import FzeroError
from fzero.state.store import Store
from fzero.state.tensors import LogicalTensor
from fzero.state.train_state import TrainState, consume, store_of
from fzero.transforms.hyperparams import check_values
from fzero.transforms.optimizers import SLOTS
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
    with control.together():
        background.wait()
        root = formats.as_path("load", dir)
        found = formats.find(root, tag) if control.rank == 0 else None
        if control.rank == 0 and found is None and not missing_ok:
            raise FzeroError(f"{formats.nothing_in(root)}; pass missing_ok=True to start afresh in that case")
    # Rank 0 chooses for all, as the others may see the directory at another moment.
    chosen: Path | None = control.first(found and found.relative_to(root))
    if chosen is None:
        return like
    checkpoint, sources = _open(root / chosen, old, strict, only_weights)
    with control.together():
        known = {key: x for key, x in checkpoint.hyperparams.items() if key in old.plan.hyperparams}
        hyperparams = {} if only_weights else check_values(old.plan.recipe.rules, known)
        store = _successor(old, sources, donate)
        if donate:  # `like` is given up only after all ranks have their memory, and found their ranges whole.
            _read(sources, into=None)
    if donate:
        consume(like)
    with control.together():
        _read(sources, into=store)
        if not only_weights:
            _restore_counters(store, checkpoint, hyperparams)
    # The moments of `like` that stay keep their age.
    shift = int(store.counters.step) - int(old.counters.step)
    kept = {key: old.history.births.get(key, 0) + shift for key in store.tensors if key[1] in SLOTS}
    start_missing(store, kept | {(held.path, held.slot): saved.birth for held, saved in sources.items()})
    return TrainState(store, like.extra if only_weights else checkpoint.extra)


def _open(location: Path, like: Store, strict: bool, only_weights: bool) -> tuple[Checkpoint, Sources]:
    control = like.topology.control
    with control.together():
        checkpoint = formats.read(location)
        archives.check(checkpoint.archives[control.rank :: control.size])
        sources = matching.match(checkpoint, like, strict=strict, only_weights=only_weights)
        differing = matching.other_base(sources)
    if names := list(dict.fromkeys(repr(path) for paths in control.exchange(differing) for path in paths)):
        error = FzeroError(
            f"{checkpoint.location} was saved without its frozen leaves, and the state has other values for "
            f"{listing(names)}; make the state from the same base model"
        )
        raise on_all_ranks(error)
    return checkpoint, {held: tensor for held, tensor in sources.items() if tensor.sample is None}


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
        for chunk in tensor.chunks(wanted.start, wanted.stop):
            if held is None:
                chunk.read()
            elif chunk.piece.fill and _on_host(held) and held.dtype == tensor.dtype:
                chunk.piece.fill(chunk.start, held.read(chunk.span.start, chunk.span.stop))
            else:
                held.write(chunk.span.start, chunk.read())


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
