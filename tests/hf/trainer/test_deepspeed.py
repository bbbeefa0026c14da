"""DeepSpeed configs as layouts, against the plain Trainer with the same optimizer and schedule."""

import json

import pytest
import torch
from transformers import Trainer

import fzero as fz
from fzero import hf
from tests.hf.trainer import runs
from tests.hf.trainer.runs import launched, load, logs, saved, trainer_of

BASE = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": 0},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}
BLOCKS = {
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
        ),
    },
}


class DecayingAll(Trainer):
    """A config's optimizer has one group."""

    def get_decay_parameter_names(self, model):
        return [name for name, _ in model.named_parameters()]


def check_config(folder, blocks):
    source, path = saved(folder), folder / f"config{fz.rank()}.json"
    path.write_text(json.dumps(BASE | {name: BLOCKS[name] for name in blocks}))
    options = {"adam_beta2": 0.9, "warmup_steps": 2, "max_steps": 5}
    theirs = trainer_of(DecayingAll if "optimizer" in blocks else Trainer, load(source), folder, **options)
    if "scheduler" in blocks:
        schedule = fz.schedules.warmup_decay_lr(1e-2, 5, warmup_steps=2)
        theirs.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            theirs.create_optimizer(), lambda count: float(schedule(torch.tensor(count))) / 1e-2
        )
    theirs.train()
    ours = trainer_of(hf.sharded(Trainer, path), load(source), folder, **options)
    ours.train()
    runs.assert_same_logs(logs(ours), logs(theirs))
    runs.assert_same_weights(ours.model, theirs.model)
    assert ours.train_state.params["lm_head.weight"].numel() < ours.model.lm_head.weight.numel()
    ours.train()
    assert [x.get("learning_rate") for x in logs(ours)] == pytest.approx(
        [x.get("learning_rate") for x in logs(theirs)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [(), ("optimizer",), ("scheduler",), ("optimizer", "scheduler")], ids=str)
def test_auto_values_come_from_the_arguments(ranks, tmp_path, blocks):
    ranks(2, launched, check_config, tmp_path, blocks)


def check_precision(folder, config):
    trainer = trainer_of(hf.sharded(Trainer, config), load(saved(folder)), folder, bf16=True, max_steps=1)
    trainer.evaluate()
    trainer.train()  # its one step has a rate of 0
    assert fz.evaluate(lambda params: params["lm_head.weight"].dtype, trainer.train_state) == torch.bfloat16
    assert torch.equal(trainer.model.lm_head.weight, load(saved(folder)).lm_head.weight)


@pytest.mark.slow
@pytest.mark.parametrize("config", [BASE, {"zero_optimization": {"stage": 2}}])
def test_bf16_comes_from_the_arguments_and_rounds_no_master(ranks, tmp_path, config):
    ranks(2, launched, check_precision, tmp_path, config)


def check_clash(folder, change, names):
    with pytest.raises(fz.FzeroError, match=names):
        trainer_of(hf.sharded(Trainer, BASE | change), load(saved(folder)), folder).train()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "names"),
    [
        ({"gradient_clipping": 1.0}, "gradient_clipping is 1.0, but max_grad_norm is 0.5"),
        ({"gradient_accumulation_steps": 3}, "is 3, but gradient_accumulation_steps is 2"),
        ({"train_batch_size": 12}, "train_batch_size 12"),
        ({"bf16": {"enabled": True}}, "bf16.enabled is True, but bf16 is False"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, "lr is 0.5, but learning_rate is 0.01"),
        (
            {
                "scheduler": {
                    "type": "WarmupDecayLR",
                    "params": {"warmup_num_steps": 9, "total_num_steps": 99},
                }
            },
            "warmup_num_steps is 9, but warmup_steps is 1; .*total_num_steps is 99, but the number",
        ),
    ],
)
def test_values_that_disagree_are_named(ranks, tmp_path, change, names):
    ranks(2, launched, check_clash, tmp_path, change, names)
