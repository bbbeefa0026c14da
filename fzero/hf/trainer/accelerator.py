"""Adapts one trainer's `Accelerator`, which would wrap models in DDP and communicate behind fzero's back."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from fzero.comm.calls import Call
from fzero.errors import FzeroError
from fzero.params.context import current_context

_COLLECTIVES = ("gather", "reduce", "pad_across_processes", "wait_for_everyone")


def adapt(accelerator: Any, take_frozen: Callable[[nn.Module], None]) -> None:
    """`take_frozen` gets each model that is prepared for evaluation, as reference and reward models are."""

    def prepare_model(model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if not evaluation_mode:
            raise FzeroError(
                f"this trainer prepares a {type(model).__name__} for training by itself, and hf.sharded "
                "trains only trainer.model, in Trainer's own loop; for a frozen model, use "
                "accelerator.prepare_model(model, evaluation_mode=True)"
            )
        take_frozen(model)
        return model

    accelerator.prepare_model = prepare_model
    for name in _COLLECTIVES:
        setattr(accelerator, name, _after_meeting(getattr(accelerator, name)))


def _after_meeting(collective: Callable[..., Any]) -> Callable[..., Any]:
    """TRL gathers metrics within its losses. A rank that waits there could not serve the others' weights."""

    @functools.wraps(collective)
    def run(*args: Any, **kwargs: Any) -> Any:
        call, context = Call.innermost(), current_context()
        if call is not None and call.meet is not None and context is not None and context.lazy:
            call.meet(f"accelerator.{collective.__name__}")
        return collective(*args, **kwargs)

    return run
