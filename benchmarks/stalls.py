"""Simulated stalls of Llama-8B on H100 nodes, with default settings. It needs no GPU.

python benchmarks/stalls.py [--cases "stage 2" ...] [--tokens 8192] [--rates h100] [--trace stalls.json]
"""

import argparse
import sys
from typing import NamedTuple

import torch
from llama import LLAMA_8B, Llama

import fzero as fz
from fzero.planner.forecast import milliseconds, size, table
from fzero.planner.models import Workload
from fzero.planner.timing import write_traces

TARGET = 0.03  # of the compute


class Case(NamedTuple):
    stage: int
    world_size: int
    hybrid: bool = False  # sharded within each node of eight, and replicated across them
    compiled: bool = False


CASES = {
    "stage 3": Case(3, 8),
    "stage 3, 64 GPUs": Case(3, 64),
    "hybrid, 64 GPUs": Case(3, 64, hybrid=True),
    "stage 2": Case(2, 8),
    "stage 2, 64 GPUs": Case(2, 64),
    "compiled blocks": Case(3, 8, compiled=True),
    "compiled blocks, 64 GPUs": Case(3, 64, compiled=True),
}


def simulate(case, tokens=8192, rates="h100"):
    with torch.device("meta"):
        model = Llama(LLAMA_8B)
    if case.compiled:
        for layer in model.layers:
            layer.compile(fullgraph=True)
    params, apply = fz.from_module(model)
    mesh = {"node": case.world_size // 8, "gpu": 8} if case.hybrid else None
    layout = fz.shard_optimizer(fz.zero(case.stage, axis="gpu" if case.hybrid else None), mesh=mesh)
    return fz.plan(
        fz.chain(fz.mixed_precision(torch.bfloat16), fz.clip(1.0), fz.adamw(1e-4), layout),
        params,
        world_size=case.world_size,
        loss_fn=lambda params, batch: apply(params, batch).sum(),
        batch=Workload(tokens).batch(),
        tokens=tokens,
        rates=rates,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--tokens", type=int, default=8192, help="of one rank in a step")
    parser.add_argument("--rates", default="h100")
    parser.add_argument("--trace", help="a file for Perfetto")
    args = parser.parse_args()
    rows, timings = [("", "peak", "compute, ms", "copies", "stalled", "share", "by cause")], {}
    for name in args.cases:
        forecast = simulate(CASES[name], args.tokens, args.rates)
        timings[name] = timing = forecast.timing
        times = (timing.compute_seconds, timing.compute.get("copies", 0), timing.stall_seconds)
        share = f"{timing.stall_seconds / timing.compute_seconds:.1%}"
        causes = ", ".join(f"{cause} {milliseconds(each)}" for cause, each in timing.stalls.items())
        rows.append((name, size(forecast.peak_bytes), *map(milliseconds, times), share, causes))
    print(f"Simulated at the rates of {args.rates}, {args.tokens:,} tokens a rank\n{table(rows)}")
    if args.trace:
        write_traces(args.trace, timings)
    return int(any(each.stall_seconds >= TARGET * each.compute_seconds for each in timings.values()))


if __name__ == "__main__":
    sys.exit(main())
