"""DeepSpeed's `optimizer` and `scheduler` blocks, and its clipping, as rules."""

import dataclasses
import functools
import inspect
import math
from typing import Any

import torch

from fzero.interop.code import Call, Named, Pending, render
from fzero.interop.deepspeed_keys import TORCH_OPTIMIZERS
from fzero.interop.reading import show
from fzero.interop.settings import Settings
from fzero.optim import lion
from fzero.optim.torch_rule import from_torch
from fzero.transforms import schedules
from fzero.transforms.optimizers import Moments, Optimizer, adam, adamw, lamb, sgd
from fzero.transforms.recipe import Transform
from fzero.transforms.rules import clip

_OPTIMIZER, _SCHEDULER = "optimizer.params.", "scheduler.params."


def clipping(s: Settings) -> Call | None:
    new, old = s["gradient_clipping"], s[_OPTIMIZER + "max_grad_norm"]
    if new is None and old is None:
        s.notes.append("gradient_clipping is missing, so clipping is off; recent DeepSpeed would use 1.0")
    # An old 0 is only the optimizer's default, but a new 0 says "off".
    if old and new not in (None, old) and not isinstance(new, Pending) and not isinstance(old, Pending):
        s.fail(f"gradient_clipping ({new}) and {_OPTIMIZER}max_grad_norm ({old}) disagree; keep one")
    return Call(clip, new or old) if new or old else None


def optimizer(s: Settings, given: Any) -> Call | Named | None:
    """The config's optimizer, or else the caller's, on the config's schedule."""
    if not s.has("optimizer"):
        return _callers(s, given)
    kind = s.require("optimizer.type", "the optimizer block")
    if given is not None:
        s.notes.append(f"optimizer= is not used: the config names its own, {kind}")

    def param(name: str) -> Any:
        return s[_OPTIMIZER + name]

    def changed(*names: str) -> dict[str, Any]:
        return {name: param(name) for name in names if param(name) != s.keys[_OPTIMIZER + name].default}

    if kind in TORCH_OPTIMIZERS:
        return _torch_optimizer(s, kind)
    lr = _rate(s, functools.partial(param, "lr"))
    if kind == "Lion":
        betas = _cycled_betas(s) or param("betas")
        b1, b2 = (Pending(f"betas[{i}]") for i in (0, 1)) if isinstance(betas, Pending) else betas
        return Call(lion, lr, b1, b2, mu_dtype=_state_dtype(s), weight_decay=param("weight_decay"))
    if kind == "SGD":
        return Call(sgd, lr, **changed("momentum", "dampening", "weight_decay", "nesterov", "maximize"))
    common = {
        "betas": _cycled_betas(s) or param("betas"),
        "eps": param("eps"),
        "state_dtype": _state_dtype(s),
    }
    if kind == "Lamb":
        bounds = param("min_coeff"), param("max_coeff")
        if bounds[0] > bounds[1]:
            s.fail(f"{_OPTIMIZER}min_coeff ({bounds[0]}) is above max_coeff ({bounds[1]}); swap them")
        return Call(
            lamb,
            lr,
            **common,
            weight_decay=param("weight_decay"),
            bias_correction="lr" if param("bias_correction") else False,
            trust_bounds=bounds,
            **changed("eps_inside_sqrt"),
        )
    decoupled = kind == "AdamW" or param("adam_w_mode")
    torch_default = (0.01, "torch's default, by torch_adam") if param("torch_adam") and decoupled else ()
    decay = s.get(_OPTIMIZER + "weight_decay", *torch_default)
    options = changed("bias_correction", "amsgrad", "maximize")
    return Call(adamw if decoupled else adam, lr, **common, weight_decay=decay, **options)


def _torch_optimizer(s: Settings, kind: str) -> Call:
    """The class gets the keys that it takes, and keeps its own defaults. The others get a note."""
    cls = getattr(torch.optim, kind)
    defaults = {name: each.default for name, each in inspect.signature(cls).parameters.items()}
    options = {"lr": _rate(s, lambda: s.get(_OPTIMIZER + "lr", defaults["lr"], "torch's default"))}
    if "betas" in defaults and (betas := _cycled_betas(s)):
        options["betas"] = betas
    for name, default in defaults.items():
        path = _OPTIMIZER + name
        if name not in options and path in s.keys and (s.has(path) or s.is_auto(path)):
            options[name] = s.get(path, default, "torch's default")
    if kind == "Adafactor" and "eps" in options:
        s.fail(
            f"{_OPTIMIZER}eps is a pair for Adafactor; remove the block, and pass fz.from_torch in optimizer="
        )
    return Call(Named("fz.from_torch", from_torch), Named(f"torch.optim.{kind}", cls), **options)


