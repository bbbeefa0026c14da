"""The recipe that a chain of transforms builds, and the transforms that need no module of their own."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from fzero.errors import FzeroError, check_count
from fzero.layout.tree import Merge, as_patterns, check_merge

if TYPE_CHECKING:
    from fzero.transforms.protocol import Rule

S = TypeVar("S", bound="Setting")


@dataclass(frozen=True)
class Recipe:
    """Settings commute and stand once each. Rules keep their order."""

    settings: Mapping[type, "Setting"] = field(default_factory=dict, hash=False)
    rules: tuple["Rule", ...] = ()

    def get(self, kind: type[S]) -> S:
        """The chain's setting of this kind, or its defaults."""
        found = self.settings.get(kind)
        return found if isinstance(found, kind) else kind()

    def lines(self) -> list[str]:
        """One line a transform, the same in every process that built the same chain."""
        return sorted(map(spell, self.settings.values())) + [spell(rule) for rule in self.rules]


class Transform:
    """A pure function from one recipe to the next: the type of `chain` and of all its parts.

    >>> isinstance(fz.adam(1e-3), fz.Transform)
    True
    """

    name: str

    def __call__(self, recipe: Recipe) -> Recipe:
        raise NotImplementedError


class Setting(Transform):
    def __call__(self, recipe: Recipe) -> Recipe:
        if type(self) in recipe.settings:
            raise FzeroError(f"the chain holds {self.name} twice; keep one of them")
        return replace(recipe, settings={**recipe.settings, type(self): self})


def recipe_of(tx: Any) -> Recipe:
    if not isinstance(tx, Transform):
        fix = (
            "call it first"
            if callable(tx)
            else "build one with fz.chain, and wrap a spec in fz.shard_optimizer"
        )
        if hasattr(tx, "init") and hasattr(tx, "update"):
            fix = "take optax's rules from fz.optim, or pass a pair of your own functions to fz.rule"
        raise FzeroError(f"expected a transform such as fz.adamw(3e-4), not {tx!r}; {fix}")
    return tx(Recipe())


def spell(value: Any) -> str:
    """Like `repr`, without what may differ between ranks: addresses and swap directories."""
    if is_dataclass(value) and not isinstance(value, type):
        shown = [
            f"{f.name}={spell(getattr(value, f.name))}" for f in fields(value) if f.repr and f.name != "path"
        ]
        return f"{getattr(value, 'name', type(value).__name__)}({', '.join(shown)})"
    if isinstance(value, Mapping):
        return spell(tuple(value.items()))
    if isinstance(value, tuple):
        return f"({', '.join(map(spell, value))})"
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else repr(value)


@dataclass(frozen=True)
class Chain(Transform):
    name = "chain"
    transforms: tuple[Transform, ...]

    def __call__(self, recipe: Recipe) -> Recipe:
        for transform in self.transforms:
            recipe = transform(recipe)
        return recipe


def chain(*transforms: Transform) -> Transform:
    """Composes transforms. A chain is a transform, so chains nest.

    Precision, accumulation and sharding may stand anywhere. Rules (`clip`, optimizers, your own) run in
    the order given, so `clip` goes before the optimizer.

    >>> tx = fz.chain(fz.accumulate(4), fz.clip(1.0), fz.adamw(3e-4), fz.shard_optimizer(fz.zero(2)))
    """
    for transform in transforms:
        recipe_of(transform)
    composed = Chain(transforms)
    recipe_of(composed)
    return composed


@dataclass(frozen=True)
class Accumulate(Setting):
    name = "accumulate"
    k: int = 1


def accumulate(k: int) -> Transform:
    """Splits the batch between its samples into `k` microbatches, inside one step.

    Tensors are cut on their leading axis, and lists that have an item for each sample between their items.
    Pass a constant, such as a shape, as a `torch.Size` or as a further argument of the step.

    >>> tx = fz.chain(fz.accumulate(4), fz.sgd(0.1))
    >>> step = fz.make_step(tx, lambda params, rows: (params["w"] * rows).mean())
    >>> state, metrics = step(fz.init(tx, {"w": torch.ones(())}), torch.arange(8.0))
    >>> float(metrics.loss)
    3.5
    """
    return Accumulate(check_count("accumulate", "k", k))


@dataclass(frozen=True)
class MergeBuffers(Setting):
    name = "merge_buffers"
    patterns: tuple[tuple[str, Merge], ...] = ()


def merge_buffers(patterns: Mapping[str, Merge]) -> Transform:
    """Gives each buffer the `merge` of the first glob that matches its path, unless its `Buffer` has one.

    >>> tx = fz.chain(fz.merge_buffers({"*.tokens_per_expert": "sum", "queue": "none"}), fz.adam(1e-3))
    """
    if not isinstance(patterns, Mapping):
        raise FzeroError(f"merge_buffers takes a dict such as {{'*.counts': 'sum'}}, not {patterns!r}")
    globs = as_patterns("merge_buffers", patterns)
    return MergeBuffers(tuple((x, check_merge(f"merge_buffers: {x!r}", patterns[x])) for x in globs))


@dataclass(frozen=True)
class SkipLimit(Setting):
    name = "skip_limit"
    limit: int = 20


def skip_limit(limit: int) -> Transform:
    """Raises once more than `limit` steps in a row had a non-finite gradient. Without it the limit is 20.

    Skips that come while a dynamic loss scale can still fall do not count.

    >>> tx = fz.chain(fz.skip_limit(3), fz.adam(1e-3))
    """
    return SkipLimit(check_count("skip_limit", "limit", limit, low=0))


@dataclass(frozen=True)
class CaptureUpdate(Setting):
    name = "capture_update"


def capture_update() -> Transform:
    """Replays the fused optimizer update from a CUDA graph.

    It does nothing off CUDA, with offload, or for LAMB on several ranks.
    Schedules are captured too, so they must compute with tensors alone.

    >>> tx = fz.chain(fz.capture_update(), fz.adam(1e-3))
    """
    return CaptureUpdate()


@dataclass(frozen=True)
class Reproducible(Setting):
    name = "reproducible"


def reproducible() -> Transform:
    """Makes a run's bits independent of the world size, the stage, the buckets, the transport and offload.

    Weights, optimizer state, buffers and metrics then depend only on the microbatches, the seed, the kind of
    device and the number of threads. Microbatch i of rank r is number i·W + r of its step, and
    `Loader(micro_batch_size=...)` deals them so. Splits and collectives in the loss are refused.

    >>> tx = fz.chain(fz.reproducible(), fz.adamw(1e-3), fz.shard_optimizer(fz.zero(3)))
    """
    return Reproducible()
