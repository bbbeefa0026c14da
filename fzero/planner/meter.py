"""Weighs the tensors of a run in which the meta device plays the real one."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fzero._torch import TorchDispatchMode, untraced
from fzero.planner.results import recall
from fzero.storage.device import HOST

aten = torch.ops.aten
META = torch.device("meta")
_UNWRITTEN = {aten.empty.memory_format, aten.empty_like.default, aten.empty_strided.default}
# These leave a meta tensor as it is, and torch's checks of their arguments would take most of the time.
_WRITES = {aten.copy_.default, aten.zero_.default, aten.add_.Tensor}


class Meter(TorchDispatchMode):
    """Counts a storage from its first read or write until it is freed. Any other only carries a shape.

    `peaks` has the most bytes on the "device", on the "host", and on "both" together. `watch` gets each
    operation that does work, with its arguments and its result. `computed` is the bytes on the device that
    are alive and that an operation has returned, which leaves out gathered weights.
    """

    def __init__(self, watch: Callable[..., None] | None = None) -> None:
        super().__init__()
        self._watch = watch
        self.peaks: Counter[str] = Counter()
        self._live: Counter[str] = Counter()
        self._known: dict[int, Any] = {}
        self._computed: Counter[str] = Counter()

    @property
    def computed(self) -> int:
        return self._computed["device"]

    def touch(self, *values: Any, computed: bool = False) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self.touch(*value, computed=computed)
            elif isinstance(value, Tensor) and value.layout == torch.strided:
                storage = value.untyped_storage()
                if id(storage) not in self._known:
                    self._count(storage, "device" if value.is_meta else "host", storage.nbytes(), computed)

    def ignore(self, tensor: Tensor) -> None:
        self._count(tensor.untyped_storage(), "host", 0)

    def _count(self, storage: Any, where: str, nbytes: int, computed: bool = False) -> None:
        key, known, live = id(storage), self._known, self._live
        tallies = [live, self._computed] if computed else [live]

        def free(_: Any) -> None:
            del known[key]
            for tally in tallies:
                tally[where] -= nbytes

        known[key] = weakref.ref(storage, free)
        for tally in tallies:
            tally[where] += nbytes
        self.peaks[where] = max(self.peaks[where], live[where])
        self.peaks["both"] = max(self.peaks["both"], live.total())

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # keeping torch.compile out would cost the import of it

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled blocks would run as plain code, whose backward has another order

    @untraced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a lazy tensor runs first, and its own operations come back here
        kwargs = kwargs or {}
        if func.is_view or func in _UNWRITTEN:
            return func(*args, **kwargs)
        result = recall(_run, func, args, kwargs)
        self.touch(args)
        self.touch(result, computed=True)
        if self._watch:
            self._watch(func, args, kwargs, result)
        return result


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Like `func`, but makes up the values that would be read from the device."""
    if func in _WRITES and any(isinstance(arg, Tensor) and arg.is_meta for arg in args):
        return args[0]
    if func is aten._local_scalar_dense.default and args[0].is_meta:
        # No skip, the first step, and a rate that every kernel takes.
        return False if args[0].dtype == torch.bool else 0.5 if args[0].is_floating_point() else 1
    if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == HOST:
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=HOST)
    if func.__name__ == "_grouped_mm.default" and args[0].is_meta:  # its meta kernel takes nothing but bf16
        operands = [torch.empty_like(x, dtype=torch.bfloat16) for x in args[:2]]
        return func(*operands, *args[2:], **kwargs).to(args[0].dtype)
    return func(*args, **kwargs)
