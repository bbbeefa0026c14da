"""A 16-bit Hugging Face model goes from its files to host memory or disk, and generates from there."""

import pytest
import torch

import fzero as fz
from tests.offload.cases import spec

PROMPT = [[3, 1, 4]]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a tiny model in several files, and the tokens that transformers itself decodes."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, eos_token_id=None, initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder, max_shard_size="20KB")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(50)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    tokens = model.generate(torch.tensor(PROMPT), max_new_tokens=6, do_sample=False)[0].tolist()
    assert len(set(tokens[3:])) > 2 and len(list(folder.glob("*.safetensors"))) > 1
    return folder, tokens


def decode(folder, memory):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    params, apply = fz.from_module(model)
    state = fz.init(
        fz.shard_optimizer(spec(f"3 none {memory}", folder)), params, weights=folder, device="cpu"
    )
    options = {"max_new_tokens": 6 - 3 * fz.rank(), "do_sample": False}
    return fz.evaluate(lambda p: apply.bind(p).generate(torch.tensor(PROMPT), **options), state)[0].tolist()


@pytest.mark.parametrize("memory", ["host", "disk"])
def test_one_process_decodes_the_tokens_that_transformers_does(saved, memory):
    assert decode(saved[0], memory) == saved[1]


@pytest.mark.slow
def test_two_ranks_decode_different_lengths_from_disk(ranks, saved):
    assert ranks(2, decode, saved[0], "disk") == [saved[1], saved[1][:-3]]


def test_the_example_prints_the_same_text(saved, tmp_path, capsys, monkeypatch):
    from examples import generate_from_disk

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)  # a GPU rounds differently
    generate_from_disk.main(
        ["--model", str(saved[0]), "--prompt", "w3 w1 w4", "--tokens=6", f"--swap={tmp_path}"]
    )
    assert capsys.readouterr().out.split() == [f"w{token}" for token in saved[1]]
