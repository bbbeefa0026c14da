"""The plan: all that one rank needs to know to run a chain on a tree, fixed before the first step."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple

import torch

from fzero.errors import FzeroError
from fzero.layout.blocks import Block
from fzero.layout.mesh import Grid, Mesh
from fzero.layout.spec import Disk, Host, Memory, Placement, Sharded, memory_of
from fzero.layout.tree import Tree
from fzero.layout.units import Location, Unit, UnitPolicy, named_units, pack
from fzero.lowering.budgets import choose_budgets, unit_capacity, whole_blocks
from fzero.lowering.policies import choose_policies, with_rules
from fzero.lowering.rule_state import choose_owners, find_forms, place_fields
from fzero.lowering.rules import lower_rules, trains
from fzero.lowering.splits import choose_cuts
from fzero.storage.encoded import extras_spec
from fzero.storage.slab import SlabSpec, spend_caches
from fzero.transforms.hyperparams import initial_values
from fzero.transforms.precision import Precision
from fzero.transforms.recipe import Recipe, Reproducible
from fzero.transforms.sharding import Sharding


class SlabKey(NamedTuple):
    """The name of one slab of a state."""

    of: int | str  # a unit's index, or the path of a rule's state that is not divided like its leaf
    kind: Literal["weights", "master", "grad", "slot", "extras"]
    slot: str = ""  # which optimizer state it is, such as "mu"; for extras also "param"


class Reduction(NamedTuple):
    """How one unit's gradient is summed over ranks."""

    collective: Literal["all_reduce", "reduce_scatter", "all_reduce_rows"]
    dtype: torch.dtype  # in which it travels
    # Its slab is whole and on the device. Microbatches then add up there, and only the last one is reduced.
    in_place: bool
    offloaded: bool  # its slab is off the device


