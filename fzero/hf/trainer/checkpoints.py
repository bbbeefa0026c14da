"""The part of a trainer's checkpoint that stands in place of optimizer.pt: a checkpoint of fzero's."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, OPTIMIZER_NAME_BIN, SCHEDULER_NAME

from fzero.checkpoint import load, save
from fzero.comm.calls import collective
from fzero.comm.control import ControlGroup
from fzero.errors import FzeroError
from fzero.hf.tensors import has_adapters
from fzero.hf.trainer.model import ShardedModel

_STATE, _GROUPS = "fzero", "param_groups.pt"
_FOREIGN = (OPTIMIZER_NAME, OPTIMIZER_NAME_BIN, "optimizer_0", "global_step*")  # DDP's, FSDP's, DeepSpeed's


def has_state(checkpoint: str) -> bool:
    """Each save removes an optimizer.pt, so one that is there was written later, by a run without fzero."""
    return Path(checkpoint, _STATE).is_dir() and not Path(checkpoint, OPTIMIZER_NAME).exists()


def remove_stale(checkpoint: str, *, only_model: bool) -> None:
    """What an earlier run left in this folder, and this save will not replace, would be loaded as its own."""
    Path(checkpoint, OPTIMIZER_NAME).unlink(missing_ok=True)
    if only_model and has_state(checkpoint):
        shutil.rmtree(Path(checkpoint, _STATE))


def check_resumable(checkpoint: str) -> None:
    """One without any optimizer state, from `save_only_model`, resumes as it does in Trainer."""
    found = [path.name for pattern in _FOREIGN for path in Path(checkpoint).glob(pattern)]
    if found and not has_state(checkpoint):
        raise FzeroError(
            f"resume_from_checkpoint: {checkpoint} was not saved by hf.sharded, which cannot read its "
            f"{found[0]}; to go on from its weights alone, load the model from that folder"
        )


@collective("save")
def on_first_rank(write: Callable[[], object]) -> None:
    """All ranks wait for it, and all raise if it does."""
    control = ControlGroup()
    with control.together():
        if control.rank == 0:
            write()


def save_training(checkpoint: str, model: ShardedModel, optimizer: Any, scheduler: Any) -> None:
    groups = [{k: x for k, x in group.items() if k != "params"} for group in optimizer.param_groups]
    on_first_rank(lambda: torch.save(groups, Path(checkpoint, _GROUPS)))
    on_first_rank(lambda: torch.save(scheduler.state_dict(), Path(checkpoint, SCHEDULER_NAME)))
    save(Path(checkpoint, _STATE), model.state, frozen=not has_adapters(model.module), keep=1)


def load_training(checkpoint: str, model: ShardedModel, optimizer: Any, scheduler: Any) -> None:
    groups = torch.load(Path(checkpoint, _GROUPS), weights_only=True)
    if len(groups) != len(optimizer.param_groups):
        raise FzeroError(
            f"resume_from_checkpoint: {checkpoint} has {len(groups)} parameter groups, and the optimizer "
            f"has {len(optimizer.param_groups)}; make the optimizer as that run did"
        )
    try:
        model.state = load(Path(checkpoint, _STATE), model.state, donate=True)
    except FzeroError as error:
        error.add_note(
            "fzero: a trainer resumes only with that run's model and optimizer; to go on from the weights "
            f"alone, load the model from {checkpoint}"
        )
        raise
    for group, saved in zip(optimizer.param_groups, groups, strict=True):
        group.update(saved)
    scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))


def load_weights(checkpoint: str, model: ShardedModel) -> None:
    model.state = load(Path(checkpoint, _STATE), model.state, only_weights=True, donate=True)
