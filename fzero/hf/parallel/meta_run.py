"""Runs a copy of a model on the meta device, which costs no memory, to see what its code does."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fzero._torch import READ_NUMBER, Operator, TorchDispatchMode, forward_hooks
from fzero.nn.skeleton import Skeleton
from fzero.storage.device import seeded_torch


def scratch_copy(model: nn.Module) -> nn.Module:
    """In training mode, without recomputation, and with stand-ins for what the meta device cannot run."""
    tensors = [*model.parameters(), *model.buffers()]
    metas = [torch.empty_like(x, dtype=torch.float32 if x.is_floating_point() else None) for x in tensors]
    scratch = Skeleton(model, tensors).copy([x.detach() for x in metas])[0]
    for module in scratch.modules():
        module.training = True
        for table in forward_hooks(module):  # the caller's may record values, and there are none
            for key in [key for key, hook in table.items() if not _is_of_library(hook)]:
                del table[key]
        if getattr(module, "gradient_checkpointing", False):
            vars(module)["gradient_checkpointing"] = False
        # Routers of transformers may be subclasses of Linear. Those of other libraries are quantised.
        if isinstance(module, nn.Linear) and not type(module).__module__.startswith("transformers.models."):
            vars(module)["forward"] = partial(_linear, module.out_features)
        elif hasattr(module, "has_gate") and hasattr(module, "is_transposed"):  # of the experts interface
            vars(module)["forward"] = _experts
    return scratch


def _is_of_library(hook: Any) -> bool:
    origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return origin.partition(".")[0] in ("torch", "transformers", "peft")


def _linear(features: int, x: Tensor) -> Tensor:
    return x @ x.new_empty(x.shape[-1], features)


def _experts(hidden_states: Tensor, *routing: Any, **named_routing: Any) -> Tensor:
    """The interface gets rows of tokens with their choices, and sorts them only to multiply them."""
    return hidden_states.clone()


class MetaRun(TorchDispatchMode):
    """Answers 0 where the code reads a value, as it does to check its inputs."""

    def __torch_dispatch__(self, func: Operator, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is READ_NUMBER and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        return func(*args, **kwargs or {})


@contextmanager
def undisturbed() -> Iterator[None]:
    """The run neither depends on the caller's modes nor draws from the caller's generator."""
    with (
        seeded_torch(torch.device("cpu"), ()),
        torch.inference_mode(False),
        torch.compiler.set_stance("force_eager"),
    ):
        yield
