"""Lets an exception leave a backward on the simulated device.

While an exception from a hook unwinds autograd's C++ frames, their destructors ask the device guard for its
type. Python code that is called with an exception pending fails, and in a destructor that aborts the process.
So the guard puts the exception aside, and it is raised again where backward was called.
"""

import ctypes

import torch

_pending = []


def make_guard():
    # Every call through `pythonapi` raises the pending exception, if there is one.
    raise_pending, kind = ctypes.pythonapi.PyErr_Occurred, torch._C._autograd.DeviceType.PrivateUse1

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self):
            try:
                raise_pending()
            except BaseException as error:
                _pending.append(error)
            return kind

    return Guard()


class Engine:
    """Autograd's engine, which finds that the exception that it was passing on has gone."""

    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        try:
            return self._engine.run_backward(*args, **kwargs)
        except SystemError:
            if not _pending:
                raise
        raise _pending.pop()
