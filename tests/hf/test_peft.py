"""Adapters, against peft in one process."""

import copy

import peft
import pytest
import torch
from peft import LoraConfig

import fzero as fz
from fzero import hf
from tests.hf import models
from tests.hf.models import assert_holds, assert_same_folders, model_class, saved, start, train_both
from tests.support import TIGHT, chain

LINEAR = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
ON_EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
METHODS = {
    "lora": LoraConfig(**LINEAR),
    "modules_to_save": LoraConfig(**LINEAR, modules_to_save=["lm_head"]),
    "dora": LoraConfig(**LINEAR, use_dora=True),
    "gaussian": LoraConfig(**LINEAR, init_lora_weights="gaussian"),
    "pissa": LoraConfig(**LINEAR, init_lora_weights="pissa"),
    "olora": LoraConfig(**LINEAR, init_lora_weights="olora"),
    "orthogonal": LoraConfig(**LINEAR, init_lora_weights="orthogonal"),
    "embedding": LoraConfig(**LINEAR | {"target_modules": ["embed_tokens", "q_proj"]}),
    "tokens": LoraConfig(**LINEAR, trainable_token_indices=[2, 3]),
    "experts": LoraConfig(**LINEAR | ON_EXPERTS),
    "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
    "loha": peft.LoHaConfig(**LINEAR),
    "lokr": peft.LoKrConfig(**LINEAR),
    "vera": peft.VeraConfig(**LINEAR),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, prefix_projection=True),
}


def base_of(method):
    return "qwen3_moe" if method == "experts" else "llama"


def adapted(source, method):
    base = model_class(base_of(method)).from_pretrained(source)
    return peft.get_peft_model(base, copy.deepcopy(METHODS[method]))


def check_method(method, folder):
    source = saved(base_of(method), folder / "source")
    torch.manual_seed(fz.rank())
    params, apply = hf.from_pretrained(source, peft=copy.deepcopy(METHODS[method]))
    torch.manual_seed(0)
    state, model = start(params), adapted(source, method)
    assert_holds(state, model)
    state = train_both(state, apply, model)
    hf.save_pretrained(folder / "ours" / "adapter", state, apply)
    models.on_first_rank(lambda: model.save_pretrained(folder / "theirs" / "adapter"))
    if not METHODS[method].is_prompt_learning:
        hf.save_pretrained(folder / "ours" / "merged", state, apply, merge=True)
        models.on_first_rank(lambda: model.merge_and_unload().save_pretrained(folder / "theirs" / "merged"))
    assert_same_folders(folder / "ours", folder / "theirs")


QUICK = ("modules_to_save", "dora", "pissa", "experts", "prompt")


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in METHODS]
)
def test_a_method_starts_trains_saves_and_merges_as_in_peft(ranks, method, tmp_path):
    ranks(2, check_method, method, tmp_path)


def check_tied_merge(changes, folder):
    source, config = saved("tied", folder / "source"), LoraConfig(**LINEAR | changes)
    torch.manual_seed(0)
    params, apply = hf.from_pretrained(source, peft=copy.deepcopy(config))
    torch.manual_seed(0)
    model = peft.get_peft_model(model_class("tied").from_pretrained(source), config)
    state = train_both(start(params), apply, model)
    models.on_first_rank(lambda: model.merge_and_unload().save_pretrained(folder / "theirs"))
    for _ in range(2):  # the first must leave the model's config as it was
        hf.save_pretrained(folder / "ours", state, apply, merge=True)
        assert_same_folders(folder / "ours", folder / "theirs")


@pytest.mark.parametrize("changes", [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}])
def test_a_model_with_tied_embeddings_merges_as_in_peft(ranks, changes, tmp_path):
    ranks(2, check_tied_merge, changes, tmp_path)


def test_prepare_changes_the_base_and_steps_run_all_of_it_in_training_mode(tmp_path):
    modes = []

    def prepare(model):
        model.gradient_checkpointing_enable()
        model.model.layers[0].mlp.register_forward_pre_hook(lambda layer, _: modes.append(layer.training))

    params, apply = hf.from_pretrained(saved("llama", tmp_path), peft=LoraConfig(**LINEAR), prepare=prepare)
    fz.make_step(chain(3, **TIGHT), lambda p, n: models.text_loss(apply.bind(p), n))(start(params), 0)
    assert modes == [True, True]  # the forward, and its recomputation


def check_adapter_beside_its_base(folder):
    source = saved("llama", folder / "source")
    models.on_first_rank(lambda: adapted(source, "lora").save_pretrained(source))
    params, apply = hf.from_pretrained(source)
    state, model = start(params), model_class("llama").from_pretrained(source)
    assert_holds(state, model)
    model.set_adapter("default")
    hf.save_pretrained(folder / "ours", train_both(state, apply, model), apply)
    models.on_first_rank(lambda: model.save_pretrained(folder / "theirs"))
    assert_same_folders(folder / "ours", folder / "theirs")


def test_an_adapter_in_the_folder_of_its_base_is_loaded_as_transformers_does(ranks, tmp_path):
    ranks(2, check_adapter_beside_its_base, tmp_path)
