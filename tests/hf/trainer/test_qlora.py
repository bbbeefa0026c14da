"""QLoRA through the trainers, against peft with bitsandbytes or torchao in one process, and under DDP."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer

import fzero as fz
from fzero import hf
from fzero.hf.trainer.weights import LiveWeight
from fzero.layout.deferred import Deferred
from tests.hf import models
from tests.hf.test_quantised import KINDS, quantisation, stored_bytes, wide
from tests.hf.trainer import runs
from tests.hf.trainer.runs import STAGE_3, launched
from tests.hf.trainer.test_trl import data, preference, prompt, sentence, trl, vowels

pytestmark = pytest.mark.slow
PROMPT = torch.tensor([[3, 4, 5]])


def saved(folder):
    models.on_first_rank(lambda: runs.tokenizer().save_pretrained(folder / "source"))
    return str(wide(folder / "source"))


def config_of(kind):
    if kind == "stored as bf16":  # as FSDP needs it
        return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16)
    return quantisation(kind)


def lora(**changes):
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **changes)


def loaded(source, kind):
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config_of(kind))
    return peft.prepare_model_for_kbit_training(model)


def avoid_the_inference_kernel(model):
    """With AVX512-BF16, bitsandbytes repacks 4-bit weights in eval mode. It then rounds, and cannot train."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def make(way, kind, source, out, layout=None, **changes):
    """A trainer, in one of the ways that scripts make it. A microbatch has four rows over all ranks."""

    def sharded(trainer_class):
        return trainer_class if layout is None else hf.sharded(trainer_class, layout)

    changes |= {
        "per_device_train_batch_size": 4 // fz.world_size(),
        # Trainer takes the mean over the tokens of all ranks, and TRL over those of each.
        "per_device_eval_batch_size": 4 // fz.world_size() if way == "Trainer" else 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
    }
    torch.manual_seed(0)
    if way == "Trainer":
        model = peft.get_peft_model(loaded(source, kind), lora(bias="all"))
        trainer = runs.trainer_of(sharded(Trainer), model, out, {"eval_dataset": runs.rows(8)}, **changes)
    else:
        given = {"train_dataset": data(sentence), "eval_dataset": data(sentence, 8), "peft_config": lora()}
        if way == "model_init_kwargs":
            changes["model_init_kwargs"] = {"quantization_config": config_of(kind), "device_map": {"": "cpu"}}
        if way == "quantization_config":
            given["quantization_config"] = config_of(kind)
        model = loaded(source, kind) if way == "peft_config" else source
        trainer = sharded(trl.SFTTrainer)(model, runs.arguments(out, trl.SFTConfig, **changes), **given)
    if layout is None:
        avoid_the_inference_kernel(trainer.model)
    return trainer


def history(trainer):
    """TRL's other metrics are means over microbatches and ranks, which depend on the number of ranks."""
    names = ("loss", "grad_norm", "eval_loss")
    return [{name: line[name] for name in names if name in line} for line in runs.logs(trainer)]


def logits(model):
    avoid_the_inference_kernel(model)
    with torch.no_grad():
        return model.eval()(PROMPT).logits


def in_one_process(way, kind, folder):
    trainer = make(way, kind, saved(folder), folder / "theirs")
    trainer.train()
    trainer.save_model()
    model = trainer.model
    return history(trainer), logits(model), model.generate(PROMPT, max_new_tokens=3), model.num_parameters()


def check_training(way, kind, folder, stage, expected, expected_logits, tokens, count):
    layout = STAGE_3 if stage == 3 else fz.zero(stage)
    trainer = make(way, kind, str(folder / "source"), folder / "ours", layout)
    embedding = trainer.model.get_input_embeddings().weight
    assert isinstance(embedding, Deferred) == (way in ("model_init_kwargs", "quantization_config"))
    trainer.train()
    trainer.save_model()
    runs.assert_same_logs(history(trainer), expected)
    assert trainer.model.num_parameters() == count
    models.assert_same_folders(folder / "ours", folder / "theirs", rtol=0, atol=1e-4)
    adapters = 3 * 2 * (64 + 128) * 4
    assert stored_bytes(trainer.train_state) - adapters < 3 * 64 * 128 * 1.1
    assert trainer.model.generate(PROMPT, max_new_tokens=3).tolist() == tokens.tolist()
    for model in (lambda: trainer.model, lambda: copy.deepcopy(trainer.model), trainer.unshard_model):
        torch.testing.assert_close(logits(model()), expected_logits, rtol=0, atol=1e-4)
    weight = trainer.model.get_base_model().model.layers[0].mlp.up_proj.get_base_layer().weight
    assert type(weight).__module__.startswith(("bitsandbytes", "torchao"))


