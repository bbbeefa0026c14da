"""The public functions: each checks its arguments, picks a backend and runs one formula."""

import functools
import importlib
import math
from collections.abc import Sequence
from contextvars import ContextVar
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from fzero_kernels import formulas
from fzero_kernels.encodings import extras_of
from fzero_kernels.formulas import Hyper, Kernel, Scalar
from fzero_kernels.lists import Encoded, TensorList, as_real, fusable, matched, shape_of_sums, widest_dtype

Backend = Literal["cpu", "triton", "torch"] | None
Tensors = Sequence[Tensor | Encoded]
Betas = tuple[Scalar, Scalar]

_MODULES = {"cpu": "cpu", "triton": "gpu", "torch": "twin"}
_HYPER_NAMES = (
    "skip",
    "grad_scale",
    "step",
    "lr",
    "betas[0] or momentum",
    "betas[1] or dampening",
    "eps",
    "weight_decay",
)


def sum_squares(tensors: Tensors, *, backend: Backend = None) -> Tensor:
    """Each tensor's sum of squares in float64, which is finite unless the tensor holds Inf or NaN.

    >>> from fzero_kernels import sum_squares
    >>> sum_squares([torch.tensor([3.0, 4.0]), torch.tensor([torch.inf])]).tolist()
    [25.0, inf]
    """
    lists = {"grads": matched(tensors=tensors)["tensors"]}
    return _run(Kernel(formulas.squares, sums=1), lists, Hyper(), backend).squeeze(1)


def norm(tensors: Tensors, *, backend: Backend = None) -> tuple[Tensor, Tensor]:
    """The L2 norm of all the tensors together, and whether any holds Inf or NaN.

    >>> from fzero_kernels import norm
    >>> norm([torch.tensor([3.0]), torch.tensor([4.0])])
    (tensor(5., dtype=torch.float64), tensor(False))
    """
    total = sum_squares(tensors, backend=backend).sum()
    return total.sqrt(), ~total.isfinite()


def adam_(
    params: Tensors,
    grads: Tensors,
    mus: Tensors,
    nus: Tensors,
    *,
    step: Scalar,
    lr: Scalar,
    betas: Betas = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    decoupled: bool = True,
    bias_correction: bool = True,
    max_nus: Tensors | None = None,
    grad_scale: Scalar = 1.0,
    skip: Tensor | None = None,
    copies: Tensors | None = None,
    backend: Backend = None,
) -> None:
    """One step of torch.optim's AdamW, or of its Adam if not `decoupled`; `max_nus` turns on AMSGrad.

    `step` counts from 1. Gradients are read times `grad_scale`, and `copies` receive the new
    parameters in their own dtype. Nothing is written if `skip` is true.

    >>> from fzero_kernels import adam_
    >>> p, mu, nu = torch.ones(2), torch.zeros(2), torch.zeros(2)
    >>> adam_([p], [torch.tensor([3.0, -3.0])], [mu], [nu], step=1, lr=0.1)
    >>> p
    tensor([0.9000, 1.1000])
    """
    lists = matched(params=params, grads=grads, mus=mus, nus=nus, max_nus=max_nus, copies=copies)
    hyper = _hyper(skip, grad_scale, step, lr, betas, eps, weight_decay, bias_correction)
    _run(Kernel(formulas.adam, decoupled, bias_correction), lists, hyper, backend)


def sgd_(
    params: Tensors,
    grads: Tensors,
    momenta: Tensors | None,
    *,
    step: Scalar,
    lr: Scalar,
    momentum: Scalar = 0.0,
    dampening: Scalar = 0.0,
    nesterov: bool = False,
    weight_decay: Scalar = 0.0,
    grad_scale: Scalar = 1.0,
    skip: Tensor | None = None,
    copies: Tensors | None = None,
    backend: Backend = None,
) -> None:
    """One step of torch.optim.SGD. At step 1, or with no momentum, `momenta` become the gradients.

    >>> from fzero_kernels import sgd_
    >>> p = torch.ones(2)
    >>> sgd_([p], [torch.tensor([1.0, 2.0])], None, step=1, lr=0.25)
    >>> p
    tensor([0.7500, 0.5000])
    """
    if momenta is None and not isinstance(momentum, Tensor) and momentum != 0:
        raise ValueError(f"momentum is {momentum}, but momenta is None; pass a tensor for each parameter")
    lists = matched(params=params, grads=grads, momenta=momenta, copies=copies)
    hyper = _hyper(skip, grad_scale, step, lr, (momentum, dampening), 0.0, weight_decay, False)
    _run(Kernel(formulas.sgd, nesterov), lists, hyper, backend)


