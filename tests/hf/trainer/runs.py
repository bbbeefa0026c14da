"""Tiny models, data and arguments, and the same run under fzero and under DDP."""

import os
import warnings
from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

import fzero as fz
from fzero import hf
from tests.hf import models
from tests.support import TIGHT

WORDS = ["<s>", "</s>", "<pad>", *"abcdefghijklmn"]
STAGE_3 = fz.shard_optimizer(fz.zero(3), **TIGHT)
TIMES = ("runtime", "per_second", "_time", "total_flos")


def launched(check, *args, **kwargs):
    """Runs a check in the environment that torchrun would give, from which accelerate learns of the ranks."""
    from accelerate.state import AcceleratorState, GradientState

    rank, size = str(fz.rank()), str(fz.world_size())
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    # With CI set, TRL sends no telemetry.
    others = {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1", "CI": "1", "TQDM_DISABLE": "1"}
    with mock.patch.dict(os.environ, others | (ranks if size != "1" else {})), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        try:
            return check(*args, **kwargs)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def tokenizer(side="right"):
    words = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = WhitespaceSplit()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, padding_side=side, **special)


def saved(folder, name="llama"):
    source = folder / name
    models.on_first_rank(lambda: tokenizer().save_pretrained(source))
    return str(models.saved(name, source))


def load(source, lora=False, name="llama", **options):
    from peft import get_peft_model

    model = models.model_class(name).from_pretrained(source, **options)
    torch.manual_seed(0)
    return get_peft_model(model, adapter(name)) if lora else model


def adapter(name="llama"):
    if name == "t5":
        return LoraConfig(r=2, target_modules=["q", "v"], task_type="SEQ_2_SEQ_LM")
    return LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", lora_dropout=0.1)


def tokens(number):
    """Of uneven lengths, so that a mean of means would show."""
    return torch.randint(
        3, len(WORDS), (3 + number % 5,), generator=torch.Generator().manual_seed(number)
    ).tolist()


def text(number):
    return " ".join(WORDS[token] for token in tokens(number))


def rows(count=20):
    return [{"input_ids": tokens(number), "labels": tokens(number)} for number in range(count)]


def collator():
    return transformers.DataCollatorForSeq2Seq(tokenizer())


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    """Three steps an epoch on two ranks, of which the last has one microbatch."""
    options = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "learning_rate": 1e-2,
        "warmup_steps": 1,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-5,  # or Adam would turn the rounding of gradients near 0 into whole steps
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    return kind(str(folder), **options | changes)


def trainer_of(kind, model, folder, extra=None, **changes):
    given = {"train_dataset": rows(), "eval_dataset": rows(7), "data_collator": collator()} | (extra or {})
    return kind(model, arguments(folder, **changes), **given)


def logs(trainer):
    lines = trainer.state.log_history
    return [{key: x for key, x in line.items() if not key.endswith(TIMES)} for line in lines]


def assert_same_logs(ours, theirs, tolerance=1e-4):
    assert any(line.get("grad_norm", 0) > 0 for line in theirs)
    assert len(ours) == len(theirs)
    for own, expected in zip(ours, theirs, strict=True):
        assert own == pytest.approx(expected, abs=tolerance, nan_ok=True), (own, expected)


def weights(model):
    return {name: weight.clone() for name, weight in model.state_dict().items()}


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=1e-4)


def train_both(kind, make, folder, layout=STAGE_3):
    """`make(class, folder)` gives a trainer. All that the two log must agree, and so must their weights."""
    theirs = make(kind, folder / "theirs")
    theirs.train()
    assert isinstance(theirs.model_wrapped, torch.nn.parallel.DistributedDataParallel) == (
        fz.world_size() > 1
    )
    ours = make(hf.sharded(kind, layout), folder / "ours")
    ours.train()
    assert_same_logs(logs(ours), logs(theirs))
    assert_same_weights(ours.model, theirs.model)
    return ours, theirs
