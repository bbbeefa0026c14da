"""Trains a tiny model under the real DeepSpeed, and records what a reader of its checkpoint must find.

    export DS_ACCELERATOR=cpu
    torchrun --nproc-per-node 2 -m tests.checkpoint.deepspeed_run OUT 1-fp32 2-scaled 3-bf16

For each STAGE-DTYPE, OUT/STAGE-DTYPE holds the checkpoint after `SAVED` steps and `expected.safetensors`:
the masters and moments at that point, read through DeepSpeed's own accessors, and the masters after
`STEPS` steps. The folders under data/deepspeed were written by these commands.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn

SAVED, STEPS, ROWS = 3, 6, 6
ADAM = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-6}
DECAY = 0.1


class Net(nn.Module):
    """Has a tied weight, a frozen leaf, two buffers, and sizes that nothing divides."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 5)
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight
        self.up.bias.requires_grad_(False)
        self.register_buffer("gain", torch.rand(5) + 0.5)
        self.register_buffer("shift", torch.randint(1, 11, ()))

    def forward(self, tokens):
        hidden = self.down(self.up(self.embed(tokens)).tanh())
        logits = self.head(hidden * self.gain.to(hidden.dtype))
        return nn.functional.cross_entropy(logits.float(), (tokens + self.shift) % 11)


def batch(step, rank=0, world=1):
    return torch.randint(11, (ROWS,), generator=torch.Generator().manual_seed(step)).chunk(world)[rank]


def save(engine, out, scaled):
    """DeepSpeed refuses fp16 on many CPUs, so a "scaled" run is fp32, saved with a scaler driven by hand."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    with ExitStack() as stack:
        if scaled:
            scaler = DynamicLossScaler(512, 100, min_scale=1, delayed_shift=3, consecutive_hysteresis=False)
            for overflow in [
                True,
                True,
                True,
                False,
                False,
            ]:  # Leaves scale 256, hysteresis 1, 2 clean steps.
                scaler.update_scale(overflow)
            stack.enter_context(mock.patch.object(engine.optimizer, "loss_scaler", scaler))
        engine.save_checkpoint(out, client_state={"epoch": 2})


def run(out, stage, dtype):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model = Net()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p for p in trained.values() if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in trained.values() if p.ndim == 1], "weight_decay": 0.0},
    ]
    config = {
        "train_micro_batch_size_per_gpu": ROWS // world,
        "zero_optimization": {"stage": stage, "sub_group_size": 20, "reduce_bucket_size": 1000},
        "bf16": {"enabled": dtype.startswith("bf16")},
        "gradient_clipping": 0.0,
    }
    if dtype == "bf16wrap":  # Selects BF16_Optimizer, which has a file layout of its own.
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, **ADAM), config=config)
    expected = {}
    for step in range(STEPS):
        if step == SAVED:
            save(engine, out, dtype == "scaled")
            if stage < 3:  # The accessors are linked before the second group has moments. Link them again.
                engine.optimizer._hp_optimizer_states_linked = False
                engine.optimizer._lazy_init_hp_params_optimizer_state()
            for name, p in trained.items():
                expected[f"param/{name}"] = safe_get_full_fp32_param(p).clone()
                expected[f"mu/{name}"] = safe_get_full_optimizer_state(p, "exp_avg").clone()
                expected[f"nu/{name}"] = safe_get_full_optimizer_state(p, "exp_avg_sq").clone()
        engine.backward(engine(batch(step, rank, world)))
        engine.step()
    expected |= {f"final/{name}": safe_get_full_fp32_param(p).clone() for name, p in trained.items()}
    if rank == 0:
        save_file(expected, out / "expected.safetensors")
        for script in out.glob("*.py"):
            script.unlink()


if __name__ == "__main__":
    import deepspeed

    deepspeed.init_distributed("gloo")
    for case in sys.argv[2:]:
        stage, dtype = case.split("-")
        run(Path(sys.argv[1], case), int(stage), dtype)