def lion_(
    params: Tensors,
    grads: Tensors,
    mus: Tensors,
    *,
    step: Scalar,
    lr: Scalar,
    betas: Betas = (0.9, 0.99),
    weight_decay: Scalar = 0.0,
    grad_scale: Scalar = 1.0,
    skip: Tensor | None = None,
    copies: Tensors | None = None,
    backend: Backend = None,
) -> None:
    """One step of Lion, with decoupled decay. `step` only decides how state of fewer than 32 bits is rounded.

    >>> from fzero_kernels import lion_
    >>> p = torch.ones(2)
    >>> lion_([p], [torch.tensor([3.0, -0.5])], [torch.zeros(2)], step=1, lr=0.25)
    >>> p
    tensor([0.7500, 1.2500])
    """
    lists = matched(params=params, grads=grads, mus=mus, copies=copies)
    hyper = _hyper(skip, grad_scale, step, lr, betas, 0.0, weight_decay, False)
    _run(Kernel(formulas.lion), lists, hyper, backend)


def average_(
    averages: Tensors, params: Tensors, *, decay: Scalar, skip: Tensor | None = None, backend: Backend = None
) -> None:
    """Moves each average towards its parameter, by `1 - decay` of the way.

    >>> from fzero_kernels import average_
    >>> mean = torch.zeros(2)
    >>> average_([mean], [torch.ones(2)], decay=0.75)
    >>> mean
    tensor([0.2500, 0.2500])
    """
    hyper = _hyper(skip, 1.0, 1, 0.0, (decay, 0.0), 0.0, 0.0, False)
    _run(Kernel(formulas.average), matched(averages=averages, params=params), hyper, backend)


def lamb_moments_(
    params: Tensors,
    grads: Tensors,
    mus: Tensors,
    nus: Tensors,
    *,
    step: Scalar,
    betas: Betas = (0.9, 0.999),
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    bias_correction: bool = True,
    eps_inside_sqrt: bool = False,
    grad_scale: Scalar = 1.0,
    skip: Tensor | None = None,
    backend: Backend = None,
) -> Tensor:
    """LAMB's first pass: updates the moments, and returns a float64 row of Σp² and Σu² for each tensor.

    u is the direction, weight decay included. The rows of a tensor's shards add up to the row of the
    whole. A skipped call returns zeros.

    >>> from fzero_kernels import lamb_moments_
    >>> p, mu, nu = torch.full((4,), 3.0), torch.zeros(4), torch.zeros(4)
    >>> lamb_moments_([p], [torch.ones(4)], [mu], [nu], step=1).round().tolist()
    [[36.0, 4.0]]
    """
    lists = matched(params=params, grads=grads, mus=mus, nus=nus)
    hyper = _hyper(skip, grad_scale, step, 0.0, betas, eps, weight_decay, bias_correction)
    return _run(
        Kernel(formulas.lamb_moments, eps_inside_sqrt, bias_correction, sums=2), lists, hyper, backend
    )


def trust_ratios(squares: Tensor, trust_bounds: tuple[Scalar, Scalar] = (0.0, math.inf)) -> Tensor:
    """‖p‖/‖u‖ within `trust_bounds` for each row from `lamb_moments_`, or 1 where either norm is 0.

    >>> from fzero_kernels import trust_ratios
    >>> trust_ratios(torch.tensor([[36.0, 4.0], [0.0, 4.0]])).tolist()
    [3.0, 1.0]
    """
    if squares.ndim != 2 or squares.shape[1] != 2:
        raise ValueError(f"squares has shape {tuple(squares.shape)}; pass the [n, 2] result of lamb_moments_")
    _check_trust_bounds(trust_bounds)
    p, u = squares.sqrt().unbind(1)
    return (p / u).clamp(min=trust_bounds[0]).clamp(max=trust_bounds[1]).masked_fill((squares == 0).any(1), 1)


