"""Lets a monitor time the phases of a step from outside."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

observers: list[Callable[[str], AbstractContextManager[object]]] = []


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Marks "forward", "backward", "reduce" (the wait that backward did not hide) or "update"."""
    with ExitStack() as stack:
        for observer in observers:
            stack.enter_context(observer(name))
        yield
