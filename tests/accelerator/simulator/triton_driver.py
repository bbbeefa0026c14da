"""A Triton driver for the simulated device: a launch queues a run of Triton's interpreter."""

import importlib
import os
import threading
from types import SimpleNamespace

import numpy as np
import torch

from tests.accelerator.simulator import memory, streams
from tests.accelerator.simulator.state import record

_interpreting = threading.Lock()  # the interpreter keeps its state in globals


class Driver:
    def get_active_torch_device(self):
        return torch.device("sim", 0)

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("sim", 0, 32)


def register():
    # Triton chooses the interpreter where a kernel is defined. Afterwards the switch is off again, so that
    # the code that launches kernels takes the path that it takes on a GPU.
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("fzero_kernels.gpu_kernels")
    import triton
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction

    triton.runtime.jit.mangle_type(1)  # its first call imports more kernels
    del os.environ["TRITON_INTERPRET"]
    triton.runtime.driver.set_active(Driver())
    interpret = InterpretedFunction.run
    patch_language_once(interpreter)

    def launch(kernel, *args, **options):
        pointers = _pointers(args)

        def work():
            with _interpreting, np.errstate(all="ignore"):
                interpret(kernel, *pointers, **options)
            record.kernels[kernel.__name__] += 1

        streams.current_stream().launch(work)

    InterpretedFunction.run = launch
    InterpretedFunction.device_caches = {}


def patch_language_once(interpreter):
    """The interpreter patches Triton's language anew for each call of a function, which is slow."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patch(function)
            patched.add(function.__module__)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once


def _pointers(value):
    if isinstance(value, tuple):
        return tuple(map(_pointers, value))
    if isinstance(value, torch.Tensor):
        if not memory.on_device(value):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        return memory.host_view(value)
    return value
