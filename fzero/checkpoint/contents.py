"""What a checkpoint holds, in terms that are the same for every format.

A reader only has to say where the pieces of each tensor are. Loading, aggregation, inspection and export
are written once, against these classes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fzero.errors import FzeroError

CHUNK_BYTES = 4 << 20  # Tensors move in runs of this size, so memory does not grow with the model.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Checksum(NamedTuple):
    crc: int
    nbytes: int


@dataclass(frozen=True)
class Piece:
    """The elements [start, stop) of a flattened tensor, which `rank` saved."""

    rank: int
    start: int
    stop: int
    # Both count from `start`. What `read` returns must not be modified.
    read: Callable[[int, int], torch.Tensor] = field(repr=False, compare=False)
    # Reads straight into host memory of the same dtype, where the format allows it.
    fill: Callable[[int, torch.Tensor], None] | None = field(default=None, repr=False, compare=False)
    # Those that a manifest records for its bytes, in order.
    checksums: Callable[[], list[Checksum]] = field(default=list, repr=False, compare=False)


class Chunk(NamedTuple):
    piece: Piece
    start: int
    stop: int

    @property
    def span(self) -> range:
        """Its elements in the whole tensor."""
        return range(self.piece.start + self.start, self.piece.start + self.stop)

    def read(self) -> torch.Tensor:
        return self.piece.read(self.start, self.stop)


@dataclass(frozen=True)
class Stored:
    """One tensor of a checkpoint: a leaf (slot "param") or a part of the optimizer's state."""

    path: str
    slot: str
    kind: str  # "trained", "frozen", "buffer" or "optimizer"
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: tuple[Piece, ...]
    aliases: tuple[str, ...] = ()
    sample: tuple[float, ...] | None = None  # Stands in for the pieces of a frozen leaf that was left out.
    birth: int = 0  # The step at which this optimizer state was made.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def check_covered(self, location: str) -> None:
        starts = [piece.start for piece in self.pieces] + [self.numel]
        if self.sample is None and starts != [0] + [piece.stop for piece in self.pieces]:
            found = [(piece.start, piece.stop) for piece in self.pieces]
            raise FzeroError(
                f"{location}: {label(self.slot, self.path)} has {self.numel} elements, but "
                f"the files hold the ranges {found}; a file is missing, or comes from another run"
            )

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        """The flat range [start, stop), in parts of bounded size."""
        for piece in self.pieces:
            low, high = max(start, piece.start) - piece.start, min(stop, piece.stop) - piece.start
            yield from (Chunk(piece, a, b) for a, b in runs(low, high, self.dtype))

    def whole(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        out = torch.empty(self.numel, dtype=dtype or self.dtype, device="cpu")
        for chunk in self.chunks(0, self.numel):
            out[chunk.span.start : chunk.span.stop] = chunk.read()
        return out.view(self.shape)

    def dtype_as(self, dtype: torch.dtype | None) -> torch.dtype:
        """The dtype in which a user gets this leaf: buffers and integers keep theirs."""
        if self.kind == "buffer" or self.dtype not in FLOATS:
            return self.dtype
        return dtype or torch.promote_types(self.dtype, torch.float32)


@dataclass(frozen=True)
class Checkpoint:
    """A whole training state, as `aggregate` returns it. Tensors are read when a method asks for them."""

    location: str
    format: str
    world_size: int
    counters: Mapping[str, Any]
    tensors: tuple[Stored, ...] = field(repr=False)
    optimizers: Mapping[str, str] = field(repr=False)  # By leaf. Empty if the format does not say.
    extra: Any = None
    schedules: Any = field(default=None, repr=False)
    archives: tuple[Path, ...] = field(default=(), repr=False)  # Files whose checksums reads do not check.
    hyperparams: Mapping[str, float] = field(default_factory=dict, repr=False)  # Those that the loop had set.
    partial: bool = field(default=False, repr=False)  # Its tensors have only the pieces that one rank needs.

    def __post_init__(self) -> None:
        if not self.partial:
            for tensor in self.tensors:
                tensor.check_covered(self.location)

    @property
    def step(self) -> int:
        """The number of updates that were applied."""
        return self.counters["step"]

    def weights(self, dtype: torch.dtype | None = None) -> dict[str, torch.Tensor]:
        """The model's state dict: whole tensors, in fp32 or `dtype`, a tied weight under each name."""
        weights: dict[str, torch.Tensor] = {}
        for leaf in self.leaves():
            weights |= dict.fromkeys((leaf.path, *leaf.aliases), leaf.whole(leaf.dtype_as(dtype)))
        return weights

    def moments(self) -> dict[str, dict[str, torch.Tensor]]:
        """The whole state of the optimizer and the rules, as `moments[path][slot]`."""
        moments: dict[str, dict[str, torch.Tensor]] = {}
        for tensor in self.tensors:
            if tensor.slot != "param":
                moments.setdefault(tensor.path, {})[tensor.slot] = tensor.whole()
        return moments

    def partitions(self) -> dict[str, dict[str, Stored]]:
        """`partitions[path][slot]` has `.shape` and `.pieces`, each with `.rank`, `.start` and `.stop`."""
        partitions: dict[str, dict[str, Stored]] = {}
        for tensor in self.tensors:
            partitions.setdefault(tensor.path, {})[tensor.slot] = tensor
        return partitions

    def leaves(self) -> list[Stored]:
        """The tensors that belong in a state dict."""
        return [t for t in self.tensors if t.slot == "param" and t.sample is None]


def runs(start: int, stop: int, dtype: torch.dtype) -> Iterator[tuple[int, int]]:
    """Cuts [start, stop) at the multiples of the chunk size, where blocks of checksums end too."""
    size = CHUNK_BYTES // dtype.itemsize
    while start < stop:
        end = min(stop, (start // size + 1) * size)
        yield start, end
        start = end


def joined(parts: Iterable[tuple[int, torch.Tensor]], start: int, numel: int) -> tuple[Piece, ...]:
    """The pieces of `numel` elements from `start` on, when the (rank, tensor) `parts` lie end to end."""
    pieces, position = [], -start
    for rank, part in parts:
        low, high = max(position, 0), min(position + part.numel(), numel)
        if low < high:
            pieces.append(Piece(rank, low, high, _slicer(part.detach().reshape(-1)[low - position :])))
        position += part.numel()
    return tuple(pieces)


def _slicer(flat: torch.Tensor) -> Callable[[int, int], torch.Tensor]:
    return lambda start, stop: flat[start:stop]


def label(slot: str, path: str) -> str:
    return repr(path) if slot == "param" else f"{slot} of {path!r}"


def listing(names: Sequence[str], limit: int = 8) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
