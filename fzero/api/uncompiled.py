"""Keeps torch.compile out of a step, whose hooks, votes and collectives it cannot trace."""

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from fzero._torch import untraced

P = ParamSpec("P")
T = TypeVar("T")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """Under torch.compile, `function` runs as it does without, and says once what to compile instead."""
    warned = False

    @untraced
    def run_outside(args: tuple[object, ...], kwargs: dict[str, object]) -> T:
        nonlocal warned
        if not warned:
            warned = True
            warnings.warn(
                "fzero: torch.compile leaves a step as it is, and its update is already fused. Compile the "
                "model's blocks before fz.from_module, as in block.compile(), or else the loss function",
                stacklevel=1,
            )
        return function(*args, **kwargs)  # type: ignore[arg-type]

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():
            return run_outside(args, kwargs)
        return function(*args, **kwargs)

    return run
