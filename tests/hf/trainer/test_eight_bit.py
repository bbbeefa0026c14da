"""The 8-bit `optim` names, against the same optimizers with fp32 moments under DDP."""

import pytest
import torch
from transformers import Trainer

import fzero as fz
from fzero import hf
from fzero.state.train_state import store_of
from tests.hf.trainer.runs import STAGE_3, launched, load, saved, trainer_of, weights


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                mu = self.state[p].setdefault("mu", torch.zeros_like(p))
                p -= group["lr"] * (mu.lerp(p.grad, 0.1).sign() + group["weight_decay"] * p)
                mu.lerp_(p.grad, 0.001)


def check(folder, optim):
    source, is_lion = saved(folder), "lion" in optim
    extra = {"optimizer_cls_and_kwargs": (Lion, {"lr": 1e-2})} if is_lion else None
    theirs = trainer_of(Trainer, load(source), folder / "theirs", extra)
    ours = trainer_of(hf.sharded(Trainer, STAGE_3), load(source), folder / "ours", optim=optim)
    theirs.train()
    ours.train()
    kept = {slot for unit in store_of(ours.train_state).plan.trained for slot in unit.policy.slots}
    assert kept == {("mu", torch.int8), *([] if is_lion else [("nu", torch.uint8)])}
    start, want, got = (
        torch.cat([x.flatten() for x in weights(model).values()])
        for model in (load(source), theirs.model, ours.model)
    )
    # Most codes are within a 16th of its moment.
    assert (got - want).abs().mean() < (want - start).abs().mean() / 16
    refused = trainer_of(
        hf.sharded(Trainer, STAGE_3), load(source), folder, optim=optim, optim_args="block_size=64"
    )
    with pytest.raises(fz.FzeroError, match="cannot honour optim_args='block_size=64'"):
        refused.create_optimizer()


@pytest.mark.parametrize("optim", ["paged_adamw_8bit", pytest.param("lion_8bit", marks=pytest.mark.slow)])
def test_8_bit_names_get_8_bit_moments(ranks, tmp_path, optim):
    ranks(2, launched, check, tmp_path, optim)
