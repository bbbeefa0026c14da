"""Counts the Python calls that a stage 3 step makes above a plain loop, beside FSDP2's.

    python benchmarks/calls.py [--layers 32] [--microbatches 4] [--profile] [--json FILE]

On a GPU, these calls must keep ahead of the kernels. The model is Llama-8B at a 128th of its width, on rank 0
of 8 in torch's fake process group. Its own units are larger than those of the 8B model, so it also runs with
the 8B model's. The collectives are the backend's own, as on NCCL, unless --pairwise asks for those of CPUs.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from llama import LLAMA_8B, Llama
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import fzero as fz
from fzero.layout.tree import describe
from fzero.lowering.plan import Plan
from fzero.planner.forecast import table
from fzero.transforms.recipe import recipe_of

RANKS, NARROWER, TARGET = 8, 128, 0.5


def narrow_llama(layers):
    width, hidden, vocab = (size // NARROWER for size in (LLAMA_8B.width, LLAMA_8B.hidden, LLAMA_8B.vocab))
    return Llama(
        LLAMA_8B._replace(layers=layers, width=width, hidden=hidden, vocab=vocab, heads=4, kv_heads=1)
    )


def torch_step(model, batch):
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, 0.0, fused=True)

    def step():
        for row in batch.split(1):
            model(row).sum().backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def fsdp2_step(model, batch):
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in [*model.layers, model]:
        fully_shard(block, mesh=mesh)
    return torch_step(model, batch)


def fzero_step(model, batch, **sharding):
    layout = fz.shard_optimizer(fz.zero(3), **sharding)
    # The fake group delivers no values, so a step may be skipped. That is decided on the device.
    tx = fz.chain(fz.accumulate(len(batch)), fz.clip(1.0), fz.adamw(0.0), fz.skip_limit(10**6), layout)
    params, apply = fz.from_module(model)
    state, update = fz.init(tx, params, device="cpu"), fz.make_step(tx, lambda p, x: apply(p, x).sum())

    def step():
        nonlocal state
        state, _ = update(state, batch)

    return step


def units_of(model, **sharding):
    recipe = recipe_of(fz.chain(fz.adamw(0.0), fz.shard_optimizer(fz.zero(3), **sharding)))
    return Plan(recipe, describe(fz.from_module(model)[0])[0], 0, RANKS, "cpu").units


def like_the_8b_model(layers):
    """The sizes that give the narrow model the sharded units that the wide one gets by default."""
    with torch.device("meta"):
        wide, narrow = Llama(LLAMA_8B._replace(layers=layers)), narrow_llama(layers)
    sharded = [unit for unit in units_of(wide) if unit.lazy]
    size = max(unit.numel for unit in sharded if len(unit.segments) > 1) // NARROWER**2
    sharding = {"bucket_size": size, "replicate_below": LLAMA_8B.width // NARROWER + 1}
    assert sum(unit.lazy for unit in units_of(narrow, **sharding)) == len(sharded)
    return sharding


def count_calls(step):
    """By file, the calls of Python functions; and the number of calls of built-in ones."""
    by_file, built_in = Counter(), 0

    def count(frame, event, arg):
        nonlocal built_in
        built_in += event == "c_call"
        if event == "call":
            by_file[frame.f_code.co_filename] += 1

    sys.setprofile(count)
    try:
        step()
    finally:
        sys.setprofile(None)
    return by_file, built_in


def measure(layers, microbatches, rounds):
    batch, sharding = torch.zeros(microbatches, 4, dtype=torch.int64), like_the_8b_model(layers)
    steps = {
        "plain loop": torch_step(narrow_llama(layers), batch),
        "FSDP2": fsdp2_step(narrow_llama(layers), batch),
        "fzero": fzero_step(narrow_llama(layers), batch),
        "fzero, 8B's units": fzero_step(narrow_llama(layers), batch, **sharding),
    }
    seconds = {name: [] for name in steps}
    for _ in range(2 + rounds):
        for name, step in steps.items():
            start = time.process_time()
            step()
            seconds[name].append(time.process_time() - start)
    results = {}
    for name, step in steps.items():
        by_file, built_in = count_calls(step)
        ms = 1e3 * statistics.median(seconds[name][2:])
        results[name] = {"calls": by_file.total(), "built_in": built_in, "ms": ms, "by_file": by_file}
    return results


def share(results, name, figure):
    """What the contender adds to a plain loop, over what FSDP2 adds."""
    own, plain, peer = (results[each][figure] for each in (name, "plain loop", "FSDP2"))
    return (own - plain) / (peer - plain)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=LLAMA_8B.layers)
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7, help="that are timed")
    parser.add_argument("--pairwise", action="store_true", help="send between pairs, as on gloo")
    parser.add_argument("--profile", action="store_true", help="list the files that the calls go to")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if not args.pairwise:
        os.environ["FZERO_COLLECTIVES"] = "native"
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    results = measure(args.layers, args.microbatches, args.rounds)
    rows = [
        ("a step", "Python calls", "over FSDP2's", "built-in calls", "over FSDP2's", "ms", "over FSDP2's")
    ]
    for name, row in results.items():
        cells = ((round(row[x]), f"{share(results, name, x):.2f}") for x in ("calls", "built_in", "ms"))
        rows.append((name, *(cell for pair in cells for cell in pair)))
    print(f"The ratios are of what lies above the plain loop. The target for Python calls is {TARGET}.")
    print(table(rows))
    ours = [name for name in results if name.startswith("fzero")]
    if args.profile:
        for name in ours:
            added = (results[name]["by_file"] - results["plain loop"]["by_file"]).most_common(20)
            print(f"\n{table([(name, 'calls'), *(('/'.join(Path(x).parts[-2:]), n) for x, n in added)])}")
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return int(any(share(results, name, "calls") > TARGET for name in ours))


if __name__ == "__main__":
    sys.exit(main())