def lamb_apply_(
    params: Tensors,
    mus: Tensors,
    nus: Tensors,
    ratios: Tensor,
    *,
    step: Scalar,
    lr: Scalar,
    betas: Betas = (0.9, 0.999),
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    bias_correction: bool = True,
    eps_inside_sqrt: bool = False,
    skip: Tensor | None = None,
    copies: Tensors | None = None,
    backend: Backend = None,
) -> None:
    """LAMB's second pass: p -= lr * ratio * u. It recomputes u, so give it the first pass's options.

    >>> from fzero_kernels import lamb_apply_
    >>> p, mu, nu = torch.ones(2), torch.ones(2), torch.ones(2)
    >>> lamb_apply_([p], [mu], [nu], torch.tensor([3.0]), step=1, lr=0.1, bias_correction=False)
    >>> p
    tensor([0.7000, 0.7000])
    """
    lists = matched(params=params, mus=mus, nus=nus, copies=copies)
    count, device = len(lists["params"]), lists["params"].device
    if not isinstance(ratios, Tensor) or ratios.shape != (count,) or (count and ratios.device != device):
        raise ValueError(f"ratios is {_describe(ratios)}; pass a tensor of shape ({count},) on {device}")
    hyper = _hyper(skip, 1.0, step, lr, betas, eps, weight_decay, bias_correction)
    _run(Kernel(formulas.lamb_apply, eps_inside_sqrt, bias_correction), lists, hyper, backend, ratios)


def lamb_(
    params: Tensors,
    grads: Tensors,
    mus: Tensors,
    nus: Tensors,
    *,
    step: Scalar,
    lr: Scalar,
    betas: Betas = (0.9, 0.999),
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    bias_correction: bool = True,
    eps_inside_sqrt: bool = False,
    trust_bounds: tuple[float, float] = (0.0, math.inf),
    grad_scale: Scalar = 1.0,
    skip: Tensor | None = None,
    copies: Tensors | None = None,
    backend: Backend = None,
) -> None:
    """One step of LAMB on whole tensors. The defaults are those of `optax.lamb`.

    >>> from fzero_kernels import lamb_
    >>> p, mu, nu = torch.full((2,), 3.0), torch.zeros(2), torch.zeros(2)
    >>> lamb_([p], [torch.ones(2)], [mu], [nu], step=1, lr=0.1)
    >>> p
    tensor([2.7000, 2.7000])
    """
    # Everything that the second pass could refuse is checked before the first one writes.
    lists = matched(params=params, grads=grads, mus=mus, nus=nus, copies=copies)
    _backend(backend, lists["params"].device, all(each.fusable for each in lists.values()))
    _check_scalar("lr", lr, lists["params"].device if lists["params"] else None)
    _check_trust_bounds(trust_bounds)
    params, grads, mus, nus = (lists[name] for name in ("params", "grads", "mus", "nus"))
    shared: dict[str, Any] = {
        "step": step,
        "betas": betas,
        "eps": eps,
        "weight_decay": weight_decay,
        "skip": skip,
    }
    shared |= {"bias_correction": bias_correction, "eps_inside_sqrt": eps_inside_sqrt, "backend": backend}
    squares = lamb_moments_(params, grads, mus, nus, grad_scale=grad_scale, **shared)
    lamb_apply_(
        params, mus, nus, trust_ratios(squares, trust_bounds), lr=lr, copies=lists.get("copies"), **shared
    )


def recode_(
    dsts: Tensors,
    srcs: Tensors,
    *,
    step: Scalar | None = None,
    backend: Backend = None,
) -> None:
    """Copies each source into the format of its target: to nearest, or with a `step` as updates round.

    >>> from fzero_kernels.ops import recode_
    >>> narrow = torch.zeros(4096, dtype=torch.bfloat16)
    >>> recode_([narrow], [torch.full((4096,), 1.002)], step=1)
    >>> narrow.unique().tolist(), round(narrow.double().mean().item(), 3)
    ([1.0, 1.0078125], 1.002)
    """
    lists = dict(zip(("params", "grads"), matched(dsts=dsts, srcs=srcs).values(), strict=True))
    hyper = _hyper(None, 1.0, 1 if step is None else step, 0.0, (0.0, 0.0), 0.0, 0.0, False)
    _run(Kernel(formulas.recode, step is not None), lists, hyper, backend)


