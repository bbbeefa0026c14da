"""The 8-bit `optim` names of a trainer, which get fzero's own 8-bit moments."""

from typing import Any

import torch

from fzero.errors import FzeroError


class AdamW8bit(torch.optim.AdamW):
    """It only holds the groups, from which the rules are made."""


class Lion8bit(torch.optim.Optimizer):
    """It only holds the groups, from which the rules are made."""

    def __init__(self, params: Any, lr: float, betas: tuple[float, float], weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def step(self, closure: Any = None) -> Any:
        """Trainer calls it, when fzero has made the update."""


EIGHT_BIT = {
    "adamw_8bit": AdamW8bit,
    "adamw_bnb_8bit": AdamW8bit,
    "adamw_torch_8bit": AdamW8bit,
    "paged_adamw_8bit": AdamW8bit,
    "lion_8bit": Lion8bit,
    "paged_lion_8bit": Lion8bit,
}


def eight_bit_optimizer(args: Any) -> tuple[type, dict[str, Any]] | None:
    """The class and its keywords, if the arguments name one."""
    name = getattr(args.optim, "value", args.optim)
    if (kind := EIGHT_BIT.get(name)) is None:
        return None
    if args.optim_args:
        raise FzeroError(
            f"hf.sharded cannot honour optim_args={args.optim_args!r}: {name} gets fzero's own 8-bit "
            "moments, which have no options; leave it out"
        )
    keywords = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
    return kind, keywords | ({"eps": args.adam_epsilon} if kind is AdamW8bit else {})
