"""Refuses, by name, the training arguments that a sharded trainer cannot honour."""

from typing import Any

import torch

from fzero import _transformers
from fzero.comm import job
from fzero.errors import FzeroError
from fzero.hf.loading import PLACING_OPTIONS
from fzero.hf.trainer.eight_bit import EIGHT_BIT

_IN_LAYOUT = "the layout shards the model, so leave it out"
_FULL_EVAL = "it would cast a whole model; bf16=True and fp16=True also apply to evaluation"
# Each is refused if it is set. Those from use_vllm on are TRL's.
_REFUSED = {
    "deepspeed": "pass that config to hf.sharded as the layout instead",
    "deepspeed_plugin": "launch without DeepSpeed, and pass its config to hf.sharded as the layout",
    "fsdp": _IN_LAYOUT,
    "parallelism_config": _IN_LAYOUT,
    "auto_find_batch_size": "set per_device_train_batch_size",
    "bf16_full_eval": _FULL_EVAL,
    "fp16_full_eval": _FULL_EVAL,
    "torch_compile": "compile the model's blocks instead, with block.compile()",
    "use_liger_kernel": "its kernels read the memory of weights, which sharded ones lack; leave it out",
    "save_on_each_node": "a checkpoint needs an output_dir that all ranks share",
    "enable_jit_checkpoint": "it saves within a step, on only the ranks that got a signal; use save_steps",
    "use_vllm": "leave it out, and the model generates by itself",
    "use_transformers_continuous_batching": "leave it out, and the model uses generate()",
    "activation_offloading": "it ends before fzero's backward begins; use gradient_checkpointing",
}
_DTYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "sgd", "adagrad", "rmsprop", *EIGHT_BIT)


def check_arguments(args: Any) -> None:
    for name, fix in _REFUSED.items():
        if value := getattr(args, name, None):
            raise FzeroError(f"hf.sharded cannot honour {name}={value!r}: {fix}")
    if (optim := getattr(args.optim, "value", args.optim)) not in OPTIMIZERS:
        raise FzeroError(
            f"hf.sharded cannot honour optim={optim!r}: use one of {', '.join(OPTIMIZERS)}, or pass a torch "
            "optimizer as optimizers=. To save memory, offload the optimizer in the layout"
        )
    if "underflow_overflow" in args.debug:
        raise FzeroError("hf.sharded cannot honour debug='underflow_overflow': it needs whole weights")
    if args.mixed_precision not in _DTYPES:
        raise FzeroError(
            f"hf.sharded cannot honour mixed_precision={args.mixed_precision!r}: use bf16 or fp16"
        )
    for name, value in (getattr(args, "model_init_kwargs", None) or {}).items():
        # A map of the whole model to one device, as QLoRA scripts have, says no more than the layout does.
        harmless = value is None or (name == "device_map" and isinstance(value, dict) and list(value) == [""])
        if name in PLACING_OPTIONS and not harmless:
            raise FzeroError(f"hf.sharded cannot honour {name}={value!r}: {_IN_LAYOUT}")
    if args.n_gpu > 1:
        raise FzeroError(
            f"this process sees {args.n_gpu} GPUs, and hf.sharded needs a process for each; launch the "
            "script with torchrun, or set CUDA_VISIBLE_DEVICES to one"
        )
    if args.world_size != job.world_size():
        raise FzeroError(
            f"the job has {job.world_size()} ranks, but the TrainingArguments found {args.world_size}, so "
            "they would not divide the data; on CPUs, pass use_cpu=True"
        )


def check_callbacks(callbacks: list[Any]) -> None:
    if job.world_size() > 1 and (alone := list(filter(_transformers.saves_model_alone, callbacks))):
        raise FzeroError(
            f"hf.sharded cannot honour the log_model setting of {type(alone[0]).__name__}, which saves the "
            "model on rank 0 alone; unset WANDB_LOG_MODEL or HF_DVCLIVE_LOG_MODEL, and log the folder of "
            "trainer.save_model()"
        )


def compute_dtype(args: Any) -> torch.dtype | None:
    """Of mixed precision, which `accelerate launch` may also have asked for."""
    return _DTYPES[args.mixed_precision]
