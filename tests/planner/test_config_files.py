"""`fzero plan` on a config.json that a person edited."""

import json

import pytest

from fzero.cli import main
from fzero.planner import hugging_face

pytest.importorskip("transformers")
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 10, "hidden_size": 64}
LLAMA |= {"num_hidden_layers": 1, "intermediate_size": 8, "num_attention_heads": 2, "rope_theta": 1e4}
PARAMETERS = 2 * 10 * 64 + 4 * 64 * 64 + 3 * 64 * 8 + 3 * 64


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(config, encoding="utf-8"):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text, encoding=encoding)
        failed = main(["plan", "~", "--world-size", "2", "--stage", "0", "--json"])
        out, err = capsys.readouterr()
        return None if failed else json.loads(out)[0]["parameters"], err

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_read(plan, encoding):
    assert plan(LLAMA, encoding) == (PARAMETERS, "")


@pytest.mark.parametrize(
    ("right", "wrong", "note"),
    [
        ("hidden_size", "hiden_size", "did you mean hidden_size? The plan takes its default, 4096"),
        ("vocab_size", "Vocab-Size", "did you mean vocab_size?"),
        ("hidden_size", "n_embd", "the plan takes the defaults hidden_size=4096"),
        ("num_hidden_layers", "layers", "the plan takes the defaults num_hidden_layers=32"),
        ("LlamaForCausalLM", "LlamaForCasualLM", "so the plan is for LlamaForCausalLM"),
    ],
)
def test_a_misspelling_gets_a_note(plan, right, wrong, note):
    parameters, err = plan(json.dumps(LLAMA).replace(right, wrong))
    assert parameters and repr(wrong) in err and note in err


def test_another_architectures_key_for_the_number_of_experts_is_named(plan):
    config = LLAMA | {"model_type": "qwen2_moe", "architectures": ["Qwen2MoeForCausalLM"]}
    config |= {"num_key_value_heads": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    assert plan(config | {"num_experts": 4})[1] == ""
    err = plan(config | {"num_local_experts": 4})[1]
    assert "'num_local_experts'" in err and "num_experts=60" in err


def test_a_misspelling_in_an_inner_config_gets_a_note(plan):
    vision = {"model_type": "clip_vision_model", "num_hidden_layers": 1, "hiden_size": 24}
    config = {"model_type": "llava", "architectures": ["LlavaModel"], "vision_config": vision}
    assert "'vision_config.hiden_size' is not a key" in plan(config | {"text_config": LLAMA})[1]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (LLAMA | {"num_hidden_layers": 10**6}, "'num_hidden_layers' is 1,000,000, over 10,000 layers"),
        ({"model_type": "llava", "text_config": {"model_type": "gpt2", "n_layer": 10**12}}, "'n_layer' is"),
        ({"model_type": "swin", "depths": [2, 10**6]}, "'depths' is"),
        (LLAMA | {"num_hidden_layers": -1}, "'num_hidden_layers' is -1"),
        ("[" * 100_000, "as JSON"),
        ('{"model_type": "llama",}', "line 1 column"),
        ("[]", "has no 'model_type'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_config_that_cannot_be_planned_is_refused_at_once(plan, config, reason):
    parameters, err = plan(config)
    assert parameters is None and reason in err


def test_a_build_without_end_is_stopped(plan, monkeypatch):
    monkeypatch.setattr(hugging_face, "_MOST_MODULES", 100)
    assert "over 100 modules" in plan(LLAMA | {"num_hidden_layers": 50})[1]
