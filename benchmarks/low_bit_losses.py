"""Trains with AdamW in 7 bytes a parameter and with fp32 state, and compares the validation losses.

    python benchmarks/low_bit_losses.py [--models demo distilgpt2] [--json FILE] [--svg FILE]

Both sides compute in bf16, from the same weights, batches and dropout. The text is the prose of Python's help
topics, of which every tenth paragraph is held out. Runs that the JSON file already holds are not repeated.
It fails if the last losses of any pair differ by more than 1%.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import fzero as fz
from fzero.demo.gpt import GPT
from fzero.demo.text import read_text, windows

STATES = {
    "fp32 state": ({}, {}),
    "7 bytes": ({"master_bits": 24, "grad_dtype": torch.bfloat16}, {"state_dtype": torch.int8}),
}
TOLERANCE = 0.01


@dataclass(frozen=True)
class Task:
    seeds: int
    steps: int
    evaluations: int
    rows: int
    context: int
    validation_rows: int
    lr: float
    betas: tuple[float, float]


TASKS = {
    "demo": Task(3, 600, 12, rows=32, context=32, validation_rows=512, lr=1e-2, betas=(0.9, 0.95)),
    "distilgpt2": Task(1, 48, 4, rows=4, context=64, validation_rows=32, lr=1e-4, betas=(0.9, 0.999)),
}


def model_and_tokens(name, task):
    """A module, a function from its output to logits, and tokens for training and for validation."""
    paragraphs = bytes(read_text().tolist()).decode().splitlines()
    parts = [
        "\n".join(x for i, x in enumerate(paragraphs) if (i % 10 == 0) == held) for held in (False, True)
    ]
    if name == "demo":
        return GPT(context=task.context), lambda out: out, [torch.tensor(list(x.encode())) for x in parts]
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", model_max_length=1 << 30)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False).train()
    return model, lambda out: out.logits, [torch.tensor(tokenizer(x).input_ids) for x in parts]


def train(name, task, seed, state_name):
    """The validation loss by step."""
    precision, moments = STATES[state_name]
    rate = fz.schedules.cosine(task.lr, total_steps=task.steps, warmup_steps=task.steps // 20)
    optimizer = fz.adamw(rate, betas=task.betas, **moments)
    tx = fz.chain(fz.mixed_precision(torch.bfloat16, **precision), fz.clip(1.0), optimizer)
    torch.manual_seed(seed)
    model, logits_of, (text, held_out) = model_and_tokens(name, task)
    params, apply = fz.from_module(model)

    def loss_fn(params, rows):
        if rows.is_cpu:  # most CPUs multiply bf16 far faster by way of fp32; the layers' outputs stay bf16
            params = {path: weight.float() for path, weight in params.items()}
        return F.cross_entropy(
            logits_of(apply(params, rows[:, :-1])).flatten(0, 1).float(), rows[:, 1:].flatten()
        )

    state, step = fz.init(tx, params, seed=seed, donate=True), fz.make_step(tx, loss_fn)
    validation = held_out.unfold(0, task.context + 1, task.context)[: task.validation_rows].to(state.device)
    curve = []
    for index in range(task.steps + 1):
        if index % max(task.steps // task.evaluations, 1) == 0 or index == task.steps:
            curve.append([index, fz.evaluate(loss_fn, state, validation).item()])
            print(f"{name}, seed {seed}, {state_name}: step {index}, {curve[-1][1]:.4f}", file=sys.stderr)
        if index < task.steps:
            rows = windows(text, task.rows, task.context + 1, seed=seed * task.steps + index)
            state, _ = step(state, rows.to(state.device))
    return curve


def compare(label, runs):
    wide, narrow = (runs[each][-1][1] for each in STATES)
    print(
        f"{label}: {wide:.4f} with fp32 state, {narrow:.4f} in 7 bytes, {narrow / wide - 1:+.2%}", flush=True
    )
    return narrow / wide - 1


def draw(curves, file):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(curves), 2.8), layout="constrained")
    for axes, (name, seeds) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        for runs in seeds.values():
            for (label, curve), style in zip(runs.items(), ("C0-", "C1--"), strict=True):
                # The loss of a model that knows nothing would flatten the rest.
                axes.plot(*zip(*curve[name == "demo" :], strict=True), style, linewidth=1, label=label)
        axes.set(
            title=f"{name}, {len(seeds)} seed{'s' * (len(seeds) > 1)}",
            xlabel="step",
            ylabel="validation loss",
        )
        axes.legend(axes.lines[:2], STATES, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fzero"}):
        figure.savefig(file, metadata={"Date": None})


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--json", type=Path, help="keep the curves here")
    parser.add_argument("--svg", type=Path, help="draw the curves here")
    args = parser.parse_args(argv)
    curves = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    gaps = []
    for name in args.models:
        for seed in range(TASKS[name].seeds):
            runs = curves.setdefault(name, {}).setdefault(str(seed), {})
            for state_name in [each for each in STATES if each not in runs]:
                runs[state_name] = train(name, TASKS[name], seed, state_name)
                if args.json:
                    args.json.write_text(json.dumps(curves))
            gaps.append(compare(f"{name}, seed {seed}", runs))
    if args.svg:
        draw({name: curves[name] for name in args.models}, args.svg)
    return int(max(map(abs, gaps)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