class Plan:
    """A recipe lowered onto a tree, for one rank. The engine reads placements from it, never a stage number.

    Attributes:
        tree: `given_tree`, with all weights frozen if the chain has no optimizer.
        shared_axes: those along which ranks work on one batch.
        data_grid: its replicas have different batches, and its blocks share one.
        serves_blocks: whether ranks hold blocks that others need for different batches, as with experts.
        regathered: the units whose weights are replicated, but updated shard by shard.
        locations: each leaf's unit and segment, in the order of the tree.
        leaf_index: each trained leaf's place in the vectors that hold one number a leaf, such as the squares.
        slabs: all that a state keeps between steps.
    """

    def __init__(
        self,
        recipe: Recipe,
        tree: Tree,
        rank: int,
        world_size: int,
        device_type: str,
        widest: torch.dtype = torch.float64,
    ) -> None:
        self.recipe, self.rank, self.world_size, self.device_type = recipe, rank, world_size, device_type
        self.precision, self.sharding = recipe.get(Precision), recipe.get(Sharding)
        self.reproducible = Reproducible in recipe.settings
        self.mesh = self.sharding.mesh or Mesh(range(world_size), (world_size,))
        self.mesh.check(world_size)
        self.given_tree, training = tree, trains(recipe.rules)
        leaves = tuple(
            x if training or x.kind == "buffer" else replace(x, kind="frozen") for x in tree.leaves
        )
        trained = [leaf for leaf in leaves if leaf.kind == "trained"]
        if training and not trained:
            raise FzeroError(
                "the chain has an optimizer, but every leaf is frozen or a buffer; drop one or the other"
            )
        self.tree = replace(tree, leaves=leaves)
        self.rules, self.groups = lower_rules(recipe.rules, trained)
        self.group_of = {path: group for group in self.groups for path in group.paths}
        self.hyperparams = initial_values(recipe.rules)
        cuts = choose_cuts(self.sharding.spec, leaves, self.mesh)
        policies = choose_policies(recipe, leaves, self.mesh, cuts)
        self._grid = grid = cache(partial(self.mesh.grid, rank=rank))
        held = {x.path: Block(x.shape, cuts[x.path], grid(policies[x.path].axes).block) for x in leaves}
        self.shared_axes, self.data_grid = self.sharding.data_axes.split, grid(self.sharding.data_axes)
        self.split_axes = {*self.shared_axes, *(cut.axis for each in cuts.values() for cut in each)}
        self.serves_blocks = len(self.split_axes) > len(self.shared_axes)
        if self.reproducible:
            _check_reproducible(self.sharding, policies, widest)
        dtypes = {leaf.path: policies[leaf.path].work_dtype for leaf in trained}
        self.rule_forms = find_forms(self.rules, {leaf.path: leaf for leaf in trained}, dtypes, widest)
        policies = with_rules(policies, self.groups, self.rule_forms, self.precision)
        numel = sum(block.numel for block in held.values())
        capacity = cache(lambda policy: self.sharding.bucket_size or unit_capacity(policy, numel))
        names = named_units(self.sharding.units, leaves)
        blocks = {} if self.sharding.bucket_size else whole_blocks(leaves, policies)
        position = cache(lambda axes: (grid(axes).shard, grid(axes).shards))
        parts = world_size if self.reproducible else 1  # each rank then sums a part of every unit
        self.units = pack(leaves, policies, names, capacity, position, blocks, held, parts)
        self.trained = tuple(unit for unit in self.units if unit.policy.kind == "trained")
        self.regathered = tuple(unit for unit in self.trained if unit.divided and not unit.lazy)
        found = {s.leaf.path: Location(unit, s) for unit in self.units for s in unit.segments}
        self.locations = {leaf.path: found[leaf.path] for leaf in leaves}
        self.leaf_index = {leaf.path: index for index, leaf in enumerate(trained)}
        self.scattered = any(unit.scattered for unit in self.units)
        self.owners = {
            x: choose_owners(x, self.locations, self.grid) for x in self.rules if x.rule.scope == "leaf"
        }
        self.rule_state = list(place_fields(self.rule_forms, self.owners, self.locations, self.grid))
        # Weights are read most often, so they are first in line for a disk's cache.
        self.slabs = spend_caches(dict(sorted(self._slabs(), key=lambda slab: slab[0].kind != "weights")))
        self.offloads = any(spec.memory is not None for spec in self.slabs.values())
        self.reductions = {unit: self._reduction(unit) for unit in self.trained}
        self.budgets = choose_budgets(self.units, self.sharding)
        doubles = any(unit.policy.master_dtype.to_real() == torch.float64 for unit in self.trained)
        self.report_dtype = torch.float64 if doubles else torch.float32

    @cached_property
    def agenda_key(self) -> int:
        """Equal for plans with the same agenda tasks. Checkpoints hold it, so its formula must not change."""
        units = [(u.numel, u.shards, u.lazy, [s.leaf.path for s in u.segments]) for u in self.units]
        kinds = [(u.policy.kind, isinstance(u.policy.spec.grads, Sharded)) for u in self.units]
        return zlib.crc32(repr((self.mesh.shape, units, kinds)).encode())

    @cached_property
    def digest(self) -> int:
        """Equal for plans that give each rank the same share of each leaf. It is the same on all ranks."""
        ranks = cache(lambda grid: zlib.crc32(grid.ranks.tobytes()))
        units = [
            (ranks(self.grid(u)), [(s.block.whole, s.block.cuts) for s in u.segments]) for u in self.units
        ]
        return zlib.crc32(repr(units).encode(), self.agenda_key)

    def grid(self, unit: Unit) -> Grid:
        return self._grid(unit.policy.axes)

    def has_master(self, unit: Unit) -> bool:
        """False if the weights are their own masters: they have their dtype and place, or extras."""
        return SlabKey(unit.index, "master") in self.slabs

    def master_key(self, unit: Unit) -> SlabKey:
        return SlabKey(unit.index, "master" if self.has_master(unit) else "weights")

    def tier(self, slab: SlabSpec) -> Literal["device", "host", "disk"]:
        if isinstance(slab.memory, Disk):
            return "disk"
        return "device" if slab.memory is None or self.device_type == "cpu" else "host"

    def _slabs(self) -> Iterator[tuple[SlabKey, SlabSpec]]:
        for unit in self.units:
            policy, spec = unit.policy, unit.policy.spec
            weights = self._slab(unit, spec.params, policy.dtype, travels=unit.divided)
            yield SlabKey(unit.index, "weights"), weights
            if policy.kind == "trained":
                master = self._slab(unit, spec.optimizer, policy.master_dtype)
                if "param" in policy.encoded:
                    yield (
                        SlabKey(unit.index, "extras", "param"),
                        extras_spec(replace(master, dtype=weights.dtype)),
                    )
                elif master.dtype != weights.dtype or type(master.memory) is not type(weights.memory):
                    yield SlabKey(unit.index, "master"), master
                # A shard of the gradient is the end of a sum, unless it has replicas.
                travels = not isinstance(spec.grads, Sharded) or self.grid(unit).replicas > 1
                yield SlabKey(unit.index, "grad"), self._slab(unit, spec.grads, policy.grad_dtype, travels)
            for slot, dtype in policy.slots:
                yield SlabKey(unit.index, "slot", slot), (values := self._slab(unit, spec.optimizer, dtype))
                if slot in policy.encoded:
                    yield SlabKey(unit.index, "extras", slot), extras_spec(values)
        for field, span, _, memory in self.rule_state:
            yield SlabKey(field.path, "slot", field.slot), SlabSpec(span, field.dtype, self._memory(memory))

    def _slab(self, unit: Unit, placement: Placement, dtype: torch.dtype, travels: bool = False) -> SlabSpec:
        return SlabSpec(unit.span(placement), dtype, self._memory(memory_of(placement)), travels)

    def _memory(self, memory: Memory) -> Memory:
        return None if isinstance(memory, Host) and self.device_type == "cpu" else memory

    def _reduction(self, unit: Unit) -> Reduction:
        slab, sharded = self.slabs[SlabKey(unit.index, "grad")], isinstance(unit.master_placement, Sharded)
        return Reduction(
            "all_reduce_rows" if unit.policy.sparse else "reduce_scatter" if sharded else "all_reduce",
            slab.dtype if slab.dtype.is_complex else self.sharding.comm_dtype or slab.dtype,
            in_place=self.tier(slab) == "device" and len(slab.span) == unit.numel and not self.reproducible,
            offloaded=self.tier(slab) != "device",
        )


def _check_reproducible(sharding: Sharding, policies: Mapping[str, UnitPolicy], widest: torch.dtype) -> None:
    if widest != torch.float64:
        raise FzeroError("fz.reproducible() adds norms exactly in float64, which this device lacks")
    if sharding.spec.split:
        raise FzeroError(
            f"fz.reproducible() cannot serve the split of {next(iter(sharding.spec.split))!r}: tensor, "
            "expert and sequence parallelism change the sums inside a microbatch; drop one or the other"
        )
    for path, policy in policies.items():
        if policy.kind == "buffer" and policy.persistent and policy.merge == "none":
            raise FzeroError(
                f"fz.reproducible() cannot keep the buffer {path!r} apart on each rank; give it another "
                "merge than 'none'"
            )