def _callers(s: Settings, given: Any) -> Call | Named | None:
    if given is None:
        if not s.has("scheduler"):
            s.notes.append(
                "the config names no optimizer, so the chain is for inference; optimizer= gives one"
            )
            return None
        s.missing["optimizer"] = ["scheduler"]
    elif not callable(given) or isinstance(given, type):
        s.fail(f"optimizer= must be a rule such as fz.adamw(3e-4), not {show(given)}")
    named = Named("optimizer", given or Pending("optimizer"))
    if not isinstance(given, Transform):
        if betas := _cycled_betas(s):
            s.notes.append(
                "OneCycle also cycles the betas, which a function of the rate does not receive; give its"
                f" optimizers betas={render(betas, width=math.inf)}, or set cycle_momentum to false"
            )
        return Call(named, _rate(s, lambda: s.from_auto(_OPTIMIZER + "lr", "lr")))
    changes = {"state_dtype": _state_dtype(s)} if isinstance(given, Moments) else {}
    if s.has("scheduler"):
        if not isinstance(given, Optimizer) or callable(given.lr):
            s.fail(
                "scheduler cannot set the rate of this optimizer=; pass a built-in with a plain rate, or a"
                " function of the rate such as lambda lr: fz.partition({...})"
            )
        changes["lr"] = _rate(s, lambda: s.set(_OPTIMIZER + "lr", given.lr, "optimizer="))
        changes["betas"] = _cycled_betas(s) if isinstance(given, Moments) else None
    replaced = Call(Named("dataclasses.replace", dataclasses.replace), named, **changes)
    return replaced if replaced.kwargs else named


def _state_dtype(s: Settings) -> Any:
    """bf16 if the config asks for such moments, and `precision` found the run to be in bf16."""
    in_bf16 = "bf16.bf16_master_weights_and_grads" in s.values
    return torch.bfloat16 if in_bf16 and s["bf16.bf16_optimizer_states"] else None


def _rate(s: Settings, base: Any) -> Any:
    """The schedule, or the plain rate. `base()` reads the optimizer's rate, for those that need it."""
    if not s.has("scheduler"):
        return base()
    kind = s.require("scheduler.type", "the scheduler block")

    def param(name: str) -> Any:
        return s[_SCHEDULER + name]

    if kind == "LRRangeTest":
        low, size, rate, stairs = (
            param(f"lr_range_test_{name}") for name in ("min_lr", "step_size", "step_rate", "staircase")
        )
        return Call(schedules.lr_range_test, low, size, rate=rate, staircase=stairs or None)
    if kind == "OneCycle":
        low, high = (s.require(f"{_SCHEDULER}cycle_{end}_lr", kind) for end in ("min", "max"))
        return Call(schedules.one_cycle, low, high, **_cycle(s, "decay_lr_rate"))
    warmup = {"warmup_steps": param("warmup_num_steps") or 1, "shape": param("warmup_type")}
    total = () if kind == "WarmupLR" else (s.require(_SCHEDULER + "total_num_steps", kind),)
    if kind == "WarmupCosineLR":
        ratios = {"start_ratio": param("warmup_min_ratio") or None, "end_ratio": param("cos_min_ratio")}
        return Call(schedules.warmup_cosine_lr, base(), *total, **warmup, **ratios)
    schedule = schedules.warmup_lr if kind == "WarmupLR" else schedules.warmup_decay_lr
    return Call(schedule, _peak(s, kind, base), *total, **warmup, min_lr=param("warmup_min_lr") or None)


def _peak(s: Settings, kind: str, base: Any) -> Any:
    path = _SCHEDULER + "warmup_max_lr"
    if s.has(path) or s.is_auto(path):
        return s[path]
    if kind == "WarmupLR":
        return s.set(path, base(), "the optimizer's lr")
    s.notes.append(
        f"{path} is missing, so {kind} peaks at DeepSpeed's default of {s[path]},"
        " whatever the optimizer's lr is"
    )
    return s[path]


def _cycle(s: Settings, decay: str) -> dict[str, Any]:
    return {
        "up_steps": s[_SCHEDULER + "cycle_first_step_size"],
        "down_steps": s[_SCHEDULER + "cycle_second_step_size"],
        "up_stairs": s[_SCHEDULER + "cycle_first_stair_count"] or None,
        "down_stairs": s[_SCHEDULER + "cycle_second_stair_count"],
        "decay_steps": s[_SCHEDULER + "decay_step_size"] or None,
        "decay_rate": s[_SCHEDULER + decay] or None,
    }


def _cycled_betas(s: Settings) -> tuple[Call, float] | None:
    if s["scheduler.type"] != "OneCycle" or not s[_SCHEDULER + "cycle_momentum"]:
        return None
    low, high = s[_SCHEDULER + "cycle_min_mom"], s[_SCHEDULER + "cycle_max_mom"]
    return Call(schedules.one_cycle_momentum, low, high, **_cycle(s, "decay_mom_rate")), 0.99
