"""The examples that cut a model along a mesh, against plain PyTorch on the same batches."""

import optree
import pytest
import torch

import fzero as fz
from tests.examples.running import descend, everyones, run
from tests.examples.test_finetune import save_tiny_llama


def weighted_mean(losses):
    return sum(each.total for each in losses) / sum(each.count for each in losses)


def check_tensor_parallel():
    example = run("tensor_parallel.py", "--epochs", 1, "--strings", 650)  # the last batch is short
    example.transformer.__globals__["psum"] = lambda x, axis: x  # on whole weights nothing is left to add
    params = optree.tree_map(lambda weight: weight.clone().requires_grad_(), example.params)
    optimizer, expected = torch.optim.AdamW(optree.tree_leaves(params), 3e-3), []
    for parts in everyones(example.batches):
        assert torch.equal(parts[0], parts[1]) and not torch.equal(parts[0], parts[2])
        expected.append(
            descend([optimizer], weighted_mean([example.loss_fn(params, torch.cat(parts[::2]))]), 1)
        )
    assert example.mesh == {"data": 2, "tensor": 2}
    assert len(expected) == 11 and example.losses == pytest.approx(expected, rel=1e-4)
    assert example.score > 0.15


@pytest.mark.slow
def test_the_transformer_on_a_mesh_learns_as_in_one_process(ranks):
    ranks(4, check_tensor_parallel)


def save_tiny_mixture(folder):
    import transformers

    save_tiny_llama(folder)  # for its tokenizer
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.GraniteMoeConfig(vocab_size=17, num_local_experts=4, **sizes)
    transformers.GraniteMoeForCausalLM(config).save_pretrained(folder)


def check_experts(root):
    from transformers import AutoModelForCausalLM

    options = [root / "text.txt", "--model", root / "base", "--batch", 4, "--epochs", 3, "--lr", 0.02]
    example = run("finetune_experts.py", *options, "--out", root / "out")
    model, expected = AutoModelForCausalLM.from_pretrained(root / "base").train(), []
    example.loss_fn.__globals__["apply"] = lambda _, **inputs: model(**inputs)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    for parts in everyones(example.batches):
        expected.append(descend([optimizer], weighted_mean([example.loss_fn(None, x) for x in parts]), 1))
    assert len(expected) == 6 and example.losses == pytest.approx(expected, rel=1e-4)
    tuned = dict(AutoModelForCausalLM.from_pretrained(root / "out").named_parameters())
    whole = fz.full_params(example.state)
    assert all(torch.equal(weight, whole[name]) for name, weight in tuned.items())
    assert example.continued.startswith("1 2 3")
    adapted = run("finetune_experts.py", *options, "--out", root / "adapter", "--lora", 2)
    assert adapted.losses[0] == pytest.approx(expected[0], rel=1e-5) and adapted.losses[4] < expected[0]
    assert (root / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.slow
def test_the_mixture_follows_pytorch_and_loads_again(ranks, tmp_path):
    lines = [" ".join(map(str, range(1, length))) for length in range(6, 11)]  # one is left for the last step
    (tmp_path / "text.txt").write_text("\n".join(lines))
    ranks(1, save_tiny_mixture, tmp_path / "base")
    ranks(2, check_experts, tmp_path)
