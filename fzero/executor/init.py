"""Makes the first state: checks that the ranks agree, lays out the memory, and fills it."""

import math
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fzero.comm.groups import choose_device
from fzero.comm.team import Team
from fzero.errors import FzeroError, check_count
from fzero.executor.plan import lower
from fzero.executor.rules import initialize_rules
from fzero.executor.state import TrainState
from fzero.executor.store import History, Site, Store
from fzero.executor.weights import Weights
from fzero.layout.tree import Leaf, Tree, describe, origins
from fzero.layout.units import Segment, Unit
from fzero.storage.device import seeded
from fzero.storage.slab import CHUNK, HOST
from fzero.transforms.recipe import Recipe, Transform, recipe_of

Initializer = Callable[[str, Tensor], Any]


def init(
    tx: Transform,
    params: Any,
    *,
    seed: int = 0,
    device: torch.device | str | None = None,
    donate: bool = False,
    weights: str | os.PathLike[str] | None = None,
    strict: bool = True,
    initializer: Initializer | None = None,
) -> TrainState:
    """Makes a state from a pytree of tensors. All ranks call it, and rank 0's values and seed win.

    Args:
        tx: the chain. One without an optimizer gives a state for inference.
        params: the pytree. Leaves on the meta device get their values one at a time, so the whole model
            never exists on a rank; those values do not depend on the world size.
        seed: of dropout in steps, and of initialisers.
        device: by default this rank's GPU, if there is one.
        donate: frees each input tensor once it is copied. A module's parameters become empty.
        weights: a safetensors file, index or directory. Each rank reads only its share.
        strict: whether `weights` must hold every leaf. If not, the others keep or make their values.
        initializer: `initializer(path, tensor)` fills a meta leaf's stand-in, in place. By default a
            module's own `reset_parameters` and `_init_weights` do.

    >>> with torch.device("meta"):
    ...     params, apply = fz.from_module(torch.nn.LayerNorm(2))
    >>> fz.init(fz.adam(1e-3), params).params
    {'weight': tensor([1., 1.]), 'bias': tensor([0., 0.])}
    """
    team = Team()
    with team.together("init"):
        recipe, (tree, tensors) = recipe_of(tx), describe(params)
        seed, chosen = check_count("init", "seed", seed, low=0), choose_device(device)
    _compare(team, _facts(recipe, tree, chosen, weights is not None))
    paths, metas, seed = team.first((list(tensors), {path for path, x in tensors.items() if x.is_meta}, seed))
    with team.together("init"):
        plan = lower(recipe, tree.in_order(paths), team.rank, team.size, chosen.type)
        sources = _Sources(tensors, metas, seed, None if weights is None else Weights(weights), initializer)
        sources.choose(plan.tree.leaves, strict)
    site = Site(plan, team, chosen)
    with team.together("init"):
        store = Store(site, History(seed))
    with torch.no_grad():
        errors: list[Exception] = []
        for unit in plan.units if chosen.type != "meta" else ():  # a dry run has no values
            _fill(store, unit, sources, errors)
            for segment in unit.segments if donate and not errors else ():
                tensors[segment.leaf.path].data = tensors[segment.leaf.path].new_empty(0)
        team.vote("init", error=errors[0] if errors else None)
        store.share_weights()
        initialize_rules(store)
    return TrainState(store)


def _facts(recipe: Recipe, tree: Tree, device: torch.device, loads: bool) -> dict[str, str]:
    facts = {f"leaf {leaf.path!r}": f"{leaf.kind} {leaf.dtype} {leaf.shape}" for leaf in tree.leaves}
    facts |= {f"the ties of {leaf.path!r}": str(leaf.aliases) for leaf in tree.leaves if leaf.aliases}
    facts |= {f"transform {number}": line for number, line in enumerate(recipe.lines())}
    return facts | {"the device": device.type, "weights=": "given" if loads else "not given"}


def _compare(team: Team, facts: dict[str, str]) -> None:
    lows, highs = team.vote("init", zlib.crc32(repr(sorted(facts.items())).encode()))
    if lows != highs:
        first = team.first(facts)
        with team.together("init"):
            if name := next((name for name in first | facts if first.get(name) != facts.get(name)), None):
                raise FzeroError(
                    f"the ranks differ in {name}: rank 0 has {first.get(name)}, and rank {team.rank} has "
                    f"{facts.get(name)}. All must pass init the same chain and the same tree"
                )


