"""Launches the Triton kernels: at most three for a call, none of which makes the host wait."""

import atexit
import contextlib
import importlib.util
import shutil
import struct
import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fzero_kernels import exact
from fzero_kernels.encodings import extras_of, in_blocks
from fzero_kernels.formulas import Coefficients, Hyper, Kernel, Scalar
from fzero_kernels.lists import Chunks, TensorList, address, chunk_places, chunks_of, place_rows, widest_dtype

HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON:
    import triton
    import triton.language as tl

    from fzero_kernels import gpu_kernels

    _TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
    _TYPES |= {torch.int8: tl.int8, torch.uint8: tl.uint8, torch.int16: tl.int16}

CHUNK = 1 << 13
_SLOTS = {"params": 0, "grads": 1, "mus": 2, "momenta": 2, "averages": 2, "nus": 3, "max_nus": 4, "copies": 5}
_SLOTS |= {extras_of(name): 6 + slot for name, slot in _SLOTS.items()}


def accepts(device: torch.device) -> bool:
    """Whether this backend can run on the device. Triton's interpreter runs on CPU tensors."""
    if HAS_TRITON and triton.knobs.runtime.interpret:
        return device.type == "cpu"
    if device.type in ("cpu", "meta", "mps"):
        return False
    if (problem := _cannot_launch()) is None:
        return _drives(device)
    warnings.warn(
        "fused GPU kernels need Triton, gcc or clang, and Python's headers; "
        f"using slower torch operations, as {problem}",
        stacklevel=2,
    )
    return False


def _cannot_launch() -> str | None:
    if not HAS_TRITON:
        return "Triton is not installed"
    try:  # Triton compiles a C module to start its driver, as it does for launchers.
        with_usable_cache(gpu_kernels.derive, lambda: triton.runtime.driver.active.get_current_target())
    except Exception as error:
        return f"Triton's driver did not start: {error}"
    return None


def _drives(device: torch.device) -> bool:
    """Whether Triton's driver is the one for this device, and the device has what the kernels use."""
    driver = triton.runtime.driver.active
    if driver.get_active_torch_device().type != device.type:
        return False
    with _current(device):
        target = driver.get_current_target()
    if target.backend == "cuda":
        return bool(target.arch >= 70)
    return widest_dtype(device) == torch.float64


def run(kernel: Kernel, lists: dict[str, TensorList], hyper: Hyper, ratios: Tensor | None) -> Tensor | None:
    """Applies the kernel to each tensor, and returns its sums, if it has any."""
    first = next(iter(lists.values()))
    device, derived, partial, totals = first.device, None, None, None
    with _current(device):
        chunks = _chunks(first)
        tables, types = [chunks.addresses] * 12, [gpu_kernels.ABSENT.value] * 12
        for name, each in lists.items():
            tables[_SLOTS[name]], types[_SLOTS[name]] = _chunks(each).addresses, _TYPES[each.dtype]
        places, width = None, 0
        if "params" in lists and in_blocks({name: each.dtype for name, each in lists.items()}):
            places, width = _places(first), place_rows(first).shape[1]
        if "params" in lists:
            derived = torch.empty(len(Coefficients._fields) + 1, dtype=torch.float32, device=device)
            _launch(gpu_kernels.derive, (1,), derived, *map(_argument, hyper), kernel.unbias, num_warps=1)
        if kernel.sums:
            partial = torch.empty(len(chunks.counts), kernel.sums, dtype=torch.float64, device=device)
            totals = partial.new_empty(len(first), kernel.sums)
        _launch(
            gpu_kernels.sweep,
            (len(chunks.counts),),
            *(tuple(tables), chunks.counts, chunks.owners, places, derived),
            *(None if ratios is None else ratios.detach().float().contiguous(), partial),
            *(
                getattr(gpu_kernels, kernel.formula.__name__),
                kernel.variant,
                kernel.sums,
                tuple(types),
                width,
            ),
        )
        if partial is not None and first.exact:
            return exact.by_owner(partial, chunks.owners, len(first))
        if kernel.sums:
            _launch(
                gpu_kernels.add_chunks, (len(first), kernel.sums), partial, chunks.bounds, totals, kernel.sums
            )
    return totals


