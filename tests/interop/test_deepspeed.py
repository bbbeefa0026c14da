"""Each config against the chain that one would write by hand."""

import math

import pytest
import torch

import fzero as fz
from fzero.transforms.recipe import recipe_of

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
PLAIN = fz.shard_optimizer(fz.zero(0))
schedules = fz.schedules

ALL_AUTO = {
    "fp16": {"enabled": "auto", "initial_scale_power": 8},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
        ),
    },
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}
AUTO = {
    "lr": 1e-2,
    "betas": (0.8, 0.95),
    "eps": 1e-6,
    "weight_decay": 0.1,
    "micro_batch_size": 2,
    "accumulation_steps": 3,
    "max_grad_norm": 0.5,
    "dtype": BF16,
    "warmup_steps": 0,
    "total_steps": 50,
}


def read(config, **options):
    return fz.from_deepspeed(
        {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0} | config, **options
    )


def assert_chain(config, *transforms):
    """The config gives these transforms, and so does the code that it prints."""
    if not any(transform.name == "shard_optimizer" for transform in transforms):
        transforms += (PLAIN,)
    assert recipe_of(config.tx) == recipe_of(fz.chain(*transforms))
    if "optimizer" not in config.code.replace("shard_optimizer", "").replace("offload_optimizer", ""):
        exec(config.code, scope := {})
        assert scope["tx"] == config.tx


def note(config, start):
    (found,) = (note for note in config.notes if note.startswith(start))
    return found


@pytest.mark.parametrize(
    ("kind", "params", "rule"),
    [
        ("Adam", {}, fz.adamw(1e-3, weight_decay=0.0)),
        ("adam", {"weight_decay": 0.1}, fz.adamw(weight_decay=0.1)),
        ("Adam", {"weight_decay": 0.1, "adam_w_mode": False}, fz.adam(weight_decay=0.1)),
        (
            "AdamW",
            {"adam_w_mode": False, "bias_correction": False},
            fz.adamw(weight_decay=0, bias_correction=False),
        ),
        ("Adam", {"torch_adam": True, "amsgrad": True}, fz.adamw(weight_decay=0.01, amsgrad=True)),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, fz.adam()),
        ("LAMB", {}, fz.lamb(eps=1e-8, bias_correction="lr", trust_bounds=(0.01, 10))),
        (
            "Lamb",
            {"bias_correction": False, "max_coeff": 0.3, "eps_inside_sqrt": True},
            fz.lamb(eps=1e-8, bias_correction=False, trust_bounds=(0.01, 0.3), eps_inside_sqrt=True),
        ),
        ("sgd", {"lr": 0.1, "momentum": 0.9, "nesterov": True}, fz.sgd(0.1, 0.9, nesterov=True)),
    ],
)
def test_optimizers_take_deepspeeds_defaults(kind, params, rule):
    assert_chain(read({"optimizer": {"type": kind, "params": params}}), rule)


@pytest.mark.parametrize(
    ("kind", "params", "schedule"),
    [
        ("warmuplr", {}, schedules.warmup_lr(0.5, warmup_steps=1000)),
        (
            "WarmupLR",
            {"warmup_min_lr": 0.1, "warmup_max_lr": 0.2, "warmup_num_steps": 5, "warmup_type": "Linear"},
            schedules.warmup_lr(0.2, min_lr=0.1, warmup_steps=5, shape="linear"),
        ),
        (
            "WarmupDecayLR",
            {"total_num_steps": 1e4},
            schedules.warmup_decay_lr(1e-3, 10_000, warmup_steps=1000),
        ),
        (
            "WarmupCosineLR",
            {"total_num_steps": 9, "warmup_num_steps": 3, "warmup_min_ratio": 0.1, "cos_min_ratio": 0},
            schedules.warmup_cosine_lr(0.5, 9, warmup_steps=3, start_ratio=0.1, end_ratio=0),
        ),
        (
            "LRRangeTest",
            {"lr_range_test_staircase": True},
            schedules.lr_range_test(1e-3, 2000, staircase=True),
        ),
        (
            "OneCycle",
            {"cycle_min_lr": 0, "cycle_max_lr": 0.2, "cycle_second_step_size": 7, "cycle_momentum": False},
            schedules.one_cycle(0, 0.2, up_steps=2000, down_steps=7),
        ),
    ],
)
def test_schedulers_drive_the_configs_optimizer_or_the_callers(kind, params, schedule):
    scheduler = {"scheduler": {"type": kind, "params": params}}
    assert_chain(read(scheduler | {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}}), fz.sgd(schedule))
    assert_chain(read(scheduler, optimizer=fz.adam(0.5)), fz.adam(schedule))
    assert_chain(read(scheduler, optimizer=fz.lamb, auto={"lr": 0.5}), fz.lamb(schedule))


