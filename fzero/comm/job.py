"""Joins the job that a launcher started, and reads its settings."""

import os
import sys
import time
import uuid
import warnings
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from fzero.errors import FzeroError, check_number
from fzero.storage import device as devices

started_by_fzero = False  # whether it was fzero that initialised torch.distributed


def joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's rank: 0 under plain `python`. It never communicates.

    >>> fz.rank()
    0
    """
    return dist.get_rank() if joined() else int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def world_size() -> int:
    """The number of ranks: 1 under plain `python`. It never communicates.

    >>> fz.world_size()
    1
    """
    return dist.get_world_size() if joined() else int(os.environ.get("WORLD_SIZE", 1))


def timeout() -> timedelta:
    """How long a rank waits for another before it raises."""
    return timedelta(seconds=_seconds("FZERO_TIMEOUT", "1800"))


def warn_after() -> float:
    """The seconds that a rank waits for another before it says for whom."""
    return _seconds("FZERO_WARN_AFTER", "60")


def _seconds(name: str, default: str) -> float:
    text = os.environ.get(name, default)
    return check_number(
        name, "the seconds", float(text) if text.replace(".", "", 1).isdigit() else text, open_low=True
    )


def forced_transport() -> str | None:
    """How FZERO_COLLECTIVES says that CPU tensors are to travel, if it is set."""
    name = os.environ.get("FZERO_COLLECTIVES") or None
    if name not in (None, "shared", "pairwise", "native"):
        raise FzeroError(f"FZERO_COLLECTIVES must be 'shared', 'pairwise' or 'native', not {name!r}")
    return name


def native_forced() -> bool:
    """Whether to take NCCL's code path on every backend, and even with one rank."""
    return forced_transport() == "native"


def device_backend(device_type: str) -> str:
    """The backend for tensors of this type of device. FZERO_BACKEND chooses the accelerator's."""
    chosen = os.environ.get("FZERO_BACKEND") if device_type != "cpu" else None
    return chosen or dist.get_default_backend_for_device(device_type)


def default_backend() -> str:
    kind = devices.accelerator()
    usable = kind is not None and dist.is_backend_available(device_backend(kind))
    return f"cpu:gloo,{kind}:{device_backend(kind)}" if kind and usable else "gloo"


def queues(group: dist.ProcessGroup) -> bool:
    """Whether the group has a backend that only queues collectives on a device, as NCCL does."""
    return any(not part.endswith("gloo") for part in dist.get_backend_config(group).split(","))


def choose_device(device: torch.device | str | int | None) -> torch.device:
    """This rank's device. Unlike NCCL, gloo lets several ranks share one."""
    return devices.choose_device(device, shared=os.environ.get("FZERO_BACKEND") == "gloo")


def join() -> bool:
    """Starts torch.distributed if a launcher asked for it. Says whether collectives are needed."""
    global started_by_fzero
    if joined():
        return world_size() > 1 or native_forced()
    if "WORLD_SIZE" not in os.environ:
        _warn_of_lone_copies()
    elif world_size() > 1 or native_forced():
        store, me, size = next(dist.rendezvous("env://", timeout=timeout()))
        store = dist.PrefixStore(_name_this_attempt(dist.PrefixStore("fzero", store), me, size), store)
        _allow_connections(size)
        dist.init_process_group(default_backend(), store=store, rank=me, world_size=size, timeout=timeout())
        started_by_fzero = True
    return joined()


def _allow_connections(ranks: int) -> None:
    """torch's default group connects to every rank, and many systems start a process with 1,024 files."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < 4 * ranks:
        wanted = soft + 4 * ranks
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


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
