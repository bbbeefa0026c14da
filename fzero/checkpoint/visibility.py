"""Waits for what another node has done to show on this one."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# By default NFS remembers for up to 60 s that a name was missing.
CACHED_SECONDS = 75.0


def soon(probe: Callable[[], Any], seconds: float) -> Any:
    """The first true result of `probe`, or its last one when time is up."""
    started = time.monotonic()
    while not (result := probe()) and (waited := time.monotonic() - started) < seconds:
        time.sleep(min(0.001 + waited / 20, 0.2))
    return result


def shows(path: Path) -> bool:
    """Whether the path exists, after an attempt to get past a cached miss.

    Opening a directory makes NFS ask the server whether it has changed, and if so forget its misses.
    """
    if os.path.exists(path):
        return True
    for parent in reversed(path.parents):
        with suppress(OSError):
            os.scandir(parent).close()
    return os.path.exists(path)
