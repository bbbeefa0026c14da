"""DeepSpeed's keys for tensor, sequence and expert parallelism, as a mesh."""

import math
from typing import NamedTuple

from fzero.interop.batch import MICRO, STEPS, TOTAL
from fzero.interop.code import Call
from fzero.interop.settings import Settings
from fzero.layout.spec import Split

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


def _keys(s: Settings) -> dict[str, str]:
    """For each axis of several ranks, the key that has its size. Ranks count along the last axis first."""
    tensor = {path: s[path] for path in _TENSOR if s.has(path) and s[path] > 1}
    if len(set(tensor.values())) > 1:
        s.fail(f"{' and '.join(f'{path} is {size}' for path, size in tensor.items())}; keep one")
    paths = {"experts": _EXPERTS} if s.is_on("expert_parallel") else {}
    paths |= {"sequence": _SEQUENCE, "tensor": next(iter(tensor), _TENSOR[0])}
    return {axis: path for axis, path in paths.items() if (s[path] or 1) > 1}


def parallel(s: Settings, world: int, origin: str) -> AxisSizes:
    """An axis for sequences or experts that does not fit is left out, as the model trains without it."""
    paths = _keys(s)
    sizes = {axis: s[path] for axis, path in paths.items()}
    if world % (size := sizes.get("tensor", 1)):
        s.fail(
            f"world size {world} ({origin}) is not a multiple of {paths['tensor']} {size}; use one that is"
        )
    if "sequence" in sizes and (reason := _sequence_misfit(s, world // size)):
        s.notes.append(f"{_SEQUENCE} has no effect: {reason}, so its axis is left out")
        del sizes["sequence"]
    if "experts" in sizes and world % math.prod(sizes.values()):
        s.notes.append(f"{_EXPERTS} has no effect: its axis does not fit {world} ranks")
        del sizes["experts"]
    return AxisSizes(world, sizes)


def _sequence_misfit(s: Settings, ranks: int) -> str | None:
    """Why the axis cannot divide these ranks, each of which would otherwise have its own batch."""
    if ranks % s[_SEQUENCE]:
        return f"{s[_SEQUENCE]} does not divide the number of data ranks, {ranks}"
    if s[_DATA] not in (None, ranks // s[_SEQUENCE]):
        return f"it would leave {ranks // s[_SEQUENCE]} data ranks, but {_DATA} is {s[_DATA]}"
    if all(map(s.has, (TOTAL, MICRO, STEPS))) and s[TOTAL] == s[MICRO] * s[STEPS] * ranks:
        return f"{TOTAL} counts a batch for each of {ranks} ranks"
    return None