def test_one_cycle_also_cycles_the_betas():
    scheduler = {"type": "OneCycle", "params": {"cycle_min_lr": 0.1, "cycle_max_lr": 0.2}}
    config = read({"optimizer": {"type": "Adam", "params": {"betas": [0.5, 0.6]}}, "scheduler": scheduler})
    betas = schedules.one_cycle_momentum(0.8, 0.9, up_steps=2000), 0.99
    assert_chain(config, fz.adamw(schedules.one_cycle(0.1, 0.2, up_steps=2000), betas, weight_decay=0))
    assert "OneCycle" in note(config, "optimizer.params.betas has no effect")


@pytest.mark.parametrize(
    ("config", "dtype", "options"),
    [
        ({"fp16": {"enabled": True}}, FP16, {}),
        (
            {"fp16": {"enabled": True, "loss_scale": 128, "auto_cast": True}},
            FP16,
            {"loss_scale": 128, "cast_batch": True},
        ),
        (
            {
                "fp16": {
                    "enabled": True,
                    "initial_scale_power": 4,
                    "loss_scale_window": 9,
                    "hysteresis": 3,
                    "min_loss_scale": 0,
                    "consecutive_hysteresis": True,
                }
            },
            FP16,
            {"loss_scale": fz.DynamicScale(16, 9, 3, minimum=0, refill=True)},
        ),
        (
            {"fp16": {"enabled": True, "fp16_master_weights_and_grads": True}},
            FP16,
            {"master_dtype": FP16, "grad_dtype": FP16},
        ),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": "auto"}}, BF16, {}),
        ({"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "BF16"}}, BF16, {"grad_dtype": BF16}),
        (
            {"bf16": {"enabled": True}, "data_types": {"keep_in_fp32_modules": ["norm"]}},
            BF16,
            {"keep_fp32": "*norm*"},
        ),
        ({"torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"}}, BF16, {"autocast": True}),
        (
            {"torch_autocast": {"enabled": True, "dtype": "float16"}},
            FP16,
            {"autocast": True, "loss_scale": fz.DynamicScale(2**16, 2000, 1, minimum=0)},
        ),
        (
            {"amp": {"enabled": True}},
            FP16,
            {"autocast": True, "loss_scale": fz.DynamicScale(2**16, 2000, 1, minimum=0, maximum=2**24)},
        ),
        ({"amp": {"enabled": True, "opt_level": "o2", "loss_scale": "64.0"}}, FP16, {"loss_scale": 64}),
        (
            {"amp": {"enabled": True, "opt_level": "O3"}},
            FP16,
            {"loss_scale": 1, "master_dtype": FP16, "grad_dtype": FP16},
        ),
    ],
)
def test_each_way_to_ask_for_16_bits(config, dtype, options):
    assert_chain(read(config), fz.mixed_precision(dtype, **options))


def test_bf16_masters_and_moments():
    bf16 = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    expected = (
        fz.mixed_precision(BF16, master_dtype=BF16, grad_dtype=BF16),
        fz.adamw(weight_decay=0, state_dtype=BF16),
    )
    assert_chain(read({"bf16": bf16, "optimizer": {"type": "Adam"}}), *expected)
    assert_chain(read({"bf16": bf16}, optimizer=fz.adamw(weight_decay=0)), *expected)


@pytest.mark.parametrize(
    ("zero", "spec", "options"),
    [
        (True, fz.zero(1), {}),
        (1, fz.zero(1), {}),
        (False, fz.zero(0), {}),
        (
            {"stage": 2, "overlap_comm": False, "reduce_bucket_size": 2e8},
            fz.zero(2),
            {"overlap": False, "bucket_size": 2e8},
        ),
        ({"stage": 2, "cpu_offload": True}, fz.zero(2, offload_optimizer=fz.Host()), {}),
        ({"stage": 1, "offload_optimizer": {"device": "nvme"}}, fz.zero(1, offload_optimizer=fz.Host()), {}),
        (
            {"stage": 3, "cpu_offload_params": True, "cpu_offload_use_pin_memory": False},
            fz.zero(3, offload_params=fz.Host(pin=False)),
            {},
        ),
        (
            {
                "stage": 3,
                "stage3_prefetch_bucket_size": 10,
                "max_live_parameters": 1e3,
                "stage3_max_reuse_distance": 100,
                "param_persistence_threshold": 0,
            },
            fz.zero(3),
            {"prefetch_bytes": 40, "resident_bytes": 400, "replicate_below": 1},
        ),
    ],
)
def test_zero_optimization_in_old_and_new_spellings(zero, spec, options):
    assert_chain(read({"zero_optimization": zero}), fz.shard_optimizer(spec, **options))


def test_nvme_sizes_count_elements_and_aio_sizes_bytes():
    nvme = {"device": "NVMe", "nvme_path": "swap", "buffer_count": 3}
    zero = {
        "stage": 3,
        "offload_optimizer": nvme,
        "offload_param": nvme | {"buffer_size": 1e3, "max_in_cpu": 50},
    }
    aio = {"block_size": 4096, "queue_depth": 2, "thread_count": 7}
    disk = {"block_bytes": 4096, "queue_depth": 2, "threads": 7, "buffer_count": 3}
    spec = fz.zero(
        3,
        offload_optimizer=fz.Disk("swap", **disk),
        offload_params=fz.Disk("swap", **disk, buffer_bytes=2000, cache_bytes=100),
    )
    config = read({"zero_optimization": zero, "aio": aio, "bf16": {"enabled": True}})
    assert_chain(config, fz.mixed_precision(BF16), fz.shard_optimizer(spec))
    assert config.values["aio.intra_op_parallelism"].source == "config, as aio.thread_count"


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"communication_data_type": "fp16"}, {"comm_dtype": FP16}),
        ({"gradient_predivide_factor": 8}, {"predivide": 8}),
        ({"gradient_predivide_factor": 8, "prescale_gradients": True}, {"predivide": 3}),
        ({"sparse_gradients": True}, {"sparse_grads": True}),
    ],
)
def test_keys_for_communication(config, options):
    assert_chain(read(config, world_size=3), fz.shard_optimizer(fz.zero(0), **options))


