"""Makes the first state: checks that the ranks agree, lays out the memory, and fills it."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fzero.comm.calls import collective
from fzero.comm.control import ControlGroup
from fzero.comm.job import choose_device
from fzero.errors import FzeroError, check_count
from fzero.layout.constants import warn_of_floats
from fzero.layout.deferred import is_streamed
from fzero.layout.tree import Tree, describe
from fzero.lowering.plan import Plan
from fzero.nn.adapters import start_adapters
from fzero.nn.pretrained import find_weights
from fzero.state.sources import Initializer, Sources
from fzero.state.store import History, Store
from fzero.state.topology import Topology
from fzero.state.train_state import TrainState
from fzero.state.weights import Source
from fzero.storage.device import widest_dtype
from fzero.transforms.recipe import Recipe, Reproducible, Transform, recipe_of
from fzero.update.starting import initialize_rules


@collective("init")
def init(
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
    """Makes a state from a pytree of tensors. All ranks call it, and rank 0's values and seed win.

    Args:
        tx: the chain. One without an optimizer gives a state for inference.
        params: the pytree. Each leaf on the meta device is made by one rank, which scatters it, so the whole
            model never exists on a rank; the values do not depend on the world size.
        seed: of dropout in steps, and of initialisers.
        device: by default this rank's GPU, if there is one.
        donate: frees each input tensor once it is copied. A module's parameters become empty.
        weights: a safetensors file, index or directory, or a list of them, such as a base and an adapter.
            Each rank reads only its share. A model of transformers gets what `from_pretrained` would give it.
        strict: whether `weights` must hold every leaf. If not, the others keep or make their values.
        initializer: `initializer(path, tensor)` fills a meta leaf's stand-in, in place. By default a
            module's own `reset_parameters` and `_init_weights` do.

    >>> with torch.device("meta"):
    ...     params, apply = fz.from_module(torch.nn.LayerNorm(2))
    >>> fz.init(fz.adam(1e-3), params).params
    {'weight': tensor([1., 1.]), 'bias': tensor([0., 0.])}
    """
    return allocate(tx, params, seed, device, donate, weights, strict, initializer).start()


@dataclass(frozen=True)
class Blank:
    """A new store, and where its values are to come from. All ranks call the methods."""

    store: Store
    sources: Sources
    donated: dict[str, Tensor]

    def start(self) -> TrainState:
        self.fill()
        with torch.no_grad():
            self.store.gather_weights()
        initialize_rules(self.store)
        return TrainState(self.store)

    def fill(self, skip: Iterable[str] = ()) -> None:
        """Writes this rank's part of each leaf, but for the paths in `skip`."""
        store, sources = self.store, self.sources
        if store.device.type == "meta":  # a dry run has no values
            return
        sources.skipped.update(skip)
        with torch.no_grad():
            sources.make(store)
            for unit in sources.units(store.plan):
                given = sources.broadcast(store, unit)
                with store.topology.control.together():
                    sources.fill(store, unit, given)
                for segment in unit.segments:
                    if (tensor := self.donated.get(segment.leaf.path)) is not None:
                        tensor.data = tensor.new_empty(0)
        sources.warn(store)


def allocate(
    tx: Transform,
    params: Any,
    seed: int,
    device: torch.device | str | None,
    donate: bool,
    weights: Source | None,
    strict: bool,
    initializer: Initializer | None,
) -> Blank:
    """The first half of `init`, which writes no values."""
    control = ControlGroup()
    with control.together():
        recipe, (tree, tensors) = recipe_of(tx), describe(params)
        warn_of_floats(tree.floats, stacklevel=4)
        seed, chosen = check_count("init", "seed", seed, low=0), choose_device(device)
        found = None
        if weights is not None:
            tree, tensors, found = find_weights(weights, params, tree, tensors, seed)
    facts = {"the device": chosen.type, "weights=": "not given" if weights is None else "given"}
    facts |= {f"the source of {path!r}": "a file" for path, x in tensors.items() if is_streamed(x)}
    check_alike(control, recipe, tree, facts)
    paths, metas, seed = control.first((list(tensors), {p for p, x in tensors.items() if x.is_meta}, seed))
    with control.together():
        plan = Plan(
            recipe, tree.in_order(paths), control.rank, control.size, chosen.type, widest_dtype(chosen)
        )
        sources = Sources(tensors, metas, seed, found, initializer)
        if chosen.type != "meta":
            start_adapters(plan.tree.leaves, sources)
        sources.check(plan, strict)
    topology = Topology(plan, control, chosen)
    with control.together():
        store = Store(topology, History(seed))
    return Blank(store, sources, tensors if donate else {})


def check_alike(control: ControlGroup, recipe: Recipe, tree: Tree, others: dict[str, str]) -> None:
    """Raises on all ranks, with the first fact in which one differs from rank 0."""
    facts = {f"leaf {leaf.path!r}": f"{leaf.kind} {leaf.dtype} {leaf.shape}" for leaf in tree.leaves}
    facts |= {f"the ties of {leaf.path!r}": str(leaf.aliases) for leaf in tree.leaves if leaf.aliases}
    facts |= {f"the merge of {leaf.path!r}": leaf.merge for leaf in tree.leaves if leaf.merge}
    facts |= {f"transform {number}": line for number, line in enumerate(recipe.lines())} | others
    if Reproducible in recipe.settings:
        facts["the number of threads"] = str(torch.get_num_threads())
    if not control.vote(facts=zlib.crc32(repr(sorted(facts.items())).encode()))["facts"].agreed:
        first = control.first(facts)
        with control.together():
            if name := next((name for name in first | facts if first.get(name) != facts.get(name)), None):
                raise FzeroError(
                    f"the ranks differ in {name}: rank 0 has {first.get(name)}, and rank {control.rank} has "
                    f"{facts.get(name)}. All must pass init the same chain and the same tree"
                )
