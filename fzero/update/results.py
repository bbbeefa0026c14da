"""Checks what a rule returns."""

import torch
from torch import Tensor

from fzero.errors import FzeroError
from fzero.lowering.rule_state import StateField, StateForm, flatten_state
from fzero.storage.device import upload
from fzero.transforms.protocol import Rule

NewState = dict[StateField, Tensor]


def check_pair(rule: Rule, result: object) -> tuple[object, object]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise FzeroError(
            f"the rule {rule.name!r} must return (updates, state), not a {type(result).__name__}"
        )
    return result


def check_updates(rule: Rule, path: str, new: object, old: Tensor) -> Tensor:
    if not isinstance(new, Tensor) or new.shape != old.shape:
        found = f"shape {tuple(new.shape)}" if isinstance(new, Tensor) else repr(new)
        raise FzeroError(
            f"the rule {rule.name!r} gave {found} for {path!r}, not a tensor of shape {tuple(old.shape)}"
        )
    return new.to(old).contiguous()


def check_state(rule: Rule, form: StateForm, state: object, device: torch.device, numel: int = 0) -> NewState:
    """Its tensors, on the device. `numel` is the length of the tile."""
    tensors, treespec = flatten_state(rule, state)
    if tensors.keys() != {field.key for field in form.fields}:
        raise FzeroError(
            f"the rule {rule.name!r} changed the structure of its state from {form.treespec} to {treespec}"
        )
    checked = {}
    for field in form.fields:
        value, shape = tensors[field.key], (numel,) if field.per_element else field.shape
        if value.shape != shape or not torch.can_cast(value.dtype, field.dtype):
            raise FzeroError(
                f"the state {field.slot!r} of {field.path!r} must stay {field.dtype} of shape {shape}, "
                f"but became {value.dtype} of shape {tuple(value.shape)}"
            )
        checked[field] = upload(value, device, field.dtype)
    return checked
