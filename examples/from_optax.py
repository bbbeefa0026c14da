"""An optax program, ported line for line. Each `#:` comment is the original of the line below it."""

import argparse

import numpy as np

#: import jax, jax.numpy as jnp, optax
import torch

#:
import fzero as fz

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

random = np.random.default_rng(0)
shapes = {"hidden": {"w": (8, 32), "b": (32,)}, "out": {"w": (32, 1), "b": (1,)}}
#: array = lambda values: jnp.asarray(values, dtype=jnp.float32)
array = lambda values: torch.tensor(values, dtype=torch.float32)  # noqa: E731
params = {
    name: {key: array(0.3 * random.standard_normal(shape)) for key, shape in layer.items()}
    for name, layer in shapes.items()
}


def loss_fn(params, x):
    #: hidden = jnp.tanh(x @ params["hidden"]["w"] + params["hidden"]["b"])
    hidden = torch.tanh(x @ params["hidden"]["w"] + params["hidden"]["b"])
    prediction = hidden @ params["out"]["w"] + params["out"]["b"]
    return ((prediction[:, 0] - x[:, 0] * x[:, 1]) ** 2).mean()


#: schedule = optax.cosine_decay_schedule(0.02, args.steps)
schedule = fz.optim.cosine_decay_schedule(0.02, args.steps)
#: matrices = lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params)
matrices = lambda path, shape: len(shape) > 1  # noqa: E731
#: tx = optax.chain(
tx = fz.optim.chain(
    #: optax.clip_by_global_norm(1.0),
    fz.optim.clip_by_global_norm(1.0),
    #: optax.scale_by_adam(b2=0.99, nesterov=True),
    fz.optim.scale_by_adam(b2=0.99, nesterov=True),
    #: optax.add_decayed_weights(0.01, mask=matrices),
    fz.optim.add_decayed_weights(0.01, mask=matrices),
    #: optax.scale_by_learning_rate(schedule),
    fz.optim.scale_by_learning_rate(schedule),
    #:
    fz.shard_optimizer(fz.zero(3)),
)
#: state = tx.init(params)
state = fz.init(tx, params)
#: value_and_grad = jax.value_and_grad(loss_fn)
value_and_grad = fz.value_and_grad(tx, loss_fn)

for index in range(args.steps):
    #: x = array(random.standard_normal((48, 8)))
    x = array(random.standard_normal((48, 8))).chunk(fz.world_size())[fz.rank()]
    #: loss, grads = value_and_grad(params, x)
    (loss, *_), grads = value_and_grad(state, x)
    #: updates, state = tx.update(grads, state, params); params = optax.apply_updates(params, updates)
    state, _ = fz.apply_gradients(tx, state, grads)
    #: if index % 50 == 0 or index == args.steps - 1:
    if fz.rank() == 0 and (index % 50 == 0 or index == args.steps - 1):
        print(f"step {index + 1}: loss {loss:.4f}")

#: trained = params
trained = fz.full_params(state)