def test_clipping_is_off_unless_asked_for():
    adam, rule = {"type": "Adam", "params": {"max_grad_norm": 2}}, fz.adamw(weight_decay=0)
    assert_chain(read({"optimizer": adam, "gradient_clipping": None}), fz.clip(2), rule)
    missing = read({"optimizer": {"type": "Adam"}, "gradient_clipping": None})
    assert_chain(missing, rule)
    assert "1.0" in note(missing, "gradient_clipping is missing")


def test_graph_harvesting_captures_the_update_and_is_a_note_without_a_gpu():
    config = read({"graph_harvesting": True})
    assert_chain(config, fz.capture_update())
    assert any("graph_harvesting" in note for note in config.notes) != torch.cuda.is_available()


def test_one_error_lists_every_missing_auto_value():
    with pytest.raises(fz.FzeroError) as error:
        fz.from_deepspeed(ALL_AUTO)
    assert all(f'"{name}": ...' in str(error.value) for name in AUTO)
    assert "bucket" not in str(error.value)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
def test_auto_values_reach_the_chain(dtype):
    scale = fz.DynamicScale(2**8) if dtype == FP16 else None
    assert_chain(
        fz.from_deepspeed(ALL_AUTO, auto=AUTO | {"dtype": dtype}),
        *[fz.mixed_precision(dtype, loss_scale=scale)] * (dtype != FP32),
        fz.accumulate(3),
        fz.clip(0.5),
        fz.adamw(schedules.warmup_decay_lr(1e-2, 50, warmup_steps=1), (0.8, 0.95), 1e-6, 0.1),
        fz.shard_optimizer(fz.zero(3)),
    )


