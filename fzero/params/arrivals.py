"""Lets a forward begin while the replicated weights that the last update made are still being gathered.

Each unit is awaited at the first operation on one of its weights. Compiled code and C++ extensions can read a
weight without any operation that Python sees, so a unit is awaited late only once a forward has shown that
its first use is visible. Any other is awaited before the forward. That includes one whose first operation is
inside a custom autograd function, as nothing shows whether the function has already read it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fzero import _torch
from fzero.errors import FzeroError
from fzero.layout.units import Unit
from fzero.params.views import ParamView
from fzero.state.store import Store

_PROPERTIES = ("dtype", "device", "shape", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta")
_READ_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point),
}


class Arriving(ParamView):
    """What a `ParamView` is until the first use of its unit."""

    arrivals: "Arrivals"
    unit: Unit

    @classmethod
    @_torch.untraced
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _READ_NO_VALUES:
            with _torch.without_torch_function():
                return func(*args, **kwargs or {})
        kwargs = kwargs or {}
        _await_weights([*args, *kwargs.values()])
        return func(*args, **kwargs)

    def _alias(self) -> Tensor:
        self.arrivals.first_use(self.unit)
        return ParamView._alias(self)


def _await_weights(values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, Arriving):
            value.arrivals.first_use(value.unit)
        elif isinstance(value, list | tuple):  # subclasses too, as torch looks into them
            _await_weights(value)


@dataclass
class _Watched:
    views: Sequence[Tensor]
    holders: list[int]  # of each view before the forward. Autograd holds one that is used, however that is

    def used(self) -> list[Tensor]:
        counts = zip(self.views, self.holders, strict=True)
        return [view for view, before in counts if _torch.holders(view) > before]


class Arrivals:
    """Watches one forward on one state's replicated weights."""

    def __init__(self, store: Store, leaves: Mapping[Unit, Sequence[Tensor]]) -> None:
        self._store, self._leaves = store, leaves
        self._visible = store.topology.visible_first_use
        self._waiting: dict[Unit, _Watched] = {}
        self._seen: dict[Unit, _Watched] = {}
        self._too_early: str | None = None  # a weight that was read before it had arrived

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            for unit in self._store.gathered_late:
                self._watch(unit)
            with _torch.before_compiling(self._give_up):
                yield
            for unit in list(self._waiting):
                self._end_watch(unit, check=True)
            for unit, watched in self._seen.items():
                # A weight that this forward has left out may be read unseen in the next.
                if unit not in self._visible and len(watched.used()) == len(watched.views):
                    self._visible[unit] = True
        finally:
            for unit in list(self._waiting):
                self._end_watch(unit, check=False)
        if self._too_early:
            raise FzeroError(
                f"compiled code, a C++ extension or an autograd function may have read {self._too_early!r} "
                "while it was being gathered, though earlier steps began with ordinary operations on it. "
                "The state is unchanged: repeat the step, or pass overlap=False to shard_optimizer"
            )

    def first_use(self, unit: Unit) -> None:
        self._seen[unit] = self._end_watch(unit, check=True)

    def _watch(self, unit: Unit) -> None:
        views = self._leaves[unit]
        if not self._visible.get(unit):
            self._store.weights(unit).settle()
        if self._visible.get(unit, True) and all(type(view) is ParamView for view in views):
            self._waiting[unit] = _Watched(views, list(map(_torch.holders, views)))
            for view in views:
                vars(view).update(arrivals=self, unit=unit)
                view.__class__ = Arriving

    def _end_watch(self, unit: Unit, check: bool) -> _Watched:
        watched, slab = self._waiting.pop(unit), self._store.weights(unit)
        for view in watched.views:
            view.__class__ = ParamView
            del vars(view)["arrivals"], vars(view)["unit"]
        if check and (used := watched.used()):
            self._visible[unit] = False
            if slab.arrival is not None:
                self._too_early = vars(used[0])["path"]
        slab.settle()
        return watched

    def _give_up(self) -> None:
        """torch.compile is to see plain weights, now and in every later step, or it would compile again."""
        for unit in list(self._waiting):
            self._end_watch(unit, check=True)
            self._visible[unit] = False
