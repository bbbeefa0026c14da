"""Sharding specs: where parameters, gradients and optimizer state live."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from fzero.errors import FzeroError, check_count


@dataclass(frozen=True)
class Host:
    """Host memory, pinned when there is a GPU.

    >>> fz.zero(2, offload_optimizer=fz.Host()).grads
    Sharded(axis=None, memory=Host(pin=True))
    """

    pin: bool = True


@dataclass(frozen=True)
class Disk:
    """Unnamed swap files in the directory `path`.

    Each of `threads` threads hands the kernel up to `queue_depth` blocks of `block_bytes` at a time.
    The update streams through `buffer_count` buffers of `buffer_bytes`. Up to `cache_bytes` stays in RAM.

    >>> fz.zero(3, offload_params=fz.Disk(".", cache_bytes=2**30)).params.memory.cache_bytes
    1073741824
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    block_bytes: int = 1 << 20
    queue_depth: int = 4
    threads: int = 4
    buffer_count: int = 4
    buffer_bytes: int = 32 << 20
    cache_bytes: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise FzeroError(f"Disk: path must name a directory, not {self.path!r}")
        object.__setattr__(self, "path", os.path.expanduser(self.path))
        for name in ("block_bytes", "queue_depth", "threads", "buffer_count", "buffer_bytes", "cache_bytes"):
            low = 0 if name == "cache_bytes" else 1
            object.__setattr__(self, name, check_count("Disk", name, getattr(self, name), low=low))


Memory = Host | Disk | None


@dataclass(frozen=True)
class Replicated:
    """Every rank holds the whole tensor, on its device.

    >>> fz.zero(1).params
    Replicated()
    """


@dataclass(frozen=True)
class Sharded:
    """Split along the mesh axis `axis` (all ranks by default), and kept in `memory` (the device by default).

    >>> fz.zero(3).params == fz.Sharded()
    True
    """

    axis: str | None = None
    memory: Memory = None

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str | None):
            raise FzeroError(f"Sharded: axis must be the name of a mesh axis, not {self.axis!r}")
        if not isinstance(self.memory, Host | Disk | None):
            raise FzeroError(f"offload takes fz.Host() or fz.Disk(path), not {self.memory!r}")


Placement = Replicated | Sharded


@dataclass(frozen=True)
class Split:
    """Cuts a leaf into equal blocks along its dimension `dim`, one for each rank along the mesh axis `axis`.

    The loss sees this rank's block, as under JAX's `shard_map`. Placements apply to the block, over the other
    axes. With `dim=None` the leaf stays whole, which only declares the axis.

    Attributes:
        same_batch: whether the ranks along the axis work on one batch, as in tensor parallelism. They then
            draw the same dropout, and return the same `Loss`. Along an axis of experts they do not.
        heads: a number that the axis must divide, together with the leaf's other axes that give one.

    >>> spec = fz.zero(3, split={"*.up": fz.Split("tensor", 0), "*.down": fz.Split("tensor", 1)})
    >>> layout = fz.shard_optimizer(spec, mesh={"data": 2, "tensor": 4})
    """

    axis: str
    dim: int | None
    _: KW_ONLY
    same_batch: bool = True
    heads: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str):
            raise FzeroError(f"Split: axis must be the name of a mesh axis, not {self.axis!r}")
        if isinstance(self.dim, bool) or not isinstance(self.dim, int | None):
            raise FzeroError(f"Split: dim must be a dimension of the leaf, or None, not {self.dim!r}")
        if self.heads is not None:
            object.__setattr__(self, "heads", check_count("Split", "heads", self.heads))


Splits = Mapping[str, Split | tuple[Split, ...]]


