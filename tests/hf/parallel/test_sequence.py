"""Sequence parallelism and the tiled loss of `hf.parallelize`, against one process."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.integrations import flash_attention

import fzero as fz
from fzero import hf
from fzero.extras import tiled_cross_entropy
from fzero.hf.parallel import tiled
from tests.hf.parallel import support
from tests.hf.parallel.support import (
    DENSE,
    MIXTURES,
    TEXT,
    assert_close,
    build,
    chain,
    check,
    microbatches,
    token_loss,
)
from tests.support import peak_allocated

TWO, FOUR = {"sequence": 2}, {"sequence": 4}
WINDOW = {"head_dim": 4, "sliding_window": 3}
EAGER = {"attn_implementation": "eager"}


def other(class_name, **changes):
    return build("llama", class_name, **changes)


def gpt_oss():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    return other("GptOssForCausalLM", **WINDOW, **experts, **EAGER)


def gemma2():
    return other(
        "Gemma2ForCausalLM", **WINDOW, **EAGER, final_logit_softcapping=2.0, attn_logit_softcapping=1.0
    )


def gpt2():
    """It learns its positions, and reshapes its last hidden states to the whole length."""
    return other("GPT2LMHeadModel", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


def tokens(step, shard, *shape):
    return torch.randint(2, 47, shape, generator=torch.Generator().manual_seed(100 * step + shard))


def check_tiled(model, mesh, **options):
    """In tiles so small that each rank has several."""
    small = mock.patch.object(tiled, "tiled_cross_entropy", partial(tiled_cross_entropy, tile=4))
    with small, mock.patch.object(support.hf, "parallelize", partial(hf.parallelize, tiled_loss=True)):
        return check(model, mesh, **options)


def started(model, mesh, **options):
    params, apply = fz.from_module(model)
    apply, split = hf.parallelize(apply, **support.axes_of(mesh), **options)
    tx = chain(mesh, split)
    return fz.init(tx, params, device="cpu"), apply, tx


def check_models(names, mesh):
    for number, name in enumerate(names):
        (check_tiled if number % 2 else check)(name, mesh, steps=1)


@pytest.mark.slow
def test_the_five_models_on_four_ranks(ranks):
    ranks(4, check_models, DENSE + MIXTURES, {"data": 2, "sequence": 2})


def check_kinds_of_attention():
    check(build("llama", num_key_value_heads=1), FOUR, steps=1)
    check(build("llama", num_key_value_heads=2, **EAGER), FOUR, steps=1, checkpointing=False)
    # Neither of 6 key heads and 4 ranks divides the other.
    check(build("llama", num_attention_heads=12, num_key_value_heads=6, hidden_size=24), FOUR, steps=1)
    check_tiled(gpt_oss(), FOUR, steps=1, stage=1)
    check_tiled(gemma2(), FOUR, steps=1)
    check_tiled(gpt2(), FOUR, steps=1, stage=0)


def test_few_key_heads_windows_sinks_and_caps(ranks):
    ranks(4, check_kinds_of_attention)


def odd_batches(step, shard):
    def labelled(*shape, **inputs):
        return {"input_ids": (ids := tokens(step, shard, *shape)), "labels": ids, **inputs}

    left = torch.tensor([[0] * 6 + [1] * 3, [1] * 9])  # the first rank has only padding in the first row
    packed = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]])
    causal = torch.ones(5, 5).tril().bool() & (tokens(step, shard, 2, 8, 5, 5) > 20) | torch.eye(5).bool()
    return [
        labelled(2, 9, attention_mask=left)
        | {"labels": tokens(1, 1, 2, 9).masked_fill(left.roll(1) == 0, -100)},
        labelled(1, 11, position_ids=packed),
        labelled(2, 3),  # shorter than the axis
        labelled(4, 4),  # a token a rank, and as many as rows and as the size of a head
        labelled(2, 5, attention_mask=causal),  # a mask for each head
        labelled(2, 7, shift_labels=tokens(7, 7, 2, 7), num_items_in_batch=20),
        {"inputs_embeds": tokens(step, shard, 2, 6, 32) / 40, "labels": tokens(3, 3, 2, 6)},
    ]


def check_odd_batches():
    check(build("llama"), FOUR, steps=1, batches=odd_batches)
    check_tiled(build("llama", **EAGER), FOUR, steps=1, batches=odd_batches, stage=2)


def test_padding_packing_and_lengths_that_do_not_divide(ranks):
    ranks(4, check_odd_batches)


def check_outputs():
    model, batch = build("mixtral", use_cache=True).eval(), microbatches(0, 1)[1]
    prompt = {"input_ids": batch["input_ids"][:1], "max_new_tokens": 4, "do_sample": False}
    calls = [
        lambda model: {**model(**batch, output_hidden_states=True), "cache": None},
        lambda model: model(batch["input_ids"], logits_to_keep=2).logits,
        lambda model: model.model(batch["input_ids"], return_dict=False)[0],
        lambda model: model(**batch, use_cache=True).cache.get_seq_length(),
        lambda model: model.generate(**prompt),
        lambda model: model.generate(**prompt, use_cache=False),
    ]
    state, apply, _ = started(model, TWO)
    for call in calls:
        with torch.no_grad():
            assert_close(fz.evaluate(lambda p, call=call: call(apply.bind(p)), state), call(model))
    assert fz.evaluate(lambda p: apply(p, **batch).cache, state) is None
    model = build("llama", **EAGER)
    state, apply, _ = started(model, TWO)
    weights = fz.evaluate(lambda p: apply(p, **batch, output_attentions=True).attentions, state)
    assert_close(weights, model(**batch, output_attentions=True).attentions)


def own_loss(model, batch):
    """Two forwards of different lengths come before backward, and the loss mixes their tokens."""
    ids = batch["input_ids"]
    return fz.Loss(model(ids).logits.cumsum(1).square().mean() + model(ids[:, 2:]).logits.amax(1).mean())


def check_callers():
    check_outputs()
    check_tiled("llama", TWO, steps=1, loss_of=own_loss)
    classifier = other("LlamaForSequenceClassification", pad_token_id=0)
    check(classifier, TWO, loss_of=lambda m, x: fz.Loss(m(x["input_ids"], labels=torch.tensor([0, 1])).loss))
    wrapped = build("llama")
    wrapped.model.layers = nn.ModuleList(map(checkpoint_wrapper, wrapped.model.layers))
    check(wrapped, TWO, steps=1, checkpointing=False)
    lora = LoraConfig(r=2, target_modules=["q_proj", "o_proj", "lm_head"], init_lora_weights=False)
    check_tiled(get_peft_model(build("llama"), lora), TWO, steps=1)
    prompts = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    check_tiled(get_peft_model(build("llama"), prompts), TWO, steps=1, checkpointing=False)


def test_callers_see_whole_outputs(ranks):
    ranks(2, check_callers)


def check_dropout():
    model, dropped = build("llama").train(), []
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.act_fn = nn.Dropout(0.5)
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, y: dropped.append((y == 0).tolist()))
    state, apply, tx = started(model, TWO)
    dropped.clear()
    step = fz.make_step(tx, lambda p, batch: token_loss(apply.bind(p), batch))
    step(state, fz.Microbatches(microbatches(0, 0)[:1]))
    forward, recomputed = dropped
    assert forward == recomputed and len(forward[0]) == 6
    return forward


def test_each_rank_has_half_the_tokens_and_its_own_dropout(ranks):
    first, second = ranks(2, check_dropout)
    assert first != second


def idefics():
    """Its config has it make a cache in every call."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = TEXT | {"model_type": "llama", "use_cache": True, "pad_token_id": 0}
    config = transformers.Idefics3Config(text_config=text, vision_config=vision, pad_token_id=0)
    return transformers.Idefics3ForConditionalGeneration(config)