class _Sources:
    """Where each leaf's values come from: a file, an initialiser, or else rank 0's tensor."""

    def __init__(
        self,
        tensors: dict[str, Tensor],
        metas: set[str],
        seed: int,
        weights: Weights | None,
        initializer: Any,
    ) -> None:
        self.tensors, self._metas, self._seed = tensors, metas, seed
        self._weights, self._initializer = weights, initializer
        self._stored: dict[str, str] = {}

    def choose(self, leaves: tuple[Leaf, ...], strict: bool) -> None:
        if weights := self._weights:
            self._stored = weights.match(leaves)
            missing = [leaf.path for leaf in leaves if leaf.persistent and leaf.path not in self._stored]
            if missing and (strict or not self._stored):
                raise FzeroError(
                    f"{weights.source} lacks {len(missing)} of the leaves, such as {missing[:3]}; check "
                    "that the model fits the file, or pass strict=False if only some are new"
                )
        for path in sorted(self._metas - self._stored.keys()):
            if self._initializer is None and self.tensors[path] not in origins:
                raise FzeroError(
                    f"{path!r} is on the meta device and has no values; pass weights= or initializer="
                )

    def given(self, leaf: Leaf) -> bool:
        return leaf.path not in self._stored and leaf.path not in self._metas

    def reader(self, leaf: Leaf) -> Callable[[int, int], Tensor]:
        weights = self._weights
        if weights and leaf.path in self._stored:
            return lambda start, stop: weights.read(self._stored[leaf.path], start, stop)
        flat = (self.tensors[leaf.path] if self.given(leaf) else self._make(leaf)).reshape(-1)
        return lambda start, stop: flat[start:stop]

    def _make(self, leaf: Leaf) -> Tensor:
        # A value that no initialiser gives shows what it has left out. It cannot for booleans.
        floats = leaf.dtype.is_floating_point or leaf.dtype.is_complex
        blank = math.nan if floats else None if leaf.dtype == torch.bool else torch.iinfo(leaf.dtype).max
        blanked = tensor = torch.full(leaf.shape, blank or 0, dtype=leaf.dtype, device=HOST)
        origin = origins.get(self.tensors[leaf.path])
        with seeded(HOST, (self._seed, leaf.path)), HOST, _naming(leaf):
            made = self._initializer(leaf.path, tensor) if self._initializer else None
            tensor = made if isinstance(made, Tensor) else tensor
            if origin is not None and tensor is blanked and _is_blank(tensor, blank):
                tensor = origin.initialize(tensor)
        if (
            tensor.shape != leaf.shape
            or tensor.is_meta
            or ((tensor is blanked or floats) and _is_blank(tensor, blank))
        ):
            raise FzeroError(
                f"{leaf.path!r} is on the meta device, and nothing has filled it; set it in an initializer=, "
                "or in a reset_parameters method of its module"
            )
        return tensor


def _is_blank(tensor: Tensor, blank: float | None) -> bool:
    if blank is None:
        return tensor._version == 0
    if not tensor.numel():
        return False
    # The least value is NaN if any is, and finding it takes no second tensor.
    least = (tensor.real if tensor.is_complex() else tensor).min()
    return bool(least.isnan() if math.isnan(blank) else least == blank)


@contextmanager
def _naming(leaf: Leaf) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"fzero: this was in making {leaf.path!r}, with the other leaves on the meta device")
        raise


@contextmanager
def _noting(errors: list[Exception]) -> Iterator[None]:
    """A rank that has failed must still take part in the broadcasts."""
    try:
        yield
    except Exception as error:
        errors.append(error)


def _fill(store: Store, unit: Unit, sources: _Sources, errors: list[Exception]) -> None:
    everyone = store.site.everyone
    sent = [segment for segment in unit.segments if sources.given(segment.leaf) and not everyone.alone]
    if sent:
        flat = torch.empty(unit.numel, dtype=unit.style.master_dtype, device=store.device)
        with _noting(errors):
            for segment in sent if everyone.rank == 0 else ():
                segment.view(flat).copy_(sources.tensors[segment.leaf.path])
        everyone.broadcast(flat)()
    with _noting(errors):
        for segment, part in () if errors else unit.pieces(unit.owned):
            if sent and sources.given(segment.leaf):
                _write(store, unit, segment, part, lambda a, b, own=flat[segment.start :]: own[a:b])  # type: ignore[misc]
            else:
                _write(store, unit, segment, part, sources.reader(segment.leaf))


def _write(
    store: Store, unit: Unit, segment: Segment, part: range, read: Callable[[int, int], Tensor]
) -> None:
    for start in range(part.start, part.stop, CHUNK):
        chunk = range(start, min(start + CHUNK, part.stop))
        values = read(chunk.start - segment.start, chunk.stop - segment.start).to(unit.style.master_dtype)
        for name in ("master", "weights") if store.has_master(unit) else ("weights",):
            store.slab(unit, name).put(chunk, values)
