"""Measures the costs that grow with the cluster, for one rank of a 70B job.

    python benchmarks/cluster.py [--world 1024] [--only votes latency start manifest]

votes     every rank is a thread, with real gloo connections; counts the hops of a vote, and the sockets
latency   times a vote between two processes, against gloo's all-reduce of the same numbers
start     `init` from the meta device as the busiest rank, on torch's fake process group
manifest  `load` up to the first tensor as rank 0, on a manifest built to the job's layout
"""

import argparse
import multiprocessing
import os
import pickle
import resource
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import meters
import numpy as np
import torch
import torch.distributed as dist
from launch import Launcher
from predict import chain, gpt

import fzero as fz
from fzero.checkpoint import files, live, loading, manifest
from fzero.comm.calls import collective
from fzero.comm.control import ControlGroup
from fzero.comm.links import Echo, Links
from fzero.planner.forecast import table
from fzero.state.train_state import store_of

MODEL_70B = {"width": 8192, "layers": 86, "vocab": 32000}
THREADS = 256  # ranks in one process, whose open files are limited
HOST = torch.device("cpu")


def on_threads(size, function, ranks=None, path=None):
    """Calls `function(links)` for each of `ranks`, by default all. Other processes meet at `path`."""
    ranks = ranks or range(size)
    store = dist.FileStore(path) if path else dist.HashStore()
    with ThreadPoolExecutor(len(ranks)) as pool:
        connect = partial(Links, size=size, timeout=timedelta(minutes=5))
        everyone = list(pool.map(lambda rank: connect(store, rank), ranks))
        return list(pool.map(function, everyone))


def sockets():
    count = 0
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            count += os.readlink(f"/proc/self/fd/{name}").startswith("socket:")
    return count


def _count_votes(size, path, ranks):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    before, opened = sockets(), []
    voted = threading.Barrier(len(ranks), lambda: opened.append(sockets() - before))

    def vote(links):
        with mock.patch.object(links, "_hop", wraps=links._hop) as hop:
            assert links.maximum(np.array([links.rank, -links.rank])).tolist() == [size - 1, 0]
        voted.wait()
        links.maximum(np.zeros(1))  # no process hangs up before all have counted
        return hop.call_count

    hops = max(on_threads(size, vote, ranks, path))
    return {"hops": hops, "connections": opened[0] / len(ranks) - 1}  # one socket of each rank listens


def count_votes(size):
    """The hops that a rank makes one after another in a vote, and its connections."""
    if size <= THREADS:
        return _count_votes(size, None, range(size))
    shares = [range(size)[first : first + THREADS] for first in range(0, size, THREADS)]
    with tempfile.TemporaryDirectory() as folder, processes(len(shares)) as pool:
        counts = list(pool.map(partial(_count_votes, size, f"{folder}/store"), shares))
    return {name: max(each[name] for each in counts) for name in counts[0]}


def processes(count):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


@collective("lockstep")
def time_votes(device, rounds=21, repeats=200):
    """Microseconds for each of the two, which take turns."""
    control, tally = ControlGroup(), torch.zeros(12, 2, dtype=torch.int64)
    actions = {"vote": control.vote, "all_reduce": lambda: dist.all_reduce(tally, dist.ReduceOp.MAX)}
    times = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            times[name].append(meters.timed(device, lambda a=action: [a() for _ in range(repeats)])[1])
    return {name: 1e6 * statistics.median(seconds) / repeats for name, seconds in times.items()}


@contextmanager
def as_rank_0(world):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    try:
        yield
    finally:
        dist.destroy_process_group()


def start(world, model):
    """Rank 0 is the busiest, as it gets the largest leaf."""
    params, made = gpt(**model)[0], []
    with as_rank_0(world):
        tx, note = fz.shard_optimizer(fz.zero(3)), lambda path, tensor: made.append(tensor.numel())
        _, seconds = meters.timed(HOST, lambda: fz.init(tx, params, device=HOST, initializer=note))
    return {"fraction": sum(made) / sum(leaf.numel() for leaf in params.values()), "seconds": seconds}


def meta_store(model):
    return store_of(fz.init(chain(3, "bfloat16"), gpt(**model)[0], device="meta"))


