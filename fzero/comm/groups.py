"""Joins the job that a launcher started, and keeps fzero's own process groups."""

import atexit
import os
import sys
import time
import uuid
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from fzero.errors import FzeroError, check_number
from fzero.storage import device as devices

_groups: dict[tuple[Any, ...], Any] = {}
_lost: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # why a job cannot go on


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
        store = dist.PrefixStore(_attempt(dist.PrefixStore("fzero", store), me, size), store)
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


def _attempt(store: Any, me: int, size: int) -> str:
    """A new name that all ranks share.

    torchrun's store outlives a restart, so without one a rank may dial the address of a dead process.
    The count of restarts will not do, because it differs between nodes.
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


def reach(transfer: Callable[..., Any], *args: Any) -> Any:
    """Starts or awaits a transfer. Once one fails the rest fail at once, and not after a timeout each."""
    if _lost and dist.group.WORLD in _lost:
        raise dist.DistNetworkError(_lost[dist.group.WORLD])
    try:
        return transfer(*args)
    except torch.AcceleratorError:  # this rank's own GPU
        raise
    except RuntimeError as error:
        _lost[dist.group.WORLD] = f"rank {rank()} lost a peer: it died, or FZERO_TIMEOUT ran out. {error}"
        raise dist.DistNetworkError(_lost[dist.group.WORLD]) from error


def _leave() -> None:
    # After a crash NCCL would wait for peers that are waiting for this rank, and the launcher for both.
    if _joined() and not (hasattr(sys, "last_value") and devices.accelerator()):
        dist.destroy_process_group()
        _groups.clear()


def process_group(rows: list[list[int]], device: torch.device, purpose: str) -> Any:
    """The group of the row that holds this rank. All ranks ask together; the answer is kept."""
    world = dist.group.WORLD
    for key in [key for key in _groups if key[0] is not world]:
        del _groups[key]
    key = (world, device.type, purpose, *map(tuple, rows))
    if key not in _groups:
        backend = "fake" if dist.get_backend() == "fake" else device_backend(device.type)
        for row in rows:
            group = dist.new_group(row, timeout=timeout(), backend=backend)
            if rank() in row:
                _groups[key] = group
    return _groups[key]
