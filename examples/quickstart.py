"""Trains a language model of bytes with all four transforms.

python examples/quickstart.py
torchrun --nproc-per-node 2 examples/quickstart.py --text book.txt
"""

import argparse
import itertools

import torch
import torch.nn.functional as F
from byte_lm import ByteLM, rows_of

import fzero as fz

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--text", help="a text file; by default Python's help topics")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()
rows = rows_of(args.text, 33)

tx = fz.chain(
    fz.mixed_precision(torch.bfloat16),
    fz.accumulate(2),
    fz.clip(1.0),
    fz.adamw(fz.schedules.cosine(1e-2, total_steps=args.steps, warmup_steps=args.steps // 20)),
    fz.shard_optimizer(fz.zero(2)),
)
params, apply = fz.from_module(ByteLM(context=32))


def loss_fn(params, rows):
    logits = apply(params, rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


state = fz.init(tx, params)
step = fz.make_step(tx, loss_fn)
for index, batch in enumerate(itertools.islice(fz.extras.Loader(rows, 32).endless(), args.steps)):
    state, metrics = step(state, batch)
    if fz.rank() == 0 and (index % 50 == 0 or index == args.steps - 1):
        print(f"step {index + 1}: loss {metrics.loss:.3f}")

sample = fz.evaluate(lambda params, prompt: apply.bind(params).complete(prompt, 200), state, rows[0, :8])
if fz.rank() == 0:
    print(sample)
