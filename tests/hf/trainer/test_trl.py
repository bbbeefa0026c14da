"""TRL's trainers, against themselves under DDP."""

from dataclasses import replace

import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, LlamaForSequenceClassification

import fzero as fz
from fzero import hf
from fzero.hf.trainer.weights import LiveWeight
from fzero.layout.deferred import Deferred
from tests.hf import models
from tests.hf.trainer import runs
from tests.hf.trainer.runs import STAGE_3, adapter, arguments, launched, load, saved, text, train_both

pytestmark = pytest.mark.slow
trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
EVALUATION = {"eval_strategy": "steps", "eval_steps": 2}


def data(row, count=20):
    datasets.disable_progress_bars()
    return datasets.Dataset.from_list([row(number) for number in range(count)])


def sentence(number):
    return {"text": text(number)}


def preference(number):
    return {"prompt": text(number), "chosen": f" {text(number + 41)}", "rejected": f" {text(number + 87)}"}


def prompt(number):
    return {"prompt": text(number)}


def is_sharded(model):
    return all(isinstance(weight, LiveWeight) for weight in model.parameters())


def check_sft(folder, lora, name, changes):
    source = saved(folder, name)

    def make(kind, out):
        args = arguments(out, trl.SFTConfig, **EVALUATION, **changes)
        given = {"train_dataset": data(sentence), "eval_dataset": data(sentence, 7)}
        trainer = kind(source, args, **given, peft_config=adapter() if lora else None)
        base = [x for path, x in trainer.model.named_parameters() if "lora_" not in path]
        assert all(isinstance(weight, Deferred) == (kind is not trl.SFTTrainer) for weight in base)
        return trainer

    ours, theirs = train_both(trl.SFTTrainer, make, folder)
    ours.save_model(), theirs.save_model()
    assert is_sharded(ours.model)
    models.on_first_rank(lambda: None)
    models.assert_same_folders(folder / "ours", folder / "theirs", rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("lora", "name", "changes"),
    [
        (False, "tied", {}),
        (True, "llama", {}),
        (False, "qwen3_moe", {"packing": True, "max_length": 8, "loss_type": "dft"}),
    ],
)
def test_sft_of_a_model_given_by_name(ranks, tmp_path, lora, name, changes):
    ranks(2, launched, check_sft, tmp_path, lora, name, changes)


def check_dpo(folder, model, changes):
    source = saved(folder)

    def make(kind, out):
        # The ranks share precomputed values through the data's folder.
        models.on_first_rank(lambda: data(preference).save_to_disk(out / "data"))
        rows = datasets.load_from_disk(out / "data")
        given = {"train_dataset": rows, "eval_dataset": rows.select(range(7))}
        if model == "lora":
            given["peft_config"] = adapter()
        if model == "objects":
            given["ref_model"] = load(source)
        policy = load(source, lora=model == "adapted") if model in ("objects", "adapted") else source
        return kind(policy, args=arguments(out, trl.DPOConfig, **EVALUATION, **changes), **given)

    ours, theirs = train_both(trl.DPOTrainer, make, folder)
    if theirs.ref_model is not None:
        assert is_sharded(ours.ref_model)
        runs.assert_same_weights(ours.ref_model, theirs.ref_model)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("name", {}),
        ("lora", {}),
        ("adapted", {}),  # TRL then copies the adapter, for the reference
        ("objects", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        ("name", {"precompute_ref_log_probs": True}),
    ],
)
def test_dpo(ranks, tmp_path, model, changes):
    ranks(2, launched, check_dpo, tmp_path, model, changes)


def vowels(completions, **others):
    return [float(sum(each.count(letter) for letter in "aei") + len(each) / 9) for each in completions]


def reward_model(folder):
    config = models.build("llama").config
    config.num_labels = 1
    model, source = LlamaForSequenceClassification(config), folder / "reward"
    models.on_first_rank(lambda: [each.save_pretrained(source) for each in (model, runs.tokenizer())])
    return str(source)


def grpo(kind, source, out, rewards, lora=False, **changes):
    options = {"num_generations": 2, "max_completion_length": 12, "beta": 0.1} | changes
    given = {"train_dataset": data(prompt), "eval_dataset": data(prompt, 4)}
    args = arguments(out, trl.GRPOConfig, **options)
    return kind(source, list(rewards), args, **given, peft_config=adapter() if lora else None)


def check_grpo(folder, lora, changes):
    source, rewards = saved(folder), [vowels, reward_model(folder)]

    def make(kind, out):
        return grpo(kind, source, out, rewards, lora, **EVALUATION, **changes)

    ours, _ = train_both(trl.GRPOTrainer, make, folder)
    assert is_sharded(ours.reward_funcs[1]) and (lora or is_sharded(ours.ref_model))
    lines = runs.logs(ours)
    assert any(line.get("completions/min_length") != line.get("completions/max_length") for line in lines)


@pytest.mark.parametrize(
    ("lora", "changes"),
    [
        (False, {}),
        (True, {}),
        (False, {"ds3_gather_for_generation": False, "steps_per_generation": 1, "num_iterations": 2}),
    ],
)
def test_grpo_samples_and_learns_as_under_ddp(ranks, tmp_path, lora, changes):
    ranks(2, launched, check_grpo, tmp_path, lora, changes)


def check_other(folder, name):
    source = saved(folder)

    def make(kind, out):
        config = getattr(trl, f"{name}Config")
        if name == "RLOO":
            args = arguments(out, config, num_generations=2, max_completion_length=8)
            return kind(source, vowels, args, data(prompt))
        return kind(source, args=arguments(out, config), train_dataset=data(preference))

    train_both(getattr(trl, f"{name}Trainer"), make, folder)


