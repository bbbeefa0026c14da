"""Writes Adafactor as a rule, and trains with it at stage 3.

    torchrun --nproc-per-node 2 examples/custom_rule.py

Adafactor takes means over rows and columns, so it needs whole matrices. With `per_leaf=True` each matrix goes
to one rank, which also keeps its state. The rule itself knows nothing of ranks.
"""

import argparse
import itertools

import torch.nn.functional as F
from byte_lm import ByteLM, rows_of

import fzero as fz

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--text", help="a text file; by default Python's help topics")
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()
loader = fz.extras.Loader(rows_of(args.text, 33), 16)


def rms(x):
    return x.square().mean().sqrt()


def adafactor(lr, eps=2**-23):
    """The maths of `torch.optim.Adafactor`, for matrices."""

    def init(params):
        return {
            path: {"count": w.new_zeros(()), "rows": w.new_zeros(len(w)), "columns": w.new_zeros(w.shape[1])}
            for path, w in params.items()
        }

    def update(grads, state, params):
        updates, new_state = {}, {}
        for path, grad in grads.items():
            count = state[path]["count"] + 1
            rows = state[path]["rows"].lerp(grad.square().mean(1), count**-0.8)
            columns = state[path]["columns"].lerp(grad.square().mean(0), count**-0.8)
            variance = rows.outer(columns) / rows.mean().clamp(min=eps)
            direction = grad / variance.sqrt().clamp(min=eps)
            size = count.rsqrt().clamp(max=lr) * rms(params[path]).clamp(min=1e-3)
            updates[path] = -size * direction / rms(direction).clamp(min=1)  # this is added to the weight
            new_state[path] = {"count": count, "rows": rows, "columns": columns}
        return updates, new_state

    return fz.rule(init, update, per_leaf=True, name="adafactor")


model = ByteLM(context=32)
params, apply = fz.from_module(model)


def loss_fn(params, rows):
    return F.cross_entropy(apply(params, rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


tx = fz.chain(
    fz.clip(1.0),
    fz.partition({lambda path, shape: len(shape) == 2: adafactor(0.05), "*": fz.sgd(0.1)}),
    fz.shard_optimizer(fz.zero(3)),
)
state, step = fz.init(tx, params), fz.make_step(tx, loss_fn)
for index, batch in enumerate(itertools.islice(loader.endless(), args.steps)):
    state, metrics = step(state, batch)
    if fz.rank() == 0 and (index % 50 == 0 or index == args.steps - 1):
        print(f"step {index + 1}: loss {metrics.loss:.3f}")
