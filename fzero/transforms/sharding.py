"""The transform that places a state on ranks, and its options for communication."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from fzero.comm import job
from fzero.errors import FzeroError, check_count, check_number
from fzero.layout.mesh import Axes, Mesh
from fzero.layout.spec import ShardSpec, Split, Splits, splits_in, zero
from fzero.layout.tree import as_patterns
from fzero.transforms.precision import check_dtype
from fzero.transforms.recipe import Setting, Transform, chain, recipe_of

_STAGE_1 = zero(1)


@dataclass(frozen=True)
class Sharding(Setting):
    name = "shard_optimizer"
    spec: ShardSpec = ShardSpec()  # noqa: RUF009 (it is frozen)
    mesh: Mesh | None = None
    bucket_size: int | None = None
    overlap: bool = True
    comm_dtype: torch.dtype | None = None
    predivide: float = 1.0
    prefetch_bytes: int | None = None
    resident_bytes: int | None = None
    replicate_below: int | None = None
    units: tuple[str, ...] = ()
    sparse_grads: tuple[str, ...] | Literal[True] = ()

    @property
    def data_axes(self) -> Axes:
        """Its `split` has the axes, of several ranks, along which they work on one batch."""
        shared = {split.axis for _, split in splits_in(self.spec) if split.same_batch}
        sizes = zip(self.mesh.names, self.mesh.shape, strict=False) if self.mesh else ()
        return Axes(tuple(name for name, size in sizes if name in shared and size > 1))


def shard_optimizer(
    spec: ShardSpec = _STAGE_1,
    *,
    mesh: Any = None,
    bucket_size: int | None = None,
    overlap: bool = True,
    comm_dtype: torch.dtype | None = None,
    predivide: float = 1.0,
    prefetch_bytes: int | None = None,
    resident_bytes: int | None = None,
    replicate_below: int | None = None,
    units: str | Iterable[str] = (),
    sparse_grads: bool | str | Iterable[str] = (),
) -> Transform:
    """Places the state on the ranks as `spec` says. A chain without it is plain data parallelism.

    Sizes left at None are chosen from the model. They change speed and memory, not the maths.

    Args:
        spec: `zero(stage)`, or any `ShardSpec`.
        mesh: the axes that the spec may name, as sizes that multiply to the world size:
            `{"node": 2, "gpu": 8}`. Ranks count along the last axis first. A torch `DeviceMesh` also serves.
        bucket_size: the most elements in one unit; a leaf is never split between units.
        overlap: whether collectives run beside forward and backward.
        comm_dtype: the dtype in which gradients travel; by default the one in which they accumulate.
        predivide: gradients are divided by this before they are summed, and multiplied by it afterwards.
        prefetch_bytes: how much of the sharded parameters is gathered ahead of its use.
        resident_bytes: how much stays gathered after its use; the last two units always do.
        replicate_below: leaves with fewer elements than this stay whole when parameters are sharded.
        units: globs over path prefixes. Each match is one unit: "blocks.*" makes one of each block.
        sparse_grads: globs of leaves whose gradients travel as their non-zero rows, or True for the
            embeddings that `from_module` found.

    >>> tx = fz.chain(fz.adamw(3e-4), fz.shard_optimizer(fz.zero(3), units="blocks.*"))
    """
    owner = "shard_optimizer"
    if not isinstance(spec, ShardSpec):
        raise FzeroError(f"{owner}: spec must be a ShardSpec such as fz.zero(2), not {spec!r}")

    def size(name: str, value: int | None, low: int = 0) -> int | None:
        return None if value is None else check_count(owner, name, value, low=low)

    return Sharding(
        spec,
        None if mesh is None else Mesh.of(mesh),
        size("bucket_size", bucket_size, low=1),
        bool(overlap),
        None if comm_dtype is None else check_dtype(owner, "comm_dtype", comm_dtype),
        check_number(owner, "predivide", predivide, open_low=True),
        size("prefetch_bytes", prefetch_bytes),
        size("resident_bytes", resident_bytes),
        size("replicate_below", replicate_below),
        as_patterns(f"{owner}(units=...)", units),
        True if sparse_grads is True else as_patterns(f"{owner}(sparse_grads=...)", sparse_grads or ()),
    )


def data_shard(tx: Transform) -> tuple[int, int]:
    """Which part of a global batch this rank takes under the chain, and of how many. It never communicates.

    That is the rank and the world size, unless a `Split` has several ranks work on one batch.

    >>> fz.data_shard(fz.adamw(3e-4))
    (0, 1)
    """
    sharding = recipe_of(tx).get(Sharding)
    if sharding.mesh is None:
        return job.rank(), job.world_size()
    sharding.mesh.check(job.world_size())
    grid = sharding.mesh.grid(sharding.data_axes, job.rank())
    return grid.replica, grid.replicas


def with_split(tx: Transform, split: Splits) -> Transform:
    """The same chain, whose spec has `split` before its own."""
    recipe = recipe_of(tx)
    sharding = recipe.get(Sharding)
    merged: dict[str, tuple[Split, ...]] = {}
    for glob, each in splits_in(replace(sharding.spec, split=split)) + splits_in(sharding.spec):
        merged[glob] = tuple(dict.fromkeys([*merged.get(glob, ()), each]))
    settings = {**recipe.settings, Sharding: replace(sharding, spec=replace(sharding.spec, split=merged))}
    return chain(*settings.values(), *recipe.rules)
