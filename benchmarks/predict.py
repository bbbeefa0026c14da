"""Holds the planner against real ranks, and runs one rank of a 70B job on torch's fake process group.

python benchmarks/predict.py measured [--ranks 2]
python benchmarks/predict.py scale [--worlds 8 1024]
"""

import argparse
import os
import statistics
import sys
import time

import meters
import torch
import torch.distributed as dist
from launch import Launcher

import fzero as fz
from fzero.comm.collectives import traffic
from fzero.demo.gpt import GPT
from fzero.planner.forecast import size, table
from fzero.planner.stand_ins import DryKernels, Notes
from fzero_kernels.ops import stand_in

TOKENS = 8  # so few that activations do not show
STEPS = 3
PRECISIONS = ("float32", "bfloat16", "7-bytes")


def chain(stage, dtype):
    if dtype == "7-bytes":
        precision = fz.mixed_precision(torch.bfloat16, master_bits=24, grad_dtype=torch.bfloat16)
        optimizer = fz.adamw(1e-4, state_dtype=torch.int8)
    else:
        precision, optimizer = fz.mixed_precision(getattr(torch, dtype)), fz.adamw(1e-4)
    return fz.chain(precision, fz.clip(1.0), optimizer, fz.shard_optimizer(fz.zero(stage)))


def gpt(width, layers, vocab=256):
    with torch.device("meta"):
        params, apply = fz.from_module(GPT(vocab, width, layers, heads=4, context=TOKENS))
    return params, lambda params, tokens: apply(params, tokens).float().logsumexp(-1).mean()


def measure(device, stage, dtype, width, layers):
    """Runs on each rank. The peak is that of whole steps, above the memory in use after tiny ones."""
    os.environ["FZERO_COLLECTIVES"] = "pairwise"  # the planner takes CPU ranks to share no memory
    tx, tokens = chain(stage, dtype), torch.arange(TOKENS)[None]

    def train(params, loss_fn):
        state, step = fz.init(tx, params, device=device), fz.make_step(tx, loss_fn)
        meters.reset_peak(device)
        for _ in range(STEPS):
            before = traffic.sent_bytes, meters.written_bytes()
            state, _ = step(state, tokens)
        # The kernel's count owes nothing to fzero's formulas. NCCL passes it by.
        written = meters.written_bytes() - before[1] if device.type == "cpu" else None
        return traffic.sent_bytes - before[0], written, meters.peak(device)

    if device.type == "cpu":
        meters.return_freed_memory()
    train(*gpt(16, 1))
    params, loss_fn = gpt(width, layers)
    baseline = meters.reset_peak(device)
    sent, written, peak = train(params, loss_fn)
    forecast = fz.plan(tx, params, world_size=fz.world_size(), device=device, rank=fz.rank())
    return [forecast.sent_bytes, sent, written, forecast.peak_bytes, peak - baseline]


def measured(args):
    launcher, good = Launcher(args.device, args.ranks, threads=1), True
    rows = [("", "sent: predicted", "counted", "on sockets", "peak: predicted", "measured", "error")]
    for dtype in args.dtypes:
        for stage in range(4):
            ranks = launcher.run(measure, stage, dtype, args.width, args.layers)
            *sent, predicted, peak = max(ranks, key=lambda rank: abs(rank[-2] / rank[-1] - 1))
            good &= all(rank[0] == rank[1] for rank in ranks) and abs(predicted / peak - 1) <= 0.1
            good &= all(rank[2] is None or abs(rank[2] / rank[0] - 1) < 0.01 for rank in ranks)
            rows.append(
                (f"{dtype} stage {stage}", *sent, size(predicted), size(peak), f"{predicted / peak - 1:+.1%}")
            )
    if launcher.rank == 0:
        print(f"{launcher.ranks} ranks on {meters.hardware(args.device)}; the worst rank\n{table(rows)}")
    return 0 if good else 1


def python_calls(function):
    """How many functions it calls: a measure of the host's work that has no noise."""
    calls = 0

    def count(frame, event, arg):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


def one_rank(tx, params, loss_fn, batch, world_size, steps=STEPS):
    """`init` and steps of rank 0 of a job whose other ranks do not exist."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    # On meta tensors the kernels would fall back to plain torch, and take longer than all the rest.
    token = stand_in.set(DryKernels(Notes()))
    try:
        start = time.process_time()
        state, step = fz.init(tx, params, device="meta"), fz.make_step(tx, loss_fn)
        seconds = [time.process_time() - start]
        for _ in range(1 + steps):
            start = time.process_time()
            state, _ = step(state, batch)
            seconds.append(time.process_time() - start)
        before = dict(vars(traffic))
        calls = python_calls(lambda: step(state, batch))
        counted = {name: value - before[name] for name, value in vars(traffic).items()}
        return {"init": seconds[0], "step": statistics.median(seconds[2:]), "calls": calls, **counted}
    finally:
        stand_in.reset(token)
        dist.destroy_process_group()


def scale(args):
    params, loss_fn = gpt(8192, 86, vocab=32000)
    rows = [
        ("", "ranks", "plan s", "init s", "step s", "calls", "collectives", "votes", "sent", "as predicted")
    ]
    good = True
    for stage in args.stages:
        for world_size in args.worlds:
            tx = chain(stage, "bfloat16")
            run = one_rank(tx, params, loss_fn, torch.arange(TOKENS)[None], world_size)
            start = time.process_time()
            forecast = fz.plan(tx, params, world_size=world_size)
            seconds = (f"{value:.2f}" for value in (time.process_time() - start, run["init"], run["step"]))
            good &= (exact := forecast.sent_bytes == run["sent_bytes"])
            counts = run["calls"], run["collectives"], run["votes"], size(run["sent_bytes"])
            rows.append((f"stage {stage}", world_size, *seconds, *counts, "yes" if exact else "no"))
    print(f"{forecast.parameters:,} parameters; CPU time on {meters.hardware('cpu')}\n{table(rows)}")
    return 0 if good else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    real = commands.add_parser("measured", help="predicted against measured bytes sent and peak memory")
    real.add_argument("--ranks", type=int, default=2)
    real.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() > 1 else "cpu"
    )
    real.add_argument("--width", type=int, default=768)
    real.add_argument("--layers", type=int, default=12)
    real.add_argument("--dtypes", nargs="+", choices=PRECISIONS, default=PRECISIONS[:2])
    real.set_defaults(run=measured)
    fake = commands.add_parser("scale", help="the host's work in a step of a 70B job, by world size")
    fake.add_argument("--worlds", type=int, nargs="+", default=(8, 1024))
    fake.add_argument("--stages", type=int, nargs="+", choices=range(4), default=range(4))
    fake.set_defaults(run=scale)
    args = parser.parse_args()
    return args.run(args)


if __name__ == "__main__":
    sys.exit(main())
