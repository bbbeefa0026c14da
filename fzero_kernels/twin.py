"""The formulas in plain torch, a tensor at a time: the path for float64 and for other devices."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fzero_kernels import formulas
from fzero_kernels.encodings import BLOCK, Elements
from fzero_kernels.exact import RUN, by_owner
from fzero_kernels.formulas import Coefficients, Hyper, Kernel, Scalar
from fzero_kernels.lists import TensorList, block_of, place_rows, stored, widest_dtype


@dataclass
class _Tensors(Elements):
    """`Elements` for whole tensors."""

    lists: dict[str, TensorList]
    dtypes: Mapping[str, torch.dtype]
    index: int
    dtype: torch.dtype
    step: Tensor
    skip: Tensor
    ratios: Tensor | None
    sums: list[Tensor]

    sqrt = staticmethod(torch.sqrt)
    sign = staticmethod(torch.sign)
    maximum = staticmethod(torch.maximum)
    minimum = staticmethod(torch.minimum)
    high = staticmethod(lambda bits: (bits >> 16).short())
    low = staticmethod(Tensor.short)
    bits = staticmethod(lambda value: value.float().view(torch.int32))
    floats = staticmethod(lambda bits: bits.view(torch.float32))
    excess = staticmethod(lambda a, b: (a - b).clamp(min=0))
    if_zero = staticmethod(lambda test, then, otherwise: torch.where(test == 0, then, otherwise))

    @property
    def _first(self) -> TensorList:
        return next(iter(self.lists.values()))

    def load(self, name: str) -> Tensor:
        return super().load(name).to(self.dtype)

    def read(self, name: str) -> Tensor:
        return stored(self.lists[name], self.index).view(-1)

    def write(self, name: str, value: Tensor) -> Tensor:
        return self._set(self.read(name), value).to(self.dtype)

    def read_bits(self, name: str) -> Tensor:
        return (
            self._spread(self._integers(name))
            if block_of(self.lists[name]) > 1
            else self._integers(name).short()
        )

    def write_bits(self, name: str, value: Tensor) -> None:
        self._set(self._integers(name), value[:: block_of(self.lists[name])])

    def join(self, high: Tensor, low: Tensor | int) -> Tensor:
        bits = high.int() << 16
        return self.floats(bits | low.int() & 0xFFFF if isinstance(low, Tensor) else bits | low)

    def place(self) -> tuple[int, Tensor, int, list[tuple[int, int]]]:
        key, start, offset, *gaps = place_rows(self._first)[self.index].tolist()
        blocks = (self._positions() // BLOCK + start).int()
        return key, blocks, offset, list(zip(gaps[::2], gaps[1::2], strict=True))

    def lane(self) -> Tensor:
        return (self._positions() % BLOCK).int()

    def block_max(self, value: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(value, (0, -len(value) % BLOCK))
        return self._spread(padded.view(-1, BLOCK).amax(1))

    def quiet(self, value: Tensor) -> Tensor:
        return value.masked_fill(value.isnan(), torch.nan)

    def ratio(self) -> Tensor | float:
        return 1.0 if self.ratios is None else self.ratios[self.index].to(self.dtype)

    def sum_squares(self, *values: Tensor) -> None:
        add = _exact_sum if self._first.exact else _tree_sum
        self.sums.extend(add(value.to(widest_dtype(value.device)).square()) for value in values)

    def _integers(self, name: str) -> Tensor:
        flat = self.read(name)
        return flat.view(torch.int16) if flat.is_floating_point() else flat

    def _set(self, target: Tensor, value: Tensor) -> Tensor:
        return target.copy_(torch.where(self.skip, target, value.to(target.dtype)))

    def _positions(self) -> Tensor:
        return torch.arange(self._first.sizes[self.index], device=self._first.device)

    def _spread(self, by_block: Tensor) -> Tensor:
        return by_block[:, None].expand(-1, BLOCK).reshape(-1)[: self._first.sizes[self.index]]


def _tree_sum(values: Tensor, width: int = 4096) -> Tensor:
    # torch splits one long sum among its threads, which changes the bits; it does not split short rows.
    while len(values) > width:
        values = torch.nn.functional.pad(values, (0, -len(values) % width)).view(-1, width).sum(1)
    return values.sum()


def _exact_sum(values: Tensor) -> Tensor:
    rows = torch.nn.functional.pad(values, (0, -len(values) % RUN)).view(-1, RUN)
    while rows.shape[1] > 1:  # in halves, as the order of torch's own sum may depend on the number of rows
        rows = torch.add(*rows.chunk(2, dim=1))
    return by_owner(rows, rows.new_zeros(len(rows)), 1)[0, 0]


def _on(device: torch.device, value: Scalar, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor) and (value.device == device or not value.is_cpu):
        return value.to(dtype)
    # A fill, unlike a copy from the host, never waits for the device.
    return torch.full((), float(value), dtype=dtype, device=device)


def accepts(device: torch.device) -> bool:
    """Whether this backend can run on the device."""
    return True


@torch.no_grad()
def run(kernel: Kernel, lists: dict[str, TensorList], hyper: Hyper, ratios: Tensor | None) -> Tensor | None:
    """Applies the kernel to each tensor, and returns its sums, if it has any."""
    first = next(iter(lists.values()))
    dtypes = {name: each.dtype for name, each in lists.items()}
    dtype = torch.float64 if torch.float64 in dtypes.values() else torch.float32
    widest = widest_dtype(first.device)
    exact = formulas.coefficients([_on(first.device, value, widest) for value in hyper], kernel.unbias)
    k = Coefficients(*(_on(first.device, value, dtype) for value in exact))
    skip = _on(first.device, hyper.skip, torch.bool)
    sums: list[Tensor] = []
    step = k.step.int()
    for index in range(len(first)):
        kernel.formula(_Tensors(lists, dtypes, index, dtype, step, skip, ratios, sums), k, kernel.variant)
    return torch.stack(sums).unflatten(0, (-1, kernel.sums)).masked_fill(skip, 0) if kernel.sums else None


def scale_into(dst: Tensor, src: Tensor, weight: Scalar, add: bool) -> None:
    """`formulas.scale_into` on one pair of tensors."""
    lists = {"dst": TensorList([dst], name="dst"), "src": TensorList([src], name="src")}
    run(Kernel(formulas.scale_into, add), lists, Hyper(scale=weight), None)
