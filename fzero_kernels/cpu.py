"""Runs compiled kernels over CPU tensors, on at most `torch.get_num_threads()` threads."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fzero_kernels import cpu_compiler, formulas
from fzero_kernels.formulas import Coefficients, Hyper, Kernel, Scalar
from fzero_kernels.lists import Chunks, TensorList, address, cut

# Fixed, so that the order of a sum does not depend on the number of threads.
CHUNK = 1 << 16
# Waking a thread costs about as much as updating this many elements.
_PER_THREAD = 1 << 17
# From this many elements, building tables costs little and the cache no longer helps.
_LARGE = 1 << 20
_COEFFICIENTS = struct.Struct(f"{len(Coefficients._fields)}d")
_SCALE_ONLY = struct.Struct(f"d{_COEFFICIENTS.size - 8}x")


def accepts(device: torch.device) -> bool:
    """Whether this backend can run on the device."""
    return device.type == "cpu" and cpu_compiler.available()


def run(kernel: Kernel, lists: dict[str, TensorList], hyper: Hyper, ratios: Tensor | None) -> Tensor | None:
    """Applies the kernel to each tensor, and returns its sums, if it has any."""
    first = next(iter(lists.values()))
    chunks, _, counts, owners = _tables(first)
    partial = np.zeros((len(chunks.counts), kernel.sums))
    if not hyper.skip:
        operands = tuple([(name, each.dtype) for name, each in lists.items()])
        compiled = cpu_compiler.build(kernel, operands, _streamed(kernel, lists))
        k = _COEFFICIENTS.pack(*formulas.coefficients(map(_number, hyper), kernel.unbias))
        per_tensor = np.ones(len(first)) if ratios is None else ratios.detach().double().contiguous().numpy()
        _together(
            min(torch.get_num_threads(), first.numel // _PER_THREAD),
            compiled.sweep,
            *(
                ctypes.byref(ctypes.c_int64(0)),
                len(partial),
                counts,
                owners,
                k,
                per_tensor.ctypes,
                partial.ctypes,
            ),
            *[_tables(each)[1] for each in lists.values()],
        )
    if not kernel.sums:
        return None
    totals = [np.bincount(chunks.owners, column, len(first)) for column in partial.T]
    return torch.from_numpy(np.stack(totals, 1))


def scale_into(dst: Tensor, src: Tensor, weight: Scalar, add: bool) -> None:
    """`formulas.scale_into` on one pair of tensors. A small one needs no tables."""
    count = dst.numel()
    if count >= _LARGE:
        lists = {"dst": TensorList([dst]), "src": TensorList([src])}
        run(Kernel(formulas.scale_into, add), lists, Hyper(scale=weight), None)
    else:
        k = _SCALE_ONLY.pack(_number(weight))
        _scale_chunk(dst.dtype, src.dtype, add)(count, k, k, None, address(dst), address(src))


@functools.cache
def _scale_chunk(dst: torch.dtype, src: torch.dtype, add: bool) -> Callable[..., None]:
    return cpu_compiler.build(Kernel(formulas.scale_into, add), (("dst", dst), ("src", src)), None).chunk


def _streamed(kernel: Kernel, lists: dict[str, TensorList]) -> str | None:
    """The large list that the kernel only writes, if any. An ordinary store would first read each line."""
    name = "dst" if "dst" in lists and not kernel.variant else "copies"
    return name if name in lists and lists[name].numel >= _LARGE and lists[name].aligned else None


def _number(value: Scalar) -> float:
    return value.item() if isinstance(value, Tensor) else float(value)


def _tables(tensors: TensorList) -> tuple[Chunks, int, int, int]:
    """The list's chunks, and pointers to their addresses, counts and owners."""
    if "cpu" not in tensors.tables:
        chunks = cut(tensors.addresses, tensors.sizes, tensors.dtype.itemsize, CHUNK)
        tensors.tables["cpu"] = (chunks, *(column.ctypes.data for column in chunks[:3]))
    return tensors.tables["cpu"]


def _together(threads: int, work: Callable[..., None], *args: Any) -> None:
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool(os.getpid()).submit(work, *args))
        work(*args)
    finally:
        # The helpers write through raw pointers, so none may outlive the call.
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork. Idle threads sleep."""
    return ThreadPoolExecutor(os.cpu_count(), "fzero-kernels")
