"""Sharded units that need no gather, because the ranks of a host can map each other's shards."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import cast

from torch import Tensor

from fzero.comm.collectives import Group
from fzero.errors import FzeroError
from fzero.layout.units import Unit
from fzero.state.store import Store
from fzero.storage.mosaic import Mosaic


def map_units(
    store: Store, groups: Mapping[Unit, Group], own: Mapping[Unit, Tensor | None]
) -> dict[Unit, Mosaic]:
    """Those of the units that can be mapped. All ranks call it, once a vote has opened their call.

    No rank writes its shards from then until the vote before an update, so reading them takes no signals.
    """
    shards: dict[Group, dict[Hashable, Tensor]] = defaultdict(dict)
    for unit, group in groups.items():
        if group.arena and (shard := own[unit]) is not None:
            shards[group][unit] = shard
    kept = store.derived(_kept)
    mosaics = {unit: x for group in shards for unit, x in group.map_shards(shards[group], kept).items()}
    kept.update(mosaics)
    return cast(dict[Unit, Mosaic], mosaics)


def check_unwritten(mosaics: Mapping[Unit, Mosaic]) -> None:
    """Undoes the writes of operators that do not declare them, which a lazy tensor cannot refuse."""
    written = {unit: mosaic.undo_writes() for unit, mosaic in mosaics.items()}
    if paths := [segment.leaf.path for unit, page in written.items() for segment, _ in unit.pieces(page)]:
        raise FzeroError(
            f"an operator wrote to the parameter {' or '.join(map(repr, paths))}. The write was undone; "
            "give that operator a clone, or mark the leaf as fz.Buffer"
        )


def _kept(store: Store) -> dict[Hashable, Mosaic]:
    """Mapping a unit costs about half as much as copying it, so it is done once."""
    return {}