def test_a_frozen_model_needs_no_optimizer_values():
    config = fz.from_deepspeed(ALL_AUTO, auto={"dtype": "bf16"}, inference=True)
    assert_chain(config, fz.mixed_precision(BF16), fz.shard_optimizer(fz.zero(3)))
    state = fz.init(config.tx, {"w": torch.arange(4.0)})
    assert fz.evaluate(lambda params: params["w"].sum().item(), state) == 6


def test_a_chain_with_no_optimizer_takes_one_later():
    tx = fz.chain(read({"gradient_clipping": 0.5}).tx, fz.sgd(1.0))
    state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(())}), {"w": torch.tensor(9.0)})
    assert state.params["w"].item() == pytest.approx(-0.5)


def test_an_argument_that_the_config_overrides_gets_a_note():
    config = read(
        {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}}, auto={"lr": 0.1}, optimizer=fz.adam()
    )
    assert_chain(config, fz.sgd(0.5))
    assert "optimizer.params.lr is 0.5" in note(config, 'auto["lr"] is not used')
    assert "SGD" in note(config, "optimizer= is not used")


@pytest.mark.parametrize(
    ("config", "start", "end"),
    [
        ({"gradient_cliping": 1}, "gradient_cliping is not", "did you mean gradient_clipping?"),
        ({"stage": 2}, "stage is not", "did you mean zero_optimization.stage?"),
        ({"zero_optimization.stage": 2}, "'zero_optimization.stage' is not", "mean zero_optimization.stage?"),
        ({"FP16": {"enabled": True}}, "FP16 is not", "did you mean fp16?"),
        ({"fp16": {"enable": True}}, "fp16.enable is not", "did you mean fp16.enabled?"),
        ({"fp16": {"loss_scale": 8}}, "fp16 is off", "no 'enabled' key"),
        ({"log": {"steps_per_print": 5}}, "log.steps_per_print is not", "did you mean steps_per_print?"),
        ({"optimizer": {"type": "SGD", "lr": 1}}, "optimizer.lr is not", "did you mean optimizer.params.lr?"),
        (
            {"zero_optimization": {"gradient_clipping": 1}},
            "zero_optimization.gradient_c",
            "mean gradient_clipping?",
        ),
        ({"hidden-size": 8}, "hidden-size is not", "is ignored"),
        (
            {"optimizer": {"type": "Adam", "params": {"momentum": 0.9}}},
            "optimizer.params.momentum",
            "only for SGD and RMSprop",
        ),
        (
            {"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}},
            "zero_optimization.off",
            "stage 3",
        ),
        ({"aio": {"queue_depth": 2}}, "aio.queue_depth has no effect", "offload to nvme"),
        ({"pipeline": {"stages": 2}}, "pipeline has no effect on results", "in the batch size"),
        ({"data_parallel_size": 2}, "data_parallel_size has no effect", "with sequence_parallel_size"),
    ],
)
def test_a_key_that_does_nothing_says_so(config, start, end):
    assert note(read(config), start).endswith(end)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": {"type": "onebitadam"}}, r"optimizer\.type OneBitAdam is refused: 1-bit"),
        ({"optimizer": {"type": "MuAdam"}}, "MuAdam is refused: .*optimizer="),
        ({"optimizer": {"type": "LBFGS"}}, "LBFGS is refused: it needs a closure"),
        ({"optimizer": {"params": {"lr": 1}}}, r"optimizer\.type is missing"),
        ({"optimizer": {"type": "Lamb", "params": {"min_coeff": 20}}}, "min_coeff .* is above max_coeff"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 2}}, "gradient_clipping": 1}, "disagree"),
        ({"scheduler": {"type": "WarmupLR"}}, "scheduler has no optimizer"),
        (
            {"scheduler": {"type": "WarmupDecayLR"}, "optimizer": {"type": "SGD"}},
            "total_num_steps is missing",
        ),
        ({"quantize_training": {"quantize_groups": 4}}, "quantize_training is refused: quantised"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights is refused"),
        ({"compression_training": {"row_pruning": {"shared_parameters": {"enabled": True}}}}, "is refused"),
        ({"tensor_parallel": {"autotp_size": 2}}, "not a multiple of tensor_parallel.autotp_size 2"),
        ({"gradient_allreduce_op": "sum"}, "gradient_allreduce_op is refused"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"fp16": {"enabled": True}, "amp": {"enabled": True}}, r"amp\.enabled cannot"),
        (
            {"fp16": {"enabled": True}, "torch_autocast": {"enabled": True, "dtype": "bf16"}},
            "make them agree",
        ),
        (
            {"fp16": {"enabled": True, "initial_scale_power": 2, "min_loss_scale": 8}},
            "min_loss_scale .* is above",
        ),
        ({"data_types": {"param_dtype": "bf16"}}, "param_dtype is torch.bfloat16"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "nvme_path is missing"),
        (
            {"zero_optimization": {"stage": 1, "cpu_offload": True, "offload_optimizer": {"device": "none"}}},
            "keep one",
        ),
        ({"sparse_attention": {"num_global_blocks": 3}}, "sparse_attention.*num_global_blocks must divide"),
    ],
)
def test_what_would_change_the_maths_or_contradicts_itself_is_refused(config, message):
    with pytest.raises(fz.FzeroError, match=message):
        read(config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auto": {"learning_rate": 1}}, "auto has no entry 'learning_rate'"),
        ({"auto": {"lr": -1}}, r'auto\["lr"\] must be a number'),
        ({"auto": {"dtype": FP16}}, r"fp16\.enabled is false"),
        ({"auto": 3}, "auto must be a dict"),
        ({"world_size": 0}, "world_size must be"),
        ({"auto": {"dtype": BF16}, "optimizer": torch.optim.Adam}, "optimizer= must be a rule"),
        ({"auto": {"dtype": BF16}, "optimizer": fz.partition({"*": fz.adam()})}, "function of the rate"),
    ],
)
def test_bad_arguments_are_named(options, message):
    config = {"fp16": {"enabled": False}, "bf16": {"enabled": "auto"}, "scheduler": {"type": "WarmupLR"}}
    with pytest.raises(fz.FzeroError, match=message):
        read(config, **options)


