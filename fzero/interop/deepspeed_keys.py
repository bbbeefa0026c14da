"""Every key of a DeepSpeed config. docs/config-keys.md is generated from this table."""

import math
from typing import Any

from fzero.interop.kinds import (
    AMOUNT,
    ANY,
    BETA,
    DTYPE,
    FLAG,
    NUMBER,
    SIZE,
    STEPS,
    TEXT,
    Kind,
    amount,
    choice,
    count,
    list_of,
    number,
    word,
)
from fzero.interop.settings import is_off
from fzero.interop.table import Key, block, feature, honoured, inert, refused, tuning

_NO_QUANTISING = "quantised training changes the maths, and fzero does not do it; turn it off"
_ONE_BIT = "1-bit optimizers compress the updates, which changes the maths; use Adam or Lamb"
_MUP = "it needs a rate for each width; remove the block, and pass an fz.partition in optimizer="
_NO_PIPELINE = "there is no pipeline, and its ranks count in the batch size"
_OWN_ROUTER = "the model's own router and experts run; set it in the model's config"
TORCH_OPTIMIZERS = (
    "ASGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
)
# The keywords of those classes that Adam and SGD do not have, with the classes that take each.
TORCH_KEYWORDS = {
    "alpha": (NUMBER, "ASGD and RMSprop"),
    "beta2_decay": (number(-math.inf, 0), "Adafactor"),
    "centered": (FLAG, "RMSprop"),
    "d": (NUMBER, "Adafactor"),
    "decoupled_weight_decay": (FLAG, "NAdam and RAdam"),
    "etas": (list_of(NUMBER, 2), "Rprop"),
    "initial_accumulator_value": (NUMBER, "Adagrad"),
    "lambd": (NUMBER, "ASGD"),
    "lr_decay": (NUMBER, "Adagrad"),
    "momentum_decay": (NUMBER, "NAdam"),
    "rho": (NUMBER, "Adadelta"),
    "step_sizes": (list_of(NUMBER, 2), "Rprop"),
    "t0": (NUMBER, "ASGD"),
}


