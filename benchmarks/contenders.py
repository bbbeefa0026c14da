"""One training step in each library: AdamW on the mean loss of all microbatches and ranks, clipped.

A builder takes `(model, workload, stage, **settings)` and returns `step(tokens) -> loss`.
"""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn import functional

import fzero as fz
from fzero.demo.gpt import GPT

ADAMW = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# The fastest of those tried on two CPU ranks, like the builders' defaults. None has been tuned on a GPU.
DEEPSPEED_ON_GLOO = {
    2: {"contiguous_gradients": False},
    3: {"overlap_comm": False, "reduce_scatter": False, "sub_group_size": 4_000_000},
}


@dataclass(frozen=True)
class Workload:
    vocab: int = 256
    width: int = 768
    layers: int = 12
    heads: int = 12
    tokens: int = 32  # a rank and microbatch
    context: int = 512  # more tokens than this make more rows
    dtype: str = "fp32"
    accumulate: int = 1
    clip: float = 1.0

    @property
    def length(self):
        return min(self.tokens, self.context)

    def model(self, device):
        torch.manual_seed(0)
        sizes = {name: getattr(self, name) for name in ("vocab", "width", "layers", "heads")}
        with device:
            model = GPT(**sizes, context=self.length)
        # DeepSpeed makes its masters from the rounded weights, so all start from those.
        return model.to(DTYPES[self.dtype]).float()

    def batch(self, number, rank, device):
        """Tokens of a skewed distribution, so that there is something to learn within a few steps."""
        generator = torch.Generator().manual_seed(number * 100_003 + rank)
        rows = self.accumulate * self.tokens // self.length
        return (torch.rand(rows, self.length + 1, generator=generator) ** 8 * self.vocab).long().to(device)


GPU_WORKLOAD = Workload(tokens=8192, context=1024, dtype="bf16")  # 32 tokens would time kernel launches


