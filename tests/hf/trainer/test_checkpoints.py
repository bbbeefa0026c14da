"""Checkpoints, and what a script does with the model after training."""

import copy

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import save_file
from transformers import EarlyStoppingCallback, Trainer
from transformers.integrations.integration_utils import WandbCallback, WandbLogModel

import fzero as fz
from fzero import hf
from fzero.layout.deferred import Deferred
from tests.hf.models import assert_same_folders, on_first_rank
from tests.hf.trainer import runs
from tests.hf.trainer.runs import STAGE_3, launched, load, logs, saved, train_both, trainer_of

pytestmark = pytest.mark.slow


def run_with_checkpoints(folder, lora, resume=None, dropout=0.0):
    """The global batch is 8 at any world size."""
    model = load(saved(folder), lora, attention_dropout=dropout)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = dropout
    options = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 3, "max_steps": 6}
    options["gradient_accumulation_steps"] = 4 // fz.world_size()
    out, data = folder / ("first" if resume is None else "second"), {"train_dataset": runs.rows(24)}
    trainer = trainer_of(hf.sharded(Trainer, STAGE_3), model, out, data, **options)
    trainer.train(resume and str(folder / "first" / resume))
    return logs(trainer)[:6], runs.weights(trainer.model)


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_resumes_at_another_world_size(ranks, tmp_path, lora):
    expected, weights = ranks(2, launched, run_with_checkpoints, tmp_path, lora)[0]
    assert sorted(path.name for path in (tmp_path / "first").iterdir()) == [
        f"checkpoint-{n}" for n in (4, 5, 6)
    ]
    resumed, resumed_weights = ranks(1, launched, run_with_checkpoints, tmp_path, lora, "checkpoint-4")[0]
    runs.assert_same_logs(resumed, expected)
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=1e-4)


def test_a_run_with_dropout_resumes_exactly(ranks, tmp_path):
    expected, weights = ranks(2, launched, run_with_checkpoints, tmp_path, False, None, 0.2)[0]
    resumed, resumed_weights = ranks(2, launched, run_with_checkpoints, tmp_path, False, "checkpoint-4", 0.2)[
        0
    ]
    assert resumed == expected
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)


def check_best(folder, lora, only_model):
    source = saved(folder)

    def make(kind, out):
        # The highest loss is the best, so that an early checkpoint wins.
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
        steps = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
        limits = {"max_steps": 9, "save_total_limit": 1, "save_only_model": only_model}
        callbacks = {"callbacks": [EarlyStoppingCallback(2)]}
        return trainer_of(kind, load(source, lora), out, callbacks, **best, **steps, **limits)

    ours, theirs = train_both(Trainer, make, folder)
    assert ours.state.best_global_step == 2 and ours.state.global_step == 6
    assert ours.evaluate()["eval_loss"] == pytest.approx(ours.state.best_metric, abs=1e-6)
    assert [path.name for path in (folder / "ours").iterdir()] == ["checkpoint-2"]
    if only_model:
        resumed = [make(type(each), folder / name) for each, name in ((ours, "ours"), (theirs, "theirs"))]
        for trainer in resumed:
            torch.manual_seed(0)  # such a checkpoint has no generators
            trainer.train(resume_from_checkpoint=True)
        runs.assert_same_logs(*map(logs, resumed))
    else:
        with pytest.raises(fz.FzeroError, match=r"resume_from_checkpoint: .* optimizer\.pt"):
            make(type(ours), folder / "theirs").train(resume_from_checkpoint=True)


@pytest.mark.parametrize(("lora", "only_model"), [(False, False), (True, False), (False, True), (True, True)])
def test_the_best_model_is_loaded_at_the_end(ranks, tmp_path, lora, only_model):
    ranks(2, launched, check_best, tmp_path, lora, only_model)


def check_afterwards(folder, lora):
    source, given = saved(folder), []

    def make(kind, out):
        given.append(load(source, lora))
        return trainer_of(kind, given[-1], out)

    ours, _ = train_both(Trainer, make, folder)
    expected, model = (each.eval() for each in given)
    assert model is ours.model
    prompt = torch.tensor([runs.tokens(fz.rank())])
    torch.testing.assert_close(model(prompt).logits, expected(prompt).logits)
    torch.testing.assert_close(copy.deepcopy(model)(prompt).logits, expected(prompt).logits)
    options = {"max_new_tokens": 2 + 5 * fz.rank()}
    assert torch.equal(model.generate(prompt, **options), expected.generate(prompt, **options))
    with pytest.raises(fz.FzeroError, match="unshard_model"):
        model.half()
    model.to("cpu").save_pretrained(folder / "saved" / "ours")
    on_first_rank(lambda: expected.save_pretrained(folder / "saved" / "theirs"))
    assert_same_folders(folder / "saved" / "ours", folder / "saved" / "theirs", rtol=0, atol=1e-4)

    whole = model.merge_and_unload() if lora else ours.unshard_model()
    expected = expected.merge_and_unload() if lora else expected
    if fz.rank() == 0:
        torch.testing.assert_close(whole(prompt).logits, expected(prompt).logits)
        whole.save_pretrained(folder / "whole")
        runs.assert_same_weights(load(folder / "whole"), expected)


@pytest.mark.parametrize("lora", [False, True])
def test_the_callers_model_runs_saves_and_merges_after_training(ranks, tmp_path, lora):
    ranks(2, launched, check_afterwards, tmp_path, lora)


