"""The sizes that a chain leaves open, chosen from the model. They change speed and memory, never results."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

from fzero.layout.spec import Sharded, disk_of, sharded_parts
from fzero.layout.tree import Leaf
from fzero.layout.units import Unit, UnitPolicy, layer_of
from fzero.transforms.sharding import Sharding


class Budgets(NamedTuple):
    prefetch_bytes: int  # of weights that are gathered ahead of their use
    resident_bytes: int  # of weights that stay gathered after it
    bucket_numel: int  # of gradients that wait in borrowed buckets for the rest of their unit


def choose_budgets(units: Sequence[Unit], sharding: Sharding) -> Budgets:
    sizes = [unit.nbytes for unit in units if unit.lazy] or [0]
    trained = [unit.numel for unit in units if unit.policy.kind == "trained"]
    prefetch, resident = sharding.prefetch_bytes, sharding.resident_bytes
    if prefetch is None:
        prefetch = max(*sizes, 2 * median_high(sizes))
    if resident is None:
        # A recomputed block is used forwards and then backwards. If it stays, it is gathered once.
        block = _largest_block(units) if trained else 0
        resident = max(3 * median_high(sizes), min(block, sum(sizes) // 4))
    return Budgets(prefetch * sharding.overlap, resident, max(3 * max(trained, default=0), sum(trained) // 4))


def _largest_block(units: Sequence[Unit]) -> int:
    """The most bytes of sharded units that hold leaves of one numbered layer."""
    layers: Counter[str] = Counter()
    for unit in units:
        layers.update(dict.fromkeys({layer_of(s.leaf) for s in unit.segments}, unit.nbytes * unit.lazy))
    return max((size for name, size in layers.items() if name[-1:].isdigit()), default=0)


def unit_capacity(policy: UnitPolicy, model_numel: int) -> int:
    """Units are small beside the model, so that the few in flight cost little memory."""
    least = 1 if isinstance(policy.spec.params, Sharded) else 1 << 16
    if disk_of(policy.spec):
        most = 1 << 22
    elif any(part.memory for part in sharded_parts(policy.spec)):
        most = 1 << 26  # whoever offloads is short of room
    else:
        most = 1 << 27
    return min(max(model_numel // 32, least), most)


def whole_blocks(leaves: Sequence[Leaf], policies: Mapping[str, UnitPolicy]) -> dict[str, str]:
    """By path, the block that a leaf's unit must not cut.

    A compiled block needs all its weights at once, and makes all its gradients at once. In several units,
    its reductions would wait for each other. One that is much of the model is cut all the same, as is one
    on a disk: its buckets would take the memory that sharding is there to save.
    """
    blocks, sizes = {}, Counter[str]()
    for leaf in leaves:
        if leaf.origin.block and not disk_of(policies[leaf.path].spec):
            # The caller may have nested the dicts of several modules.
            blocks[leaf.path] = name = leaf.path.removesuffix(leaf.origin.name) + leaf.origin.block
            sizes[name] += leaf.numel
    most = sum(leaf.numel for leaf in leaves) // 4
    return {path: name for path, name in blocks.items() if sizes[name] <= most}


def replicate_below(leaves: Sequence[Leaf]) -> int:
    """A size below which all leaves together make at most a hundredth of the model."""
    sizes = Counter(leaf.numel for leaf in leaves if leaf.kind != "buffer")
    room = sum(size * count for size, count in sizes.items()) // 100
    for size, count in sorted(sizes.items()):
        room -= size * count
        if room < 0 or size >= 1 << 16:
            return size
    return 0
