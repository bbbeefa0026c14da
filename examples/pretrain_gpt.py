"""Pre-trains a byte-level GPT, with validation, checkpoints, TensorBoard logs and a loss plot.

    torchrun --nproc-per-node 2 examples/pretrain_gpt.py --text book.txt
    tensorboard --logdir runs/gpt

On SIGTERM or SIGUSR1 it saves and exits with status 1. However it was stopped, the same command resumes from
the last checkpoint, at any number of ranks.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from byte_lm import ByteLM, rows_of

import fzero as fz

try:
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise SystemExit(f"{error}; run `pip install matplotlib tensorboard`") from None

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--text", help="a text file; by default Python's help topics")
parser.add_argument("--out", type=Path, default="runs/gpt", help="a directory that all ranks share")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--every", type=int, default=50, help="steps between validations and checkpoints")
parser.add_argument("--batch", type=int, default=32, help="rows a step, over all ranks")
parser.add_argument("--context", type=int, default=64)
parser.add_argument("--bf16", action="store_true")
args = parser.parse_args()

rows = rows_of(args.text, args.context + 1, at_least=20)
cut = len(rows) - len(rows) // 20  # the last twentieth is held out
loader = fz.extras.Loader(rows[:cut], args.batch)
with torch.device("meta"):  # init makes the weights, from its seed
    params, apply = fz.from_module(ByteLM(context=args.context))


def loss_fn(params, rows):
    logits, targets = apply(params, rows[:, :-1]).float(), rows[:, 1:]
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    return fz.Loss(total, targets.numel())


def validate(state):
    loss, _ = fz.mean_loss(loss_fn, state, rows[cut:][fz.rank() :: fz.world_size()].split(args.batch))
    return float(loss)


def plot(history):
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    steps, *curves = zip(*history, strict=True)
    for label, curve in zip(("training", "validation"), curves, strict=True):
        axes.plot(steps, curve, marker=".", label=label)
    axes.set(xlabel="step", ylabel="loss (nats a byte)")
    axes.legend()
    figure.savefig(args.out / "loss.png")


tx = fz.chain(
    fz.mixed_precision(torch.bfloat16 if args.bf16 else torch.float32),
    fz.accumulate(2),
    fz.clip(1.0),
    fz.adamw(fz.schedules.cosine(1e-2, args.steps, warmup_steps=args.steps // 20), weight_decay=0.1),
    fz.shard_optimizer(fz.zero(2)),
)
checkpoints, history = args.out / "checkpoints", []
state = fz.resume(checkpoints, tx, params, seed=0)
if state.extra:
    loader.seek(state.extra["data"])
    history = list(state.extra["history"])

batches = loader.endless()
with fz.extras.Preemption() as preemption, fz.extras.Monitor(tensorboard=args.out / "logs") as monitor:
    step, stop = monitor.watch(fz.make_step(tx, loss_fn)), False
    while state.calls < args.steps and not stop:
        state, metrics = step(state, next(batches))
        due = state.calls % args.every == 0 or state.calls == args.steps
        if due:
            loss = validate(state)
            history.append([state.calls, float(metrics.loss), loss])
            monitor.log(state, {"validation_loss": loss})
            if fz.rank() == 0:
                print(f"step {state.calls}: loss {metrics.loss:.3f}, validation {loss:.3f}", flush=True)
        stop = preemption.requested()
        if due or stop:
            monitor.flush()
            fz.save(checkpoints, state, extra={"data": loader.position, "history": history}, keep=2)
if preemption.requested():
    raise SystemExit(f"preempted at step {state.calls}; the same command resumes")
if fz.rank() == 0:
    plot(history)
