"""Decides how each leaf is cut along the axes of the mesh, or says why it cannot be."""

import math
from collections.abc import Mapping, Sequence

from fzero.errors import FzeroError
from fzero.layout.blocks import Cut
from fzero.layout.mesh import Mesh
from fzero.layout.spec import ShardSpec, Split, splits_in
from fzero.layout.tree import Leaf, first_matches


def choose_cuts(spec: ShardSpec, leaves: Sequence[Leaf], mesh: Mesh) -> dict[str, tuple[Cut, ...]]:
    """By path, in the order of the mesh's axes. An axis of one rank cuts nothing."""
    chosen: dict[str, dict[str, Split]] = {leaf.path: {} for leaf in leaves}
    for pattern, split in splits_in(spec):
        mesh.check_axis(f"the split of {pattern!r}", split.axis)
        for path in first_matches("ShardSpec(split=...)", [pattern], leaves):
            chosen[path].setdefault(split.axis, split)
    sizes = dict(zip(mesh.names, mesh.shape, strict=False))
    return {leaf.path: _cuts(leaf, chosen[leaf.path], sizes) for leaf in leaves}


def _cuts(leaf: Leaf, by_axis: Mapping[str, Split], sizes: Mapping[str, int]) -> tuple[Cut, ...]:
    splits = [by_axis[axis] for axis in sizes if axis in by_axis]
    _check_heads(leaf, [split for split in splits if split.heads], sizes)
    cuts = [_cut(leaf, x.axis, x.dim, sizes[x.axis]) for x in splits if x.dim is not None]
    if len({cut.dim for cut in cuts}) < len(cuts):
        raise FzeroError(
            f"the axes {[cut.axis for cut in cuts]} cut {leaf.path!r} along one dimension; give each its own"
        )
    return tuple(cut for cut in cuts if cut.parts > 1)


def _cut(leaf: Leaf, axis: str, dim: int, parts: int) -> Cut:
    if leaf.kind == "buffer" or leaf.origin.exact:
        what = "a buffer" if leaf.kind == "buffer" else "a part of a quantised weight"
        raise FzeroError(f"{leaf.path!r} is {what}, which cannot be split; leave it out of the pattern")
    if not -len(leaf.shape) <= dim < len(leaf.shape):
        raise FzeroError(f"{leaf.path!r} has shape {leaf.shape}, and so no dimension {dim} to split")
    if leaf.shape[dim] % parts:
        raise FzeroError(
            f"the axis {axis!r} has {parts} ranks, which does not divide dimension {dim} of {leaf.path!r}, "
            f"of shape {leaf.shape}; give the axis a size that divides {leaf.shape[dim]}"
        )
    return Cut(axis, dim % len(leaf.shape), parts)


def _check_heads(leaf: Leaf, splits: Sequence[Split], sizes: Mapping[str, int]) -> None:
    degrees = {split.axis: sizes[split.axis] for split in splits}
    for split in splits:
        if split.heads and split.heads % math.prod(degrees.values()):
            raise FzeroError(
                f"{leaf.path!r} has {split.heads} heads, which cannot be shared evenly along {degrees}; "
                f"give sizes whose product divides {split.heads}"
            )
