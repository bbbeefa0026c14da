"""Decides each leaf's policy: its placements, its dtypes and the state of its optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch

from fzero.errors import FzeroError
from fzero.layout.blocks import Cut
from fzero.layout.mesh import Axes, Mesh
from fzero.layout.spec import Replicated, Sharded, ShardSpec, sharded_parts
from fzero.layout.tree import Leaf, Merge, first_matches
from fzero.layout.units import UnitPolicy
from fzero.lowering.budgets import replicate_below
from fzero.lowering.rule_state import Forms
from fzero.lowering.rules import ParamGroup
from fzero.transforms.optimizers import Optimizer
from fzero.transforms.precision import Precision
from fzero.transforms.recipe import MergeBuffers, Recipe, Reproducible
from fzero.transforms.sharding import Sharding
from fzero_kernels.encodings import BLOCK
from fzero_kernels.exact import RUN


def choose_policies(
    recipe: Recipe, leaves: Sequence[Leaf], mesh: Mesh, cuts: Mapping[str, tuple[Cut, ...]]
) -> dict[str, UnitPolicy]:
    precision, sharding = recipe.get(Precision), recipe.get(Sharding)
    kept = first_matches("mixed_precision(keep_fp32=...)", precision.keep_fp32, leaves)
    overridden = first_matches("ShardSpec(overrides=...)", sharding.spec.overrides, leaves)
    if sharding.sparse_grads is True:
        # A tied embedding is also the output layer, whose gradient is dense.
        sparse = {leaf.path for leaf in leaves if leaf.origin.embedding and not leaf.aliases}
    else:
        sparse = set(first_matches("shard_optimizer(sparse_grads=...)", sharding.sparse_grads, leaves))
    small = replicate_below(leaves) if sharding.replicate_below is None else sharding.replicate_below
    merges = dict(recipe.get(MergeBuffers).patterns)
    merged = first_matches("merge_buffers", merges, [leaf for leaf in leaves if leaf.kind == "buffer"])

    @cache
    def is_idle(spec: ShardSpec, split: tuple[str, ...]) -> bool:
        """Whether the splits leave no rank to shard over, and nothing is offloaded."""
        alone = mesh.grid(Axes(split, True, spec.axis), 0).shards == 1
        return alone and not any(part.memory for part in sharded_parts(spec))

    policies = {}
    for leaf in leaves:
        spec = sharding.spec.overrides[overridden[leaf.path]] if leaf.path in overridden else sharding.spec
        spec = _placements(leaf, spec, mesh, leaf.numel < small and leaf.path not in overridden)
        split = tuple(cut.axis for cut in cuts[leaf.path])
        if split and is_idle(spec, split):
            spec = ShardSpec()
        dtype, master, grad = _dtypes(leaf, precision, leaf.path in kept or leaf.origin.fp32)
        ordered = Reproducible in recipe.settings and leaf.kind != "buffer"
        has_rows = leaf.kind == "trained" and len(leaf.shape) > 1 and leaf.numel > 0
        rows = has_rows and leaf.path in sparse and not ordered
        merge = _merge(leaf, merges[merged[leaf.path]] if leaf.path in merged else None)
        policies[leaf.path] = UnitPolicy(
            leaf.kind,
            spec,
            dtype,
            master,
            grad,
            (),
            leaf.persistent,
            rows,
            merge,
            split=split,
            grain=RUN if ordered else 1,
        )
    return policies


def with_rules(
    policies: Mapping[str, UnitPolicy], groups: Sequence[ParamGroup], forms: Forms, precision: Precision
) -> dict[str, UnitPolicy]:
    """Adds what follows from the rules, whose state in turn follows from the dtypes."""
    completed = dict(policies)
    for group in groups:
        fused = group.fused
        for path in group.paths:
            slots, narrow = {}, _narrow_master(policies[path], precision)
            for bound in group.rules:
                for field in (field for field in forms[bound][path].fields if field.per_element):
                    slots[field.slot] = field.dtype
                    if isinstance(bound.rule, Optimizer):
                        slots[field.slot] = dtype = bound.rule.stored_as(field.slot, field.dtype)
                        narrow |= {field.slot: dtype.itemsize == 1} if dtype.itemsize < 4 else {}
            completed[path] = replace(
                policies[path],
                slots=tuple(slots.items()),
                fused=fused,
                rounded=tuple(narrow),
                encoded=tuple(slot for slot, encoded in narrow.items() if encoded),
                grain=max(policies[path].grain, BLOCK if narrow else 1),
            )
    return completed


def _narrow_master(policy: UnitPolicy, precision: Precision) -> dict[str, bool]:
    """If the master has fewer than 32 bits, whether it is encoded, by its slot."""
    if precision.master_bits == 24 and (policy.dtype, policy.master_dtype) == (torch.bfloat16, torch.float32):
        return {"param": True}
    return {"param": False} if policy.master_dtype.itemsize < 4 else {}


def _merge(leaf: Leaf, by_pattern: Merge | None) -> Merge:
    """The leaf's own choice, or else the chain's, or else the default for its dtype."""
    fractional = leaf.dtype.is_floating_point or leaf.dtype.is_complex
    if (merge := leaf.merge or by_pattern) is None:
        if leaf.kind != "buffer" or not leaf.persistent:
            return "none"
        return "mean" if fractional else "max"
    possible = {"mean": fractional, "sum": leaf.dtype != torch.bool, "max": not leaf.dtype.is_complex}
    if not possible.get(merge, True):
        others = [name for name, works in possible.items() if works] + ["first", "none"]
        raise FzeroError(
            f"the buffer {leaf.path!r} is {leaf.dtype}, which cannot hold a {merge!r} over ranks; "
            f"merge it by one of {others}"
        )
    return merge


def _placements(leaf: Leaf, spec: ShardSpec, mesh: Mesh, small: bool) -> ShardSpec:
    """The part of `spec` that applies to this leaf."""
    if spec.axis is not None:
        mesh.check_axis(f"the spec of {leaf.path!r}", spec.axis)
    if leaf.kind == "buffer":
        return ShardSpec()
    if leaf.kind == "trained" and isinstance(spec.optimizer, Replicated) and sharded_parts(spec):
        raise FzeroError(
            f"the spec of {leaf.path!r} shards its weights or gradients, so it needs a sharded optimizer too"
        )
    if small and isinstance(spec.params, Sharded):
        spec = ShardSpec(optimizer=spec.optimizer)
    trained = leaf.kind == "trained"
    return ShardSpec(spec.params, spec.grads, spec.optimizer) if trained else ShardSpec(spec.params)


def _dtypes(leaf: Leaf, precision: Precision, kept: bool) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
    """The dtypes of the weight, its master and its gradient."""
    if leaf.dtype.is_complex:  # few operations take 16-bit complex numbers
        return leaf.dtype, leaf.dtype, torch.promote_types(leaf.dtype, torch.complex64)
    if precision.dtype is None or leaf.kind == "buffer" or not leaf.dtype.is_floating_point:
        return leaf.dtype, leaf.dtype, torch.float64 if leaf.dtype == torch.float64 else torch.float32
    if leaf.origin.exact:
        return leaf.dtype, leaf.dtype, torch.float32
    if kept or precision.dtype in leaf.origin.fp32_under:
        return torch.float32, torch.float32, torch.float32
    dtype = precision.master_dtype if precision.autocast else precision.dtype
    return dtype, precision.master_dtype if leaf.kind == "trained" else dtype, precision.grad_dtype
