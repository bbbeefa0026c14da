"""The arrangement of ranks, as plain data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fzero.errors import FzeroError


@dataclass(frozen=True)
class Mesh:
    ranks: tuple[int, ...]  # row-major
    shape: tuple[int, ...]
    names: tuple[str, ...] = ()

    @staticmethod
    def of(mesh: Any) -> "Mesh":
        """Reads a torch `DeviceMesh`."""
        if isinstance(mesh, Mesh):
            return mesh
        if not hasattr(mesh, "mesh_dim_names"):
            raise FzeroError(f"mesh must be a torch DeviceMesh, as init_device_mesh makes, not {mesh!r}")
        return Mesh(
            tuple(mesh.mesh.flatten().tolist()), tuple(mesh.mesh.shape), tuple(mesh.mesh_dim_names or ())
        )

    @staticmethod
    def flat(world_size: int) -> "Mesh":
        return Mesh(tuple(range(world_size)), (world_size,))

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
