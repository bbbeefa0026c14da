"""The formulas in plain torch, a tensor at a time: the path for float64 and for other devices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fzero_kernels import formulas
from fzero_kernels.formulas import Coefficients, Hyper, Kernel, Scalar
from fzero_kernels.lists import DROPPED_BITS, TensorList, widest_dtype


@dataclass(frozen=True)
class _Tensors:
    """`formulas.Elements` for whole tensors."""

    lists: dict[str, TensorList]
    index: int
    dtype: torch.dtype
    skip: Tensor
    ratios: Tensor | None
    sums: list[Tensor]

    sqrt = staticmethod(torch.sqrt)
    sign = staticmethod(torch.sign)
    maximum = staticmethod(torch.maximum)

    def has(self, name: str) -> bool:
        return name in self.lists

    def load(self, name: str) -> Tensor:
        return self.lists[name][self.index].view(-1).to(self.dtype)

    def store(self, name: str, value: Tensor) -> Tensor:
        target = self.lists[name][self.index].view(-1)
        return target.copy_(torch.where(self.skip, target, value.to(target.dtype))).to(self.dtype)

    def dither(self, name: str, value: Tensor, offset: Tensor) -> Tensor:
        if not (dropped := DROPPED_BITS.get(self.lists[name].dtype)):
            return value
        bits = value.float().view(torch.int32) + (offset.int() >> (16 - dropped))
        return torch.where(value.isnan(), value, (bits & -(1 << dropped)).view(torch.float32))

    def ratio(self) -> Tensor | float:
        return 1.0 if self.ratios is None else self.ratios[self.index].to(self.dtype)

    def sum_squares(self, *values: Tensor) -> None:
        self.sums.extend(_tree_sum(value.to(widest_dtype(value.device)).square()) for value in values)

    def if_zero(self, test: Tensor, then: Scalar, otherwise: Tensor) -> Tensor:
        return torch.where(test == 0, then, otherwise)


def _tree_sum(values: Tensor, width: int = 4096) -> Tensor:
    # torch splits one long sum among its threads, which changes the bits; it does not split short rows.
    while len(values) > width:
        values = torch.nn.functional.pad(values, (0, -len(values) % width)).view(-1, width).sum(1)
    return values.sum()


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
    dtype = torch.float64 if any(each.dtype == torch.float64 for each in lists.values()) else torch.float32
    widest = widest_dtype(first.device)
    exact = formulas.coefficients([_on(first.device, value, widest) for value in hyper], kernel.unbias)
    k = Coefficients(*(_on(first.device, value, dtype) for value in exact))
    skip = _on(first.device, hyper.skip, torch.bool)
    sums: list[Tensor] = []
    for index in range(len(first)):
        kernel.formula(_Tensors(lists, index, dtype, skip, ratios, sums), k, kernel.variant)
    return torch.stack(sums).view(-1, kernel.sums).masked_fill(skip, 0) if kernel.sums else None


def scale_into(dst: Tensor, src: Tensor, weight: Scalar, add: bool) -> None:
    """`formulas.scale_into` on one pair of tensors."""
    lists = {"dst": TensorList([dst], name="dst"), "src": TensorList([src], name="src")}
    run(Kernel(formulas.scale_into, add), lists, Hyper(scale=weight), None)
