"""Device memory as CUDA's caching allocator hands it out, and pinned host memory.

Fresh and freed memory is filled with ones, which read as NaN in every float type and as -1 in integers.
"""

import ctypes
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass, field

import torch

from tests.accelerator.simulator import streams
from tests.accelerator.simulator.state import settings

HOST = torch.device("cpu")
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_POISON = 255
_GRAIN = 512  # CUDA's allocator rounds sizes up to this
_empty = torch.empty  # as it is before the simulator teaches it to pin
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset


@dataclass(eq=False)
class Block:
    """Host memory that plays device memory. Only work on its own stream may rely on its being free."""

    host: torch.UntypedStorage
    stream: streams.Stream
    users: set = field(default_factory=set)  # the other streams, from `record_stream`
    last_uses: list = field(default_factory=list)  # an event on each of them, once the block is freed


class Allocator:
    def __init__(self):
        self.allocated = self.peak = 0
        self._free = defaultdict(deque)  # by stream and size
        self._held = deque()  # freed, but still in use on another stream

    def allocate(self, nbytes):
        """A storage on the device. Its block is free again as soon as the host drops it."""
        self._release_held()
        stream, size = streams.current_stream(), -(-max(nbytes, 1) // _GRAIN) * _GRAIN
        try:
            block = self._free[stream, size].pop()
        except IndexError:
            block = Block(torch.UntypedStorage(size, device=HOST), stream)
            _poison(block.host)
        storage = torch._C._construct_storage_from_data_pointer(block.host.data_ptr(), stream.device, nbytes)
        storage.block = block
        weakref.finalize(storage, self._drop, block).atexit = False
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        return storage

    def reset_peak(self, device=None):
        self.peak = self.allocated

    def _drop(self, block):
        self.allocated -= block.host.nbytes()
        block.last_uses = [stream.record_event() for stream in block.users - {block.stream}]
        block.users.clear()
        if block.last_uses:
            self._held.append(block)
        else:
            self._release(block)

    def _release_held(self):
        for _ in range(len(self._held)):
            try:
                block = self._held.popleft()
            except IndexError:  # another thread took it
                return
            if all(event.done for event in block.last_uses):
                self._release(block)
            else:
                self._held.append(block)

    def _release(self, block):
        # The block's next owner could write to it at this point of the stream, so the poison does.
        block.stream.launch(lambda: _poison(block.host))
        self._free[block.stream, block.host.nbytes()].append(block)


allocator = Allocator()


def _poison(storage):
    ctypes.memset(storage.data_ptr(), _POISON, storage.nbytes())


def on_device(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def span(shape, strides):
    """The elements of storage that such a tensor needs."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def point_at(tensor, storage, offset, shape, strides):
    return _set_storage.redispatch(CPU_KEY, tensor, storage, offset, shape, strides)


def new_tensor(shape, strides, dtype):
    if dtype == torch.float64 and not settings.float64:
        raise TypeError("the simulated device has no float64")
    storage = allocator.allocate(span(shape, strides) * dtype.itemsize)
    return point_at(torch._C._acc.create_empty_tensor((0,), dtype), storage, 0, shape, strides)


def host_view(tensor):
    """The same memory as a CPU tensor, for queued work. Like a kernel's pointer, it reserves nothing."""
    storage = tensor.untyped_storage()
    if not tensor.is_cpu:
        storage = storage.block.host
    view = _empty(0, dtype=tensor.dtype, device=HOST)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def record_stream(tensor, stream):
    tensor.untyped_storage().block.users.add(stream)


_pinned = set()  # the addresses at which pinned storages start


def is_pinned(tensor, device=None):
    return tensor.is_cpu and tensor.untyped_storage().data_ptr() in _pinned


def pin(tensor):
    """Marks a new tensor as coming from torch's pinned allocator."""
    if not tensor.is_cpu:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    storage = tensor.untyped_storage()
    _pinned.add(storage.data_ptr())
    weakref.finalize(storage, _pinned.discard, storage.data_ptr()).atexit = False
    return tensor


def pinning(factory, *, poisons):
    """`factory` with a `pin_memory` that works: a device in Python cannot give torch a pinned allocator."""

    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        if pin_memory and poisons:
            _poison(tensor.untyped_storage())
        return pin(tensor) if pin_memory else tensor

    return make


class Cudart:
    """The calls of the runtime that lock memory in place."""

    def cudaHostRegister(self, address, nbytes, flags):
        _pinned.add(address)
        return 0

    def cudaHostUnregister(self, address):
        _pinned.remove(address)
        return 0
