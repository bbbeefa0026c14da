"""All that fzero asks of an accelerator. It goes through `torch.accelerator`, for every vendor."""

import hashlib
import os
import random
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero_kernels.lists import widest_dtype as widest_dtype  # the kernels need it too, and stand alone

HOST = torch.device("cpu")
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def accelerator() -> str | None:
    """The type of this machine's accelerator, such as "cuda", if it has one that supports ranks."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None or found.type == "mps" else found.type


def device_count() -> int:
    return torch.accelerator.device_count() if accelerator() else 0


def is_accelerator(device: torch.device) -> bool:
    """Whether work on the device is queued in streams, and runs after the call that asked for it."""
    return device.type not in ("cpu", "meta", "mps")


def choose_device(device: torch.device | str | int | None, *, shared: bool = False) -> torch.device:
    """This rank's device, which becomes the current one. With `shared`, ranks may outnumber devices."""
    try:
        chosen = torch.device((accelerator() or "cpu") if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise FzeroError(f"device must be something like 'cpu' or 'cuda:0', not {device!r}") from error
    if not is_accelerator(chosen):
        return torch.empty(0, device=chosen).device
    count, index = device_count() if chosen.type == accelerator() else 0, chosen.index
    if index is None:
        local = os.environ.get("LOCAL_RANK")
        index = torch.accelerator.current_device_index() if local is None and count else int(local or 0)
        # A launcher that shows each rank one device has already chosen.
        masked = any(name in os.environ for name in _MASKS)
        if count and (shared or (count == 1 and masked)):
            index %= count
    if index >= count:
        raise FzeroError(
            f"this rank wants {chosen.type}:{index}, but sees {count} GPUs; start fewer ranks, or use 'cpu'"
        )
    torch.accelerator.set_device_index(index)
    return torch.device(chosen.type, index)


def record_event(device: torch.device, *, timed: bool = False) -> torch.Event:
    """Marks the end of the work that is queued so far on the current stream."""
    return torch.accelerator.current_stream(device).record_event(torch.Event(device, enable_timing=timed))


def is_idle(device: torch.device) -> bool:
    """Whether the current stream has finished its work. Asking never blocks."""
    return not is_accelerator(device) or torch.accelerator.current_stream(device).query()


def allocated_bytes(device: torch.device, *, peak: bool = False) -> int:
    """What the tensors on an accelerator take now, or took at most."""
    return (torch.accelerator.max_memory_allocated if peak else torch.accelerator.memory_allocated)(device)


def compiles_attention(device: torch.device) -> bool:
    """Whether FlexAttention has fused kernels for the device, with a backward."""
    return device.type in ("cuda", "xpu")


def can_capture_graphs() -> bool:
    """Whether this machine has CUDA graphs, as ROCm does too."""
    return accelerator() == "cuda"


@cache
def _copy_stream(device: torch.device, inbound: bool) -> torch.Stream:
    """A stream for each direction, as the bus carries both at once."""
    return torch.Stream(device)


@contextmanager
def _on_stream(stream: torch.Stream) -> Iterator[None]:
    """`with stream` keeps the previous stream in the stream object, so threads cannot share one that way."""
    with torch.accelerator.device_index(stream.device.index):
        previous = torch.accelerator.current_stream()
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous)


def copy_aside(dst: Tensor, src: Tensor, *after: torch.Event) -> torch.Event:
    """Starts a copy between host and device, beside the compute stream. Both tensors must outlive it.

    The event may be the vendor's own kind, so use its methods, and do not pass it to a `torch.Stream`.
    """
    device = src.device if dst.is_cpu else dst.device
    # A wait for a blocking event leaves the core to others. `torch.Event` ignores that option.
    copied: Any = torch.cuda.Event(blocking=True) if device.type == "cuda" else torch.Event(device)
    # Inference mode is per thread, and only in it can every tensor be written to.
    with _on_stream(_copy_stream(device, src.is_cpu)), torch.inference_mode():
        for event in after:
            event.wait()
        dst.copy_(src, non_blocking=True)
        copied.record()
    return copied


@cache
def copy_threads(device: torch.device) -> ThreadPoolExecutor:
    """Threads that pass data between a disk and the device, while the caller goes on queueing kernels."""
    # A thread that has not chosen its device would open a context on device 0.
    return ThreadPoolExecutor(4, "fzero-copy", torch.accelerator.set_device_index, (device.index,))


def pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device=HOST, pin_memory=True)


def upload(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to(device, dtype)`, without a wait for the device. The caller may refill `tensor` at once."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad
    if plain and tensor.is_cpu and is_accelerator(device):
        snapshot = torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)
        return snapshot.to(device, non_blocking=True)
    return tensor.to(device, dtype)


def pin(tensor: Tensor, owner: object, pages: object) -> None:
    """Page-locks host memory until `owner` is collected, and keeps its mapping `pages` alive until then.

    torch's own pinned allocator rounds sizes up to a power of two, and keeps what is freed. Only the CUDA
    and ROCm runtimes can lock memory in place; elsewhere it stays pageable, and copies are slower.
    """
    if not hasattr(module := torch.get_device_module(), "cudart"):
        return
    runtime, address = module.cudart(), tensor.data_ptr()
    if code := int(runtime.cudaHostRegister(address, tensor.nbytes, 1)):  # 1: valid on every device
        raise FzeroError(f"cannot pin {tensor.nbytes:,} bytes of host memory (error {code}); turn pin off")
    weakref.finalize(owner, lambda _: runtime.cudaHostUnregister(address), pages).atexit = False


def _generators(device: torch.device) -> list[torch.Generator]:
    if not is_accelerator(device):
        return [torch.default_generator]
    return [torch.default_generator, torch.get_device_module(device).default_generators[device.index]]


def generator_states(device: torch.device) -> list[Tensor]:
    return [generator.get_state() for generator in _generators(device)]


def set_generator_states(device: torch.device, states: list[Tensor]) -> None:
    for generator, state in zip(_generators(device), states, strict=True):
        generator.set_state(state)


@contextmanager
def seeded_torch(device: torch.device, key: tuple[Hashable, ...]) -> Iterator[int]:
    """Makes torch's draws depend on `key` alone, and afterwards puts the caller's generators back."""
    seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1
    states = generator_states(device)
    try:
        for generator in _generators(device):
            generator.manual_seed(seed)
        yield seed
    finally:
        set_generator_states(device, states)


@contextmanager
def seeded(device: torch.device, key: tuple[Hashable, ...]) -> Iterator[None]:
    """Also covers Python's and NumPy's global generators. That is too slow to do for each leaf of a step."""
    python_state = random.getstate()
    numpy_state: Any = np.random.get_state(legacy=False)
    if "key" in (words := numpy_state["state"]):
        words["key"] = words["key"].tolist()  # NumPy reads it word by word, and a list much faster
    with seeded_torch(device, key) as seed:
        try:
            random.seed(seed)
            # Both are Mersenne Twisters, so without a third word NumPy would repeat Python's numbers.
            np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
