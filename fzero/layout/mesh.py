"""The arrangement of ranks, as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fzero.errors import FzeroError, check_count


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