def check_saving_idioms(folder, lora):
    source = saved(folder)
    ours, theirs = train_both(Trainer, lambda kind, out: trainer_of(kind, load(source, lora), out), folder)
    model, accelerator, is_first = ours.model, ours.accelerator, fz.rank() == 0
    on_first_rank(lambda: theirs.model.save_pretrained(folder / "expected"))
    model.save_pretrained(
        folder / "live",
        is_main_process=is_first,
        save_function=accelerator.save,
        state_dict=accelerator.get_state_dict(model),
    )
    gathered = runs.weights(model)
    on_first_rank(lambda: model.save_pretrained(folder / "gathered", state_dict=gathered))
    for name in ("live", "gathered"):
        assert_same_folders(folder / name, folder / "expected", rtol=0, atol=1e-4)
    with pytest.raises(fz.FzeroError, match="state_dict="):
        model.save_pretrained(folder / "part", state_dict=dict(list(model.state_dict().items())[1:]))
    with pytest.raises(fz.FzeroError, match="clone it"):
        save_file(model.state_dict(), folder / "file")

    for trainer in (ours, theirs):
        torch.manual_seed(0)
        trainer.model.resize_token_embeddings(20)
    runs.assert_same_weights(model, theirs.model)


@pytest.mark.parametrize("lora", [False, True])
def test_a_script_saves_a_state_dict_and_resizes_after_training(ranks, tmp_path, lora):
    ranks(2, launched, check_saving_idioms, tmp_path, lora)


def train_in_stages(kind, source, folder):
    trainer, lines = trainer_of(kind, load(source), folder), []
    for change in ("none", "none", "a new optimizer", "a new trainer"):
        if change == "a new optimizer":
            trainer.optimizer = None
        if change == "a new trainer":
            trainer.model.lm_head.requires_grad_(False)
            trainer = trainer_of(kind, trainer.model, folder)
        trainer.train()
        lines += logs(trainer)
    return lines


def check_stages(folder):
    source = saved(folder)
    ours, theirs = (train_in_stages(kind, source, folder) for kind in (hf.sharded(Trainer, STAGE_3), Trainer))
    runs.assert_same_logs(ours, theirs)


def test_training_again(ranks, tmp_path):
    ranks(1, launched, check_stages, tmp_path)


def check_model_init(folder):
    source = saved(folder)

    def make(kind, out):
        trainer = trainer_of(kind, None, out, {"model_init": lambda: load(source)})
        assert isinstance(trainer.model.lm_head.weight, Deferred) == (kind is not Trainer)
        return trainer

    train_both(Trainer, make, folder)


def test_model_init_loads_no_whole_model(ranks, tmp_path):
    ranks(2, launched, check_model_init, tmp_path)


def check_reused_folder(folder):
    source, sharded = saved(folder), hf.sharded(Trainer, STAGE_3)
    steps = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}

    def run(kind, resume=None, **changes):
        trainer = trainer_of(
            kind, load(source), folder / "out", load_best_model_at_end=True, **steps, **changes
        )
        trainer.train(resume)
        return trainer

    run(sharded, learning_rate=0.5)
    run(Trainer)
    with pytest.raises(fz.FzeroError, match=r"resume_from_checkpoint: .* optimizer\.pt"):
        run(sharded, True)
    for changes in ({"learning_rate": 0.5}, {"save_only_model": True}):
        trainer = run(sharded, **changes)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric, abs=1e-6)


def test_what_an_earlier_run_left_in_the_folder_is_not_loaded(ranks, tmp_path):
    ranks(2, launched, check_reused_folder, tmp_path)


def check_new_frozen_weights(folder, lora):
    source = saved(folder)

    def run(seed, resume=None):
        model = load(source)
        torch.manual_seed(seed)
        model.resize_token_embeddings(19, mean_resizing=False).requires_grad_(False)
        model = get_peft_model(model, runs.adapter()) if lora else model
        trainer = trainer_of(hf.sharded(Trainer, STAGE_3), model, folder, save_strategy="steps", save_steps=2)
        trainer.train(resume)
        return runs.weights(trainer.model)

    expected = run(1)
    torch.testing.assert_close(run(2, str(folder / "checkpoint-2")), expected, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [False, True])
def test_resuming_restores_frozen_weights_that_the_base_lacks(ranks, tmp_path, lora):
    ranks(2, launched, check_new_frozen_weights, tmp_path, lora)


class SavingLogger(WandbCallback):
    """The end of training under WANDB_LOG_MODEL, without the service."""

    def __init__(self):
        self._wandb, self._initialized, self._log_model = None, True, WandbLogModel.END

    def on_train_end(self, args, state, control, model, **kwargs):
        Trainer(model, copy.deepcopy(args), eval_dataset=["fake"]).save_model()


def check_logger(folder):
    trainer = trainer_of(
        hf.sharded(Trainer, STAGE_3), load(saved(folder)), folder, {"callbacks": [SavingLogger()]}
    )
    if fz.world_size() > 1:
        with pytest.raises(fz.FzeroError, match="unset WANDB_LOG_MODEL"):
            trainer.train()
    else:
        trainer.train()
        runs.assert_same_weights(load(folder), trainer.model)


@pytest.mark.parametrize("world", [1, 2])
def test_a_logger_that_saves_on_rank_0_works_alone_or_is_refused_at_the_start(ranks, tmp_path, world):
    ranks(world, launched, check_logger, tmp_path)
