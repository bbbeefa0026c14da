"""Trains a byte-level GPT with all four transforms: the loop of `fzero demo`.

python examples/quickstart.py
torchrun --nproc-per-node 2 examples/quickstart.py --text book.txt
"""

import argparse

import torch
import torch.nn.functional as F

import fzero as fz
from fzero.demo.gpt import GPT
from fzero.demo.text import read_text, windows

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--text", help="a text file; by default Python's help topics")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()
text = read_text(args.text, at_least=33)

tx = fz.chain(
    fz.mixed_precision(torch.bfloat16),
    fz.accumulate(2),
    fz.clip(1.0),
    fz.adamw(fz.schedules.cosine(1e-2, total_steps=args.steps, warmup_steps=args.steps // 20)),
    fz.shard_optimizer(fz.zero(2)),
)
params, apply = fz.from_module(GPT(context=32))


def loss_fn(params, rows):
    logits = apply(params, rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


state = fz.init(tx, params)
step = fz.make_step(tx, loss_fn)
for index in range(args.steps):
    state, metrics = step(state, windows(text, 16, 33, seed=index * fz.world_size() + fz.rank()))
    if fz.rank() == 0 and (index % 50 == 0 or index == args.steps - 1):
        print(f"step {index + 1}: loss {metrics.loss:.3f}")

sample = fz.evaluate(
    lambda params, prompt: apply.bind(params).generate(prompt, 200), state, text[None, :8].long()
)
if fz.rank() == 0:
    print(bytes(sample[0].tolist()).decode(errors="replace"))
