"""The arrangement of ranks, as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fzero.errors import FzeroError, check_count


class Axes(NamedTuple):
    """How some leaves lie on a mesh: cut into blocks along `split`, and each block perhaps sharded."""

    split: tuple[str, ...] = ()
    sharded: bool = False
    axis: str | None = None  # of the shards; by default all that are not in `split`


@dataclass(frozen=True)
class Mesh:
    """Ranks in a grid whose axes have names. Without names it is one row of all ranks."""

    ranks: Sequence[int]  # row-major
    shape: tuple[int, ...]
    names: tuple[str, ...] = ()

    @staticmethod
    def of(mesh: Any) -> "Mesh":
        """Reads the sizes of named axes, or a torch `DeviceMesh`."""
        if isinstance(mesh, Mapping) and mesh and all(isinstance(name, str) for name in mesh):
            shape = tuple(check_count("mesh", f"the size of {name!r}", size) for name, size in mesh.items())
            return Mesh(range(math.prod(shape)), shape, tuple(mesh))
        if not hasattr(mesh, "mesh_dim_names"):
            raise FzeroError(
                "mesh must map axis names to sizes, as {'node': 2, 'gpu': 8} does, or be a torch DeviceMesh, "
                f"not {mesh!r}"
            )
        grid, names = mesh.mesh, mesh.mesh_dim_names or ()
        return Mesh(tuple(grid.flatten().tolist()), tuple(grid.shape), tuple(names))

    def check(self, world_size: int) -> None:
        if (count := math.prod(self.shape)) != world_size:
            sizes = dict(zip(self.names, self.shape, strict=True)) if self.names else self.shape
            raise FzeroError(
                f"the mesh {sizes} holds {count} ranks, but must hold all {world_size} of the job; "
                f"give sizes that multiply to {world_size}"
            )
        if (ranks := sorted(self.ranks)) != list(range(world_size)):
            raise FzeroError(f"the mesh holds the ranks {ranks}, but must hold all {world_size} of the job")

    def check_axis(self, owner: str, axis: str) -> None:
        if axis not in self.names:
            have = (
                f"the mesh has the axes {list(self.names)}" if self.names else "pass a mesh= with named axes"
            )
            raise FzeroError(f"{owner} names the axis {axis!r}, which is missing; {have}")

    def grid(self, axes: Axes, rank: int) -> "Grid":
        if not axes.split:
            return Grid(self.rows(axes.axis)[None] if axes.sharded else self.rows(None).T[None], rank)
        ranks, dims = np.reshape(self.ranks, self.shape), range(len(self.shape))
        if any((np.diff(ranks, axis=dim) < 0).any() for dim in dims):
            raise FzeroError(f"a split needs a mesh whose ranks ascend along each axis, not {ranks.tolist()}")
        blocks = [dim for dim in dims if self.names[dim] in axes.split]
        others = [dim for dim in dims if dim not in blocks]
        shards = [dim for dim in others if axes.sharded and axes.axis in (None, self.names[dim])]
        order = (blocks, [dim for dim in others if dim not in shards], shards)
        sizes = [math.prod(self.shape[dim] for dim in each) for each in order]
        return Grid(ranks.transpose([dim for each in order for dim in each]).reshape(sizes), rank)

    def rows(self, axis: str | None) -> np.ndarray:
        """A row of ranks holds one whole copy of what is sharded on `axis`; a column holds one shard."""
        if axis is None:
            return np.sort(self.ranks)[None]
        dim = self.names.index(axis)
        # torch numbers the members of a group in ascending order, so shards go in that order too.
        return np.sort(np.moveaxis(np.reshape(self.ranks, self.shape), dim, -1).reshape(-1, self.shape[dim]))

    def position(self, rank: int, axis: str | None) -> tuple[int, int]:
        """Which shard `rank` holds, and of how many."""
        rows = self.rows(axis)
        return int(np.argwhere(rows == rank)[0, 1]), rows.shape[1]


class Grid:
    """The ranks by block, replica and shard, as one of them sees it.

    The holders of a leaf are the ranks of one replica: between them they have each element once.
    """

    def __init__(self, ranks: np.ndarray, rank: int) -> None:
        self.ranks, self._rank = ranks, rank
        self.blocks, self.replicas, self.shards = ranks.shape
        self.block, self.replica, self.shard = self.find(rank)
        self.primary = rank == int(ranks[self.block, :, self.shard].min())

    def find(self, rank: int) -> list[int]:
        return np.argwhere(self.ranks == rank)[0].tolist()

    @cached_property
    def holders(self) -> np.ndarray:
        """For each holder, in the order of ranks: its block times the number of shards, plus its shard."""
        return np.argsort(self.ranks[:, self.replica].ravel())

    @cached_property
    def holder(self) -> int:
        """This rank's place among the holders."""
        return int((self.ranks[:, self.replica] < self._rank).sum())

    def shard_rows(self) -> np.ndarray:
        return self.ranks.reshape(-1, self.shards)

    def replica_rows(self) -> np.ndarray:
        return self.ranks.transpose(0, 2, 1).reshape(-1, self.replicas)

    def holder_rows(self) -> np.ndarray:
        return np.sort(self.ranks.transpose(1, 0, 2).reshape(self.replicas, -1))
