"""Runs compiled kernels over CPU tensors, on torch's own threads."""

import ctypes
import functools
from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fzero_kernels import cpu_compiler, exact, formulas
from fzero_kernels.encodings import in_blocks
from fzero_kernels.formulas import Coefficients, Hyper, Kernel, Scalar
from fzero_kernels.lists import Chunks, TensorList, address, chunk_places, chunks_of

# Fixed, so that the order of a sum does not depend on the number of threads.
CHUNK = 1 << 16
# From this many elements, an output is written around the cache: an ordinary store first reads its line.
_LARGE = 1 << 20
_ZEROS = array("d", [0.0] * len(Coefficients._fields))
_NO_PLACES = np.empty((0, 0), np.int64)


def accepts(device: torch.device) -> bool:
    """Whether this backend can run on the device."""
    return device.type == "cpu" and cpu_compiler.available()


def run(kernel: Kernel, lists: dict[str, TensorList], hyper: Hyper, ratios: Tensor | None) -> Tensor | None:
    """Applies the kernel to each tensor, and returns its sums, if it has any."""
    first = next(iter(lists.values()))
    chunks, _, counts, owners = _tables(first)
    partial = np.zeros((len(chunks.counts), kernel.sums))
    if not hyper.skip:
        streamed = "copies" in lists and first.numel >= _LARGE and lists["copies"].aligned
        operands = tuple([(name, each.dtype) for name, each in lists.items()])
        places = _places(first) if in_blocks(dict(operands)) else _NO_PLACES
        compiled = cpu_compiler.build(kernel, operands, "copies" if streamed else None, places.shape[1])
        k = array("d", formulas.coefficients(map(_number, hyper), kernel.unbias))
        per_tensor = np.empty(len(first)) if ratios is None else ratios.detach().double().contiguous().numpy()
        tables = [_tables(each)[1] for each in lists.values()]
        pointers = [_start(k), per_tensor.ctypes.data, partial.ctypes.data, places.ctypes.data]
        _sweep(compiled, first.numel, len(partial), [*pointers, counts, owners, *tables])
    if not kernel.sums:
        return None
    if first.exact:
        return exact.by_owner(torch.from_numpy(partial), torch.from_numpy(chunks.owners), len(first))
    totals = [np.bincount(chunks.owners, column, len(first)) for column in partial.T]
    return torch.from_numpy(np.stack(totals, 1))


def scale_into(dst: Tensor, src: Tensor, weight: Scalar, add: bool) -> None:
    """`formulas.scale_into` on one pair of tensors, without the cost of preparing lists."""
    count, target, source = dst.numel(), address(dst), address(src)
    compiled = _scale_kernel(dst.dtype, src.dtype, add, count >= _LARGE and not add and target % 16 == 0)
    k = array("d", _ZEROS)
    k[0] = _number(weight)
    at = _start(k)
    if count < 2 * CHUNK:
        compiled.chunk(count, at, at, None, None, target, source)
        return
    whole, rest = divmod(count, CHUNK)
    tables = [array("q", [CHUNK] * whole + [rest]), array("q", [0] * (whole + 1))]
    for start, stride in ((target, CHUNK * dst.itemsize), (source, CHUNK * src.itemsize)):
        tables.append(array("q", range(start, start + (whole + 1) * stride, stride)))
    _sweep(compiled, count, whole + 1, [at, at, 0, 0, *map(_start, tables)])


@functools.cache
def _scale_kernel(dst: torch.dtype, src: torch.dtype, add: bool, streamed: bool) -> cpu_compiler.Compiled:
    operands = (("dst", dst), ("src", src))
    return cpu_compiler.build(Kernel(formulas.scale_into, add), operands, "dst" if streamed else None, 0)


def _sweep(compiled: cpu_compiler.Compiled, numel: int, chunks: int, pointers: list[int]) -> None:
    job = array("q", [0, chunks, *pointers])
    if numel >= 2 * CHUNK and (threads := torch.get_num_threads()) > 1 and (parallel := _openmp()):
        parallel(compiled.sweep, _start(job), threads, 0)
    else:
        compiled.sweep(_start(job))


def _number(value: Scalar) -> float:
    return value.item() if isinstance(value, Tensor) else float(value)


def _tables(tensors: TensorList) -> tuple[Chunks, int, int, int]:
    """The list's chunks, and pointers to their addresses, counts and owners."""
    if "cpu" not in tensors.tables:
        chunks = chunks_of(tensors, CHUNK)
        tensors.tables["cpu"] = (chunks, *(column.ctypes.data for column in chunks[:3]))
    return tensors.tables["cpu"]


def _places(tensors: TensorList) -> Any:
    if "cpu places" not in tensors.tables:
        tensors.tables["cpu places"] = chunk_places(tensors, CHUNK)
    return tensors.tables["cpu places"]


def _start(values: array) -> int:
    return values.buffer_info()[0]


@functools.cache
def _openmp() -> Any:
    """The call that runs a function on a team of threads, from the OpenMP runtime that torch links to.

    torch's threads spin for milliseconds after each operation, so a second pool would fight them for cores.
    """
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel
