"""Runs fzero beside DDP, ZeroRedundancyOptimizer, FSDP2 and DeepSpeed, on the same GPT and data.

    python benchmarks/compare.py [--measure time] [--tokens 512] [--json FILE] [--plot FILE]
    torchrun --nproc-per-node 8 benchmarks/compare.py --dtype bf16 --tokens 4096
    python benchmarks/compare.py --only 'fzero-*' ddp ddp:bucket_mb=100

Time is measured in heats, one for each stage, because all contenders at once would not fit in memory.
Within a heat they take turns step by step, and a ratio never spans two heats. Memory is measured in a fresh
process for each contender. The exit status is 1 if the contenders disagree on the loss.
"""

import argparse
import ast
import copy
import dataclasses
import gc
import json
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import meters
import report
import torch
import torch.distributed as dist
from contenders import CONTENDERS, DTYPES, GPU_WORKLOAD, Workload
from launch import Launcher

WARM_UP = 2  # DDP rebuilds its buckets, and DeepSpeed traces its modules, in the first steps
MEMORY_STEPS = 3


def time_heat(device, work, heat, rounds):
    """Runs on each rank. The last step of the warm-up is the one whose collectives are counted."""
    model = work.model(device)
    steps = {each.name: each.build(copy.deepcopy(model), work, each.stage, **each.fast) for each in heat}
    del model
    found = {name: {"losses": [], "seconds": [], "written": []} for name in steps}
    for number in range(WARM_UP + rounds):
        tokens = work.batch(number, dist.get_rank(), device)
        names = list(steps)
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if number == WARM_UP - 1:
                with meters.Traffic() as traffic:
                    loss = steps[name](tokens)
                found[name] |= {"collectives": traffic.collectives, "sent_bytes": traffic.sent_bytes}
            else:
                before = meters.written_bytes() if device.type == "cpu" else None
                loss, seconds = meters.timed(device, steps[name], tokens)
            found[name]["losses"].append(float(loss))
            if number >= WARM_UP:
                found[name]["seconds"].append(seconds)
                found[name]["written"] += [] if before is None else [meters.written_bytes() - before]
        if number == 0:
            gc.collect()
            gc.freeze()  # or one contender would pay for scanning the objects of all
    return found


def weigh(device, work, contender):
    """Runs on each rank. The peak is that of whole steps, above the memory in use after one tiny step."""

    def train(work, steps):
        step = contender.build(work.model(device), work, contender.stage, **contender.lean)
        meters.reset_peak(device)
        losses = [float(step(work.batch(number, dist.get_rank(), device))) for number in range(steps)]
        return losses, meters.peak(device)

    if device.type == "cpu":
        meters.return_freed_memory()
    train(dataclasses.replace(work, width=16, layers=1, heads=1, tokens=min(8, work.length)), 1)
    baseline = meters.reset_peak(device)
    losses, peak = train(work, MEMORY_STEPS)
    return {"losses": losses, "peak_bytes": peak - baseline}


def heats(chosen, standard):
    """On the standard workload every stage is held against DDP, so it runs in all heats."""
    for stage in sorted({each.stage for each in chosen}):
        heat = [each for each in chosen if each.stage == stage]
        if standard and stage > 0 and any(each.name.startswith("fzero") for each in heat):
            heat += [each for each in chosen if each.name == "ddp"]
        yield stage, heat


def choose(patterns):
    """The contenders that match `NAME` or `NAME:KEY=VALUE,...`, where a name may be a glob."""
    chosen = {}
    for pattern in patterns:
        glob, colon, text = pattern.partition(":")
        try:
            pairs = [pair.split("=") for pair in text.split(",") if pair]
            settings = {key: ast.literal_eval(value) for key, value in pairs}
        except (ValueError, SyntaxError) as error:
            raise ValueError(f"settings are KEY=VALUE with Python values, not {text!r}") from error
        matches = [each for name, each in CONTENDERS.items() if fnmatchcase(name, glob)]
        if not matches:
            raise ValueError(f"no contender matches {glob!r}; there are {', '.join(CONTENDERS)}")
        for each in matches:
            name = each.name + colon + text
            chosen[name] = dataclasses.replace(
                each, name=name, fast=each.fast | settings, lean=each.lean | settings
            )
    return list(chosen.values())


