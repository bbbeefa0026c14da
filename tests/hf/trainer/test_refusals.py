"""What a sharded trainer cannot do is an error on all ranks, and says what to do instead."""

import inspect
import os
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import GradientState
from transformers import Trainer, TrainerCallback, TrainingArguments

import fzero as fz
from fzero import hf
from fzero.comm import job
from fzero.hf.trainer import arguments
from fzero.hf.trainer.base import ShardedTrainer
from fzero.hf.trainer.subclass import missing_methods
from tests.hf.trainer import runs
from tests.hf.trainer.runs import STAGE_3, launched, load, saved, trainer_of


def test_trainer_has_every_method_that_fzero_overrides():
    assert missing_methods() == []
    for name, method in vars(ShardedTrainer).items():
        if inspect.isfunction(method) and hasattr(Trainer, name):
            own = list(inspect.signature(method).parameters)
            assert "kwargs" in own or own == list(inspect.signature(getattr(Trainer, name)).parameters), name
    assert hasattr(GradientState, "_set_sync_gradients")
    assert "._optimizers" in inspect.getsource(Accelerator.optimizer_step_was_skipped.fget)


def test_trainer_has_every_argument_that_fzero_refuses():
    others = {"deepspeed_plugin", "use_vllm", "use_transformers_continuous_batching", "activation_offloading"}
    assert arguments._REFUSED.keys() - TrainingArguments.__dataclass_fields__.keys() == others


def test_a_version_that_lacks_a_method_is_refused(monkeypatch):
    monkeypatch.delattr(Trainer, "_run_epoch")
    with pytest.raises(fz.FzeroError, match="lacks _run_epoch"):
        hf.sharded(Trainer, fz.zero(3))


def test_the_constructor_is_the_same():
    kind = hf.sharded(Trainer, fz.zero(3))
    assert kind.__name__ == "Trainer" and inspect.signature(kind) == inspect.signature(Trainer)


@pytest.mark.parametrize(
    ("kind", "layout", "message"),
    [
        (dict, fz.zero(3), "takes transformers.Trainer"),
        (Trainer, 3, r"layout must be a spec such as fz\.zero"),
        (Trainer, fz.chain(fz.adamw(1e-3), STAGE_3), "holds adam"),
        (Trainer, fz.accumulate(2), "holds accumulate"),
        (Trainer, "missing.json", "missing.json"),
        (hf.sharded(Trainer, fz.zero(1)), fz.zero(3), "sharded already"),
    ],
)
def test_bad_calls(kind, layout, message):
    with pytest.raises(fz.FzeroError, match=message):
        hf.sharded(kind, layout)


def check_arguments(folder):
    kind, model = hf.sharded(Trainer, STAGE_3), load(saved(folder))
    refused = dict.fromkeys(arguments._REFUSED, True) | {"optim": "ademamix_8bit"}
    for name, value in (refused | {"debug": ["underflow_overflow"], "mixed_precision": "fp8"}).items():
        args = runs.arguments(folder)
        setattr(args, name, value)  # some would need other packages to be constructed
        with pytest.raises(fz.FzeroError, match=f"cannot honour {name}="):
            kind(model, args)
    with mock.patch.dict(os.environ):
        del os.environ["FZERO_TIMEOUT"]
        kind(model, runs.arguments(folder, ddp_timeout=7200))
        assert job.timeout().total_seconds() == 7200
    with mock.patch.dict(os.environ, {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "-1"}):
        args = runs.arguments(folder, use_cpu=False)
    with pytest.raises(fz.FzeroError, match="use_cpu=True"):
        kind(model, args)


def test_arguments_are_refused_by_name(ranks, tmp_path):
    ranks(2, launched, check_arguments, tmp_path)


class Freezing(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        model.lm_head.requires_grad_(False)


class WithoutBackward(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return self.compute_loss(model, inputs).detach()


class Keeping(Trainer):
    def get_batch_samples(self, *args):
        self.kept = self.model.lm_head.weight
        return super().get_batch_samples(*args)

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + self.kept.square().sum()


def check_training(folder):
    source = saved(folder)

    def refused(message, kind=Trainer, extra=lambda model: {}, layout=STAGE_3):
        model = load(source)
        with pytest.raises(fz.FzeroError, match=message):
            trainer_of(hf.sharded(kind, layout), model, folder, extra(model)).train()

    def optimizer(kind, *others):
        return lambda model: {"optimizers": (kind([*model.parameters(), *others]), None)}

    refused("frozen or unfrozen during training", extra=lambda model: {"callbacks": [Freezing()]})
    refused(r"accelerator\.backward", WithoutBackward)
    refused("'lm_head.weight' through a reference from before", Keeping)
    refused("not the model's", extra=optimizer(torch.optim.SGD, torch.ones(1, requires_grad=True)))
    refused("LBFGS", extra=optimizer(torch.optim.LBFGS))
    refused("bf16=False", layout=fz.chain(fz.mixed_precision(torch.bfloat16), STAGE_3))


@pytest.mark.slow
def test_what_training_cannot_follow_is_refused(ranks, tmp_path):
    ranks(2, launched, check_training, tmp_path)


class Failing(Trainer):
    """One rank raises while the other is about to gather a metric, as TRL's losses do."""

    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        if self.state.global_step == 1 and fz.rank() == 1:
            raise ValueError("a bad sample")
        self.accelerator.gather(loss.detach())
        return loss


def check_failure(folder):
    trainer = trainer_of(hf.sharded(Failing, STAGE_3), load(saved(folder)), folder)
    with pytest.raises(Exception, match="a bad sample"):
        trainer.train()
    trainer.save_model()
    runs.assert_same_weights(trainer.model, load(folder))


@pytest.mark.slow
def test_an_error_on_one_rank_is_raised_on_all_and_the_model_can_be_saved(ranks, tmp_path):
    ranks(2, launched, check_failure, tmp_path)


def check_alone(folder):
    trainer = trainer_of(hf.sharded(Trainer, STAGE_3), load(saved(folder)), folder)
    trainer.evaluate()
    with pytest.raises(fz.FzeroError, match=r"evaluate.*save|save.*evaluate"):
        if fz.rank() == 0:
            trainer.model.generate(torch.tensor([[3]]))
        trainer.save_model()


@pytest.mark.slow
def test_using_the_model_on_one_rank_is_an_error_and_no_hang(ranks, tmp_path):
    ranks(2, launched, check_alone, tmp_path)
