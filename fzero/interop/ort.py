"""`from_ort`: the chain of an ORTTrainer's options and optimizer config."""

import glob
import math
from typing import Any

import torch

from fzero.comm import job
from fzero.errors import check_count
from fzero.interop.code import Call, Named
from fzero.interop.config import Config, Draft, deterministic, find_world, loader
from fzero.interop.kinds import BadValue
from fzero.interop.ort_keys import GROUP_KEYS, ORT
from fzero.interop.reading import Source, read, show
from fzero.interop.settings import Settings
from fzero.interop.table import leaves
from fzero.layout.spec import zero
from fzero.transforms.optimizers import adamw, lamb, sgd
from fzero.transforms.partition import partition
from fzero.transforms.precision import DynamicScale, mixed_precision
from fzero.transforms.recipe import Transform, accumulate, chain
from fzero.transforms.rules import clip
from fzero.transforms.sharding import shard_optimizer

_SCALER = "mixed_precision.loss_scaler."


def from_ort(options: Source, optimizer: Any = None, *, micro_batch_size: int | None = None) -> Config:
    """Turns the options of ONNX Runtime's ORTTrainer into a chain, as `from_deepspeed` does a config.

    Args:
        options: the dict that `ORTTrainerOptions` takes, such an object, or a file.
        optimizer: "adam" (the default), "lamb" or "sgd"; a dict with that as `name` and the arguments of
            `AdamConfig` or `LambConfig`; such an object; or any rule of fzero's.
        micro_batch_size: for `.loader`, since the options hold no batch size.

    >>> config = fz.from_ort({"batch": {"gradient_accumulation_steps": 4}}, {"name": "lamb", "lr": 0.01})
    >>> config.accumulation_steps, config.values["optimizer.do_bias_correction"].value
    (4, False)
    >>> state = fz.init(config.tx, {"w": torch.ones(3)})
    """
    return draft(options, optimizer, micro_batch_size, None).build()


def draft(source: Any, given: Any, micro: int | None, world_size: int | None) -> Draft:
    config, label = read(getattr(source, "_validated_opts", source), "from_ort")
    if isinstance(block := config.get("mixed_precision"), dict) and "loss_scaler" in block:
        block["loss_scaler"] = _attributes(block["loss_scaler"], _SCALER, "automatic_update")
    twice = given is not None and config.get("optimizer") is not None
    if given is not None and not isinstance(given, Transform):
        config |= read({"optimizer": _attributes(given, "optimizer.", "name")}, label)[0]
    s = Settings(ORT, config, label)
    if twice:
        s.fail("the optimizer is given both in the options and as optimizer=; keep one")
    world = _check_ranks(s, world_size)
    steps, stage = s["batch.gradient_accumulation_steps"], s["distributed.deepspeed_zero_optimization.stage"]
    transforms = (
        Call(mixed_precision, torch.float16, loss_scale=_loss_scale(s))
        if s.is_on("mixed_precision")
        else None,
        Call(accumulate, steps) if steps != 1 else None,
        Call(clip, s["optimizer.max_norm_clip"], eps=0.0) if s["utils.grad_norm_clip"] else None,
        Named("optimizer", given) if isinstance(given, Transform) else _optimizer(s),
        Call(shard_optimizer, Call(zero, stage), overlap=not s["distributed.allreduce_post_accumulation"]),
    )
    micro = None if micro is None else check_count("from_ort", "micro_batch_size", micro)
    parts = {
        "tx": Call(chain, *filter(None, transforms)),
        "make_loader": micro and loader(micro * steps * world, steps),
        "device": _device(s),
        "deterministic": deterministic(s, "debug.deterministic_compute"),
    }
    s.close()
    return Draft(s, parts, micro, steps, world)


