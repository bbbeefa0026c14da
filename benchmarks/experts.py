"""Compares expert parallelism with stage 3 on a mixture of experts: bytes sent, and the time of a step.

    python benchmarks/experts.py [--experts 32] [--width 512] [--tokens 256] [--rounds 9] [--json FILE]

Both train one Qwen3-MoE on the same batches, and take turns in one pair of processes. CPU ranks talk over
gloo, unless FZERO_COLLECTIVES says otherwise.
"""

import argparse
import json
import os
import time
from pathlib import Path

import meters
import torch
from launch import Launcher
from rich.console import Console
from rich.table import Table

import fzero as fz
from fzero.comm.collectives import traffic

STAGE_3, PARALLEL = "stage 3", "expert parallelism"
VOCABULARY, WARM_UP = 256, 2


def build(args):
    import transformers

    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=args.width,
        moe_intermediate_size=args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_experts=args.experts,
        num_experts_per_tok=args.top,
        output_router_logits=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.Qwen3MoeForCausalLM(config)


class Run:
    def __init__(self, device, params, apply, split):
        layout = fz.shard_optimizer(fz.zero(3, split=split), mesh={"experts": fz.world_size()})
        tx = fz.chain(fz.adamw(1e-4), layout)
        self.device, self.state = device, fz.init(tx, params, device=device)
        self.step = fz.make_step(tx, lambda p, tokens: apply(p, tokens, labels=tokens).loss)

    def __call__(self, tokens):
        sent, cpu = traffic.sent_bytes, time.process_time()
        (self.state, metrics), seconds = meters.timed(self.device, self.step, self.state, tokens)
        return {
            "seconds": seconds,
            "cpu_seconds": time.process_time() - cpu,
            "sent_bytes": traffic.sent_bytes - sent,
            "loss": metrics.loss.item(),
        }


def measure(device, args):
    """For each contender and figure, this rank's value in each round."""
    from fzero import hf

    params, apply = fz.from_module(build(args))
    runs = {
        STAGE_3: Run(device, params, apply, {}),
        PARALLEL: Run(device, params, *hf.parallelize(apply, experts="experts")),
    }
    generator, steps = torch.Generator().manual_seed(fz.rank()), {name: [] for name in runs}
    for _ in range(WARM_UP + args.rounds):
        tokens = torch.randint(VOCABULARY, (1, args.tokens), generator=generator)
        for name, run in runs.items():
            steps[name].append(run(tokens))
    return {name: {key: [x[key] for x in own[WARM_UP:]] for key in own[0]} for name, own in steps.items()}


def worst_of(ranks):
    """The same, for the rank with the highest value in each round."""
    return {
        name: {key: list(map(max, zip(*(x[name][key] for x in ranks), strict=True))) for key in figures}
        for name, figures in ranks[0].items()
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--width", type=int, default=512, help="of the model, and of each expert")
    parser.add_argument("--top", type=int, default=2, help="experts for each token")
    parser.add_argument("--tokens", type=int, default=256, help="for each rank")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if args.device == "cpu":
        os.environ.setdefault("FZERO_COLLECTIVES", "pairwise")
    launcher = Launcher(args.device, args.ranks, threads=1, preload=["fzero.hf"])
    runs = worst_of(launcher.run(measure, args))
    if launcher.rank:
        return
    title = f"{launcher.ranks} ranks, {meters.hardware(args.device)}"
    table = Table(
        "Layout", "Sent a step, MB", "Step, ms: median (range)", "CPU, ms", "Last loss", title=title
    )
    for name, run in runs.items():
        low, median, high = meters.spread(run["seconds"])
        sent, cpu = max(run["sent_bytes"]) / 1e6, meters.spread(run["cpu_seconds"])[1]
        times = f"{median:.0f} ({low:.0f}-{high:.0f})"
        table.add_row(name, f"{sent:.1f}", times, f"{cpu:.0f}", f"{run['loss'][-1]:.6f}")
    ours, theirs = runs[PARALLEL], runs[STAGE_3]
    report = {
        "share_of_bytes": meters.ratio(ours["sent_bytes"], theirs["sent_bytes"]),
        "speedup": meters.ratio(theirs["seconds"], ours["seconds"]),
        "loss_difference": max(abs(a - b) for a, b in zip(ours["loss"], theirs["loss"], strict=True)),
        "runs": runs,
    }
    Console(width=120).print(table)
    print(
        f"Expert parallelism sends {report['share_of_bytes']:.1%} of stage 3's bytes, and runs at "
        f"{report['speedup']:.2f}x its speed. The losses differ by at most {report['loss_difference']:.1e}."
    )
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
