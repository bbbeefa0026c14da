"""Times AdamW on state of 7 bytes a parameter, beside fp32 state and the 8-bit AdamW of other libraries.

    python benchmarks/low_bit.py [--params 1e8] [--device cuda] [--cpu-time]

All read bf16 gradients and write bf16 weights. bitsandbytes and torchao keep no master, and so move
less. The contenders take turns, and each must move the weights as fp32 state does, to a tenth.
"""

import argparse
import importlib
import itertools
import statistics
import sys
import time
from functools import partial

import meters
import torch
from rich.console import Console
from rich.table import Table
from update import OPTIONS, Contender, MissingPeer, like, optimizer

import fzero_kernels as fk
from fzero_kernels.lists import Encoded

OURS, WIDE = "fzero, 7 bytes", "fzero, fp32 state"


def stepping(params, grads, mus, nus, copies=None):
    counts, lists = itertools.count(1), (params, fk.TensorList(grads), mus, nus)
    return lambda: fk.adam_(*lists, step=next(counts), copies=copies, **OPTIONS)


def fp32_state(weights, grads):
    masters = fk.TensorList([weight.float() for weight in weights])
    return Contender(stepping(masters, grads, like(weights), like(weights), fk.TensorList(weights)), weights)


def seven_bytes(weights, grads):
    def moments(dtype):
        scales = (x.new_zeros(-(-len(x) // 32), dtype=torch.int16) for x in weights)
        return fk.TensorList(
            Encoded(torch.zeros_like(x, dtype=dtype), s) for x, s in zip(weights, scales, strict=True)
        )

    masters = fk.TensorList(Encoded(x, torch.zeros_like(x, dtype=torch.int8)) for x in weights)
    return Contender(stepping(masters, grads, moments(torch.int8), moments(torch.uint8)), weights)


def peer(library, weights, grads):
    try:
        return optimizer(importlib.import_module(f"{library}.optim").AdamW8bit, weights, grads)
    except ImportError as error:
        raise MissingPeer(error) from error


# With the most that our time may be, as a multiple of theirs.
CONTENDERS = {
    OURS: (seven_bytes, None),
    WIDE: (fp32_state, 1.3),
    "bitsandbytes": (partial(peer, "bitsandbytes"), 1.0),
    "torchao": (partial(peer, "torchao"), 1.0),
}


def measure(start, grads, rounds, clock):
    """Seconds by contender, for each round after two of warm-up."""
    contenders = {}
    for name, (make, _) in CONTENDERS.items():
        try:
            contenders[name] = make([weight.clone() for weight in start], grads)
        except MissingPeer as error:
            print(f"{name} is skipped: {error}")
    wait = torch.cuda.synchronize if start[0].is_cuda else lambda: None
    times = {name: [] for name in contenders}
    for _ in range(rounds + 2):
        for name, contender in contenders.items():
            wait()
            began = clock()
            contender.step()
            wait()
            times[name].append(clock() - began)
    moved = {name: each.params[-1].detach().float() - start[-1] for name, each in contenders.items()}
    for name, move in moved.items():
        if (error := (move - moved[WIDE]).abs().mean() / moved[WIDE].abs().mean()) > 0.1:
            raise AssertionError(f"{name} moves the weights {error:.0%} away from fp32 state")
    return {name: seconds[2:] for name, seconds in times.items()}


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--params", type=float, default=1e8)
    parser.add_argument("--tensors", type=int, default=50, help="how many tensors hold the parameters")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    args = parser.parse_args(argv)
    size = -(-int(args.params) // args.tensors // 256) * 256  # torchao quantises only whole blocks of 256
    torch.manual_seed(0)
    start, grads = (
        [0.02 * torch.randn(size, device=args.device).bfloat16() for _ in range(args.tensors)]
        for _ in range(2)
    )
    times = measure(start, grads, args.rounds, time.process_time if args.cpu_time else time.perf_counter)
    hardware = f"{meters.hardware(args.device.type)}, {torch.get_num_threads()} CPU threads"
    title = f"{size * args.tensors:,} parameters, {hardware}"
    table, missed = Table("AdamW", "ms: median (range)", "7 bytes take", "Target", title=title), False
    for name, seconds in times.items():
        ratio, target, verdict = meters.ratio(times[OURS], seconds), CONTENDERS[name][1], ""
        if target:
            missed |= ratio > target
            verdict = f"{target}x: {'MISSED' if ratio > target else 'met'}"
        spread = f"{1e3 * statistics.median(seconds):.1f} ({1e3 * min(seconds):.1f}-{1e3 * max(seconds):.1f})"
        table.add_row(name, spread, f"{ratio:.3f}x its time", verdict)
    Console(width=120).print(table)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