@dataclass(frozen=True)
class ShardSpec:
    """A placement for each of the three parts of a train state.

    `overrides` maps globs over leaf paths to other specs; the first match wins. `split` maps globs to a
    `Split` or a tuple of them; for each axis of the mesh, the first match wins.

    >>> spec = fz.ShardSpec(grads=fz.Sharded(), optimizer=fz.Sharded())
    >>> spec == fz.zero(2)
    True
    """

    params: Placement = Replicated()
    grads: Placement = Replicated()
    optimizer: Placement = Replicated()
    overrides: Mapping[str, "ShardSpec"] = field(default_factory=dict, hash=False)
    split: Splits = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        parts = {"params": self.params, "grads": self.grads, "optimizer": self.optimizer}
        for name, part in parts.items():
            if not isinstance(part, Replicated | Sharded):
                raise FzeroError(f"ShardSpec: {name} must be fz.Replicated() or fz.Sharded(), not {part!r}")
        axes = {name: part.axis for name, part in parts.items() if isinstance(part, Sharded)}
        if len(set(axes.values())) > 1:
            raise FzeroError(f"ShardSpec: the sharded parts must share one axis, but they name {axes}")
        if not isinstance(self.overrides, Mapping) or not all(
            isinstance(pattern, str) and isinstance(spec, ShardSpec) and not spec.overrides
            for pattern, spec in self.overrides.items()
        ):
            raise FzeroError(
                "ShardSpec: overrides must map patterns to specs that have no overrides themselves, "
                f"as in {{'head.*': fz.zero(1)}}, not {self.overrides!r}"
            )
        object.__setattr__(self, "overrides", dict(self.overrides))
        _check_split(self)
        object.__setattr__(self, "split", dict(self.split))

    @property
    def axis(self) -> str | None:
        parts = sharded_parts(self)
        return parts[0].axis if parts else None


def _check_split(spec: ShardSpec) -> None:
    if not isinstance(spec.split, Mapping) or not all(
        isinstance(pattern, str) and isinstance(split, Split) for pattern, split in splits_in(spec)
    ):
        raise FzeroError(
            f"ShardSpec: split must map patterns to splits, as in {{'*.up': fz.Split('tensor', 0)}}, "
            f"not {spec.split!r}"
        )
    if inner := [pattern for pattern, each in spec.overrides.items() if each.split]:
        raise FzeroError(f"ShardSpec: the override {inner[0]!r} has a split; move it to the outer spec")
    same_batch: dict[str, bool] = {}
    for pattern, split in splits_in(spec):
        if same_batch.setdefault(split.axis, split.same_batch) != split.same_batch:
            raise FzeroError(
                f"ShardSpec: the split of {pattern!r} differs from the others along {split.axis!r} in "
                "same_batch; give all the same"
            )


def splits_in(spec: ShardSpec) -> list[tuple[str, Split]]:
    """Each with its pattern."""
    listed = ((pattern, x if isinstance(x, tuple) else (x,)) for pattern, x in spec.split.items())
    return [(pattern, split) for pattern, splits in listed for split in splits]


def sharded_parts(spec: ShardSpec) -> list[Sharded]:
    return [part for part in (spec.optimizer, spec.grads, spec.params) if isinstance(part, Sharded)]


def disk_of(spec: ShardSpec) -> Disk | None:
    return next((part.memory for part in sharded_parts(spec) if isinstance(part.memory, Disk)), None)


def memory_of(placement: Placement) -> Memory:
    return placement.memory if isinstance(placement, Sharded) else None


def zero(
    stage: int,
    *,
    axis: str | None = None,
    offload_optimizer: Memory = None,
    offload_grads: Memory | Literal["optimizer"] = "optimizer",
    offload_params: Memory = None,
    overrides: Mapping[str, ShardSpec] | None = None,
    split: Splits | None = None,
) -> ShardSpec:
    """The spec of a ZeRO stage: 1 shards optimizer state, 2 also gradients, 3 also parameters.

    Sharded gradients live where the optimizer does, unless `offload_grads` says otherwise.

    >>> fz.zero(1) == fz.ShardSpec(optimizer=fz.Sharded())
    True
    """
    if isinstance(stage, bool) or stage not in (0, 1, 2, 3):
        raise FzeroError(f"zero: stage must be 0, 1, 2 or 3, not {stage!r}")
    if offload_grads == "optimizer":
        offload_grads = offload_optimizer if stage >= 2 else None

    def place(name: str, memory: Memory, first_stage: int) -> Placement:
        if stage >= first_stage:
            return Sharded(axis, memory)
        if memory is not None:
            raise FzeroError(f"zero({stage}) cannot take offload_{name}; use stage {first_stage} or higher")
        return Replicated()

    return ShardSpec(
        params=place("params", offload_params, 3),
        grads=place("grads", offload_grads, 2),
        optimizer=place("optimizer", offload_optimizer, 1),
        overrides={} if overrides is None else overrides,
        split={} if split is None else split,
    )