def qwen3_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "deepstack_visual_indexes": [0, 1]}
    text = TEXT | {"head_dim": 8, "rope_parameters": rope}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=47)
    return transformers.Qwen3VLForConditionalGeneration(config)


def image_batches(step, shard):
    """In the first, each row's image spans both ranks. In the second, one rank has no token of an image."""
    batches = []
    for starts in ([3, 5], [1, 0]):
        ids = tokens(step, shard, 2, 12)
        for row, start in enumerate(starts):
            ids[row, start : start + 4] = 47
        images = {
            "pixel_values": tokens(step, 1, 32, 12) / 40,
            "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
        }
        batches.append({"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == 47).int(), **images})
    return batches


def check_multimodal():
    torch.manual_seed(0)
    model, lengths = support.with_noise(idefics()), []
    model.model.text_model.layers[1].mlp.register_forward_hook(lambda _, __, y: lengths.append(y.shape[1]))
    check(model, TWO, steps=1, checkpointing=False, batches=lambda *at: microbatches(*at)[:1])
    assert lengths == [6, 12]  # and then alone
    check(support.with_noise(qwen3_vl()), TWO, steps=1, batches=image_batches)


def test_a_default_cache_and_image_features_between_layers(ranks):
    ranks(2, check_multimodal)


def check_flash_arguments():
    """No flash attention runs on a CPU, so a stand-in takes the arguments of transformers' own function."""

    def varlen(query, key, value, attention_mask, query_length, position_ids, cu_seq_lens_q, **options):
        assert options["attn_implementation"] == "flash_attention_2" and attention_mask is None
        assert query_length == position_ids.shape[1] == cu_seq_lens_q[-1] == query.shape[1]
        runs = [x.transpose(1, 2).split(cu_seq_lens_q.diff().tolist(), 2) for x in (query, key, value)]
        attend = partial(nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        return torch.cat(list(map(attend, *runs)), 2).transpose(1, 2)

    def batches(step, shard):
        ends = torch.tensor([0, 4, 7, 11])
        return [odd_batches(step, shard)[1] | {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}]

    model = build("llama")
    model.config._attn_implementation = "flash_attention_2"
    with mock.patch.object(flash_attention, "_flash_attention_forward", varlen):
        check(model, TWO, steps=1, batches=batches)


def test_flash_attention_gets_the_whole_positions_and_boundaries(ranks):
    ranks(2, check_flash_arguments)


def check_refusals():
    with pytest.raises(fz.FzeroError, match=r"self_attn\.o_proj\.weight.* 3 heads"):
        started(build("llama", num_attention_heads=3, num_key_value_heads=3, hidden_size=24), TWO)
    model = other("BertLMHeadModel", is_decoder=True, add_cross_attention=True)
    state, apply, _ = started(model, TWO)
    with pytest.raises(fz.FzeroError, match="decoder gets encoder_hidden_states"):
        fz.evaluate(lambda p: apply(p, tokens(0, 0, 2, 6), encoder_hidden_states=torch.ones(2, 6, 32)), state)


def test_heads_that_do_not_divide_and_a_second_sequence_are_refused(ranks):
    ranks(2, check_refusals)


@pytest.mark.slow
@pytest.mark.parametrize("name", DENSE + MIXTURES)
@pytest.mark.parametrize("run", [check, check_tiled])
@pytest.mark.parametrize("axes", [("sequence",), ("tensor", "sequence"), ("sequence", "experts")])
def test_each_model_on_each_mesh(ranks, name, run, axes):
    if "experts" in axes and name in DENSE:
        pytest.skip("it has no experts")
    ranks(4, _quietly, run, name, dict.fromkeys(axes, 4 // len(axes)))


def _quietly(run, *args):
    run(*args)


def check_pairs():
    check_tiled(build("qwen3", num_key_value_heads=2), {"tensor": 2, "sequence": 2}, steps=1)
    check_tiled("qwen3_moe", {"experts": 2, "sequence": 2}, steps=1)
    with pytest.raises(fz.FzeroError, match=r"o_proj\.weight.* 6 heads"):
        model = build("llama", num_attention_heads=6, num_key_value_heads=2, hidden_size=24)
        started(model, {"tensor": 2, "sequence": 2})


def test_with_tensor_and_expert_axes(ranks):
    ranks(4, check_pairs)


def check_compiled_and_sixteen_bits():
    for wrap in (
        lambda layer: layer.compile(backend="eager") or layer,
        partial(torch.compile, backend="eager"),
    ):
        model = build("llama", num_hidden_layers=1)
        model.model.layers[0] = wrap(model.model.layers[0])
        check(model, TWO, steps=1, checkpointing=False, batches=lambda *at: microbatches(*at)[:1])
    for dtype in (torch.bfloat16, torch.float16):
        params, whole = fz.from_module(build("qwen3"))
        apply, split = hf.parallelize(whole, sequence="sequence", tiled_loss=True)
        results = []
        for each, cut in ((apply, split), (whole, {})):
            precision = fz.mixed_precision(dtype, loss_scale=64.0 if dtype == torch.float16 else None)
            tx = chain(TWO, cut, 3, precision, fz.sgd(0.1))
            step = fz.make_step(tx, lambda p, batch, each=each: token_loss(each.bind(p), batch))
            _, metrics = step(fz.init(tx, params, device="cpu"), microbatches(0, 0)[0])
            results.append((metrics.loss, metrics.grad_norm))
        torch.testing.assert_close(*results, rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.slow
def test_compiled_layers_and_mixed_precision(ranks):
    ranks(2, check_compiled_and_sixteen_bits)


class Inserted(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumsum(1), "mixes tokens .* cumsum"),
        (lambda x: x.roll(1, 1), "mixes tokens .* roll"),
        (lambda x: x.flip(1), "mixes tokens .* flip"),
        (lambda x: x.softmax(1), "mixes tokens .* _softmax"),
        (lambda x: x - x.mean(), "mixes tokens .* mean"),
        (lambda x: x @ (x.mT @ x), "mixes tokens .* bmm"),
        (lambda x: x @ x.mT @ x, "relates pairs of tokens"),
        (lambda x: nn.functional.pad(x, (0, 0, 1, -1)), "mixes tokens .* constant_pad_nd"),
        (lambda x: nn.functional.avg_pool1d(x.mT, 3, 1, 1).mT, "mixes tokens .* avg_pool"),
        (lambda x: nn.functional.layer_norm(x, x.shape[1:]), "mixes tokens .* native_layer_norm"),
        (lambda x: x.mT.reshape(x.shape), "mixes tokens .*view"),
        (lambda x: x[:, x[0, :, 0].long()], "mixes tokens .* index"),
        (lambda x: torch.cat([x[:, :1], x[:, :-1]], 1), "mixes tokens .* slice"),
        (lambda x: x * torch.arange(x.shape[1], device=x.device)[:, None], "tokens' places .* arange"),
        (lambda x: x + x.new_ones(5000, 1)[: x.shape[1]], "tokens' places .* slice"),
        (lambda x: x / x.shape[1] ** 0.5, "computes with the number of tokens"),
        (lambda x: x[x > 0], "fails in a trace"),
    ],
)
def test_a_layer_that_needs_other_tokens_is_refused(function, message):
    model = build("llama")
    model.model.layers[1].mlp.act_fn = Inserted(function)
    with pytest.raises(fz.FzeroError, match=rf"'model\.layers\.1\.mlp\.act_fn': this Inserted .*{message}"):
        hf.parallelize(fz.from_module(model)[1], sequence="sequence")


@pytest.mark.parametrize(
    ("class_name", "changes", "message"),
    [
        ("Lfm2ForCausalLM", {"layer_types": ["full_attention", "conv"]}, r"layers\.1\.conv.*mixes tokens"),
        (
            "Qwen3NextForCausalLM",
            {"num_experts": 2, "num_experts_per_tok": 1},
            r"layers\.0\.linear_attn.*mixes",
        ),
        ("Llama4ForCausalLM", {"no_rope_layers": [1, 0]}, r"layers\.1\.self_attn.*tokens' places"),
        ("BloomForCausalLM", {}, r"h\.0.*attention interface"),
        ("BartForConditionalGeneration", {}, "attends to another sequence"),
    ],
)
def test_such_architectures_are_refused(class_name, changes, message):
    kind = getattr(transformers, class_name)
    with torch.device("meta"):
        model = kind(kind.config_class(**TEXT | changes))
    with pytest.raises(fz.FzeroError, match=message):
        hf.parallelize(fz.from_module(model)[1], sequence="sequence")


def test_the_callers_model_and_generator_are_left_alone():
    model = build("llama", attention_dropout=0.5)
    config, seeds = copy.deepcopy(vars(model.config)), torch.get_rng_state()
    hf.parallelize(fz.from_module(model)[1], sequence="sequence", tiled_loss=True)
    assert vars(model.config) == config and torch.equal(torch.get_rng_state(), seeds)
    assert all("forward" not in vars(each) for each in model.modules())


@pytest.mark.parametrize(
    "make",
    [
        gemma2,
        partial(other, "CohereForCausalLM", logit_scale=0.3),
        partial(other, "GraniteForCausalLM", logits_scaling=4.0),
        partial(other, "PhiForCausalLM"),  # its head has a bias
        partial(other, "OPTForCausalLM", word_embed_proj_dim=16, ffn_dim=8, dropout=0.0),
        partial(build, "mixtral"),
    ],
)
def test_the_tiled_loss_needs_no_mesh_and_follows_the_models_head(make):
    model, batch = make().train(), microbatches(0, 0)[0]
    params, apply = fz.from_module(model)
    apply, split = hf.parallelize(apply, tiled_loss=True)
    ours, theirs, weights = apply(params, **batch), model(**batch), list(model.parameters())
    assert not split and ours.logits is None
    assert_close(ours.loss, theirs.loss)
    assert_close(torch.autograd.grad(ours.loss, weights), torch.autograd.grad(theirs.loss, weights))
    assert_close(apply(params, batch["input_ids"]).logits, model(batch["input_ids"]).logits)
    assert_close(apply(params, **batch, logits_to_keep=0).logits, theirs.logits)
    with pytest.raises(fz.FzeroError, match="return_dict=True"):
        apply(params, **batch, return_dict=False)


def test_the_tiled_loss_never_holds_all_logits():
    params, apply = fz.from_module(build("llama", vocab_size=1024, num_hidden_layers=1))
    apply, _ = hf.parallelize(apply, tiled_loss=True)
    ids = tokens(0, 0, 256, 32)
    peak, _ = peak_allocated(lambda: apply(params, ids, labels=ids).loss.backward())
    assert peak < ids.numel() * 1024 * 4


@pytest.mark.parametrize(
    ("class_name", "changes", "message"),
    [
        ("LlamaForSequenceClassification", {}, "not that of a causal language model"),
        (
            "BambaForCausalLM",
            {"z_loss_coefficient": 0.1, "mamba_n_heads": 4},
            "another term that needs the logits",
        ),
        ("BartForCausalLM", {}, "does not hand its keywords to its loss_function"),
    ],
)
def test_other_losses_cannot_be_tiled(class_name, changes, message):
    kind = getattr(transformers, class_name)
    with torch.device("meta"):
        model = kind(kind.config_class(**TEXT | changes))
    with pytest.raises(fz.FzeroError, match=f"cannot serve {class_name}: .*{message}"):
        hf.parallelize(fz.from_module(model)[1], tiled_loss=True)
