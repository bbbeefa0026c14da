"""Tiny models on disk, and comparisons with what transformers and peft make of the same files."""

import json

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import fzero as fz
from tests import reference as ref
from tests.support import TIGHT, chain

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = SIZES | {"vocab_size": 17, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 1}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
PATCHES = SIZES | {"image_size": 8, "patch_size": 4}
MODELS = {
    "llama": ("LlamaForCausalLM", TEXT),
    "tied": ("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", TEXT | EXPERTS | {"num_experts": 4}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", TEXT | EXPERTS | LATENT | ROUTED | {"num_key_value_heads": 2}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT | {"head_dim": 8}, "vision_config": PATCHES, "mm_tokens_per_image": 4},
    ),
    "dinov2": ("Dinov2Model", PATCHES),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 17, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
}


def model_class(name):
    return getattr(transformers, MODELS[name][0])


def build(name, **changes):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return model_class(name)(model_class(name).config_class(**MODELS[name][1] | changes))


def on_first_rank(write):
    if fz.rank() == 0:
        write()
    if dist.is_initialized():
        dist.barrier()


def saved(name, folder, **options):
    """Noise is added, so that a weight which was not loaded differs even if it starts as zeros or ones."""
    model = build(name)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    on_first_rank(lambda: model.save_pretrained(folder, **options))
    return folder


def start(params, *rules, **options):
    return fz.init(chain(3, *rules, **TIGHT), params, device="cpu", **options)


def text_loss(forward, step=0, rank=0):
    tokens = ref.tokens(5 * step + rank, count=2)
    return forward(input_ids=tokens, labels=tokens).loss


def assert_holds(state, model):
    """The state has the model's tensors bit for bit, with the same ties."""
    expected = {name: x.detach() for name, x in [*model.named_parameters(), *model.named_buffers()]}
    torch.testing.assert_close(dict(fz.full_params(state)), expected, rtol=0, atol=0)


def train_both(state, apply, model, loss_of=text_loss, steps=2):
    """Steps the state on all ranks, and the model on all their data. Their losses and weights must agree."""
    step = fz.make_step(chain(3, **TIGHT), lambda p, n: loss_of(apply.bind(p), n, fz.rank()))
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.1, momentum=0.9)
    model.train()
    for number in range(steps):
        state, metrics = step(state, number)
        optimizer.zero_grad()
        loss = sum(loss_of(model, number, rank) for rank in range(fz.world_size())) / fz.world_size()
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(metrics.loss.float(), loss.detach())
    whole = fz.full_params(state)
    trained = {name: x.detach() for name, x in model.named_parameters() if x.requires_grad}
    torch.testing.assert_close({name: whole[name] for name in trained}, trained)
    return state


def assert_same_folders(ours, theirs, **tolerance):
    names = sorted(path.relative_to(theirs) for path in theirs.rglob("*.*"))
    assert sorted(path.relative_to(ours) for path in ours.rglob("*.*")) == names
    for name in names:
        if name.suffix == ".safetensors":
            torch.testing.assert_close(load_file(ours / name), load_file(theirs / name), **tolerance)
        elif name.suffix == ".json":
            assert _read(ours / name) == _read(theirs / name), name


def _read(path):
    """peft writes sets as lists, in any order."""
    fields = json.loads(path.read_text())
    return {key: sorted(x) if key == "target_modules" and x else x for key, x in fields.items()}