def scale_into(dst: Tensor, src: Tensor, weight: Scalar, add: bool) -> None:
    """`formulas.scale_into` on one pair of tensors."""
    if not dst.is_cpu and not isinstance(weight, Tensor) and weight == 1:
        # This runs for each leaf in each backward, and torch launches in a fraction of Triton's time.
        (Tensor.add_ if add else Tensor.copy_)(dst.detach().view(-1), src.detach().view(-1))
    elif (count := dst.numel()) and address(dst) and address(src):
        grid = (-(-count // gpu_kernels.BLOCK.value),)
        with _current(dst.device):
            _launch(gpu_kernels.scale_into, grid, dst.detach(), src.detach(), count, _argument(weight), add)


def _current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


def _argument(value: Scalar) -> Tensor | int:
    """A scalar as `gpu_kernels._scalar` takes it. One on the host is read here, which waits for nothing."""
    if isinstance(value, Tensor) and (not value.is_cpu or triton.knobs.runtime.interpret):
        return value.detach()
    return int(struct.unpack("q", struct.pack("d", float(value)))[0])


def _launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    # Unfused arithmetic gives an element the same bits in the aligned loop and in the masked one.
    with_usable_cache(kernel, lambda: kernel[grid](*args, enable_fp_fusion=False, **options))


def with_usable_cache(kernel: Any, attempt: Callable[[], Any]) -> Any:
    """Tries again with an empty private cache, in case Triton's is read-only or holds a damaged entry.

    Either fault shows before the kernel is launched, so nothing runs twice.
    """
    try:
        return attempt()
    except Exception:
        if triton.knobs.runtime.interpret:
            raise
    shared, private = triton.knobs.cache.dir, tempfile.mkdtemp(prefix="fzero-triton-")
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    triton.knobs.cache.dir = private
    kernel.device_caches.clear()
    try:
        return attempt()
    except Exception:
        triton.knobs.cache.dir = shared
        raise


@dataclass(frozen=True)
class _Upload:
    """Columns of numbers about a list's chunks, on its device."""

    columns: tuple[Tensor, ...]
    host: Tensor  # a graph that captured the copy reads this at every replay
    stream: torch.Stream | None = None
    done: torch.Event | None = None


# Plain lists are prepared anew at every call, so their tables are found again by address.
_RECENT: OrderedDict[tuple[Any, ...], _Upload] = OrderedDict()
_RECENT_LIMIT = 64
# A CUDA graph keeps raw pointers to the tables, and does not say when it is gone.
_IN_GRAPHS: dict[int, _Upload] = {}


def _chunks(tensors: TensorList) -> Chunks:
    return Chunks(*_on_device(tensors, "gpu", lambda: tensors.addresses, lambda: chunks_of(tensors, CHUNK)))


def _places(tensors: TensorList) -> Tensor:
    return _on_device(
        tensors, "gpu places", place_rows(tensors).tobytes, lambda: [chunk_places(tensors, CHUNK).ravel()]
    )[0]


def _on_device(
    tensors: TensorList, name: str, identify: Callable[[], Hashable], columns: Callable[[], Sequence[Any]]
) -> tuple[Tensor, ...]:
    """The list's table `name`, which follows from its sizes, its dtype and what `identify` gives."""
    capturing = tensors.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    upload = tensors.tables.get(name)
    if upload is None:
        key = (identify(), tensors.sizes, tensors.dtype, tensors.device, tensors.exact)
        known = _RECENT.pop(key, None)
        upload = known or _upload(columns(), tensors.device, capturing)
        # A copy made during capture has not run yet, so nothing outside the graph may rely on it.
        if known or not capturing:
            tensors.tables[name] = _RECENT[key] = upload
            if len(_RECENT) > _RECENT_LIMIT:
                _RECENT.popitem(last=False)
    if capturing:
        _IN_GRAPHS[id(upload)] = upload
    elif upload.done is not None and (stream := torch.accelerator.current_stream()) != upload.stream:
        stream.wait_event(upload.done)
        upload.columns[0].record_stream(stream)
    return upload.columns


def _upload(columns: Sequence[Any], device: torch.device, capturing: bool) -> _Upload:
    # Every column starts on 16 bytes, or Triton would compile a kernel for each mix of alignments.
    padded = [np.pad(column, (0, len(column) % 2)) for column in columns]
    host = torch.from_numpy(np.concatenate(padded))
    on_gpu = device.type != "cpu"
    host = host.pin_memory() if on_gpu else host
    parts = host.to(device, non_blocking=True).split([len(column) for column in padded])
    uploaded = tuple(part[: len(column)] for part, column in zip(parts, columns, strict=True))
    if capturing or not on_gpu:
        return _Upload(uploaded, host)
    stream = torch.accelerator.current_stream()
    return _Upload(uploaded, host, stream, stream.record_event())
