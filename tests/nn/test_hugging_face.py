"""Small random Hugging Face models, unmodified."""

import contextlib
import copy
import importlib.util
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fzero as fz
from tests import reference as ref
from tests.support import TIGHT, chain, check_module, noise

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["transformers", "peft"])), reason="needs transformers and peft"
)

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = SIZES | {"vocab_size": 17, "max_position_embeddings": 32, "bos_token_id": 0, "eos_token_id": None}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", TEXT | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "llama": ("LlamaForCausalLM", TEXT | {"num_key_value_heads": 1}),
    "bert": ("BertForMaskedLM", TEXT | NO_DROPOUT),
    "vit": ("ViTForImageClassification", SIZES | NO_DROPOUT | {"image_size": 8, "patch_size": 4}),
    "mixtral": ("MixtralForCausalLM", TEXT | {"num_key_value_heads": 1, "num_local_experts": 4}),
}


def build(name, **changes):
    import transformers

    transformers.logging.set_verbosity_error()
    kind, options = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    torch.manual_seed(0)
    return kind(kind.config_class(**options | changes))


def text_loss(forward, step, rank):
    tokens = ref.tokens(5 * step + rank, count=2)
    return forward(input_ids=tokens, labels=tokens).loss


def image_loss(forward, step, rank):
    images = noise(step, rank, 2, 3, 8, 8, dtype=torch.float32)
    return forward(pixel_values=images, labels=torch.tensor([rank % 2, 1])).loss


def check_training(name):
    check_module(build(name), image_loss if name == "vit" else text_loss, chain(3), tolerance=1e-5)


def check_recomputation(reentrant):
    model, calls = build("llama"), []
    twin = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    check_module(model, text_loss, chain(3), twin=twin, steps=2, tolerance=1e-5)
    assert len(calls) == 2 * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_matches(ranks, reentrant):
    ranks(2, check_recomputation, reentrant)


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options))


def check_lora():
    model = with_lora(build("llama"), init_lora_weights=False)
    state, _, _ = check_module(model, text_loss, chain(3), steps=2, tolerance=1e-5)
    assert len(state.opt_state) == 8 and all("lora_" in path for path in state.opt_state)


def test_lora_trains_its_adapters_alone(ranks):
    ranks(2, check_lora)


def check_later_changes():
    model = with_lora(build("llama"))
    params, apply = fz.from_module(model)
    tx = chain(3, fz.mixed_precision(torch.bfloat16), fz.sgd(0.1))
    step = fz.make_step(tx, lambda p, n: text_loss(lambda **inputs: apply(p, **inputs), n, fz.rank()))
    model(ref.tokens(0), output_hidden_states=True)  # the hooks that this adds must give no warning
    state, _ = step(fz.init(tx, params, device="cpu"), 0)
    model.gradient_checkpointing_enable()
    with pytest.warns(UserWarning, match="gradient_checkpointing.* after from_module"):
        step(state, 1)


def test_a_later_change_is_named_but_running_the_original_is_not(ranks):
    ranks(2, check_later_changes)


def check_generate(name):
    model = build(name, initializer_range=0.5).eval()
    params, apply = fz.from_module(model)
    state, prompt = (
        fz.init(fz.shard_optimizer(fz.zero(3), **TIGHT), params, device="cpu"),
        ref.tokens(0, 2, 3),
    )

    def generate(model):
        lengths = {"max_new_tokens": 3 + 4 * fz.rank(), "pad_token_id": 0}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), use_cache=True, **lengths)

    expected = generate(model)
    assert expected.shape == (2, 6 + 4 * fz.rank())
    for once in (False, True):
        assert torch.equal(fz.evaluate(lambda p: generate(apply.bind(p)), state, gather_once=once), expected)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_ranks_may_generate_different_lengths_with_a_cache(ranks, name):
    ranks(2, check_generate, name)


def start(name, adapt=lambda model: model, **options):
    with torch.device("meta"):
        params, apply = fz.from_module(adapt(build(name)))
    return fz.init(chain(3), params, device="cpu", **options), apply


def check_meta(name):
    model, made = build(name), fz.full_params(start(name)[0])
    for path, buffer in model.named_buffers():
        ref.assert_same_bits(made[path], buffer)
    for path, weight in model.named_parameters():
        if weight.std() == 0:
            ref.assert_same_bits(made[path], weight.detach())
        else:
            assert 0.5 < made[path].std() / weight.std() < 2, path


@pytest.mark.parametrize("name", MODELS)
def test_meta_models_get_their_own_initialisation_and_buffers(ranks, name):
    ranks(2, check_meta, name)


def check_files(name, folder, shard_size):
    model, tokens, folder = build(name).eval(), ref.tokens(0), folder / str(fz.rank())
    model.save_pretrained(folder, max_shard_size=shard_size, is_main_process=True)
    if fz.rank():  # only the first rank writes
        folder = folder.with_name("0")
    torch.distributed.barrier()
    assert (folder / "model.safetensors.index.json").exists() == (shard_size == "4KB")
    for options in [{}, {"adapt": with_lora, "strict": False}][: 1 + (name == "llama")]:
        state, apply = start(name, weights=folder, **options)
        torch.testing.assert_close(fz.evaluate(apply, state, tokens).logits, model(tokens).logits)


@pytest.mark.parametrize(("name", "shard_size"), [("gpt2", "1GB"), ("bert", "1GB"), ("llama", "4KB")])
def test_saved_models_load_into_meta_ones(ranks, name, shard_size, tmp_path):
    ranks(2, check_files, name, tmp_path, shard_size)


def save_tiny_gpt2(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(17)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(folder)
    build("gpt2").save_pretrained(folder)


def run_example(*arguments):
    script = Path(__file__).parents[2] / "examples" / "finetune.py"
    with mock.patch.object(sys, "argv", [script.name, *map(str, arguments)]):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(script), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss (\S+)", output.getvalue())]


def test_the_example_learns_a_text_alike_on_one_rank_and_two(ranks, tmp_path):
    lines = [" ".join(map(str, range(1, 3 + n % 9))) for n in range(13)]  # uneven lines, and uneven shares
    (tmp_path / "text.txt").write_text("\n".join(lines))
    ranks(1, save_tiny_gpt2, tmp_path)
    arguments = [tmp_path / "text.txt", "--model", tmp_path, "--epochs", 3, "--lr", 0.01, "--device", "cpu"]
    (alone,) = ranks(1, run_example, *arguments, "--batch", 4)
    together, _ = ranks(2, run_example, *arguments, "--batch", 2)
    assert len(alone) == 12 and alone[-2] < 0.8 * alone[0]
    assert together == pytest.approx(alone, abs=2e-3)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("world", [2, 3])
def test_training_matches_one_process(ranks, world, name):
    ranks(world, check_training, name)
