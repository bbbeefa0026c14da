"""Lists of tensors, checked once and cut into the chunks that kernels work on."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fzero_kernels.encodings import BLOCK
from fzero_kernels.exact import LIMBS, RUN

_FUSED_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
# By the dtype of an encoded tensor's values: that of its extras, and how many elements share one.
FORMATS = {
    torch.bfloat16: (torch.int8, 1),
    torch.int8: (torch.int16, BLOCK),
    torch.uint8: (torch.int16, BLOCK),
}
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
_OPTIONAL = frozenset({"momenta", "max_nus", "copies"})


def fusable(tensor: Tensor, dtypes: Container[torch.dtype] = _FUSED_DTYPES) -> bool:
    """Whether a kernel may use the tensor's address; subclasses, such as fake tensors, may have none."""
    plain = type(tensor) in _PLAIN_TYPES and tensor.dtype in dtypes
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


@dataclass(frozen=True, eq=False)
class Encoded:
    """A flat tensor of floats that is kept in two tensors. It may stand in the list of any update.

    With bfloat16 `values`, `extras` has an int8 for each, and the two make the first 24 bits of a float32.
    With int8 `values`, or uint8 if none is negative, `extras` has an int16 scale for each block of 32.
    Zeros in both stand for zeros. A slice must start between two blocks.

    >>> from fzero_kernels.ops import recode_
    >>> small = Encoded(torch.zeros(2, dtype=torch.int8), torch.zeros(1, dtype=torch.int16))
    >>> recode_([small], [torch.tensor([-3.0, 1.11])])
    >>> recode_([back := torch.zeros(2)], [small])
    >>> back
    tensor([-3.0000,  1.1250])
    """

    values: Tensor
    extras: Tensor

    def __post_init__(self) -> None:
        values, extras = self.values, self.extras
        if not isinstance(values, Tensor) or values.dtype not in FORMATS or values.ndim != 1:
            raise ValueError(f"values is {_form(values)}; pass a flat tensor of bfloat16, int8 or uint8")
        dtype, block = FORMATS[values.dtype]
        wanted = (dtype, (-(-len(values) // block),), values.device)
        if not isinstance(extras, Tensor) or (extras.dtype, extras.shape, extras.device) != wanted:
            raise ValueError(
                f"extras is {_form(extras)}, but values is {_form(values)}; "
                f"pass {dtype} of shape {wanted[1]} there"
            )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, part: slice) -> "Encoded":
        (start, stop, stride), block = part.indices(len(self)), FORMATS[self.values.dtype][1]
        if start % block or stride != 1:
            raise ValueError(
                f"{part} would cut blocks; start at a multiple of {block}, and take every element"
            )
        return Encoded(self.values[part], self.extras[start // block : -(-stop // block)])

    @property
    def dtype(self) -> torch.dtype:
        """Of the values, which names the format."""
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device


def _form(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)} on {value.device}"
    return f"a {type(value).__name__}"


@dataclass(frozen=True)
class Place:
    """Where a tensor lies in a larger one. Parts that say so are rounded with the random bits of the whole.

    Attributes:
        key: names the whole, and seeds its random bits. Its lowest 32 bits count.
        start: the position of the tensor's first element.
        offset, gaps: for a box that was cut out of the whole. `start` then counts within the box, whose
            element j lies at `offset + j + sum(j // run * gap for run, gap in gaps)`.

    All but `key` are multiples of 32.
    """

    key: int
    start: int = 0
    offset: int = 0
    gaps: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        counts = (self.start, self.offset, *(count for pair in self.gaps for count in pair))
        if any(count < 0 or count % BLOCK for count in counts) or not all(run for run, _ in self.gaps):
            raise ValueError(f"{self} would cut blocks; give multiples of {BLOCK}, and no run of 0")


class TensorList(Sequence[Tensor]):
    """Contiguous tensors of one dtype and device, prepared so that later calls do no work per tensor.

    The list remembers addresses: make a new one after replacing or resizing a tensor's storage.

    >>> from fzero_kernels import TensorList, sum_squares
    >>> grads = TensorList([torch.ones(3), torch.ones(2, 2)])
    >>> sum_squares(grads).tolist()
    [3.0, 4.0]
    """

    def __init__(self, tensors: Iterable[Tensor | Encoded] | None, *, name: str = "tensors") -> None:
        if tensors is None or isinstance(tensors, Tensor | Encoded):
            raise ValueError(
                f"{name} is {'None' if tensors is None else 'a single tensor'}; pass a list of tensors"
            )
        self._given = self._tensors = tuple(map(as_real, tensors))
        self.extras: TensorList | None = None
        self.exact = False  # see `ShardList`
        self.places: tuple[Place, ...] | None = None
        if self._given and all(isinstance(each, Encoded) for each in self._given):
            self._tensors = tuple(each.values for each in self._given)
            self.extras = _Extras((each.extras for each in self._given), name=f"the extras of {name}")
        first = self._tensors[0] if self._tensors else None
        self.dtype = getattr(first, "dtype", torch.float32)
        self.device = getattr(first, "device", torch.device("cpu"))
        for index, tensor in enumerate(self._tensors):
            if problem := self._problem(tensor):
                raise ValueError(f"{name}[{index}] {problem}")
        self.sizes = tuple([tensor.numel() for tensor in self._tensors])
        self.numel = sum(self.sizes)
        dtypes = (self.dtype,) if self._holds_codes else _FUSED_DTYPES
        self.fusable = all(fusable(tensor, dtypes) for tensor in self._tensors)
        self.addresses = tuple(map(address, self._tensors)) if self.fusable else ()
        self.aligned = not any(start % 16 for start in self.addresses)
        # Each backend keeps what it derives from the addresses here.
        self.tables: dict[str, Any] = {}

    @property
    def _holds_codes(self) -> bool:
        return self.extras is not None

    def _problem(self, tensor: object) -> str | None:
        if isinstance(tensor, Encoded):
            return "is encoded, but others are not; make one call for each format"
        if not isinstance(tensor, Tensor):
            return f"is a {type(tensor).__name__}; pass tensors only"
        if not (tensor.dtype.is_floating_point or self._holds_codes):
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
        return self._given[index]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._given)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy must find its own addresses, or it would write to the original's tensors.
        return TensorList, (self._given,)


class ShardList(TensorList):
    """Parts of larger tensors, which get the bits that the whole ones would.

    `places` count in the first list of a call, and have one `Place` for each tensor. Without them, as in any
    other list, each tensor is a whole whose key is its index.

    If all lists of a call are `exact`, each sum gains a last dimension, over which it is to be summed. Before
    that, the sums of parts that start at multiples of 1,024 add up to that of the whole, to the bit.

    >>> second_half = ShardList([torch.ones(128)[64:]], places=[Place(key=7, start=64)])
    """

    def __init__(
        self, tensors: Iterable[Tensor | Encoded], places: Iterable[Place] | None = None, exact: bool = False
    ) -> None:
        super().__init__(tensors)
        self.places, self.exact = None if places is None else tuple(places), exact
        if self.extras is not None:
            self.extras.exact = exact
        if self.places is not None and len(self.places) != len(self):
            raise ValueError(
                f"there are {len(self)} tensors, but {len(self.places)} places; pass one for each"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardList, (self._given, self.places, self.exact)


class _Extras(TensorList):
    _holds_codes = True


def matched(**lists: Sequence[Tensor | Encoded] | None) -> dict[str, TensorList]:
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
        if other.exact != first.exact:
            raise ValueError(f"only one of {lead} and {name} is exact; make all lists of a call alike")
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


def block_of(tensors: TensorList) -> int:
    """How many elements of a call share one of this list's."""
    return BLOCK if tensors.dtype == torch.int16 else 1


def shape_of_sums(tensors: TensorList, count: int) -> tuple[int, ...]:
    return (len(tensors), count, LIMBS) if tensors.exact else (len(tensors), count)


def stored(tensors: TensorList, index: int) -> Tensor:
    """The tensor itself, or if it is encoded its values."""
    return tensors._tensors[index]


def chunks_of(tensors: TensorList, length: int) -> Chunks:
    """For a call whose tensors are cut into runs of `length` elements, unless it is exact."""
    length = RUN if tensors.exact else length
    return cut(tensors.addresses, tensors.sizes, tensors.dtype.itemsize, length // block_of(tensors))


def place_rows(tensors: TensorList) -> Any:
    """An int64 row for each tensor: its key as an int32, and in blocks its start, its offset and its gaps."""
    if "places" not in tensors.tables:
        places = tensors.places or [Place(index) for index in range(len(tensors))]
        depth, rows = max(len(place.gaps) for place in places), []
        for place in places:
            gaps = (*place.gaps, *[(BLOCK, 0)] * (depth - len(place.gaps)))
            counts = (place.start, place.offset, *(count for pair in gaps for count in pair))
            rows.append([(place.key + (1 << 31)) % (1 << 32) - (1 << 31), *(x // BLOCK for x in counts)])
        tensors.tables["places"] = np.array(rows, np.int64)
    return tensors.tables["places"]


def chunk_places(tensors: TensorList, length: int) -> Any:
    """`place_rows`, with a row for each of `chunks_of`."""
    chunks = cut([0] * len(tensors), tensors.sizes, 1, RUN if tensors.exact else length)
    rows = place_rows(tensors)[chunks.owners]
    rows[:, 1] += chunks.addresses // BLOCK
    return rows
