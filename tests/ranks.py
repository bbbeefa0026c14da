"""A pool of real ranks that stays alive between tests."""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path


def _serve(rank, pipe, setup):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["FZERO_TIMEOUT"] = "60"
    if hasattr(os, "SCHED_BATCH"):  # or gloo's threads preempt a rank, and then spin on a lock that it holds
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    if setup is not None:
        setup(rank)
    joined = None
    while True:
        try:
            rendezvous, world, transport, module, name, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        os.environ["FZERO_COLLECTIVES"] = transport
        try:
            if rendezvous != joined:
                if dist.is_initialized():
                    dist.destroy_process_group()
                if world > 1:
                    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=world)
                joined = rendezvous
            with warnings.catch_warnings():
                warnings.filterwarnings("error", module="fzero")
                reply = pickle.dumps((True, getattr(importlib.import_module(module), name)(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class Ranks:
    """`ranks(3, fn, *args)` calls a module-level function on three ranks, and returns the results by rank.

    Each process first calls `setup(rank)`. Each call has this process's FZERO_COLLECTIVES.
    """

    def __init__(self, setup=None):
        self._setup = setup
        self._workers = []
        self._world = self._rendezvous = None
        self._folder = tempfile.TemporaryDirectory()

    def __call__(self, world, fn, *args, timeout=120, **kwargs):
        context = multiprocessing.get_context("spawn")
        while len(self._workers) < world:
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(len(self._workers), theirs, self._setup), daemon=True
            )
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        if world != self._world:
            self._world, self._rendezvous = world, Path(self._folder.name) / str(time.monotonic_ns())
        transport = os.environ.get("FZERO_COLLECTIVES", "")
        pipes = [pipe for _, pipe in self._workers[:world]]
        try:
            for pipe in pipes:
                pipe.send_bytes(
                    pickle.dumps(
                        (self._rendezvous, world, transport, fn.__module__, fn.__name__, args, kwargs)
                    )
                )
            replies = self._collect(pipes, timeout)
        except BaseException:
            self.close()
            raise
        failures = [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(replies) if not ok]
        if failures:
            self._world = None
            raise AssertionError("\n".join(failures))
        return [value for _, value in replies]

    def _collect(self, pipes, timeout):
        replies, deadline = {}, time.monotonic() + timeout
        while len(replies) < len(pipes):
            ready = wait([pipe for pipe in pipes if pipe not in replies], deadline - time.monotonic())
            if not ready:
                late = [rank for rank, pipe in enumerate(pipes) if pipe not in replies]
                failed = "\n".join(value for ok, value in replies.values() if not ok)
                raise AssertionError(f"ranks {late} did not finish\n{failed}")
            for pipe in ready:
                replies[pipe] = pickle.loads(pipe.recv_bytes())
                if not replies[pipe][0]:  # the others may be waiting for this one
                    deadline = min(deadline, time.monotonic() + 5)
        return [replies[pipe] for pipe in pipes]

    def close(self):
        for process, pipe in self._workers:
            with contextlib.suppress(OSError):
                pipe.close()
            process.kill()
            process.join()
        self._workers, self._world = [], None
