"""Trains one model under the real DeepSpeed and under fzero, from the same configs, and records the gaps.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 -m tests.interop.follow_deepspeed OUT.json
"""

import copy
import itertools
import json
import sys
from pathlib import Path

import torch
from torch import nn

import fzero as fz

STEPS, MICRO, ACCUMULATE = 30, 3, 2
ADAM = {"lr": 0.01, "betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.1}
OPTIMIZERS = {
    "Adam": ("Adam", ADAM),
    "Adam-coupled": ("Adam", ADAM | {"adam_w_mode": False}),
    "Adam-uncorrected": ("Adam", ADAM | {"bias_correction": False}),
    "AdamW": ("AdamW", ADAM | {"adam_w_mode": False}),
    "torch-AdamW": ("Adam", {"lr": 0.01, "torch_adam": True}),
    "torch-Adam": ("Adam", ADAM | {"torch_adam": True, "adam_w_mode": False}),
    "SGD": ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
}
CYCLE = {
    "cycle_min_lr": 0.002,
    "cycle_max_lr": 0.02,
    "cycle_first_step_size": 8,
    "cycle_second_step_size": 12,
}
SCHEDULERS = {
    "constant": None,
    "WarmupLR": ("WarmupLR", {"warmup_min_lr": 0.001, "warmup_num_steps": 10}),
    "WarmupDecayLR": (
        "WarmupDecayLR",
        {"warmup_max_lr": 0.02, "warmup_num_steps": 6, "total_num_steps": 25, "warmup_type": "linear"},
    ),
    "WarmupCosineLR": (
        "WarmupCosineLR",
        {"warmup_min_ratio": 0.1, "warmup_num_steps": 5, "total_num_steps": 25},
    ),
    "OneCycle": ("OneCycle", CYCLE | {"decay_step_size": 2, "decay_lr_rate": 0.3, "decay_mom_rate": 0.01}),
    "OneCycle-stairs": ("OneCycle", CYCLE | {"cycle_first_stair_count": 3, "cycle_second_stair_count": 4}),
    "LRRangeTest": ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_step_rate": 2}),
    "LRRangeTest-stairs": ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_staircase": True}),
}
CASES = [f"{optimizer}/{scheduler}" for optimizer, scheduler in itertools.product(OPTIMIZERS, SCHEDULERS)]


def config_of(case):
    optimizer, scheduler = case.split("/")
    blocks = {"optimizer": OPTIMIZERS[optimizer], "scheduler": SCHEDULERS[scheduler]}
    return {name: {"type": block[0], "params": dict(block[1])} for name, block in blocks.items() if block} | {
        "train_micro_batch_size_per_gpu": MICRO,
        "gradient_accumulation_steps": ACCUMULATE,
        "gradient_clipping": 0.7,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": (list(OPTIMIZERS).index(optimizer) + list(SCHEDULERS).index(scheduler)) % 4,
            "reduce_bucket_size": 1000,
        },
    }


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5))


def batches():
    generator = torch.Generator().manual_seed(torch.distributed.get_rank())
    return [torch.randn(MICRO * ACCUMULATE, 7, generator=generator) for _ in range(STEPS)]


def loss(forward, x):
    return (forward(x) - 2 * x[:, :5]).square().mean()


def under_deepspeed(config):
    import deepspeed

    net = model()
    engine, *_ = deepspeed.initialize(
        model=net, model_parameters=net.parameters(), config=copy.deepcopy(config)
    )
    for batch in batches():
        for micro in batch.chunk(ACCUMULATE):
            engine.backward(loss(engine, micro))
            engine.step()
        with deepspeed.zero.GatheredParameters(list(net.parameters())):
            weights = {name: p.detach().clone() for name, p in net.named_parameters()}
        yield weights
    engine.destroy()


def under_fzero(config):
    tx = fz.from_deepspeed(config).tx
    params, apply = fz.from_module(model())
    state, step = fz.init(tx, params), fz.make_step(tx, lambda p, x: loss(lambda x: apply(p, x), x))
    for batch in batches():
        state, _ = step(state, batch)
        yield fz.full_params(state)


def distance(ours, theirs):
    return max((ours[name] - theirs[name]).abs().max().item() for name in theirs)


if __name__ == "__main__":
    import deepspeed

    deepspeed.init_distributed("gloo")
    results = {}
    for case in sys.argv[2:] or CASES:
        ours, theirs = list(under_fzero(config_of(case))), list(under_deepspeed(config_of(case)))
        results[case] = {"gap": max(map(distance, ours, theirs)), "moved": distance(theirs[0], theirs[-1])}
    if torch.distributed.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(results))