def loss_of(forward, tokens):
    return functional.cross_entropy(forward(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


def backward(model, tokens, work, *, autocast=False, scope=lambda last: contextlib.nullcontext()):
    """Accumulates the gradient of the mean loss. Each microbatch runs in `scope(whether it is the last)`."""
    total = 0
    for number, microbatch in enumerate(tokens.chunk(work.accumulate), 1):
        with scope(number == work.accumulate):
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
                loss = loss_of(model, microbatch) / work.accumulate
            loss.backward()
        total = total + loss.detach()
    return total


def torch_step(model, optimizer, work, **options):
    params = list(model.parameters())

    def step(tokens):
        loss = backward(model, tokens, work, **options)
        if work.clip:
            torch.nn.utils.clip_grad_norm_(params, work.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def compute(model, work, stage):
    """Forward and backward alone, with no communication and no update."""
    model.to(DTYPES[work.dtype])

    def step(tokens):
        model.zero_grad()
        return backward(model, tokens, work)

    return step


def plain(model, work):
    """PyTorch on one device: autocast if the workload is 16-bit, and fused AdamW."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    return torch_step(model, optimizer, work, autocast=work.dtype != "fp32")


def fzero(model, work, stage, *, fp32_grads=False, reproducible=False, **settings):
    """fzero's defaults, but that in bf16 the gradients are bf16 too, as all peers send them."""
    dtype, device = DTYPES[work.dtype], next(model.parameters()).device
    tx = fz.chain(
        *[fz.mixed_precision(dtype, grad_dtype=torch.float32 if fp32_grads else dtype)]
        * (dtype != torch.float32),
        fz.accumulate(work.accumulate),
        *[fz.clip(work.clip)] if work.clip else [],
        *[fz.reproducible()] * reproducible,
        fz.adamw(**ADAMW),
        fz.shard_optimizer(fz.zero(stage), **settings),
    )
    params, apply = fz.from_module(model)
    state = fz.init(tx, params, device=device)
    update = fz.make_step(tx, lambda params, tokens: loss_of(lambda x: apply(params, x), tokens))

    def step(tokens):
        nonlocal state
        state, metrics = update(state, tokens)
        return metrics.loss

    return step


def fzero_over_gloo(model, work, stage, **settings):
    """As on ranks that cannot share memory. A state keeps the transport that it began with."""
    with mock.patch.dict(os.environ, FZERO_COLLECTIVES="pairwise"):
        return fzero(model, work, stage, **settings)


def ddp(model, work, stage, *, bucket_mb=25, compress=True, bucket_view=True):
    """DDP, and at stage 1 ZeroRedundancyOptimizer, whose overlap with DDP cannot clip."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrapped = torch.nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True
    )
    if work.dtype == "bf16" and compress:
        # DDP refuses the hook by its name without NCCL, though gloo sums bf16 too.
        wrapped.register_comm_hook(None, lambda group, bucket: bf16_compress_hook(group, bucket))
    params, options = list(model.parameters()), ADAMW | {"fused": True}
    optimizer = (
        ZeroRedundancyOptimizer(params, torch.optim.AdamW, parameters_as_bucket_view=bucket_view, **options)
        if stage
        else torch.optim.AdamW(params, **options)
    )

    def scope(last):
        return contextlib.nullcontext() if last else wrapped.no_sync()

    autocast = work.dtype != "fp32"
    return torch_step(wrapped, optimizer, work, autocast=autocast, scope=scope)


def fsdp2(model, work, stage, *, prefetch=4, blocks=1, no_sync=True):
    """`blocks` blocks to a unit. At stage 2 the parameters stay gathered from forward to backward."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    dtype = None if work.dtype == "fp32" else DTYPES[work.dtype]
    options = {
        "mesh": init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype),
    }
    layers = list(model.blocks)
    for start in range(0, len(layers), blocks):
        fully_shard(layers[start : start + blocks], reshard_after_forward=stage == 3, **options)
    fully_shard(model, **options)
    units = layers[::blocks]
    for number, unit in enumerate(units if prefetch else ()):
        unit.set_modules_to_forward_prefetch(units[number + 1 : number + 1 + prefetch])
        unit.set_modules_to_backward_prefetch(units[:number][::-1][:prefetch])

    def scope(last):
        # This keeps whole gradients between microbatches, which trades memory for speed.
        model.set_requires_gradient_sync(last or not no_sync)
        model.set_reshard_after_backward(last or not no_sync or stage == 3)
        return contextlib.nullcontext()

    return torch_step(model, torch.optim.AdamW(model.parameters(), fused=True, **ADAMW), work, scope=scope)


def deepspeed(model, work, stage, *, bucket=None, own_adam=False, **zero):
    """`own_adam` takes DeepSpeed's FusedAdam for torch's. Other settings go under "zero_optimization"."""
    import deepspeed

    buckets = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
    tuned = {"stage": stage, "overlap_comm": True}
    if next(model.parameters()).is_cuda:
        bucket = bucket or 5e7
    else:
        bucket, tuned = bucket or 5e6, tuned | DEEPSPEED_ON_GLOO.get(stage, {})
    config = {
        "train_micro_batch_size_per_gpu": work.tokens // work.length,
        "gradient_accumulation_steps": work.accumulate,
        "gradient_clipping": work.clip,
        "bf16": {"enabled": work.dtype == "bf16"},
        "zero_optimization": tuned | dict.fromkeys(buckets, int(bucket)) | zero,
        "steps_per_print": 10**9,
        "timers": {"throughput": {"enabled": False}},  # it would wait for a GPU twice a microbatch
    }
    params = list(model.parameters())
    optimizer = (
        deepspeed.ops.adam.FusedAdam(params, **ADAMW)
        if own_adam
        else torch.optim.AdamW(params, fused=True, **ADAMW)
    )
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if stage == 0:
        optimizer.state.clear()  # its bf16 wrapper takes a dummy step, which would shift the bias correction

    def step(tokens):
        total = 0
        for microbatch in tokens.chunk(work.accumulate):
            loss = loss_of(engine, microbatch)
            engine.backward(loss)
            engine.step()
            total = total + loss.detach()
        return total / work.accumulate

    return step


@dataclass(frozen=True)
class Contender:
    name: str
    stage: int
    build: Callable
    needs: str = "torch._dynamo"  # torch's optimizers import it
    fast: dict = field(default_factory=dict)  # the settings for timing
    lean: dict = field(default_factory=dict)  # the settings for the memory runs

    @property
    def missing(self):
        return importlib.util.find_spec(self.needs) is None


LEAN_DEEPSPEED = {
    "bucket": 2e6,
    "overlap_comm": False,
    "contiguous_gradients": True,
    "reduce_scatter": True,
    "sub_group_size": 2_000_000,
    "stage3_max_reuse_distance": 0,
}
CONTENDERS = {
    each.name: each
    for each in (
        Contender("compute", 0, compute, "torch"),
        *(Contender(f"fzero-{stage}", stage, fzero, "fzero") for stage in range(4)),
        *(Contender(f"fzero-gloo-{stage}", stage, fzero_over_gloo, "fzero") for stage in range(4)),
        Contender("ddp", 0, ddp),
        Contender("zero-redundancy", 1, ddp),
        *(
            Contender(f"fsdp2-{stage}", stage, fsdp2, lean={"prefetch": 0, "no_sync": False})
            for stage in (2, 3)
        ),
        *(
            Contender(f"deepspeed-{stage}", stage, deepspeed, "deepspeed", lean=LEAN_DEEPSPEED)
            for stage in range(4)
        ),
    )
}
