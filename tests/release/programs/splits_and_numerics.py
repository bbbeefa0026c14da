"""Collectives in a loss, a split, the tiled loss, AdamW in 7 bytes, reproducible runs, and a plan."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fzero as fz
from fzero import collectives

torch.manual_seed(0)
params = {"up": torch.randn(32, 4), "down": torch.randn(4, 32) / 6}
x, labels = torch.randn(8, 4), torch.randint(4, (8,))
world = fz.world_size()


def forward(params, x):
    return (x @ params["up"].T).tanh() @ params["down"].T


def check_a_step(layout, loss_fn, batch, plain_loss):
    tx = fz.chain(fz.sgd(0.1), layout)
    state, _ = fz.make_step(tx, loss_fn)(fz.init(tx, params), batch)
    grads = torch.func.grad(plain_loss)(params)
    assert_close(fz.full_params(state), {name: params[name] - 0.1 * grads[name] for name in params})


def contrastive(params, x):
    own = forward(params, x)
    targets = torch.arange(len(x)) + len(x) * collectives.axis_index()
    return F.cross_entropy(own @ collectives.all_gather(own).T, targets)


check_a_step(
    fz.shard_optimizer(fz.zero(3)),
    contrastive,
    x.chunk(world)[fz.rank()],
    lambda params: F.cross_entropy(forward(params, x) @ forward(params, x).T, torch.arange(8)),
)

split = {"up": fz.Split("tensor", 0), "down": fz.Split("tensor", 1)}
layout = fz.shard_optimizer(fz.zero(3, split=split), mesh={"data": 1, "tensor": world})
assert fz.data_shard(layout) == (0, 1)
[batch] = fz.extras.Loader(x, batch_size=8, shuffle=False, layout=layout)
check_a_step(
    layout,
    lambda params, x: F.cross_entropy(collectives.psum(forward(params, x), "tensor"), labels),
    batch,
    lambda params: F.cross_entropy(forward(params, x), labels),
)

check_a_step(
    fz.shard_optimizer(fz.zero(3)),
    lambda params, x: fz.extras.tiled_cross_entropy(
        (x @ params["up"].T).tanh(), params["down"], labels, tile=3
    ),
    x,
    lambda params: F.cross_entropy(forward(params, x), labels),
)


def train(stage, *rules):
    tx = fz.chain(fz.reproducible(), *rules, fz.shard_optimizer(fz.zero(stage)))
    step = fz.make_step(
        tx, lambda params, x: forward(params, x.to(params["up"].dtype)).float().square().mean()
    )
    state = fz.init(tx, params)
    for batch in fz.extras.Loader(x, batch_size=4, micro_batch_size=1):
        state, _ = step(state, batch)
    return state


small = fz.mixed_precision(torch.bfloat16, master_bits=24), fz.adamw(1e-3, state_dtype=torch.int8)
assert fz.digest(train(0, *small)) == fz.digest(train(3, *small))
# Two steps move a weight by up to 2e-3, and moments of five bits change that by a few hundredths.
usual = fz.full_params(train(0, fz.mixed_precision(torch.bfloat16), fz.adamw(1e-3)))
for name, weight in fz.full_params(train(3, *small)).items():
    assert (weight - usual[name]).norm() < 0.1 * (usual[name] - params[name]).norm()

rates = {
    "preset": "a100",
    "matmul": 1e14,
    "matmul_fp32": 1e13,
    "attention": 1e14,
    "latency": 1e-6,
    "node_size": 8,
}
rates |= dict.fromkeys(["memory", "link", "network", "bus", "host_memory", "disk"], 1e9)
tx = fz.chain(fz.adamw(1e-3), fz.shard_optimizer(fz.zero(3)))
slow, fast = (fz.plan(tx, 1e6, world_size=8, tokens=64, rates=each).timing for each in (rates, "h200"))
assert slow.tokens_per_step == 8 * 64 and slow.step_seconds > fast.step_seconds
