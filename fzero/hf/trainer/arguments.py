"""Refuses, by name, the training arguments that a sharded trainer cannot honour."""

from typing import Any

import torch

from fzero.comm import job
from fzero.errors import FzeroError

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
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "sgd", "adagrad", "rmsprop")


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
    # A map of the whole model to one device, as QLoRA scripts have, says no more than the layout does.
    device_map = (getattr(args, "model_init_kwargs", None) or {}).get("device_map")
    if device_map is not None and not (isinstance(device_map, dict) and list(device_map) == [""]):
        raise FzeroError(f"hf.sharded cannot honour device_map={device_map!r}: {_IN_LAYOUT}")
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


def compute_dtype(args: Any) -> torch.dtype | None:
    """Of mixed precision, which `accelerate launch` may also have asked for."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)
