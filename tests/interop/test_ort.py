import enum
import math
from types import SimpleNamespace

import pytest
import torch

import fzero as fz
from fzero.transforms.recipe import recipe_of

CLIP, ADAM = fz.clip(1.0, eps=0.0), fz.adamw(weight_decay=0.0)
PLAIN = fz.shard_optimizer(fz.zero(0))


def assert_chain(config, *transforms):
    assert recipe_of(config.tx) == recipe_of(fz.chain(*transforms))


def test_the_defaults_are_adam_with_clipping():
    assert_chain(fz.from_ort({}), CLIP, ADAM, PLAIN)
    assert_chain(fz.from_ort({"utils": {"grad_norm_clip": False}}, fz.sgd(0.5)), fz.sgd(0.5), PLAIN)


def test_each_option_reaches_the_chain():
    options = {
        "device": {"id": "cuda:3"},
        "batch": {"gradient_accumulation_steps": 4},
        "mixed_precision": {"enabled": True},
        "distributed": {
            "world_rank": 0,
            "world_size": 1,
            "allreduce_post_accumulation": True,
            "deepspeed_zero_optimization": {"stage": 1},
        },
        "debug": {"deterministic_compute": True},
    }
    config = fz.from_ort(options, "Lamb", micro_batch_size=2)
    assert_chain(
        config,
        fz.mixed_precision(torch.float16, loss_scale=fz.DynamicScale(2**16, 2000, 1, 1, 2**24)),
        fz.accumulate(4),
        CLIP,
        fz.lamb(eps=1e-6, bias_correction=False),
        fz.shard_optimizer(fz.zero(1), overlap=False),
    )
    assert (config.device, config.deterministic) == (torch.device("cuda:3"), True)
    assert [[len(micro) for micro in batch] for batch in config.loader(range(8))] == [[2, 2, 2, 2]]


def test_objects_of_onnx_runtime_are_read_by_their_attributes():
    class Scaler:
        automatic_update = False
        loss_scale = property(lambda _: 64.0)

    mode = enum.IntEnum("DecayMode", {"BEFORE": 0, "AFTER": 1}).AFTER
    shared = {"lr": 0.1, "weight_decay_mode": mode, "max_norm_clip": 3}
    group = shared | {"params": ["bias"], "lambda": 0.0}
    adam = SimpleNamespace(name="AdamOptimizer", params=[group], defaults=shared, lambda_coef=0.5, **shared)
    options = SimpleNamespace(_validated_opts={"mixed_precision": {"enabled": True, "loss_scaler": Scaler()}})
    config = fz.from_ort(options, adam)
    rules = {
        pattern: fz.adamw(0.1, weight_decay=decay, bias_correction="lr", decay_after=True)
        for pattern, decay in (("bias", 0.0), ("*", 0.5))
    }
    fp16 = fz.mixed_precision(torch.float16, loss_scale=64)
    assert_chain(config, fp16, fz.clip(3, eps=0), fz.partition(rules), PLAIN)
    assert config.notes == ()


def test_parameter_groups_and_a_schedule():
    schedule = fz.schedules.linear(0.1, 10)
    optimizer = {"lambda_coef": 0.2, "params": [{"params": ["a[0].bias"], "lambda_coef": 0, "alpha": 0.5}]}
    groups = {
        "a[[]0].bias": fz.adamw(schedule, (0.5, 0.999), weight_decay=0),
        "*": fz.adamw(schedule, weight_decay=0.2),
    }
    assert_chain(fz.from_ort({"lr_scheduler": schedule}, optimizer), CLIP, fz.partition(groups), PLAIN)


def by_the_formulas(name, weight, grads, lr=0.1, decay=0.2, mode=0, bounds=(-math.inf, math.inf)):
    m = v = 0
    for t, grad in enumerate(grads, 1):
        grad = grad * min(1, 1 / grad.norm())
        m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        if name == "lamb":
            update = m / (v.sqrt() + 1e-6) + decay * weight
            weight = weight - lr * (weight.norm() / update.norm()).clamp(*bounds) * update
        elif mode == 1:
            correction = math.sqrt(1 - 0.999**t) / (1 - 0.9**t)
            weight = (weight - lr * correction * m / (v.sqrt() + 1e-8)) * (1 - lr * decay)
        else:
            weight = weight - lr * (m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8) + decay * weight)
    return weight


@pytest.mark.parametrize(
    ("name", "given", "formula"),
    [
        ("adam", {}, {}),
        ("adam", {"weight_decay_mode": 1}, {"mode": 1}),
        ("lamb", {}, {}),
        ("lamb", {"ratio_min": -math.inf, "ratio_max": 0.1}, {"bounds": (-math.inf, 0.1)}),
    ],
)
def test_adam_and_lamb_follow_onnx_runtimes_formulas(name, given, formula):
    weight, *grads = torch.randn(9, 6, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -7, 6)
    tx = fz.from_ort({}, {"name": name, "lr": 0.1, "lambda_coef": 0.2} | given).tx
    state = fz.init(tx, {"w": weight}, device="cpu")
    for grad in grads:
        state, _ = fz.apply_gradients(tx, state, {"w": grad})
    expected = by_the_formulas(name, weight.double(), [grad.double() for grad in grads], **formula)
    torch.testing.assert_close(fz.full_params(state)["w"], expected.float(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "optimizer", "message"),
    [
        ({"distributed": {"world_size": 4}}, None, r"world_size is 4, but this run's is 1 \(one process"),
        ({"distributed": {"world_rank": 1}}, None, "world_rank is 1, but this run's is 0"),
        ({"distributed": {"enable_adasum": True}}, None, "enable_adasum is refused"),
        ({"distributed": {"horizontal_parallel_size": 2}}, None, "is refused: tensor parallelism"),
        ({"utils": {"frozen_weights": ["a"]}}, None, r"requires_grad_\(False\)"),
        ({"device": {"id": "gpu"}}, None, r"device\.id must be cpu, cuda or cuda:N"),
        ({"lr_scheduler": object()}, None, r"lr_scheduler must be one of fz\.schedules"),
        ({}, "adagrad", r"optimizer\.name must be adam, lamb or sgd"),
        ({}, {"params": [{"params": ["a"], "lr": 1}]}, r"params\[0\] cannot set 'lr'"),
        ({}, {"params": [{"params": ["a"]}, {"params": ["a"], "alpha": 0.5}]}, "weight 'a' twice"),
        ({"optimizer": {"lr": 0.5}}, "lamb", "both in the options and as optimizer="),
        ({}, {"params": [{"alpha": 0.5}]}, r"params\[0\]\.params is missing"),
    ],
)
def test_bad_options_are_named(options, optimizer, message):
    with pytest.raises(fz.FzeroError, match=message):
        fz.from_ort(options, optimizer)


def test_the_loader_asks_for_a_batch_size():
    with pytest.raises(fz.FzeroError, match="batch_size="):
        fz.from_ort({}).loader(range(8))
    assert len(fz.from_ort({}).loader(range(8), batch_size=4)) == 2
