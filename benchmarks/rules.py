"""Times the update inside real steps of the 85M GPT under several chains, and measures their peak memory.

    python benchmarks/rules.py [--width 768] [--layers 12] [--rounds 9] [--json FILE]

The chains take turns in one process. Each one's memory is measured in a fresh process.
"""

import argparse
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import meters
import torch
from contenders import ADAMW, Workload, loss_of
from rich.console import Console
from rich.table import Table
from update import probes

import fzero as fz
from fzero import optim
from fzero.update.commit import update

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LION_BYTES = 20  # it reads the weight, the gradient and the moment, and writes two of them
CHAINS = {
    "AdamW": fz.adamw(**ADAMW),
    "AdamW, EMA": fz.chain(fz.adamw(**ADAMW), fz.ema(0.999)),
    "Lion": optim.lion(ADAMW["lr"]),
    "AdamW from primitives": optim.chain(
        optim.scale_by_adam(*ADAMW["betas"], ADAMW["eps"]),
        optim.add_decayed_weights(ADAMW["weight_decay"]),
        optim.scale_by_learning_rate(ADAMW["lr"]),
    ),
    "Adafactor": optim.adafactor(1e-3),
}
FOREACH = "torch's foreach AdamW"


class Run:
    """Each call makes a step, and returns the seconds of its update."""

    def __init__(self, name, work):
        params, apply = fz.from_module(work.model(DEVICE))
        self.state = fz.init(CHAINS[name], params, device=DEVICE, donate=True)
        self.step = fz.make_step(CHAINS[name], lambda p, tokens: loss_of(partial(apply, p), tokens))

    def __call__(self, tokens):
        def timed_update(*args):
            result, self.seconds = meters.timed(DEVICE, update, *args)
            return result

        with mock.patch("fzero.api.step.update", timed_update):
            self.state, _ = self.step(self.state, tokens)
        return self.seconds


class TorchRun:
    def __init__(self, work):
        self.model = work.model(DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), foreach=True, **ADAMW)

    def __call__(self, tokens):
        self.optimizer.zero_grad()
        loss_of(self.model, tokens).backward()
        return meters.timed(DEVICE, self.optimizer.step)[1]


def time_updates(work, rounds):
    runs = {name: Run(name, work) for name in CHAINS} | {FOREACH: TorchRun(work)}
    size = sum(weight.numel() for weight in runs[FOREACH].model.parameters())
    streams = probes(size, DEVICE, "gpu" if DEVICE.type == "cuda" else "cpu")
    times = {name: [] for name in [*runs, *streams]}
    for number in range(rounds + 2):
        for name, run in runs.items():
            times[name].append(run(work.batch(number, 0, DEVICE)))
        for name, (stream, _) in streams.items():
            times[name].append(meters.timed(DEVICE, stream)[1])
    for name in ("AdamW", "AdamW from primitives"):
        ours, theirs = runs[name].state.params["head.weight"], runs[FOREACH].model.head.weight
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    times = {name: seconds[2:] for name, seconds in times.items()}
    bandwidth = max(moved / statistics.median(times[name]) for name, (_, moved) in streams.items())
    return {name: times[name] for name in runs}, size, bandwidth


def peak_bytes(name, work):
    """Of three steps, above the memory in use after a tiny model's step."""
    meters.return_freed_memory()
    tiny = Workload(width=16, layers=1, heads=1)
    Run(name, tiny)(tiny.batch(0, 0, DEVICE))
    before = meters.reset_peak(DEVICE)
    run = Run(name, work)
    meters.reset_peak(DEVICE)
    for number in range(3):
        run(work.batch(number, 0, DEVICE))
    return meters.peak(DEVICE) - before


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--memory", nargs="*", choices=CHAINS, default=list(CHAINS), help="whose to measure")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    work = Workload(width=args.width, layers=args.layers)
    times, size, bandwidth = time_updates(work, args.rounds)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks = {name: pool.submit(peak_bytes, name, work).result() / size for name in args.memory}
    title = f"{size:,} parameters, {meters.hardware(DEVICE.type)}"
    table = Table(
        "Chain", "Update, ms: median (range)", "Over AdamW's", "Peak bytes a parameter", title=title
    )
    for name, seconds in times.items():
        low, median, high = meters.spread(seconds)
        peak = f"{peaks[name]:.2f}" if name in peaks else ""
        table.add_row(
            name,
            f"{median:.1f} ({low:.1f}-{high:.1f})",
            f"{meters.ratio(seconds, times['AdamW']):.2f}x",
            peak,
        )
    report = {
        "lion_share": LION_BYTES * size / statistics.median(times["Lion"]) / bandwidth,
        "primitives_over_foreach": meters.ratio(times["AdamW from primitives"], times[FOREACH]),
        "seconds": times,
        "peak_bytes": peaks,
    }
    Console(width=120).print(table)
    print(f"Lion runs at {report['lion_share']:.0%} of {bandwidth / 1e9:.1f} GB/s.")
    print(f"The primitives take {report['primitives_over_foreach']:.2f}x the time of {FOREACH}.")
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