def test_disabled_blocks_are_accepted_whatever_they_hold():
    disabled = {
        "fp16": {"enabled": False, "loss_scale": "SCALE"},
        "amp": {"enabled": False, "opt_level": "O7"},
        "quantize_training": {"enabled": False, "quantize_groups": 4},
        "compression_training": {"weight_quantization": {"shared_parameters": {"enabled": False}}},
        "tensor_parallel": {"enabled": False, "autotp_size": 4},
        "elasticity": {"enabled": False},
        "wandb": {"enabled": False},
        "eigenvalue": {"enabled": False, "max_iter": -1},
        "sparse_attention": None,
        "zero_optimization": {
            "zero_quantized_weights": False,
            "offload_param": {"device": "none", "buffer_size": []},
        },
    }
    config = read(disabled, optimizer=fz.sgd())
    assert_chain(config, fz.sgd())
    assert (config.notes, config.eigenvalue, config.sparse_attention) == ((), None, None)


def test_objects_outside_the_chain_are_ready_and_a_note_says_to_wire_them_in():
    config = read(
        {
            "gradient_accumulation_steps": 2,
            "dataloader_drop_last": True,
            "progressive_layer_drop": {"enabled": True, "theta": 0.5},
            "eigenvalue": {
                "enabled": True,
                "layer_name": "blocks",
                "layer_num": 2,
                "gas_boundary_resolution": 5,
            },
            "sparse_attention": {"mode": "BigBird", "block": 8, "num_random_blocks": 2},
            "wall_clock_breakdown": True,
            "checkpoint": {"tag_validation": "FAIL"},
        }
    )
    assert config.layer_drop.theta_at(1001) == pytest.approx(0.5 + 0.5 / math.e)
    assert config.eigenvalue == fz.extras.Eigenvalue("blocks", 2, every=5)
    assert config.sparse_attention == fz.extras.SparseAttention("bigbird", block=8, num_random_blocks=2)
    assert config.save_options == {"tag_check": "fail"}
    batches = [[micro.tolist() for micro in batch] for batch in config.loader(range(7), shuffle=False)]
    assert batches == [[[0, 1], [2, 3]]]
    for name in ("layer_drop", "eigenvalue", "sparse_attention", "monitor", "loader", "save_options"):
        assert any(f"config.{name}" in note for note in config.notes), name


