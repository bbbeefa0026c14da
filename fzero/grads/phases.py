"""Lets a monitor, or torch's profiler, time the phases of a step from outside."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from fzero._torch import profiled

observers: list[Callable[[str], AbstractContextManager[object]]] = []


def phase(name: str) -> AbstractContextManager[object]:
    """Marks "forward", "backward", "reduce" (the wait that backward did not hide) or "update"."""
    return _observed(name) if observers else profiled(name)


@contextmanager
def _observed(name: str) -> Iterator[None]:
    with profiled(name), ExitStack() as stack:
        for observer in observers:
            stack.enter_context(observer(name))
        yield