def scale_into_(dst: Tensor, src: Tensor, weight: Scalar, *, add: bool, backend: Backend = None) -> None:
    """Sets `dst` to `weight * src`, or adds that to it. A weight of 0 gives 0 even where `src` is NaN.

    >>> from fzero_kernels import scale_into_
    >>> total = torch.ones(2)
    >>> scale_into_(total, torch.tensor([2.0, 4.0], dtype=torch.bfloat16), 0.5, add=True)
    >>> total
    tensor([2., 3.])
    """
    device = dst.device
    if dst.is_complex() or src.is_complex():
        dst, src = as_real(dst), as_real(src)
    if not (
        dst.numel() == src.numel() and device == src.device and dst.is_contiguous() and src.is_contiguous()
    ):
        matched(dst=[dst], src=[src])  # raises, and says what is wrong
    _check_scalar("weight", weight, device)
    _backend(backend, device, fusable(dst) and fusable(src)).scale_into(dst, src, weight, add)


def _run(
    kernel: Kernel, lists: dict[str, TensorList], hyper: Hyper, backend: Backend, ratios: Tensor | None = None
) -> Any:
    first = next(iter(lists.values()))
    if not first.numel:
        return torch.zeros(
            shape_of_sums(first, kernel.sums), dtype=widest_dtype(first.device), device=first.device
        )
    for name, value in zip(_HYPER_NAMES, hyper, strict=True):
        _check_scalar(name, value, first.device)
    lists = lists | {extras_of(name): each.extras for name, each in lists.items() if each.extras}
    module = _backend(backend, first.device, all(each.fusable for each in lists.values()))
    return module.run(kernel, lists, hyper, ratios)


# An object with `run` and `scale_into` that takes the place of every backend, for a dry run.
stand_in: ContextVar[Any] = ContextVar("stand_in", default=None)


def _backend(name: Backend, device: torch.device, fused: bool) -> Any:
    return stand_in.get() or _choose(name, device, fused)


@functools.cache
def _choose(name: Backend, device: torch.device, fused: bool) -> Any:
    """The module that runs a call. Each is imported on first use."""
    if name is None:
        native = _module("cpu" if device.type == "cpu" else "triton") if fused else None
        return native if native and native.accepts(device) else _module("torch")
    if name not in _MODULES:
        raise ValueError(f"backend is {name!r}; use None or one of {', '.join(map(repr, _MODULES))}")
    if name != "torch" and not (fused and _module(name).accepts(device)):
        raise ValueError(
            f"backend {name!r} cannot run these tensors on {device}; it needs its own kind of device, "
            "and plain float32, bfloat16 or float16 tensors. Leave backend unset"
        )
    return _module(name)


def _module(name: str) -> Any:
    return importlib.import_module(f"fzero_kernels.{_MODULES[name]}")


def _hyper(
    skip: Tensor | None,
    scale: Scalar,
    step: Scalar,
    lr: Scalar,
    betas: Betas,
    eps: Scalar,
    decay: Scalar,
    unbias: bool,
) -> Hyper:
    if len(betas) != 2 or (
        unbias and any(isinstance(beta, float | int) and not 0 <= beta < 1 for beta in betas)
    ):
        raise ValueError(f"betas is {betas}; pass two numbers from 0 up to, but not including, 1")
    if isinstance(step, float | int) and step < 1:
        raise ValueError(f"step is {step}; count updates from 1")
    return Hyper(False if skip is None else skip, scale, step, lr, betas[0], betas[1], eps, decay)


def _check_scalar(name: str, value: object, device: torch.device | None) -> None:
    if isinstance(value, (float, int)):
        return
    if isinstance(value, Tensor):
        if value.ndim == 0 and (value.is_cpu or device in (None, value.device)):
            return
    elif isinstance(value, Real):
        return
    raise ValueError(f"{name} is {_describe(value)}; pass a number, or a 0-d tensor on {device}")


def _check_trust_bounds(trust_bounds: tuple[Scalar, Scalar]) -> None:
    unread = any(isinstance(bound, Tensor) for bound in trust_bounds)  # reading one would wait for its device
    if len(trust_bounds) != 2 or not (unread or trust_bounds[0] <= trust_bounds[1]):
        raise ValueError(f"trust_bounds is {trust_bounds}; pass (lowest, highest)")


def _describe(value: object) -> str:
    return (
        f"a tensor of shape {tuple(value.shape)} on {value.device}"
        if isinstance(value, Tensor)
        else repr(value)
    )
