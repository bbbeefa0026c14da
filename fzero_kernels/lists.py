"""Lists of tensors, checked once and cut into the chunks that kernels work on."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_FUSED_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of float32's mantissa
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
_OPTIONAL = frozenset({"momenta", "max_nus", "copies"})


def fusable(tensor: Tensor) -> bool:
    """Whether a kernel may use the tensor's address; subclasses, such as fake tensors, may have none."""
    plain = type(tensor) in _PLAIN_TYPES and tensor.dtype in _FUSED_DTYPES
    return plain and (tensor.is_cpu or tensor.device.type == _accelerator())


@cache
def _accelerator() -> str | None:
    found = torch.accelerator.current_accelerator()
    return None if found is None else found.type


@cache
def widest_dtype(device: torch.device) -> torch.dtype:
    """The dtype of sums and counts: float64, unless the device lacks it."""
    try:
        torch.zeros((), dtype=torch.float64, device=device).add_(1)
    except (RuntimeError, TypeError):
        return torch.float32
    return torch.float64


def as_real(value: Any) -> Any:
    """A complex tensor as pairs of real numbers, which is how torch.optim treats it."""
    return (
        torch.view_as_real(value.resolve_conj())
        if isinstance(value, Tensor) and value.is_complex()
        else value
    )


def address(tensor: Tensor) -> int:
    """Where the tensor's elements start."""
    start = tensor.data_ptr()
    if start <= tensor.storage_offset() * tensor.itemsize and tensor.numel():
        raise ValueError(
            f"the storage of a tensor of shape {tuple(tensor.shape)} was freed; pass a live tensor"
        )
    return start


class TensorList(Sequence[Tensor]):
    """Contiguous tensors of one dtype and device, prepared so that later calls do no work per tensor.

    The list remembers addresses: make a new one after replacing or resizing a tensor's storage.

    >>> from fzero_kernels import TensorList, sum_squares
    >>> grads = TensorList([torch.ones(3), torch.ones(2, 2)])
    >>> sum_squares(grads).tolist()
    [3.0, 4.0]
    """

    def __init__(self, tensors: Iterable[Tensor] | None, *, name: str = "tensors") -> None:
        if tensors is None or isinstance(tensors, Tensor):
            raise ValueError(
                f"{name} is {'None' if tensors is None else 'a single tensor'}; pass a list of tensors"
            )
        self._tensors = tuple(map(as_real, tensors))
        first = self._tensors[0] if self._tensors else None
        self.dtype = getattr(first, "dtype", torch.float32)
        self.device = getattr(first, "device", torch.device("cpu"))
        for index, tensor in enumerate(self._tensors):
            if problem := self._problem(tensor):
                raise ValueError(f"{name}[{index}] {problem}")
        self.sizes = tuple([tensor.numel() for tensor in self._tensors])
        self.numel = sum(self.sizes)
        self.fusable = all(map(fusable, self._tensors))
        self.addresses = tuple(map(address, self._tensors)) if self.fusable else ()
        self.aligned = not any(start % 16 for start in self.addresses)
        # Each backend keeps what it derives from the addresses here.
        self.tables: dict[str, Any] = {}

    def _problem(self, tensor: object) -> str | None:
        if not isinstance(tensor, Tensor):
            return f"is a {type(tensor).__name__}; pass tensors only"
        if not tensor.dtype.is_floating_point:
            return f"is {tensor.dtype}; pass floating-point tensors"
        if tensor.dtype != self.dtype or tensor.device != self.device:
            return (
                f"is {tensor.dtype} on {tensor.device}, but the first is {self.dtype} on {self.device}; "
                "make one call for each dtype and device"
            )
        if tensor.layout != torch.strided or not tensor.is_contiguous():
            return "is not dense and contiguous; pass a copy that is"
        return None

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, index: Any) -> Any:
        return self._tensors[index]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy must find its own addresses, or it would write to the original's tensors.
        return TensorList, (self._tensors,)


def matched(**lists: Sequence[Tensor] | None) -> dict[str, TensorList]:
    """Prepares the lists that were given, and checks that they pair up element by element."""
    prepared = {
        name: tensors if isinstance(tensors, TensorList) else TensorList(tensors, name=name)
        for name, tensors in lists.items()
        if tensors is not None or name not in _OPTIONAL
    }
    (lead, first), *others = prepared.items()
    for name, other in others:
        if len(other) != len(first):
            raise ValueError(
                f"{name} has {len(other)} tensors, but {lead} has {len(first)}; pass one for each"
            )
        if other.sizes != first.sizes:
            i = next(i for i, size in enumerate(other.sizes) if size != first.sizes[i])
            raise ValueError(
                f"{name}[{i}] has {other.sizes[i]} elements, but {lead}[{i}] has {first.sizes[i]}; "
                "pass the lists in the same order"
            )
        if other.device != first.device:
            raise ValueError(f"{name} is on {other.device}, but {lead} is on {first.device}; use one device")
    return prepared


class Chunks(NamedTuple):
    """Tensors cut into runs of bounded length. All arrays are int64, so no offset can wrap."""

    addresses: Any  # where each chunk starts
    counts: Any  # how many elements it has
    owners: Any  # which tensor it is from
    bounds: Any  # tensor i has the chunks from bounds[i] up to bounds[i + 1]


def cut(addresses: Sequence[int], sizes: Sequence[int], itemsize: int, length: int) -> Chunks:
    """Cuts every tensor into chunks of `length` elements and a shorter last one."""
    starts, numels = np.array(addresses, np.int64), np.array(sizes, np.int64)
    pieces = -(-numels // length)
    bounds = np.concatenate([np.zeros(1, np.int64), pieces.cumsum()])
    owners = np.arange(len(sizes), dtype=np.int64).repeat(pieces)
    offsets = (np.arange(len(owners)) - bounds[owners]) * length
    return Chunks(
        starts[owners] + offsets * itemsize, np.minimum(numels[owners] - offsets, length), owners, bounds
    )
