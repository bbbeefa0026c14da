"""Frozen bases of bitsandbytes and torchao, against peft in one process."""

import copy
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

import fzero as fz
from fzero import hf
from tests import reference as ref
from tests.hf.models import assert_same_folders, build, on_first_rank, start, text_loss, train_both
from tests.hf.test_peft import METHODS
from tests.support import TIGHT, chain

KINDS = ["nf4", "nf4 twice", "int8", "torchao"]


def quantisation(kind):
    if kind == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        return TorchAoConfig(Int8WeightOnlyConfig())
    if kind == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=kind == "nf4 twice"
    )


def wide(folder):
    model = build("llama", hidden_size=64, intermediate_size=128, num_hidden_layers=1, attention_bias=True)
    torch.nn.init.normal_(model.model.layers[0].self_attn.v_proj.bias, std=0.1)
    on_first_rank(lambda: model.save_pretrained(folder))
    return folder


def stored_bytes(state):
    shapes = state.shapes
    return sum(
        torch.Size(shapes[path]).numel() * x.itemsize for path, x in state.params.items() if "mlp" in path
    )


def check_training(kind, method, folder):
    source = wide(folder / "source")

    def in_one_process():
        torch.manual_seed(0)
        base = AutoModelForCausalLM.from_pretrained(source, quantization_config=quantisation(kind))
        return peft.get_peft_model(base, copy.deepcopy(METHODS[method]))

    torch.manual_seed(0)
    options = {"quantization_config": quantisation(kind), "peft": copy.deepcopy(METHODS[method])}
    for params, apply in (hf.from_pretrained(source, **options), fz.from_module(in_one_process().train())):
        state, model = start(params), in_one_process()
        assert stored_bytes(state) < 3 * 64 * 128 * (0.7 if "nf4" in kind else 1.1)
        hf.save_pretrained(folder / "ours", train_both(state, apply, model), apply)
        on_first_rank(lambda model=model: model.save_pretrained(folder / "theirs"))
        assert_same_folders(folder / "ours", folder / "theirs")


@pytest.mark.parametrize(("kind", "method"), [*((kind, "lora") for kind in KINDS), ("nf4", "dora")])
def test_an_adapter_trains_on_a_quantised_base_as_in_peft(ranks, kind, method, tmp_path):
    ranks(2, check_training, kind, method, tmp_path)


def check_files(kind, folder):
    source, tokens = wide(folder / "source"), ref.tokens(0)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=quantisation(kind))
    on_first_rank(lambda: model.save_pretrained(folder / "theirs"))
    on_disk = fz.ShardSpec(params=fz.Sharded(memory=fz.Disk(folder)))
    params, apply = hf.from_pretrained(source, quantization_config=quantisation(kind))
    state = fz.init(fz.shard_optimizer(on_disk, **TIGHT), params, device="cpu")
    hf.save_pretrained(folder / "ours", state, apply)
    assert_same_folders(folder / "ours", folder / "theirs", rtol=0, atol=0)
    fz.save(folder / "run", state)
    state = fz.load(folder / "run", fz.init(fz.shard_optimizer(fz.zero(0)), params, device="cpu"))
    # In eval mode, some CPUs would get a kernel that repacks the weights and rounds the inputs.
    with torch.no_grad():
        expected = model.train()(tokens).logits
    for params, apply in (hf.from_pretrained(folder / "ours"), hf.from_pretrained(folder / "theirs")):
        for each in (state, start(params)):
            logits = fz.evaluate(lambda p, apply=apply: apply.bind(p, training=True)(tokens).logits, each)
            ref.assert_same_bits(logits, expected)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_base_stays_quantised_on_disk_in_checkpoints_and_in_saved_models(ranks, kind, tmp_path):
    ranks(2, check_files, kind, tmp_path)


def check_precision(folder):
    options = {"quantization_config": quantisation("nf4"), "peft": copy.deepcopy(METHODS["lora"])}
    params, apply = hf.from_pretrained(wide(folder / "source"), **options)
    tx = chain(3, fz.mixed_precision(torch.bfloat16), fz.sgd(0.1))
    state = fz.init(tx, params, device="cpu")
    scales = {path: x for path, x in fz.full_params(state).items() if "absmax" in path}
    ref.assert_same_bits(
        scales, {path: x for path, x in fz.full_params(start(params)).items() if path in scales}
    )
    state, metrics = fz.make_step(tx, lambda p, n: text_loss(apply.bind(p), n))(state, 0)
    assert scales and 0 < metrics.grad_norm < 10
    with pytest.raises(fz.FzeroError, match="merge=True would quantise"):
        hf.save_pretrained(folder / "merged", state, apply, merge=True)


def test_mixed_precision_leaves_scales_alone_and_a_merge_is_refused(ranks, tmp_path):
    ranks(2, check_precision, tmp_path)


def test_a_base_that_inference_has_repacked_is_refused(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(wide(tmp_path), quantization_config=quantisation("nf4"))
    model.model.layers[0].mlp.up_proj.weight.quant_state.packing_format_for_cpu = True  # on any CPU
    with pytest.raises(fz.FzeroError, match=r"up_proj.*was repacked by inference"):
        fz.from_module(model)


def check_fp8(folder):
    file, name = wide(folder) / "model.safetensors", "model.layers.0.mlp.up_proj.weight"
    codes = {
        name: torch.full((128, 64), 448.0).to(torch.float8_e4m3fn),
        f"{name}_scale_inv": torch.rand(4, 2),
    }
    method = {"quant_method": "fp8", "weight_block_size": [32, 32], "dequantize": True}

    def write():
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": method}))
        save_file(load_file(file) | codes, file, {"format": "pt"})

    on_first_rank(write)
    weight = fz.full_params(start(hf.from_pretrained(folder)[0]))[name]
    ref.assert_same_bits(weight, AutoModelForCausalLM.from_pretrained(folder).get_parameter(name).detach())
    assert weight.max() < 448


def test_fp8_files_are_dequantised_as_in_transformers(ranks, tmp_path):
    ranks(2, check_fp8, tmp_path)