@pytest.mark.parametrize(
    ("way", "kind", "stage"),
    [
        *((way, kind, 3) for way in ("Trainer", "quantization_config") for kind in KINDS),
        ("peft_config", "nf4 twice", 3),
        ("peft_config", "int8", 2),
        ("peft_config", "torchao", 1),
        ("model_init_kwargs", "stored as bf16", 3),
        ("model_init_kwargs", "nf4", 2),
    ],
)
def test_qlora_follows_peft_in_one_process(ranks, tmp_path, way, kind, stage):
    (expected,) = ranks(1, launched, in_one_process, way, kind, tmp_path)
    ranks(2, launched, check_training, way, kind, tmp_path, stage, *expected)


def check_preferences(name, kind, stage, folder):
    source, logs = saved(folder), []
    plain = getattr(trl, f"{name}Trainer")
    for trainer_class in (plain, hf.sharded(plain, STAGE_3 if stage == 3 else fz.zero(stage))):
        given = {"quantization_config": config_of(kind), "peft_config": lora()}
        if name == "GRPO":
            args = runs.arguments(
                folder, trl.GRPOConfig, num_generations=2, max_completion_length=8, beta=0.1
            )
            trainer = trainer_class(source, vowels, args, data(prompt), **given)
        else:
            given["ref_model"] = AutoModelForCausalLM.from_pretrained(
                source, quantization_config=config_of(kind)
            )
            args = runs.arguments(folder, trl.DPOConfig)
            trainer = trainer_class(source, args=args, train_dataset=data(preference), **given)
        if trainer_class is plain:  # DDP cannot broadcast torchao's weights
            frozen = [path for path, x in trainer.model.named_parameters() if not x.requires_grad]
            trainer.model._ddp_params_and_buffers_to_ignore = frozen
            avoid_the_inference_kernel(given.get("ref_model", trainer.model))
        trainer.train()
        logs.append(runs.logs(trainer))
    runs.assert_same_logs(*reversed(logs))


@pytest.mark.parametrize(
    ("name", "kind", "stage"),
    [("DPO", "nf4", 3), ("DPO", "torchao", 3), *(("GRPO", kind, n) for kind in KINDS[1:] for n in (2, 3))],
)
def test_references_and_sampling_on_a_quantised_base_are_as_under_ddp(ranks, tmp_path, name, kind, stage):
    ranks(2, launched, check_preferences, name, kind, stage, tmp_path)


def check_resuming(folder, resumes):
    source = str(folder / "source")
    options = {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
    trainer = make("quantization_config", "nf4 twice", source, folder / "ours", STAGE_3, **options)
    trainer.train(str(folder / "ours" / "checkpoint-2") if resumes else None)
    return history(trainer), logits(trainer.model.merge_and_unload())


def merged_in_one_process(folder):
    trainer = make("quantization_config", "nf4 twice", saved(folder), folder / "theirs")
    trainer.train()
    return history(trainer), logits(trainer.model.merge_and_unload())


def test_qlora_resumes_at_another_world_size_and_merges_as_in_peft(ranks, tmp_path):
    ((expected, expected_logits),) = ranks(1, launched, merged_in_one_process, tmp_path)
    ranks(2, launched, check_resuming, tmp_path, False)
    ((lines, merged),) = ranks(1, launched, check_resuming, tmp_path, True)
    runs.assert_same_logs(lines, expected)
    torch.testing.assert_close(merged, expected_logits, rtol=0, atol=1e-4)


def losses_in_bf16(way, kind, folder, layout):
    trainer = make(way, kind, saved(folder), folder, layout, bf16=True, learning_rate=1e-3)
    trainer.train()
    assert all(
        isinstance(x, LiveWeight) == bool(layout) for x in trainer.model.parameters() if x.requires_grad
    )
    return history(trainer)


@pytest.mark.parametrize(
    ("way", "kind"), [("Trainer", "int8"), *(("quantization_config", x) for x in KINDS[1:])]
)
def test_qlora_in_bf16_is_within_its_rounding(ranks, tmp_path, way, kind):
    (expected,) = ranks(1, launched, losses_in_bf16, way, kind, tmp_path, None)
    lines = ranks(2, launched, losses_in_bf16, way, kind, tmp_path, STAGE_3)[0]
    runs.assert_same_logs(lines, expected, tolerance=2**-6)  # the step of bf16 at these losses


def check_other_methods(folder):
    model = runs.load(runs.saved(folder), lora=True)
    quantizer = type("Quantizer", (), {"quantization_config": type("Config", (), {"quant_method": "gptq"})})
    model.get_base_model().hf_quantizer = quantizer
    with pytest.raises(fz.FzeroError, match="quantised with gptq"):
        runs.trainer_of(hf.sharded(Trainer, STAGE_3), model, folder)


def test_other_methods_are_refused_by_name(ranks, tmp_path):
    ranks(2, launched, check_other_methods, tmp_path)
