"""`fzero plan --tokens` on configs of models other than a Llama."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fzero as fz
from fzero.cli import main

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = {"model_type": "bert", "vocab_size": 50, "max_position_embeddings": 16, **SIZES}
T5 = {"model_type": "t5", "vocab_size": 50, "d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1}
T5 |= {"num_heads": 2, "decoder_start_token_id": 0}
GPT2 = {"model_type": "gpt2", "vocab_size": 50, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
TX = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(3)))


@pytest.fixture
def write(tmp_path):
    def write(config, name):
        (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": [name]}))
        return str(tmp_path)

    return write


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("config", "name", "inputs"),
    [
        (BERT, "BertForMaskedLM", ["labels"]),
        (BERT, "BertForSequenceClassification", []),
        (BERT, "BertForQuestionAnswering", []),
        (BERT, "BertModel", []),
        (T5, "T5ForConditionalGeneration", ["labels"]),
        (T5, "T5Model", ["decoder_input_ids"]),
    ],
)
def test_any_text_model_makes_the_products_that_it_does_on_real_tokens(
    write, config, name, inputs, recompute
):
    folder, tokens = write(config, name), torch.ones(4, 16, dtype=torch.int64)
    model = getattr(transformers, name)(transformers.AutoConfig.from_pretrained(folder))
    if recompute:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    with FlopCounterMode(display=False) as counter:
        model(tokens, **dict.fromkeys(inputs, tokens), use_cache=False)[0].sum().backward()
    counts = counter.get_flop_counts()["Global"]
    job = {"tokens": 64, "sequence_length": 16, "rates": {"matmul_fp32": 1e6, "memory": 1e30}}
    timing = fz.plan(TX, folder, world_size=2, recompute=recompute, **job).timing
    products = counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)
    assert timing.compute["matmul"] == pytest.approx(products / 1e6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "name"),
    [
        (GPT2, "GPT2LMHeadModel"),
        (BERT, "BertForMaskedLM"),
        (BERT | {"model_type": "roberta", "max_position_embeddings": 18}, "RobertaForMaskedLM"),
    ],
)
def test_by_default_sequences_fit_the_models_positions(write, capsys, config, name):
    assert main(["plan", write(config, name), "--world-size=2", "--stage=3", "--tokens=64"]) == 0
    assert "4 x 16 tokens" in capsys.readouterr().out


@pytest.mark.slow
def test_longer_sequences_get_a_warning(write):
    with pytest.warns(UserWarning, match="longer than the 16 positions"):
        fz.plan(TX, write(GPT2, "GPT2LMHeadModel"), world_size=2, tokens=64, sequence_length=32)


def test_a_model_of_images_is_refused_by_name(write):
    with pytest.raises(fz.FzeroError, match="ViTModel takes pixel_values, not tokens"):
        fz.plan(TX, write({"model_type": "vit", **SIZES}, "ViTModel"), world_size=2, tokens=64)


def test_recompute_is_refused_where_it_would_do_nothing():
    with pytest.raises(fz.FzeroError, match="need a model that runs"):
        fz.plan(TX, 1000, world_size=2, recompute=True)
    with pytest.raises(fz.FzeroError, match="drop recompute"):
        fz.plan(TX, {"w": torch.ones(2)}, world_size=2, loss_fn=lambda p, _: p["w"].sum(), recompute=True)


MAMBA = {"model_type": "mamba", "vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1}
OSS = {"model_type": "gpt_oss", "vocab_size": 50, "num_key_value_heads": 2, "num_local_experts": 4, **SIZES}


@pytest.mark.parametrize(
    ("config", "name"), [(OSS, "GptOssForCausalLM"), (GPT2, "GPT2Model"), (MAMBA, "MambaModel")]
)
def test_a_model_that_loads_without_fused_attention_gets_a_note(write, capsys, config, name):
    assert main(["plan", write(config, name), "--world-size", "2", "--stage", "3", "--tokens", "16"]) == 0
    assert ("assumes fused attention" in capsys.readouterr().err) == (config is OSS)
