"""DeepSpeed's keys for tensor, sequence and expert parallelism, as a mesh."""

import math
from dataclasses import replace
from typing import NamedTuple

from fzero.interop.code import Call
from fzero.interop.settings import Settings
from fzero.layout.spec import Split, Splits, splits_in
from fzero.transforms.recipe import Transform, chain, recipe_of
from fzero.transforms.sharding import Sharding

_TENSOR = ("tensor_parallel.autotp_size", "tensor_parallel.tp_size", "tensor_parallel.tp.tp_size")
_SEQUENCE, _EXPERTS, _DATA = "sequence_parallel_size", "expert_parallel.autoep_size", "data_parallel_size"


class AxisSizes(NamedTuple):
    """`sizes` has the axes of several ranks, which are named as the keywords of `hf.parallelize` are."""

    world: int
    sizes: dict[str, int]

    @property
    def axes(self) -> dict[str, str]:
        """The keywords for `hf.parallelize`."""
        return {axis: axis for axis in self.sizes}

    @property
    def same_batch(self) -> list[str]:
        return [axis for axis in self.sizes if axis != "experts"]

    @property
    def data_ranks(self) -> int:
        """The number of different batches."""
        return self.world // self.sizes.get("tensor", 1) // self.sizes.get("sequence", 1)

    @property
    def mesh(self) -> dict[str, int] | None:
        return {"data": self.data_ranks // self.sizes.get("experts", 1)} | self.sizes if self.sizes else None

    @property
    def split(self) -> dict[str, tuple[Call, ...]] | None:
        """It cuts nothing. So a model that is not parallelized repeats its work, and trains the same."""
        return {"*": tuple(Call(Split, axis, None) for axis in self.same_batch)} if self.same_batch else None


def _keys(s: Settings, world: int) -> dict[str, str]:
    """For each axis of several ranks, the key that has its size. Ranks count along the last axis first."""
    tensor = {path: s[path] for path in _TENSOR if s.has(path) and s[path] > 1}
    if len(set(tensor.values())) > 1:
        s.fail(f"{' and '.join(f'{path} is {size}' for path, size in tensor.items())}; keep one")
    paths = {"experts": _EXPERTS} if s.is_on("expert_parallel") else {}
    paths |= {"sequence": _SEQUENCE, "tensor": next(iter(tensor), _TENSOR[0])}
    paths = {axis: path for axis, path in paths.items() if (s[path] or 1) > 1}
    if "experts" in paths and world % math.prod(s[path] for path in paths.values()):
        # Its ranks have their own batches, so the run is the same without it.
        s.notes.append(f"{paths.pop('experts')} has no effect: its axis does not fit {world} ranks")
    return paths


def parallel(s: Settings, world: int, origin: str) -> AxisSizes:
    paths = _keys(s, world)
    sizes = {axis: s[path] for axis, path in paths.items()}
    product = " x ".join(f"{paths[axis]} {size}" for axis, size in sizes.items())
    if world % (ranks := math.prod(sizes.values())):
        s.fail(f"world size {world} ({origin}) is not a multiple of {product}; use a multiple of {ranks}")
    found = AxisSizes(world, sizes)
    if "sequence" in sizes and s[_DATA] not in (None, found.data_ranks):
        s.fail(
            f"{_DATA} is {s[_DATA]}, but world size {world} ({origin}) with {product} leaves "
            f"{found.data_ranks}; leave it out"
        )
    return found


def with_split(tx: Transform, split: Splits) -> Transform:
    """The same chain, whose spec has `split` before its own."""
    recipe = recipe_of(tx)
    sharding = recipe.get(Sharding)
    merged: dict[str, tuple[Split, ...]] = {}
    for glob, each in splits_in(replace(sharding.spec, split=split)) + splits_in(sharding.spec):
        merged[glob] = tuple(dict.fromkeys([*merged.get(glob, ()), each]))
    settings = {**recipe.settings, Sharding: replace(sharding, spec=replace(sharding.spec, split=merged))}
    return chain(*settings.values(), *recipe.rules)