def _any_enabled(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return not is_off(value.get("enabled")) or any(map(_any_enabled, value.values()))


# False also overrides the model, so unlike a flag it does not mean off.


_OPTIMIZER = block(
    "optimizer",
    honoured("type", choice(
                 "Adam", "AdamW", "Lamb", "Lion", "SGD", *TORCH_OPTIMIZERS,
                 refused=dict.fromkeys(("OneBitAdam", "ZeroOneAdam", "OneBitLamb"), _ONE_BIT)
                 | dict.fromkeys(("MuAdam", "MuAdamW", "MuSGD"), _MUP)
                 | {"LBFGS": "it needs a closure and all leaves at once; choose another"}
                 | {"SparseAdam": "gradients are dense; use Adam"}
                 | {"Muon": "it takes only some leaves; remove the block, and pass fz.muon in optimizer="}),
             None, "`fz.adamw`, `fz.lamb` with DeepSpeed's formula, `fz.optim.lion` or `fz.sgd`. The others "
             "are torch's classes, through `fz.from_torch`, with torch's defaults. The 1-bit optimizers "
             "are refused"),
    inert("legacy_fusion", FLAG, "the update is always fused"),
    block(
        "params",
        honoured("lr", NUMBER, 1e-3, "the learning rate", auto="lr", when="when no scheduler replaces it"),
        honoured("betas", list_of(BETA, 2), (0.9, 0.999), "the decay of the two moments", auto="betas",
                 when="for optimizers that have betas, when OneCycle does not replace them"),
        honoured("eps", NUMBER, 1e-8, "added to the denominator", auto="eps",
                 when="for optimizers that have one"),
        honoured("weight_decay", NUMBER, 0.0, "decays every trained leaf", auto="weight_decay"),
        honoured("adam_w_mode", FLAG, True, "false adds the decay to the gradient, with `fz.adam`",
                 when="for Adam"),
        honoured("torch_adam", FLAG, False, "takes torch's default decay: 0.01 where it is decoupled",
                 when="for Adam and AdamW"),
        honoured("bias_correction", FLAG, True, "corrects the moments", when="for Adam, AdamW and Lamb"),
        honoured("amsgrad", FLAG, False, "as in torch", when="for Adam and AdamW"),
        honoured("maximize", FLAG, False, "as in torch", when="for all but Lamb and Lion"),
        honoured("min_coeff", NUMBER, 0.01, "the lowest trust ratio", when="for Lamb"),
        honoured("max_coeff", NUMBER, 10.0, "the highest trust ratio", when="for Lamb"),
        honoured("eps_inside_sqrt", FLAG, False, "divides by sqrt(v + eps)", when="for Lamb"),
        honoured("momentum", NUMBER, 0.0, "as in torch", when="for SGD and RMSprop"),
        honoured("dampening", NUMBER, 0.0, "as in torch", when="for SGD"),
        honoured("nesterov", FLAG, False, "as in torch", when="for SGD"),
        *(honoured(name, kind, None, "as in torch", when=f"for {users}")
          for name, (kind, users) in TORCH_KEYWORDS.items()),
        honoured("max_grad_norm", NUMBER, None, "the old form of `gradient_clipping`", auto="max_grad_norm"),
        inert("foreach fused capturable set_grad_none", FLAG, "fzero chooses how the update runs"),
        inert("fp32_optimizer_states", FLAG, "moments are fp32 unless bf16.bf16_optimizer_states is set"),
    ),
)  # fmt: skip

_WARMUPS, _CYCLE, _RANGE = "for the three warmups", "for OneCycle", "for LRRangeTest"
_MOMENTUM = "for OneCycle with cycle_momentum, and an optimizer that has betas"
_SCHEDULER = block(
    "scheduler",
    honoured(
        "type",
        choice("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest"),
        None,
        "the schedule of that name in `fz.schedules`. A skipped step does not advance it",
    ),
    block(
        "params",
        honoured("warmup_min_lr", NUMBER, 0.0, "the first rate", picked=True,
                 when="for WarmupLR and WarmupDecayLR"),
        honoured("warmup_max_lr", NUMBER, 1e-3, "the peak rate. WarmupLR defaults to the optimizer's `lr`",
                 auto="lr", when="for WarmupLR and WarmupDecayLR"),
        honoured("warmup_num_steps", SIZE, 1000, "at least 2 are used", auto="warmup_steps", when=_WARMUPS),
        honoured("warmup_type", choice("log", "linear"), "log", "the shape of the rise", when=_WARMUPS),
        honoured("total_num_steps", STEPS, None, "where the decay ends", auto="total_steps",
                 when="for WarmupDecayLR and WarmupCosineLR"),
        honoured("warmup_min_ratio", NUMBER, 0.0, "the first rate, over `lr`", when="for WarmupCosineLR"),
        honoured("cos_min_ratio", NUMBER, 1e-4, "the last rate, over `lr`", when="for WarmupCosineLR"),
        honoured("cycle_min_lr", NUMBER, None, "the rate at both ends", when=_CYCLE),
        honoured("cycle_max_lr", NUMBER, None, "the peak rate", auto="lr", when=_CYCLE),
        honoured("cycle_first_step_size", STEPS, 2000, "updates on the way up", when=_CYCLE),
        honoured("cycle_second_step_size", SIZE, None, "updates down; by default as many", when=_CYCLE),
        honoured("cycle_first_stair_count", SIZE, 0, "stairs on the way up; 0 is smooth", when=_CYCLE),
        honoured("cycle_second_stair_count", SIZE, None, "stairs down; by default as many", when=_CYCLE),
        honoured("decay_step_size", SIZE, 0, "the unit of decay after the cycle; 0 is none", when=_CYCLE),
        honoured("decay_lr_rate", NUMBER, 0.0, "the rate's decay in each unit", when=_CYCLE),
        honoured("cycle_momentum", FLAG, True, "cycles the first beta, and makes the second 0.99",
                 when="for OneCycle, with an optimizer that has betas"),
        honoured("cycle_min_mom", BETA, 0.8, "the first beta at the peak rate", when=_MOMENTUM),
        honoured("cycle_max_mom", BETA, 0.9, "the first beta at both ends", when=_MOMENTUM),
        honoured("decay_mom_rate", NUMBER, 0.0, "its growth in each unit of decay", when=_MOMENTUM),
        honoured("lr_range_test_min_lr", NUMBER, 1e-3, "the first rate", when=_RANGE),
        honoured("lr_range_test_step_size", STEPS, 2000, "updates in one interval", when=_RANGE),
        honoured("lr_range_test_step_rate", NUMBER, 1.0, "the growth in one interval", when=_RANGE),
        honoured("lr_range_test_staircase", FLAG, False, "holds the rate within an interval", when=_RANGE),
        refused("last_batch_iteration", count(-1), "the position in a schedule belongs to the state;"
                " remove it, and resume with fz.load", on=lambda position: position != -1),
    ),
)  # fmt: skip

_DYNAMIC = "for training in fp16 with loss_scale 0"
_SCALE = number(above=True)
_AMP_SCALE = Kind(
    "dynamic, or a number above 0", lambda raw: "dynamic" if word(raw) == "dynamic" else _SCALE.convert(raw)
)
_PRECISION = (
    feature(
        "fp16",
        "`fz.mixed_precision(torch.float16)`, with fp32 masters",
        honoured("loss_scale", NUMBER, 0.0, "a static scale, or 0 for `fz.DynamicScale`",
                 when="for training in fp16"),
        honoured("initial_scale_power", count(0, 64), 16, "the scale starts at 2 to this power",
                 when=_DYNAMIC),
        honoured("loss_scale_window", STEPS, 1000, "clean steps before the scale doubles; DeepSpeed waits one"
                 " more", when=_DYNAMIC),
        honoured("hysteresis", SIZE, 2, "overflows before the scale halves", when=_DYNAMIC),
        honoured("consecutive_hysteresis", FLAG, False, "every clean step refills it", when=_DYNAMIC),
        honoured("min_loss_scale", NUMBER, 1.0, "the floor of the scale; 0 is no floor", when=_DYNAMIC),
        honoured("auto_cast", FLAG, False, "casts the batch's floating tensors", when="in fp16"),
        honoured("fp16_master_weights_and_grads", FLAG, False, "fp16 masters and gradients", when="in fp16"),
        auto="dtype",
    ),
    feature(
        "bf16",
        "`fz.mixed_precision(torch.bfloat16)`, with fp32 masters",
        honoured("bf16_master_weights_and_grads", FLAG, False, "bf16 masters and gradients", when="in bf16"),
        honoured("bf16_optimizer_states", FLAG, False, "bf16 moments",
                 when="in bf16, when the optimizer is one Adam, AdamW or Lamb"),
        inert("check_grad_overflow check_overflow", FLAG, "a non-finite gradient always skips the step"),
        inert("immediate_grad_update", FLAG, "gradients are always added up as backward produces them"),
        auto="dtype",
        aliases=("bfloat16",),
    ),
    feature(
        "torch_autocast",
        "`fz.mixed_precision(dtype, autocast=True)`. With fp16 the loss scale follows torch's GradScaler",
        honoured("dtype", DTYPE, None,
                 "by default that of an fp16 or bf16 block, else fp16 with CUDA and bf16 without",
                 auto="dtype"),
        inert("lower_precision_safe_modules", list_of(TEXT),
              "in DeepSpeed it picks the gradients that travel in 16 bits; here all travel in one dtype,"
              " which communication_data_type sets"),
    ),
    feature(
        "amp",
        "Apex's mixed precision, through `fz.mixed_precision`",
        honoured("opt_level", choice("O0", "O1", "O2", "O3"), "O1",
                 "O0 is fp32, O1 autocast, O2 fp16 with fp32 masters, and O3 pure fp16"),
        honoured("loss_scale", _AMP_SCALE, None, "by default dynamic, but 1 for O3",
                 when="for training in fp16"),
        honoured("min_loss_scale", NUMBER, 0.0, "the floor of the scale", when="with a dynamic scale"),
        honoured("max_loss_scale", _SCALE, 2.0**24, "the cap of the scale", when="with a dynamic scale"),
        honoured("master_weights", FLAG, None, "fp32 masters; by default only for O2", when="for O2 and O3"),
        inert("keep_batchnorm_fp32", FLAG, "BatchNorm layers always stay in fp32"),
        inert("verbosity", SIZE, "metrics.loss_scale and metrics.skipped report on the scale"),
    ),
    block(
        "data_types",
        honoured("grad_accum_dtype", DTYPE, None, "`grad_dtype`. The default is that of the masters, where"
                 " DeepSpeed's is that of the model", when="for training"),
        honoured("param_dtype", DTYPE, None, "must agree with the `fp16` and `bf16` blocks"),
        honoured("keep_in_fp32_modules", list_of(TEXT), None,
                 "`keep_fp32`, for leaves whose path holds one of these names", when="in 16 bits"),
        refused("buffer_dtype", DTYPE, "buffers keep their dtype; remove it, and cast them in the model"),
    ),
)  # fmt: skip

_STAGE_3, _NVME = "at stage 3", "with device nvme"
_SIZED = "fzero sizes and orders its own transfers"


def _offload(name: str, text: str, when: str, *keys: Key | tuple[Key, ...]) -> Key:
    return block(
        name,
        honoured("device", choice("none", "cpu", "nvme"), "none", text, when=when),
        honoured("nvme_path", TEXT, None, "the folder of `fz.Disk`", when=_NVME),
        honoured("pin_memory", FLAG, True, "`fz.Host(pin=)`", when="with device cpu"),
        tuning("buffer_count", amount(0, 1024), "staging buffers", when=_NVME),
        *keys,
        switch="device",
    )


def _stage_3(name: str, text: str, when: str = _STAGE_3) -> Key:
    return tuning(f"stage3_{name}", AMOUNT, text, aliases=(name,), when=when)


_ZERO = block(
    "zero_optimization",
    honoured("stage", count(0, 3), 0, "`fz.zero(stage)`. `\"zero_optimization\": true` means stage 1"),
    honoured("overlap_comm", FLAG, True, "`overlap`: reduces gradients during backward, and gathers ahead"),
    tuning("reduce_bucket_size", AMOUNT, "`bucket_size`, in elements"),
    _stage_3("prefetch_bucket_size", "`prefetch_bytes`: elements gathered ahead of their use",
             "at stage 3 with overlap_comm"),
    _stage_3("max_live_parameters", "`resident_bytes`: elements that may stay gathered between uses"),
    _stage_3("max_reuse_distance", "also caps `resident_bytes`"),
    _stage_3("param_persistence_threshold", "`replicate_below`: leaves up to this size stay whole"),
    _offload(
        "offload_optimizer",
        "`fz.Host` or `fz.Disk` for masters, moments and sharded gradients",
        "for training at stages 1 to 3",
        inert("ratio", number(0, 1), "all of the optimizer state is offloaded"),
        inert("pipeline_read pipeline_write pipeline fast_init super_offload", FLAG, _SIZED),
        inert("cpuadam_cores_perc", number(0, 1), "the update uses torch.get_num_threads() threads"),
    ),
    _offload(
        "offload_param",
        "`fz.Host` or `fz.Disk` for the weights",
        _STAGE_3,
        tuning("buffer_size", AMOUNT, "the most elements in one staging buffer", when=_NVME),
        tuning("max_in_cpu", AMOUNT, "elements kept in RAM", when=_NVME),
    ),
    honoured("cpu_offload", FLAG, None, "the old form of `offload_optimizer` on cpu"),
    honoured("cpu_offload_param", FLAG, None, "the old form of `offload_param` on cpu",
             aliases=("cpu_offload_params",)),
    honoured("cpu_offload_use_pin_memory", FLAG, None, "the old form of `pin_memory`",
             when="with device cpu"),
    inert("contiguous_gradients parameter_alignment", FLAG, "gradients always live in flat, aligned buckets"),
    inert("reduce_scatter allgather_partitions use_multi_rank_bucket_allreduce", FLAG,
          "the stage and the backend decide which collectives run"),
    inert("use_all_reduce_for_fetch_params allgather_sequential", FLAG, _SIZED, prefix="stage3_"),
    inert("allgather_bucket_size", AMOUNT,
          "weights are gathered in the same buckets that gradients are reduced in"),
    inert("sub_group_size", AMOUNT, "the update works in place, one bucket at a time"),
    inert("model_persistence_threshold", AMOUNT,
          "the total is not capped; without stage3_param_persistence_threshold, the leaves that stay whole"
          " make at most 1% of the model", prefix="stage3_"),
    inert("module_granularity_threshold", AMOUNT, "gathers follow the use of weights, not modules",
          prefix="stage3_"),
    inert("leaf_module", ANY, "ranks may take different paths through any module"),
    inert("gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save", FLAG,
          "`fzero export` writes whole weights from any checkpoint", prefix="stage3_"),
    inert("elastic_checkpoint load_from_fp32_weights pipeline_loading_checkpoint", FLAG,
          "a checkpoint holds the masters, and loads at any world size"),
    inert("ignore_unused_parameters", FLAG, "a leaf with no gradient counts as a zero gradient"),
    inert("compute_grad_norm", FLAG, "the norm comes free with the check for overflow"),
    inert("legacy_stage1 round_robin_gradients memory_efficient_linear override_module_apply"
          " retain_gpu_grad_partition_until_step log_trace_cache_warnings enable_sanity_checks"
          " save_muon_momentum_buffer_in_memory mics_hierarchical_params_gather", FLAG,
          "it tunes a part of DeepSpeed that fzero does not have"),
    inert("zero_hpz_partition_size mics_shard_size", count(-1),
          "state is sharded over all ranks; fz.shard_optimizer(mesh=) chooses other groups"),
    inert("reflow", ANY, _SIZED),
    refused("zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients", FLAG,
            _NO_QUANTISING),
    refused("zeropp_loco_param", ANY, _NO_QUANTISING),
    refused("zenflow", ANY, "it delays the update of most weights, which changes the maths; remove it"),
    shorthand="stage",
)  # fmt: skip

_DISK = "with an offload to nvme"
_AIO = block(
    "aio",
    tuning("block_size", amount(1), "bytes in one read or write", when=_DISK),
    tuning("queue_depth", amount(1), "requests in flight", when=_DISK),
    tuning("intra_op_parallelism", amount(1), "I/O threads", aliases=("thread_count",), when=_DISK),
    inert("single_submit overlap_events use_gds", FLAG, "I/O always runs in the background, on threads"),
)


def _log(name: str, text: str) -> Key:
    return feature(
        name,
        text,
        honoured("output_path", TEXT, "", "the parent folder"),
        honoured("job_name", TEXT, "DeepSpeedJobName", "the folder inside it"),
    )


_MONITOR = (
    honoured("steps_per_print", SIZE, None, "`.monitor` prints a line this often"),
    honoured("wall_clock_breakdown", FLAG, False, "`.monitor` reports times"),
    honoured("memory_breakdown", FLAG, False, "`.monitor` reports memory"),
    honoured("dump_state", FLAG, False, "`.monitor` describes the state once"),
    _log("tensorboard", "`.monitor` writes TensorBoard events on rank 0"),
    _log("csv_monitor", "`.monitor` writes CSV files on rank 0"),
    *inert("wandb comet", ANY, "fzero sends nothing over the network; log the step's metrics yourself"),
    *inert("flops_profiler comms_logger timers", ANY, "use torch.profiler, or fz.plan for the collectives"),
    *inert("monitor_config comms_config", ANY, "DeepSpeed writes this block in its logs, and never reads it"),
    *inert("log_level", ANY, "fzero prints only through .monitor"),
)

_BLOCKS = list_of(SIZE)
_EXTRAS = (
    feature(
        "progressive_layer_drop",
        "gives `.layer_drop`, whose gate the model calls",
        honoured("theta", number(0, 1), 1.0, "the keep probability that the schedule falls towards"),
        honoured("gamma", NUMBER, 0.001, "how fast it falls"),
    ),
    feature(
        "eigenvalue",
        "gives `.eigenvalue`: power iteration on each block's Hessian",
        honoured("layer_name", TEXT, "bert.encoder.layer", "the path of the blocks"),
        honoured("layer_num", SIZE, 0, "how many blocks; 0 is all"),
        honoured("max_iter", STEPS, 100, "the most iterations"),
        honoured("tol", NUMBER, 0.01, "the relative change at which to stop"),
        honoured("stability", NUMBER, 1e-6, "added to the norm of the vector"),
        honoured("gas_boundary_resolution", STEPS, 1, "steps between two estimates"),
        honoured("verbose", FLAG, False, "prints the estimates"),
    ),
    block(
        "sparse_attention",
        honoured("enabled", FLAG, True, "the block gives `.sparse_attention` unless this is false"),
        honoured("mode", choice("dense", "fixed", "variable", "bigbird", "bslongformer"), "fixed",
                 "the layout"),
        honoured("block", STEPS, 16, "tokens in a block"),
        honoured("different_layout_per_head", FLAG, False, "otherwise all heads share one layout"),
        honoured("attention", choice("bidirectional", "unidirectional"), "bidirectional",
                 "the second is causal"),
        honoured("horizontal_global_attention", FLAG, False, "global blocks also fill their rows",
                 when="in modes fixed and variable"),
        honoured("num_local_blocks", STEPS, 4, "blocks in a window", when="in mode fixed"),
        honoured("num_global_blocks", SIZE, 1, "global blocks", when="in modes fixed and bigbird"),
        honoured("num_different_global_patterns", STEPS, 1, "patterns among the heads", when="in mode fixed"),
        honoured("local_window_blocks", list_of(STEPS), (4,), "window sizes; the last repeats",
                 when="in mode variable"),
        honoured("global_block_indices", _BLOCKS, (0,), "where global ranges start",
                 when="in modes variable and bslongformer"),
        honoured("global_block_end_indices", _BLOCKS, None, "where they end; by default after one block",
                 when="in modes variable and bslongformer"),
        honoured("num_random_blocks", SIZE, 0, "random blocks in a row",
                 when="in modes variable and bigbird"),
        honoured("num_sliding_window_blocks", STEPS, 3, "the width of the band",
                 when="in modes bigbird and bslongformer"),
        switch="enabled",
    ),
)  # fmt: skip

_TRAINING = "for training"
DEEPSPEED = block(
    "",
    honoured("train_batch_size", STEPS, None, "micro batch size times accumulation steps times ranks",
             picked=True),
    honoured("train_micro_batch_size_per_gpu", STEPS, None, "`.micro_batch_size`", auto="micro_batch_size"),
    honoured("gradient_accumulation_steps", STEPS, None, "`fz.accumulate`; 1 if the sizes leave it open",
             auto="accumulation_steps"),
    honoured("gradient_clipping", NUMBER, None,
             "`fz.clip`. Missing or 0 is off; recent DeepSpeed defaults to 1.0", auto="max_grad_norm"),
    honoured("communication_data_type", DTYPE, None, "`comm_dtype`: the dtype in which gradients travel"),
    honoured("prescale_gradients", FLAG, False, "divides gradients by the world size before they are summed"),
    honoured("gradient_predivide_factor", number(above=True), 1.0,
             "`predivide`: divides them by this instead", when="without prescale_gradients"),
    honoured("sparse_gradients", FLAG, False,
             "`sparse_grads`: the gradients of a module's embeddings travel as rows, unless they are tied"),
    honoured("graph_harvesting", FLAG, False, "`fz.capture_update`: a CUDA graph of the update",
             when=_TRAINING),
    honoured("dataloader_drop_last", FLAG, False, "`.loader` drops a last batch that is short"),
    honoured("deterministic_mode", FLAG, False, "`.deterministic`, for `torch.use_deterministic_algorithms`"),
    _MONITOR,
    inert("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", FLAG,
          "every optimizer works at every stage, with or without offload"),
    inert("disable_allgather", FLAG, "DeepSpeed does not use it either"),
    inert("allgather_size", AMOUNT, "weights are gathered in the same buckets that gradients are reduced in"),
    inert("vocabulary_size", SIZE, "DeepSpeed only warns if it is not a multiple of 8"),
    inert("managed_gradient_accumulation", FLAG, "one step takes all microbatches; see fz.Microbatches"),
    inert("disable_python_gc", FLAG, "fzero leaves the garbage collector alone"),
    inert("activation_checkpointing", ANY,
          "the model decides what is recomputed; torch.utils.checkpoint works at every stage"),
    inert("pipeline", ANY, _NO_PIPELINE),
    honoured("sequence_parallel_size", SIZE, None, "the size of the mesh's axis `sequence`"),
    honoured("data_parallel_size", SIZE, None, "must count the different batches, or the axis is left out",
             when="with sequence_parallel_size"),
    inert("seq_parallel_communication_data_type", DTYPE, "activations travel in their own dtype"),
    inert("use_data_before_expert_parallelism", FLAG, "the mesh has a fixed order of axes"),
    inert("autotuning", ANY, "only DeepSpeed's launcher reads it; fz.plan compares layouts"),
    inert("compile", ANY, "it tunes DeepSpeed's compiler passes; use torch.compile in the loss"),
    inert("hybrid_engine", ANY, "fz.evaluate generates from a training state"),
    inert("nebula datastates", ANY, "fz.save writes checkpoints to the folder that you give it"),
    refused("gradient_allreduce_op", choice("mean", "sum"),
            "fzero averages gradients over ranks; use mean, and scale the loss", on=lambda op: op == "sum"),
    refused("quantize_training weight_quantization", ANY, _NO_QUANTISING),
    refused("compression_training", ANY, "quantising and pruning change the maths; turn them off",
            on=_any_enabled),
    refused("data_efficiency curriculum_learning", ANY,
            "it changes the data that the model sees; turn it off, and do that in your loader",
            on=_any_enabled),
    refused("elasticity", ANY, "it picks the batch size at launch; turn it off, and set train_batch_size",
            on=_any_enabled),
    _OPTIMIZER,
    _SCHEDULER,
    _PRECISION,
    _ZERO,
    _AIO,
    block(
        "checkpoint",
        honoured("tag_validation", choice("Ignore", "Warn", "Fail"), None, "`tag_check` in `.save_options`"),
        inert("use_node_local_storage", FLAG,
              "fz.save writes to one folder, and says so if ranks do not share it"),
        inert("load_universal", FLAG, "fz.load reads a checkpoint of any layout, with no conversion"),
        inert("writer checkpoint_serialization", ANY, "fz.save has one format"),
        block("parallel_write", inert("pipeline_stage", FLAG, _NO_PIPELINE)),
    ),
    _EXTRAS,
    block(
        "tensor_parallel",
        honoured("enabled", FLAG, True, "false turns the block off"),
        honoured("autotp_size", SIZE, None, "the size of the mesh's axis `tensor`"),
        honoured("tp_size", SIZE, None, "the same"),
        block("tp", honoured("tp_size", SIZE, None, "the same as `autotp_size`"),
              inert("tp_grain_size", SIZE, "the blocks of a weight are equal")),
        inert("preset_model partition_config injection_policy_tuple vocab_parallel_lm_head "
              "vocab_parallel_embedding", ANY, "the model's own tp_plan says what is cut"),
        inert("tp_overlap_comm keep_module_on_host vocab_parallel_ce_backend", ANY,
              "it tunes DeepSpeed's own layers"),
        switch="enabled",
    ),
    feature(
        "expert_parallel", "gives each rank some of the experts",
        honoured("autoep_size", SIZE, None, "the size of the mesh's axis `experts`"),
        inert("preset_model moe_layer_pattern expert_pattern router_pattern expert_w1 expert_w2 expert_w3 "
              "num_experts_attr top_k_attr has_shared_experts shared_experts_pattern "
              "shared_experts_gate_pattern", ANY, "experts are found through the interface of transformers"),
        inert("expert_tensor_parallel_size validate_folding_routing async_split_plan use_grouped_mm "
              "disable_triton_grouped_mm combine_impl row_weighting_impl gate_up_impl overlap_weight_grad "
              "deferred_dw_flush_period deferred_dw_rows_per_expert comm_backend comm_num_sm comm_qp_margin "
              "comm_max_tokens_per_rank skip_recompute_combine", ANY, "it tunes DeepSpeed's own layers"),
        inert("route_norm route_scale top_k score_func score_apply num_expert_groups num_limited_groups "
              "routed_scaling_factor expert_activation load_balance_coeff", ANY, _OWN_ROUTER),
    ),
)  # fmt: skip
