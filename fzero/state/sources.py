"""Where a new state's values come from: a file, an initialiser, or else rank 0's tensors."""

import math
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from fzero._torch import times_written
from fzero.errors import FzeroError
from fzero.layout.deferred import Deferred, computed, is_streamed
from fzero.layout.formulas import Formula
from fzero.layout.tree import Leaf
from fzero.layout.units import Unit
from fzero.lowering.plan import Plan
from fzero.state.found import Found
from fzero.state.redistribute import as_shares
from fzero.state.scatter import scatter, waves
from fzero.state.store import Store
from fzero.state.traits import check_traits
from fzero.storage.device import HOST, seeded
from fzero.storage.slab import CHUNK

Initializer = Callable[[str, Tensor], object]
Reader = Callable[[int, int], Tensor]  # gives a flat range of a leaf


@dataclass
class Sources:
    """Fills a new store one unit at a time, so that the whole model need never exist on a rank."""

    tensors: dict[str, Tensor]  # what the caller passed, until another source takes its place
    metas: set[str]  # the paths that rank 0 has on the meta device, and that have no other source yet
    seed: int
    found: Found | None
    initializer: Initializer | None
    skipped: set[str] = field(default_factory=set)  # paths that the caller fills
    # Leaves that did not get their constructor's values, and whether that is sure.
    _replaced: dict[str, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        stored = self.found.tensors if self.found else {}
        self.tensors, self.metas = self.tensors | stored, self.metas - stored.keys()

    def assign(self, leaf: Leaf, tensor: Tensor, *, unless_initialized: bool = False) -> None:
        """Gives a leaf another source. The caller's `initializer` may go before it."""
        if unless_initialized and self.initializer:
            tensor = self._make(leaf, lambda _: computed(tensor))
        self.tensors[leaf.path] = tensor.detach()
        self.metas.discard(leaf.path)

    def deferred(self, leaf: Leaf) -> Deferred:
        """The values that a leaf would get. Writes to the result change nothing here."""
        tensor, layout = self.tensors[leaf.path], torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
        if leaf.path in self.metas:
            formula = Formula(layout, lambda: self._make(leaf, leaf.origin.initialize).to(leaf.dtype))
        elif isinstance(tensor, Deferred):
            return cast(Deferred, tensor.detach().to(HOST, leaf.dtype, copy=True))
        else:
            formula = Formula(layout, lambda: tensor.detach().to(HOST, leaf.dtype), local=True)
        return Deferred.of(formula)

    def check(self, plan: Plan, strict: bool) -> None:
        """Makes sure that each leaf has a source."""
        leaves = plan.tree.leaves
        check_traits(leaves, self.tensors)
        if self.found:
            self.found.check(leaves, strict)
        for leaf in leaves:
            if leaf.path in self.metas and not (self.initializer or leaf.origin.initialize):
                raise FzeroError(
                    f"{leaf.path!r} is on the meta device and has no values; pass weights= or initializer="
                )

    def units(self, plan: Plan) -> Iterable[Unit]:
        """The plan's units. If they come from files, rank 0 shows a progress bar on its terminal."""
        if plan.rank or not any(isinstance(tensor, Deferred) for tensor in self.tensors.values()):
            return plan.units
        from rich.console import Console
        from rich.progress import track

        console = Console(stderr=True)
        return track(plan.units, "Loading weights", console=console) if console.is_terminal else plan.units

    def make(self, store: Store) -> None:
        """Writes the masters of the leaves that are on the meta device. All ranks call it."""
        plan, wanted = store.plan, self.metas - self.skipped
        for wave in waves((x for x in plan.tree.leaves if x.path in wanted and x.numel), plan.world_size):
            whole = None
            with store.topology.control.together():
                if own := wave.get(plan.rank):
                    whole = computed(self._make(own)).detach().reshape(-1)
                    if store.topology.alone:  # an offloaded leaf then never has to fit on the device
                        _write(store, own.path, _reader(whole))
                        continue
                    dtype = store.tensors[own.path, "param"].dtype
                    whole = as_shares(plan, own.path, whole).to(store.device, dtype).contiguous()
            for maker, leaf in wave.items():
                scatter(store, leaf, maker, whole if maker == plan.rank else None)

    def broadcast(self, store: Store, unit: Unit) -> dict[str, Tensor]:
        """Rank 0's values for the unit's leaves that have no other source. All ranks call it."""
        given = [s for s in unit.segments if self._is_given(s.leaf.path)]
        if not given or store.topology.alone:
            return {s.leaf.path: self.tensors[s.leaf.path] for s in given}
        sizes = [segment.leaf.numel for segment in given]
        with store.topology.control.together():
            flat = torch.empty(max(sum(sizes), 1), dtype=unit.policy.master_dtype, device=store.device)
            parts = zip(given, flat[: sum(sizes)].split(sizes), strict=True)
            wholes = {segment.leaf.path: part.view(segment.leaf.shape) for segment, part in parts}
            if store.plan.rank == 0:
                for path, whole in wholes.items():
                    whole.copy_(computed(self.tensors[path]))
        store.topology.world.broadcast(flat)()
        return wholes

    def _is_given(self, path: str) -> bool:
        return not (path in self.metas or path in self.skipped or is_streamed(self.tensors[path]))

    def fill(self, store: Store, unit: Unit, given: dict[str, Tensor]) -> None:
        """Writes the rest of this rank's part of the unit, after `make`."""
        for segment, _ in unit.pieces(unit.owned):
            if (path := segment.leaf.path) not in self.metas and path not in self.skipped:
                _write(store, path, _reader(given.get(path, self.tensors[path])))
        if any(segment.leaf.path not in self.skipped for segment in unit.segments):
            store.cast_weights([unit])

    def warn(self, store: Store) -> None:
        """Names the leaves that any rank has found to lack their constructor's values. All ranks call it."""
        replaced = dict(ChainMap(*store.topology.control.exchange(self._replaced)))
        paths = sorted(
            (path for path in store.plan.locations if path in replaced), key=lambda x: not replaced[x]
        )
        if paths:
            more = f" and {len(paths) - 8} more" if len(paths) > 8 else ""
            warnings.warn(
                f"fzero: an __init__ seems to initialise {paths[:8]}{more}, but on the meta device "
                "its values are lost, and the layers' defaults are used; move that code to a "
                "reset_parameters method of the same module, or pass initializer=",
                stacklevel=4,
            )

    def _make(self, leaf: Leaf, default: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        # The tensor starts as a value that no initialiser gives, so that what it leaves out shows.
        floats = leaf.dtype.is_floating_point or leaf.dtype.is_complex
        blank = math.nan if floats else None if leaf.dtype == torch.bool else torch.iinfo(leaf.dtype).max
        with torch.inference_mode(False):  # or the tensor would not count its writes
            blanked = tensor = torch.full(leaf.shape, blank or 0, dtype=leaf.dtype, device=HOST)
        try:
            with seeded(HOST, (self.seed, leaf.path)), HOST:
                made = self.initializer(leaf.path, tensor) if self.initializer else None
                tensor = made if isinstance(made, Tensor) else tensor
                unfilled = tensor is blanked and _is_blank(tensor, blank)
                if unfilled and default:
                    tensor = default(tensor)
                elif unfilled and leaf.origin.initialize:
                    tensor = self._initialize(leaf, leaf.origin.initialize, tensor)
        except Exception as error:
            error.add_note(f"fzero: this was in making {leaf.path!r}; other leaves were on the meta device")
            raise
        unusable = tensor.shape != leaf.shape or tensor.is_meta
        if unusable or ((tensor is blanked or floats) and _is_blank(tensor, blank)):
            raise FzeroError(
                f"{leaf.path!r} is on the meta device, and nothing has filled it; set it in an initializer=, "
                "or in a reset_parameters method of its module"
            )
        return tensor

    def _initialize(self, leaf: Leaf, initialize: Callable[[Tensor], Tensor], blank: Tensor) -> Tensor:
        """Runs the module's initialisers, and notes the leaf if construction did more than they do."""
        before = times_written(blank)
        tensor = initialize(blank)
        if leaf.origin.meta_writes > times_written(blank) - before:
            self._replaced[leaf.path] = True
        elif leaf.origin.set_in_constructor:
            self._replaced[leaf.path] = False
        return tensor


def _write(store: Store, path: str, read: Reader) -> None:
    """Writes this rank's part of a leaf's masters, a chunk at a time."""
    held = store.tensors[path, "param"]
    held.write_covered((at, read(at, min(at + CHUNK, held.cover.stop))) for at in held.cover[::CHUNK])


def _reader(tensor: Tensor) -> Reader:
    if isinstance(tensor, Deferred) and (read := tensor.term.reader()):
        return read
    flat = computed(tensor).reshape(-1)
    return lambda start, stop: flat[start:stop]


def _is_blank(tensor: Tensor, blank: float | None) -> bool:
    if blank is None:  # booleans have no spare value
        return times_written(tensor) == 0
    if not tensor.numel():
        return False
    # The least value is NaN if any is, and finding it takes no second tensor.
    least = (tensor.real if tensor.is_complex() else tensor).min()
    return bool(least.isnan() if math.isnan(blank) else least == blank)