def parse(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, gpus = parser.add_argument, torch.cuda.device_count()
    add("--only", nargs="+", default=["*"], metavar="NAME[:KEY=VALUE,...]", help=", ".join(CONTENDERS))
    add("--measure", nargs="+", choices=["time", "memory"], default=["time", "memory"])
    notes = {
        "tokens": "a rank and microbatch",
        "context": "the longest row; more tokens make more rows",
        "accumulate": "microbatches a step",
        "clip": "the largest gradient norm, or 0",
    }
    for field in dataclasses.fields(Workload):
        kind = {"choices": list(DTYPES)} if field.name == "dtype" else {"type": field.type}
        defaults = f"default: {field.default}, or {getattr(GPU_WORKLOAD, field.name)} on a GPU"
        add(f"--{field.name}", help=f"{notes.get(field.name, '')} ({defaults})", **kind)
    add("--rounds", type=int, default=5, help="timed steps of each contender")
    add("--device", choices=["cpu", "cuda"], default="cuda" if gpus else "cpu")
    add("--ranks", type=int, help="without torchrun; default: one for each GPU, or two on a CPU")
    add("--threads", type=int, default=1, help="a rank")
    add("--json", type=Path, help="also write the results here")
    add("--plot", type=Path, help="also draw them here: .svg, .png or .pdf")
    args = parser.parse_args(argv)
    if args.ranks is None:
        args.ranks = gpus if args.device == "cuda" else 2
    for name, value in vars(args).items():
        if type(value) is int and value < 1:
            parser.error(f"--{name} must be at least 1, not {value}")
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Workload)}
    base = GPU_WORKLOAD if args.device == "cuda" else Workload()
    work = dataclasses.replace(base, **{name: value for name, value in given.items() if value is not None})
    if work.tokens % work.length:
        parser.error(f"--tokens ({work.tokens}) must be a multiple of --context ({work.context})")
    try:
        return args, work, choose(args.only)
    except ValueError as error:
        parser.error(str(error))


def main(argv=None):
    args, work, chosen = parse(argv)
    present = [each for each in chosen if not each.missing]
    launcher = Launcher(args.device, args.ranks, args.threads, {each.needs for each in present})
    params = sum(param.numel() for param in work.model(torch.device("meta")).parameters())

    def run(label, function, *arguments):
        if launcher.rank == 0:
            print(label, file=sys.stderr, flush=True)
        return launcher.run(function, work, *arguments)

    standard = (work, args.device, launcher.ranks, args.threads) == (Workload(), "cpu", 2, 1)
    times, memory = [], []
    for stage, heat in heats(present, standard) if "time" in args.measure else ():
        by_rank = run(f"timing {', '.join(each.name for each in heat)}", time_heat, heat, args.rounds)
        for each in heat:
            row = {"name": each.name, "stage": stage, "settings": each.fast}
            times.append(row | report.join_times([found[each.name] for found in by_rank]))
    for each in present if "memory" in args.measure else ():
        row = {"name": each.name, "stage": each.stage, "settings": each.lean}
        memory.append(row | report.join_memory(run(f"weighing {each.name}", weigh, each), params))
    results = report.judge(
        {
            "hardware": meters.hardware(args.device),
            "device": args.device,
            "ranks": launcher.ranks,
            "threads": args.threads,
            "versions": report.versions(),
            "workload": dataclasses.asdict(work),
            "params": params,
            "time": times,
            "memory": memory,
            "skipped": {each.name: f"{each.needs} is not installed" for each in chosen if each.missing},
        },
        standard,
    )
    if launcher.rank == 0:
        report.show(results)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
        if args.plot:
            report.plot(results, args.plot)
    return int(not results["loss"]["same"])


if __name__ == "__main__":
    sys.exit(main())