def write_manifest(folder, world, model):
    """Writes what a save would, but for the tensor files. Returns their bytes of tensors, and the pieces."""
    with as_rank_0(world):
        store = meta_store(model)
    header, filled, tensors = 100_000, Counter(), []
    for held in live.saved_tensors(store):
        size, pieces = len(held.divided.owned) if held.divided else held.offset + held.numel, []
        for rank in range(held.offset // size, -(-(held.offset + held.numel) // size)):
            low, high = max(rank * size - held.offset, 0), min((rank + 1) * size - held.offset, held.numel)
            name, nbytes = f"rank-{rank:05d}.safetensors", (high - low) * held.dtype.itemsize
            place = {"offset": header + filled[name], "crc32": [3 << 30] * -(-nbytes // files.BLOCK_BYTES)}
            pieces.append({"rank": rank, "start": low, "stop": high, "file": name, **place})
            filled[name] += nbytes
        record = {name: getattr(held, name) for name in ("path", "slot", "kind", "shape", "aliases")}
        tensors.append(record | {"dtype": files.DTYPE_NAMES[held.dtype], "pieces": pieces})
    body = {
        "world_size": world,
        "counters": {"step": 1, "calls": 1, "seed": 0, "streak": 0},
        "optimizers": live.optimizers(store),
        "schedules": {},
        "extra": None,
        "block_bytes": files.BLOCK_BYTES,
        "files": {
            k: {"bytes": header + v, "header_bytes": header, "header_crc32": 0} for k, v in filled.items()
        },
        "tensors": tensors,
    }
    manifest.write(folder, body)
    return list(filled.values()), sum(len(tensor["pieces"]) for tensor in tensors)


def read_manifest(folder, world, model, filled):
    def collect(_, own):
        """The other ranks have found the rest of each file, in equal parts."""
        rest = [total - part for total, part in zip(filled, own, strict=True)]
        each = pickle.dumps([size // (world - 2) for size in rest])
        return [own, [size % (world - 2) for size in rest], *map(pickle.loads, [each] * (world - 2))]

    with as_rank_0(world), mock.patch.object(Echo, "collect", collect):
        store = meta_store(model)
        held, before = list(store.tensors.values()), meters.reset_peak(HOST)
        started, cpu_started = time.perf_counter(), time.process_time()
        _, sources = collective("load")(loading._open)(folder, store, strict=True, only_weights=False)
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        peak = meters.peak(HOST) - before
    for each in held:
        assert sum(len(x.span) for x in sources[each].chunks(each.start, each.stop)) == each.stop - each.start
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak": peak}


def open_manifest(world, model):
    """Each half has a process of its own, so that what writing has freed does not hide the peak."""
    with tempfile.TemporaryDirectory() as name, processes(1) as writer, processes(1) as reader:
        folder = Path(name)
        filled, pieces = writer.submit(write_manifest, folder, world, model).result()
        read = reader.submit(read_manifest, folder, world, model, filled).result()
        return read | {"pieces": pieces, "bytes": (folder / manifest.NAME).stat().st_size}


def rows(only, world, launcher):
    """What was measured, its figure, its target, and whether that is met."""
    if "votes" in only:
        hops, connections = count_votes(world).values()
        yield "serial hops of a vote", hops, "12", hops <= 12
        yield "connections for votes", f"{connections:g}", "under 64", connections < 64
    if "latency" in only:
        vote, ring = launcher.run(time_votes)[0].values()
        yield "a vote of two ranks", f"{vote:.0f} µs", f"all-reduce: {ring:.0f} µs", vote <= ring
    if "start" in only:
        fraction, seconds = start(world, MODEL_70B).values()
        yield "weights generated", f"{fraction:.2%}, in {seconds:.1f} s", "2%", fraction <= 0.02
    if "manifest" in only:
        seconds, _, peak, pieces, nbytes = open_manifest(world, MODEL_70B).values()
        yield f"manifest of {pieces:,} pieces, {nbytes / 1e6:.0f} MB", f"{seconds:.2f} s", "2 s", seconds <= 2
        yield "memory to read it", f"{peak / 1e6:.0f} MB", "200 MB", peak <= 200e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = ("votes", "latency", "start", "manifest")
    parser.add_argument("--world", type=int, default=1024)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    if args.world < 3:
        parser.error("--world must be at least 3")
    torch.set_num_threads(1)
    found = list(rows(args.only, args.world, Launcher("cpu", 2, threads=1)))
    lines = [("", "measured", "target", "met"), *((*row, "yes" if met else "no") for *row, met in found)]
    print(f"One of {args.world:,} ranks, on {meters.hardware('cpu')}\n{table(lines)}")
    return 0 if all(met for *_, met in found) else 1


if __name__ == "__main__":
    sys.exit(main())
