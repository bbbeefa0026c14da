"""A simulated accelerator, "sim", in pure Python. docs/devices.md says what it models.

It stands in for torch's side, so fzero runs on it unchanged. `install` changes torch for good, so only ranks
of their own call it.
"""

import importlib.util
from contextlib import contextmanager

import torch
from torch.utils import backend_registration

from tests.accelerator.simulator import collectives, guard, memory, operators, streams, triton_driver
from tests.accelerator.simulator.state import record, settings

__all__ = ["HAS_TRITON", "configured", "install", "obstacle", "record"]

HAS_TRITON = importlib.util.find_spec("triton") is not None


class DeviceModule:
    """`torch.sim`, which is to this device what `torch.cuda` is to a GPU."""

    Stream, Event = streams.Stream, streams.Event
    default_generators = (operators.generator,)
    current_stream = staticmethod(streams.current_stream)
    synchronize = staticmethod(streams.synchronize)
    cudart = memory.Cudart

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, device):
        return torch.accelerator.device_index(0)

    def manual_seed_all(self, seed):
        operators.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return operators.generator.get_state()

    def set_rng_state(self, state, device=None):
        operators.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def obstacle():
    """Why the simulator cannot run with this torch, if it cannot."""
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        return f"torch {torch.__version__} cannot define a device in Python"
    return None


def install(*, float64=True, triton=False):
    """Makes "sim" this process's accelerator. Without `triton`, it is one that Triton has no driver for."""
    settings.float64 = float64
    backend_registration._setup_privateuseone_for_python_backend(
        "sim", DeviceModule(), None, guard.make_guard()
    )
    variable = torch.autograd.Variable
    variable._execution_engine = guard.Engine(variable._execution_engine)
    operators.register()
    collectives.register()
    _replace_streams()
    _replace_memory()
    if triton:
        triton_driver.register()


def _replace_streams():
    # For a device that is defined in Python, torch's own streams and events do nothing.
    streams.default_stream()
    torch.Stream, torch.Event = streams.Stream, streams.Event
    torch.accelerator.current_stream = streams.current_stream
    torch.accelerator.set_stream = streams.set_stream
    torch.accelerator.synchronize = streams.synchronize
    torch.Tensor.record_stream = memory.record_stream


def _replace_memory():
    for name in ("empty", "empty_like", "zeros", "zeros_like", "ones", "full", "tensor"):
        setattr(torch, name, memory.pinning(getattr(torch, name), poisons=name.startswith("empty")))
    torch.Tensor.is_pinned = memory.is_pinned
    torch.Tensor.pin_memory = lambda tensor: tensor if tensor.is_pinned() else memory.pin(tensor.clone())
    torch.accelerator.memory_allocated = lambda device=None: memory.allocator.allocated
    torch.accelerator.max_memory_allocated = lambda device=None: memory.allocator.peak
    torch.accelerator.reset_peak_memory_stats = memory.allocator.reset_peak


@contextmanager
def configured(*, early_copies):
    settings.early_copies = early_copies
    try:
        yield
    finally:
        settings.early_copies = False
