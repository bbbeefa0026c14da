"""The key-value store that all ranks share. They use it where a collective cannot help: in finding faults."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")
_BRIEFLY = 1.5  # seconds
_overdue: list[threading.Thread] = []  # attempts that were given up, and are still waiting


def board() -> dist.Store:
    return dist.PrefixStore("fzero", dist.group.WORLD.get_group_store())  # type: ignore[union-attr]


def briefly(action: Callable[[], T]) -> T | None:
    """What a use of the board gives, or None. Rank 0 may host the board, and may be dead or stopped."""
    results: list[T] = []

    def attempt() -> None:
        with contextlib.suppress(RuntimeError):
            results.append(action())

    thread = threading.Thread(target=attempt, name="fzero-board", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # out of memory or of threads, which must not hide the error that is being posted
        return None
    _overdue[:] = filter(threading.Thread.is_alive, _overdue)
    # A board that has yet to answer an earlier attempt will not answer this one in time.
    thread.join(_BRIEFLY / 10 if _overdue else _BRIEFLY)
    _overdue.append(thread)
    return results[0] if results else None


def publish(store: dist.Store, topic: str, value: object) -> None:
    """Adds a JSON value to a topic, for any rank that cares to look."""
    store.append(topic, json.dumps(value) + "\n")  # type: ignore[attr-defined]


def posts(store: dist.Store, topic: str) -> list[Any]:
    return [json.loads(line) for line in store.get(topic).splitlines()] if store.check([topic]) else []


def unanimous(store: dist.Store, topic: str, ranks: int, seconds: float) -> bool:
    """Whether all ranks get here within `seconds` of each other. The first answer holds for all, for good."""
    answer, deadline = f"{topic}/answer", time.monotonic() + seconds
    store.add(topic, 1)
    while not store.check([answer]):
        if (everyone := store.add(topic, 0) >= ranks) or time.monotonic() > deadline:
            store.compare_set(answer, "", str(everyone))
        time.sleep(0.005)
    return store.get(answer) == b"True"
