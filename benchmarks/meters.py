"""Time, memory and traffic, measured from outside, so that every library is measured in the same way."""

import ctypes
import gc
import platform
import re
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode


def hardware(device_type):
    if device_type == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def timed(device, function, *args):
    """The result and the seconds that it took. The ranks start together, on idle devices."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    if dist.is_initialized():
        dist.all_reduce(torch.zeros(1))
    start = time.perf_counter()
    result = function(*args)
    wait()
    return result, time.perf_counter() - start


def spread(seconds):
    """The least, the median and the greatest, in milliseconds."""
    return [1e3 * value for value in (min(seconds), statistics.median(seconds), max(seconds))]


def ratio(numerators, denominators):
    """The median of the ratios of the rounds, in which a machine's drift cancels."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def _proc(file, field):
    return int(re.search(rf"^{field}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[1])


def written_bytes():
    """All that this process has written, gloo's sockets included. None where Linux does not count it."""
    return _proc("io", "wchar") if Path("/proc/self/io").exists() else None


def return_freed_memory():
    """Does what MALLOC_MMAP_THRESHOLD_=131072 does: freed tensors leave the RSS. It slows a step down."""
    m_mmap_threshold = -3
    ctypes.CDLL(None).mallopt(m_mmap_threshold, 131072)


def reset_peak(device):
    """Frees what is dead, restarts the high-water mark, and returns the bytes in use."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * _proc("status", "VmRSS") - _counted_twice()


def _counted_twice():
    """What the resident size holds beyond this process's proportional share (PSS) of shared memory.

    Linux keeps no peak of the PSS, but shared memory stays mapped from one step to the next.
    """
    meet = (lambda: dist.all_reduce(torch.zeros(1))) if dist.is_initialized() else lambda: None
    meet()  # a share depends on what the other ranks have mapped
    excess = _proc("status", "RssShmem") - _proc("smaps_rollup", "Pss_Shmem")
    meet()
    return 1024 * excess


def peak(device):
    """The most bytes in use since `reset_peak`: PSS on a CPU, allocated on a GPU.

    All ranks call it, while they still hold what they have trained.
    """
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * _proc("status", "VmHWM") - _counted_twice()


def _nbytes(tensors):
    return tensors.nbytes if isinstance(tensors, torch.Tensor) else sum(map(_nbytes, tensors))


class Traffic(TorchDispatchMode):
    """Counts the collectives issued under it, and the bytes that a ring would send from this rank."""

    # The start of an operator's name, the argument that holds the whole tensor, and its trips round the ring.
    RING = (
        ("allreduce", 0, 2),
        ("allgather", 0, 1),
        ("reduce_scatter", 1, 1),
        ("alltoall", 1, 1),
        ("broadcast", 0, 1),
        ("reduce", 0, 1),
    )

    def __init__(self):
        super().__init__()
        self.collectives, self.sent_bytes = 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # the subclass runs first, so that its collectives are seen too
        if func.namespace == "c10d":
            self._count(func.__name__.lstrip("_"), args)
        return func(*args, **kwargs or {})

    def _count(self, name, args):
        ranks = dist.get_world_size()
        if name.startswith("send"):
            sent = _nbytes(args[0])
        elif found := next((row for row in self.RING if name.startswith(row[0])), None):
            _, position, trips = found
            sent = trips * _nbytes(args[position]) * (ranks - 1) // ranks
        else:
            return
        self.collectives += 1
        self.sent_bytes += sent