@pytest.mark.parametrize("name", ["KTO", "RLOO", "Reward"])
def test_other_trainers(ranks, tmp_path, name):
    ranks(2, launched, check_other, tmp_path, name)


def check_one_process(folder, name):
    source = saved(folder)

    def make(kind, out):
        if name == "GRPO":
            return grpo(kind, source, out, [vowels])
        rows = data(sentence if name == "SFT" else preference)
        return kind(source, args=arguments(out, getattr(trl, f"{name}Config")), train_dataset=rows)

    train_both(getattr(trl, f"{name}Trainer"), make, folder, fz.zero(3))


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_one_process_without_a_process_group(ranks, tmp_path, name):
    ranks(1, launched, check_one_process, tmp_path, name)


def check_globs(folder):
    source, sizes = saved(folder), {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    judge = BertForSequenceClassification(
        BertConfig(vocab_size=17, num_hidden_layers=1, num_labels=1, **sizes)
    )
    models.on_first_rank(lambda: [x.save_pretrained(folder / "judge") for x in (judge, runs.tokenizer())])
    layout = fz.shard_optimizer(replace(fz.zero(3), overrides={"lm_head.*": fz.zero(1)}), units="*.layers.*")
    rewards = [str(folder / "judge"), vowels]
    train_both(
        trl.GRPOTrainer, lambda kind, out: grpo(kind, source, out, rewards, max_steps=2), folder, layout
    )


def test_the_layouts_globs_need_not_fit_a_reward_model(ranks, tmp_path):
    ranks(2, launched, check_globs, tmp_path)


def check_references_in_bf16(folder):
    source, kind = saved(folder), hf.sharded(trl.DPOTrainer, STAGE_3)
    models.on_first_rank(lambda: data(preference).save_to_disk(folder / "data"))

    def trained(**changes):
        args = arguments(folder, trl.DPOConfig, bf16=True, max_steps=2, **changes)
        trainer = kind(source, args=args, train_dataset=datasets.load_from_disk(folder / "data"))
        trainer.train()
        return trainer

    # The policy starts as its reference, so the first rewards are 0 if both are rounded alike.
    assert runs.logs(trained(precompute_ref_log_probs=True))[0]["rewards/chosen"] == pytest.approx(
        0, abs=1e-6
    )
    trainer = trained(sync_ref_model=True, ref_model_sync_steps=2, learning_rate=1e-6)
    first, policy, reference = (
        x.lm_head.weight.detach() for x in (load(source), trainer.model, trainer.ref_model)
    )
    torch.testing.assert_close(reference - first, 0.6 * (policy - first), rtol=0, atol=5e-8)
    assert (reference - first).abs().max() > 5e-7


def test_in_bf16_a_precomputed_reference_is_rounded_and_an_averaged_one_is_not(ranks, tmp_path):
    ranks(2, launched, check_references_in_bf16, tmp_path)


def check_fp32_head(folder):
    def make(layout):
        options = {"bf16": True, "cast_lm_head_to_fp32": True, "max_steps": 1}
        return grpo(hf.sharded(trl.GRPOTrainer, layout), saved(folder), folder, [vowels], **options)

    with pytest.raises(fz.FzeroError, match="cast_lm_head_to_fp32=True"):
        make(STAGE_3).train()
    trainer = make(fz.chain(fz.mixed_precision(torch.bfloat16, keep_fp32="*lm_head.*"), STAGE_3))
    trainer.train()
    assert fz.evaluate(lambda params: params["lm_head.weight"].dtype, trainer.train_state) == torch.float32


def test_a_head_in_fp32_needs_a_layout_that_keeps_it_so(ranks, tmp_path):
    ranks(2, launched, check_fp32_head, tmp_path)


def check_bf16(folder):
    trainer = grpo(hf.sharded(trl.GRPOTrainer, STAGE_3), saved(folder), folder, [vowels], bf16=True)
    trainer.train()
    assert all(0 < line["grad_norm"] < 100 for line in runs.logs(trainer)[:4])
    assert trainer.model.generate(torch.tensor([[3, 4]]), max_new_tokens=2).shape[1] > 2


def test_grpo_runs_in_trls_default_precision(ranks, tmp_path):
    ranks(2, launched, check_bf16, tmp_path)


def check_refusals(folder):
    kind, source = hf.sharded(trl.SFTTrainer, STAGE_3), saved(folder)
    with pytest.raises(fz.FzeroError, match="activation_offloading=True"):
        kind(source, arguments(folder, trl.SFTConfig, activation_offloading=True))
    for name in ("device_map", "tp_plan"):
        with pytest.raises(fz.FzeroError, match=f"{name}='auto'"):
            kind(source, arguments(folder, trl.SFTConfig, model_init_kwargs={name: "auto"}))
    with pytest.raises(fz.FzeroError, match="use_transformers_continuous_batching=True"):
        grpo(
            hf.sharded(trl.GRPOTrainer, STAGE_3),
            source,
            folder,
            [],
            use_transformers_continuous_batching=True,
        )


def test_trls_arguments_are_refused_by_name(ranks, tmp_path):
    ranks(2, launched, check_refusals, tmp_path)


def test_trl_has_what_fzero_overrides_and_reads():
    for kind in (trl.DPOTrainer, trl.KTOTrainer):
        assert hasattr(kind, "_precompute_ref_logps"), f"{kind.__name__} lacks _precompute_ref_logps"
    names = (
        "ds3_gather_for_generation",
        "use_vllm",
        "use_transformers_continuous_batching",
        "model_init_kwargs",
    )
    assert [name for name in names if name not in trl.GRPOConfig.__dataclass_fields__] == []
    assert "activation_offloading" in trl.SFTConfig.__dataclass_fields__