@pytest.mark.parametrize(
    ("config", "path", "used"),
    [
        ({"amp": {"enabled": "auto", "opt_level": "auto"}}, "amp.enabled", "False"),
        ({"torch_autocast": {"enabled": "auto"}}, "torch_autocast.enabled", "False"),
        ({"zero_optimization": {"stage": "auto"}}, "zero_optimization.stage", "0"),
        (
            {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "auto"}}},
            "zero_optimization.offload_optimizer.device",
            "'none'",
        ),
        (
            {"bf16": {"enabled": True}, "data_types": {"keep_in_fp32_modules": "auto"}},
            "data_types.keep_in_fp32_modules",
            "left out",
        ),
    ],
)
def test_an_auto_that_nothing_fills_says_what_it_became(config, path, used):
    assert f"so it is {used};" in note(read(config), f'{path} is "auto"')


def test_auto_values_that_are_filled_or_picked_get_no_note():
    assert fz.from_deepspeed(ALL_AUTO, auto=AUTO).notes == ()


def test_clipping_that_is_off_in_one_spelling_is_not_turned_on_by_the_other():
    with pytest.raises(fz.FzeroError, match="disagree"):
        read({"optimizer": {"type": "SGD", "params": {"max_grad_norm": 1}}, "gradient_clipping": 0})
    lamb = {"type": "Lamb", "params": {"max_grad_norm": 0}}
    assert recipe_of(read({"optimizer": lamb, "gradient_clipping": 2}).tx).rules[0] == fz.clip(2)


def test_a_function_of_the_rate_is_told_the_betas_that_one_cycle_would_set():
    params = {"cycle_min_lr": 0.1, "cycle_max_lr": 0.2, "cycle_second_step_size": 7, "decay_step_size": 9}
    config = {"scheduler": {"type": "OneCycle", "params": params}}
    text = note(read(config, optimizer=fz.adam), "OneCycle also cycles the betas")
    betas = eval(text.partition("betas=")[2].rpartition(", or set")[0])
    assert "\n" not in text and betas == recipe_of(read(config, optimizer=fz.adam()).tx).rules[0].betas
    params["cycle_momentum"] = False
    assert read(config, optimizer=fz.adam).notes == ()


def test_a_prefetch_size_without_overlap_gets_a_note():
    zero = {"stage": 3, "overlap_comm": False, "stage3_prefetch_bucket_size": 10}
    config = read({"zero_optimization": zero})
    assert_chain(config, fz.shard_optimizer(fz.zero(3), overlap=False))
    assert note(config, "zero_optimization.stage3_prefetch_bucket_size").endswith("with overlap_comm")


@pytest.mark.parametrize(
    ("zero", "offloads"),
    [
        ({"stage": 2, "offload_optimizer": {"device": "none"}}, False),
        ({"stage": 0, "cpu_offload": True}, False),
        ({"stage": 2, "cpu_offload": True}, True),
        ({"stage": 3, "offload_param": {"device": "cpu"}}, True),
    ],
)
def test_with_a_gpu_graph_harvesting_is_a_note_only_if_something_is_offloaded(monkeypatch, zero, offloads):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    config = read({"graph_harvesting": True, "zero_optimization": zero})
    assert any("graph_harvesting" in note for note in config.notes) == offloads