def _attributes(value: Any, block: str, mark: str) -> Any:
    """One of ONNX Runtime's objects, known by the attribute `mark`, as a block of keys."""
    if not hasattr(value, mark):
        return value
    names = (key.name for path, key in leaves(ORT) if path.startswith(block))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _check_ranks(s: Settings, world_size: int | None) -> int:
    world, origin = find_world(world_size, "from_ort")
    actual = {"world_size": world, "data_parallel_size": world}
    if world_size is None:
        actual["world_rank"] = job.rank()
    for name, value in actual.items():
        stated = s.get(f"distributed.{name}", value, origin)
        # ORTTrainerOptions fills in a data_parallel_size of 1, whatever the world size is.
        if stated != value and (name, stated) != ("data_parallel_size", 1):
            s.fail(
                f"distributed.{name} is {stated}, but this run's is {value} ({origin});"
                " start it with torchrun on as many ranks, or leave the key out"
            )
    if (rank := s["distributed.world_rank"]) is not None and rank >= world:
        s.fail(f"distributed.world_rank ({rank}) must be below the world size ({world}); ranks count from 0")
    return world


def _device(s: Settings) -> Call | None:
    if (name := s["device.id"]) is None:
        return None
    s.notes.append("device.id takes effect in fz.init(config.tx, params, device=config.device)")
    if name == "cuda" and s.has("distributed.local_rank"):
        name = f"cuda:{s['distributed.local_rank']}"
    return Call(Named("torch.device", torch.device), name)


def _loss_scale(s: Settings) -> Call | float:
    initial = s[_SCALER + "loss_scale"]
    if not s[_SCALER + "automatic_update"]:
        return initial
    low, high, window = (
        s[_SCALER + name] for name in ("min_loss_scale", "max_loss_scale", "up_scale_window")
    )
    if not low <= initial <= high:
        s.fail(f"{_SCALER}loss_scale ({initial:g}) must lie between its bounds, {low:g} and {high:g}")
    return Call(DynamicScale, initial, window=window, hysteresis=1, minimum=low, maximum=high)


def _optimizer(s: Settings) -> Call:
    """One rule, or one for each of the config's parameter groups."""
    if not s.has("optimizer.name"):
        s.notes.append("no optimizer is named, so it is ONNX Runtime's Adam; optimizer= chooses another")
    rules: dict[str, Call] = {}
    for index, group in enumerate(s["optimizer.params"] or ()):
        own = _group(s, group, f"optimizer.params[{index}]")
        for name in own["params"]:
            if (pattern := glob.escape(name)) in rules:
                s.fail(f"optimizer.params names the weight {show(name)} twice; keep it in one group")
            rules[pattern] = _rule(s, own)
    return Call(partition, rules | {"*": _rule(s, {})}) if rules else _rule(s, {})


def _group(s: Settings, group: dict[str, Any], where: str) -> dict[str, Any]:
    own = {}
    for name, raw in group.items():
        # A config object copies its shared values into each group, those that no group may change too.
        if name in ("lr", "max_norm_clip") and raw == s[f"optimizer.{name}"]:
            continue
        if (key := GROUP_KEYS.get(name)) is None:
            s.fail(f"{where} cannot set {show(name)}; a group takes {', '.join(GROUP_KEYS)}")
        try:
            own[key.name] = key.kind(raw)
        except BadValue as error:
            s.fail(f"{where}.{name} {error}")
    if "params" not in own:
        s.fail(f"{where}.params is missing; list the group's weights there")
    return own


def _rule(s: Settings, own: dict[str, Any]) -> Call:
    def param(name: str, default: Any = None) -> Any:
        return own[name] if name in own else s.get(f"optimizer.{name}", default)

    kind, schedule = s["optimizer.name"], s["lr_scheduler"]
    lr = Named("lr_scheduler", schedule) if schedule else s["optimizer.lr"]
    if kind == "sgd":
        return Call(sgd, lr)
    common = {
        "betas": (param("alpha"), param("beta")),
        "eps": param("epsilon", 1e-8 if kind == "adam" else 1e-6),
        "weight_decay": param("lambda_coef"),
        "bias_correction": param("do_bias_correction", kind == "adam"),
    }
    if kind == "lamb":
        low, high = param("ratio_min"), param("ratio_max")
        return Call(
            lamb, lr, **common, trust_bounds=(max(low, 0.0), high) if low > 0 or high < math.inf else None
        )
    if param("weight_decay_mode") == 1:
        return Call(
            adamw, lr, **common | {"bias_correction": common["bias_correction"] and "lr"}, decay_after=True
        )
    return Call(adamw, lr, **common)
