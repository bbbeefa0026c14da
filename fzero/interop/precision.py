"""DeepSpeed's four ways to ask for 16 bits, as one `mixed_precision`."""

from typing import Any

import torch

from fzero.interop.code import Call, Pending, render
from fzero.interop.settings import Settings
from fzero.storage.device import accelerator
from fzero.transforms.precision import DynamicScale, mixed_precision

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
_BLOCKS = {"fp16": FP16, "bf16": BF16}


def precision(s: Settings, *, train: bool) -> tuple[Call | Pending | None, Any]:
    """The transform, and the dtype in which the weights are held."""
    dtype = _block_dtype(s)
    if isinstance(dtype, Pending):
        if not any(s.is_on(name) for name in ("amp", "torch_autocast")):
            each = {known: _transform(s, known, train) for known in (FP16, BF16, FP32)}
            cases = {known: call or Call(mixed_precision, FP32) for known, call in each.items()}
            return Pending(f"{render(cases, 4)}[dtype]"), dtype
        dtype = FP32
    if (stated := s["data_types.param_dtype"]) not in (None, dtype):
        s.fail(f"data_types.param_dtype is {stated}, but the fp16 and bf16 blocks give {dtype}; remove it")
    call = _transform(s, dtype, train)
    _decide_dtype(s, call.args[0] if call else FP32)
    if call is None:
        return None, FP32
    return call, call.kwargs.get("master_dtype", FP32) if call.kwargs.get("autocast") else call.args[0]


def _decide_dtype(s: Settings, dtype: Any) -> None:
    """Several keys settle the dtype together, and none of them holds it."""
    switches = (f"{name}.enabled" for name in (*_BLOCKS, "amp", "torch_autocast"))
    on = [s.spelled(path) for path in switches if s.has(path) and s[path]]
    cause = f"{on[0]} is true" if on else "the config enables neither fp16 nor bf16"
    s.decide("dtype", dtype, f"{cause}, so the run is in {dtype}")


def _block_dtype(s: Settings) -> Any:
    """What the `fp16` and `bf16` blocks say. "auto" in either leaves it to the caller."""
    stated = {name: s[f"{name}.enabled"] for name in _BLOCKS if s.has(f"{name}.enabled")}
    undecided = [f"{name}.enabled" for name in _BLOCKS if s.is_auto(f"{name}.enabled")]
    on = [name for name, enabled in stated.items() if enabled]
    if len(on) > 1:
        s.fail("fp16.enabled and bf16.enabled are both true; turn one off")
    if on:
        for path in undecided:
            s.set(path, False, f'"auto": {on[0]} is on')
        return _BLOCKS[on[0]]
    dtype = FP32
    for path in undecided:
        dtype = s.from_auto(path, "dtype")
        if not isinstance(dtype, Pending):
            s.set(path, dtype == _BLOCKS[path.partition(".")[0]], f'auto["dtype"] is {dtype}')
    for name in stated:
        if dtype == _BLOCKS[name]:
            s.fail(f'auto["dtype"] is {dtype}, but {name}.enabled is false; make it "auto", or change dtype')
    return dtype


def _transform(s: Settings, dtype: torch.dtype, train: bool) -> Call | None:
    options: dict[str, Any] = {}
    if s.is_on("amp"):
        if dtype != FP32 or s.is_on("torch_autocast"):
            s.fail("amp.enabled cannot be true together with fp16, bf16 or torch_autocast; turn one off")
        dtype, options = _apex(s, train)
    elif dtype != FP32:
        name = "fp16" if dtype == FP16 else "bf16"
        if s[f"{name}.{name}_master_weights_and_grads"]:
            options |= {"master_dtype": dtype, "grad_dtype": dtype}
        if dtype == FP16:
            options |= {
                "loss_scale": _loss_scale(s) if train else None,
                "cast_batch": s["fp16.auto_cast"] or None,
            }
    if s.is_on("torch_autocast"):
        dtype = _autocast(s, dtype, options)
    if train and (accumulate_in := s["data_types.grad_accum_dtype"]):
        options["grad_dtype"] = accumulate_in
    if dtype != FP32 and (names := s["data_types.keep_in_fp32_modules"]):
        options["keep_fp32"] = tuple(f"*{name}*" for name in names)
    return Call(mixed_precision, dtype, **options) if dtype != FP32 or options else None


def _loss_scale(s: Settings) -> Call | float:
    if static := s["fp16.loss_scale"]:
        return static
    initial, minimum = 2.0 ** s["fp16.initial_scale_power"], s["fp16.min_loss_scale"]
    if minimum > initial:
        s.fail(f"fp16.min_loss_scale ({minimum:g}) is above 2 ** initial_scale_power ({initial:g}); lower it")
    return Call(
        DynamicScale,
        initial=initial,
        window=s["fp16.loss_scale_window"],
        hysteresis=max(1, s["fp16.hysteresis"]),
        minimum=minimum,
        refill=s["fp16.consecutive_hysteresis"] or None,
    )


def _autocast(s: Settings, weights: torch.dtype, options: dict[str, Any]) -> Any:
    """Adds autocast to `options`, and returns its dtype."""
    native = FP16 if accelerator() else BF16
    default = (
        (native, "torch's default on this machine") if weights == FP32 else (weights, "the weights' dtype")
    )
    dtype = s.get("torch_autocast.dtype", *default)
    if weights not in (FP32, dtype) and not isinstance(dtype, Pending):
        s.fail(
            f"torch_autocast.dtype is {dtype}, but the fp16 and bf16 blocks give {weights}; make them agree"
        )
    if weights != FP32 and "master_dtype" not in options:
        s.notes.append("torch_autocast casts the fp32 masters as it goes, so no 16-bit copy of them is kept")
    if dtype == FP16 and weights == FP32:
        options["loss_scale"] = Call(DynamicScale, window=2000, hysteresis=1, minimum=0.0)
    options["autocast"] = True
    return dtype


def _apex(s: Settings, train: bool) -> tuple[torch.dtype, dict[str, Any]]:
    level = s["amp.opt_level"]
    if level == "O0":
        return FP32, {}
    options: dict[str, Any] = {"autocast": level == "O1" or None}
    if level != "O1" and not s.get("amp.master_weights", level == "O2"):
        options |= {"master_dtype": FP16, "grad_dtype": FP16}
    if train and (scale := s.get("amp.loss_scale", 1.0 if level == "O3" else "dynamic")) != "dynamic":
        options["loss_scale"] = scale
    elif train:
        low, high = s["amp.min_loss_scale"], s["amp.max_loss_scale"]
        if low > high:
            s.fail(f"amp.min_loss_scale ({low:g}) is above amp.max_loss_scale ({high:g}); lower it")
        initial = max(low, min(2.0**16, high))
        options["loss_scale"] = Call(
            DynamicScale, initial, window=2000, hysteresis=1, minimum=low, maximum=high
        )
    return FP16, options
