"""Joins the job that a launcher started, and keeps fzero's own process groups."""

import atexit
import os
import sys
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import TypeVar

import torch
import torch.distributed as dist

from fzero.errors import FzeroError, check_number
from fzero.storage import device as devices

T = TypeVar("T")
_THREAD_PATIENCE = 5.0  # seconds that a second thread waits for the second threads of the other ranks


@dataclass
class _Job:
    """What fzero keeps for as long as torch.distributed stays initialised."""

    thread: threading.Thread = field(default_factory=threading.current_thread)  # the first to communicate
    groups: dict[Hashable, dist.ProcessGroup] = field(default_factory=dict)
    lost: str | None = None  # why no transfer can succeed any more


_jobs: weakref.WeakKeyDictionary[object, _Job] = weakref.WeakKeyDictionary()


def _job() -> _Job:
    return _jobs.get(dist.group.WORLD) or _jobs.setdefault(dist.group.WORLD, _Job())


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's rank: 0 under plain `python`. It never communicates.

    >>> fz.rank()
    0
    """
    return dist.get_rank() if _joined() else int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def world_size() -> int:
    """The number of ranks: 1 under plain `python`. It never communicates.

    >>> fz.world_size()
    1
    """
    return dist.get_world_size() if _joined() else int(os.environ.get("WORLD_SIZE", 1))


def timeout() -> timedelta:
    text = os.environ.get("FZERO_TIMEOUT", "1800")
    seconds = float(text) if text.replace(".", "", 1).isdigit() else text
    return timedelta(seconds=check_number("FZERO_TIMEOUT", "the seconds", seconds, open_low=True))


def native_forced() -> bool:
    """Whether to take NCCL's code path on every backend, and even with one rank."""
    return os.environ.get("FZERO_COLLECTIVES") == "native"


def device_backend(device_type: str) -> str:
    """The backend for tensors of this type of device. FZERO_BACKEND chooses the accelerator's."""
    chosen = os.environ.get("FZERO_BACKEND") if device_type != "cpu" else None
    return chosen or dist.get_default_backend_for_device(device_type)


def default_backend() -> str:
    kind = devices.accelerator()
    usable = kind is not None and dist.is_backend_available(device_backend(kind))
    return f"cpu:gloo,{kind}:{device_backend(kind)}" if kind and usable else "gloo"


def choose_device(device: torch.device | str | int | None) -> torch.device:
    """This rank's device. Unlike NCCL, gloo lets several ranks share one."""
    return devices.choose_device(device, shared=os.environ.get("FZERO_BACKEND") == "gloo")


def join() -> bool:
    """Starts torch.distributed if a launcher asked for it. Says whether collectives are needed."""
    if _joined():
        return world_size() > 1 or native_forced()
    if "WORLD_SIZE" not in os.environ:
        _warn_of_lone_copies()
    elif world_size() > 1 or native_forced():
        store, me, size = next(dist.rendezvous("env://", timeout=timeout()))
        store = dist.PrefixStore(_name_this_attempt(dist.PrefixStore("fzero", store), me, size), store)
        dist.init_process_group(default_backend(), store=store, rank=me, world_size=size, timeout=timeout())
        atexit.register(_leave)
    return _joined()


@cache  # once a process
def _warn_of_lone_copies() -> None:
    for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"):
        if (count := os.environ.get(name, "")).isdecimal() and int(count) > 1:
            warnings.warn(
                f"fzero: {name} is {count} but WORLD_SIZE is unset, so each process trains alone, and they "
                "clash in any checkpoint directory that they share. Start one torchrun on each node, or set "
                "RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. For separate runs, set "
                "WORLD_SIZE=1.",
                stacklevel=1,
            )
            return


def _name_this_attempt(store: dist.Store, me: int, size: int) -> str:
    """A new random name that all ranks share, as a prefix for their keys in the store.

    torchrun's store outlives a restart, so without a prefix a rank may read the address of a dead process.
    The count of restarts will not do, because it differs between nodes. Each rank draws a numbered ticket,
    and rank 0 writes the name under every ticket until all ranks have confirmed it.
    """
    if me:
        name = store.get(f"ticket/{store.add('tickets', 1)}").decode()
        store.add(name, 1)
        return name
    name, served, deadline = uuid.uuid4().hex, 0, time.monotonic() + timeout().total_seconds()
    while (missing := size - 1 - store.add(name, 0)) > 0:
        if time.monotonic() > deadline:
            raise FzeroError(f"{missing} of {size} ranks did not start within FZERO_TIMEOUT; see their logs")
        drawn = store.add("tickets", 0)
        for ticket in range(served, drawn):
            store.set(f"ticket/{ticket + 1}", name)
        served = drawn
        time.sleep(0.01)
    return name


def board() -> dist.Store:
    """A key-value store that all ranks share. Using it waits for no other rank."""
    return dist.PrefixStore("fzero", dist.group.WORLD.get_group_store())  # type: ignore[union-attr]


def thread_channel() -> str:
    """Names the process groups of this thread. Calls that run side by side must not share any.

    A second thread gets its own, unless the other ranks make its calls on their first thread.
    """
    if threading.current_thread() is _job().thread:
        return "first"
    store, deadline = board(), time.monotonic() + _THREAD_PATIENCE
    if not store.check(["channel"]):
        store.add("second threads", 1)
        while (alone := store.add("second threads", 0) < world_size()) and time.monotonic() < deadline:
            time.sleep(0.001)
        store.compare_set("channel", "", "first" if alone else "second")  # the first answer holds for all
    return store.get("channel").decode()


def process_group(rows: list[list[int]], device_type: str, purpose: str) -> dist.ProcessGroup:
    """The group of the row that holds this rank. All ranks ask together; the answer is kept."""
    groups, key = _job().groups, (device_type, purpose, *map(tuple, rows))
    if key not in groups:
        backend = "fake" if dist.get_backend() == "fake" else device_backend(device_type)
        for row in rows:
            group = dist.new_group(row, timeout=timeout(), backend=backend)
            if rank() in row:
                groups[key] = group
    return groups[key]


def transfer(action: Callable[..., T], *args: object) -> T:
    """Starts or awaits a transfer. Once one fails the rest fail at once, and not after a timeout each."""
    job = _job() if _joined() else _Job()
    if job.lost:
        raise dist.DistNetworkError(job.lost)
    try:
        return action(*args)
    except torch.AcceleratorError:  # this rank's own GPU
        raise
    except RuntimeError as error:
        job.lost = f"rank {rank()} lost a peer: it died, or FZERO_TIMEOUT ran out. {error}"
        raise dist.DistNetworkError(job.lost) from error


def _leave() -> None:
    # After a crash NCCL would wait for peers that are waiting for this rank, and the launcher for both.
    if _joined() and not (hasattr(sys, "last_value") and devices.accelerator()):
        dist.destroy_process_group()
        _jobs.clear()
