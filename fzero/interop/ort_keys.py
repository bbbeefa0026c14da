"""Every option of ONNX Runtime's ORTTrainer. docs/config-keys.md is generated from this table."""

import math
import re
from typing import Any

from fzero.interop.kinds import (
    AMOUNT,
    ANY,
    BETA,
    EXTENDED,
    FLAG,
    NUMBER,
    SIZE,
    STEPS,
    TEXT,
    Kind,
    count,
    list_of,
    number,
    word,
)
from fzero.interop.table import block, feature, honoured, inert, refused


def _device(raw: Any) -> str | None:
    name = word(str(raw) if type(raw).__name__ == "device" else raw) or ""
    return name if re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name) else None


def _optimizer(raw: Any) -> str | None:
    match = re.fullmatch(r"(adam|lamb|sgd)(optimizer|config)?", word(raw) or "")
    return match[1] if match else None


_SCALE = number(above=True)
_SCHEDULE = Kind(
    "one of fz.schedules, or a function of the count", lambda raw: raw if callable(raw) else None
)
_GROUP = Kind(
    "a dict with the names of its weights as params", lambda raw: raw if isinstance(raw, dict) else None
)
_MOMENTS, _DYNAMIC = "for Adam and LAMB", "with automatic_update"

_PER_GROUP = (
    honoured("alpha", BETA, 0.9, "the first beta", when=_MOMENTS),
    honoured("beta", BETA, 0.999, "the second beta", when=_MOMENTS),
    honoured("lambda_coef", NUMBER, 0.0, "the decoupled weight decay", aliases=("lambda",), when=_MOMENTS),
    honoured("epsilon", NUMBER, None, "1e-8 for Adam and 1e-6 for LAMB by default", when=_MOMENTS),
    honoured("do_bias_correction", FLAG, None, "by default true for Adam and false for LAMB", when=_MOMENTS),
    honoured("weight_decay_mode", count(0, 1), 0, "1 decays the weight after its update", when="for Adam"),
    honoured("ratio_min", EXTENDED, -math.inf, "the lowest trust ratio", when="for LAMB"),
    honoured("ratio_max", EXTENDED, math.inf, "the highest trust ratio", when="for LAMB"),
)
# What one of the optimizer's parameter groups may hold, by each of its spellings.
GROUP_KEYS = {
    name: key
    for key in (honoured("params", list_of(TEXT), None, "the weights"), *_PER_GROUP)
    for name in (key.name, *key.aliases)
}

ORT = block(
    "",
    honoured("lr_scheduler", _SCHEDULE, None,
             "gives the learning rate. ONNX Runtime's own classes are refused",
             when="with one of ONNX Runtime's optimizers"),
    inert("graph_transformer provider_options session_options _internal_use", ANY,
          "the model runs in PyTorch, with no ONNX graph or session"),
    block("batch", honoured("gradient_accumulation_steps", STEPS, 1, "`fz.accumulate`")),
    block(
        "device",
        honoured("id", Kind("cpu, cuda or cuda:N", _device, words=True), None,
                 "`.device`, for `fz.init`; by default this rank's GPU, if there is one"),
        inert("mem_limit", AMOUNT, "torch.cuda.set_per_process_memory_fraction sets such a limit"),
    ),
    feature(
        "mixed_precision",
        "`fz.mixed_precision(torch.float16)`",
        block(
            "loss_scaler",
            honoured("automatic_update", FLAG, True, "false keeps the scale fixed"),
            honoured("loss_scale", _SCALE, 2.0**16, "the first scale"),
            honoured("up_scale_window", STEPS, 2000, "clean steps before it doubles", when=_DYNAMIC),
            honoured("min_loss_scale", NUMBER, 1.0, "its floor", when=_DYNAMIC),
            honoured("max_loss_scale", _SCALE, 2.0**24, "its cap", when=_DYNAMIC),
        ),
    ),
    block(
        "distributed",
        honoured("world_rank", SIZE, None, "must be this process's rank"),
        honoured("world_size", STEPS, None, "must be the number of ranks"),
        honoured("data_parallel_size", STEPS, None, "must be 1 or the number of ranks"),
        honoured("local_rank", count(0, 99), None, "the index of the GPU", when="with device.id cuda"),
        honoured("allreduce_post_accumulation", FLAG, False,
                 "true reduces gradients after the last backward, and false during it"),
        block("deepspeed_zero_optimization", honoured("stage", count(0, 3), 0, "`fz.zero(stage)`"),
              shorthand="stage"),
        inert("pipeline_parallel pipeline_parallel_size num_pipeline_micro_batches "
              "pipeline_cut_info_string", ANY, "the run is data-parallel, with no pipeline"),
        refused("horizontal_parallel_size", STEPS, "tensor parallelism here rewrites ORT's graph;"
                " set it to 1, and use fz.Split or hf.parallelize", on=lambda size: size > 1),
        refused("enable_adasum", FLAG,
                "Adasum does not average the gradients, which changes the maths; turn it off"),
    ),
    block(
        "utils",
        honoured("grad_norm_clip", FLAG, True, "`fz.clip` at the optimizer's `max_norm_clip`"),
        refused("frozen_weights", list_of(TEXT),
                "the parameters say what is frozen; remove it, and call requires_grad_(False) on those "
                "weights"),
        inert("invertible_layer_norm_gradient run_symbolic_shape_infer", FLAG, "there is no ONNX graph"),
    ),
    block(
        "debug",
        honoured("deterministic_compute", FLAG, False,
                 "`.deterministic`, for `torch.use_deterministic_algorithms`"),
        inert("check_model_export graph_save_paths", ANY, "there is no ONNX graph"),
    ),
    block(
        "optimizer",
        honoured("name", Kind("adam, lamb or sgd", _optimizer, words=True), "adam",
                 "`fz.adamw`, `fz.lamb` or `fz.sgd`. This block is the `optimizer` argument of `from_ort`"),
        honoured("lr", NUMBER, 1e-3, "the learning rate", when="without an lr_scheduler"),
        honoured("max_norm_clip", _SCALE, 1.0, "the largest gradient norm", when="with utils.grad_norm_clip"),
        _PER_GROUP,
        honoured("params", list_of(_GROUP), None,
                 "`fz.partition`: groups with their own values of the keys above, from `alpha` on"),
        shorthand="name",
    ),
)  # fmt: skip
