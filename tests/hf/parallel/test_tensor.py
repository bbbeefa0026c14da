"""Tensor parallelism against one process, and what `parallelize` refuses."""

import ast
import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers

import fzero as fz
from fzero import hf
from fzero.hf.parallel.styles import STYLES
from tests.hf import models
from tests.hf.parallel.support import (
    assert_close,
    build,
    chain,
    check,
    microbatches,
    token_loss,
    train_alone,
    with_noise,
)

PAIR = {"tensor": 2}
Q, O = "model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.o_proj"  # noqa: E741
EMBEDDING = "model.embed_tokens.weight"


def start(model, mesh=PAIR, stage=3, **options):
    params, apply = fz.from_module(model)
    apply, split = hf.parallelize(apply, tensor="tensor")
    tx = fz.chain(fz.accumulate(2), chain(mesh, split, stage))
    return fz.init(tx, params, device="cpu", **options), apply, tx


def local_shapes(state):
    return fz.evaluate(lambda p: {name: tuple(x.shape) for name, x in p.items()}, state)


def with_lora(model, **options):
    config = peft.LoraConfig(r=3, init_lora_weights=False, **{"target_modules": "all-linear"} | options)
    return peft.get_peft_model(model, config)


def test_the_styles_cover_nearly_all_plans():
    plans = {}
    for file in (Path(transformers.__file__).parent / "models").glob("*/configuration_*.py"):
        text = file.read_text()
        for node in ast.walk(ast.parse(text)) if "base_model_tp_plan = {" in text else ():
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "base_model_tp_plan":
                plan = eval(ast.unparse(node.value), {"__builtins__": {}})  # one has a comprehension
                plans.setdefault(file.parent.name, set()).update((plan or {}).values())
    covered = [name for name, styles in plans.items() if styles and styles <= STYLES.keys()]
    assert len(covered) >= 150, sorted(plans.keys() - covered)


def check_layers():
    state, _, _ = check(build("llama", attention_bias=True, mlp_bias=True, pad_token_id=30), PAIR)
    shapes = local_shapes(state)
    assert (shapes[f"{Q}.weight"], shapes[f"{Q}.bias"]) == ((16, 32), (16,))
    assert (shapes[f"{O}.weight"], shapes[f"{O}.bias"]) == ((32, 16), (32,))
    assert shapes[EMBEDDING] == shapes["lm_head.weight"] == (24, 32)
    assert local_shapes(check("qwen3", PAIR, stage=0, checkpointing=False)[0])[EMBEDDING] == (24, 32)
    check("deepseek_v3", PAIR, stage=2)
    check(with_plan(gate_proj="replicate", up_proj="replicate"), PAIR, steps=1)  # down_proj gets all features
    # Its fused layers gather their outputs and split their inputs.
    check(build("llama", "Phi3ForCausalLM", pad_token_id=0), PAIR, stage=1)


def test_biases_padding_rows_ties_and_fused_layers_match_one_process(ranks):
    ranks(2, check_layers)


class Centred(torch.nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def forward(self, x):
        return x - x.mean(self.dim, keepdim=True)


def check_mixed_features():
    sparse = {"activation_sparsity_pattern": [0.5, 0.0], "num_kv_shared_layers": 0}
    sizes = {"vocab_size_per_layer_input": 48, "hidden_size_per_layer_input": 8, "head_dim": 8}
    model = build("llama", "Gemma3nForCausalLM", laurel_rank=4, **sparse, **sizes)
    vars(model.config)["altup_coef_clip"] = None  # or its forward would write to a weight
    check(model, PAIR, steps=1)
    model = build("qwen3")
    model.model.layers[0].self_attn.q_norm = Centred(-2)  # over the heads
    model.model.layers[1].self_attn.q_norm = Centred(-1)  # within each
    model.model.layers[1].mlp.act_fn = torch.nn.Softmax(-1)
    state, apply, _ = check(model, PAIR, steps=1)
    cache = fz.evaluate(lambda p: apply(p, torch.tensor([[3, 4]]), use_cache=True).cache, state)
    assert [layer.keys.shape[1] for layer in cache.layers] == [4, 2]  # only the first has gathered its heads


def test_code_that_needs_all_features_or_heads_gets_them(ranks):
    ranks(2, check_mixed_features)


def check_vocabularies():
    for name in ("llama", "qwen3"):
        model = build(name, vocab_size=50257, hidden_size=16, num_hidden_layers=1)
        shapes = local_shapes(check(model, PAIR, steps=1)[0])
        assert (
            shapes[EMBEDDING] == (50257, 16) and shapes[f"{O}.weight"][1] < model.get_submodule(O).in_features
        )
    for style, shape in [("embedding_colwise", (48, 16)), ("replicate", (48, 32))]:
        model = build("llama")
        model.tp_plan = model.tp_plan | {"model.embed_tokens": style, "lm_head": "rowwise_split_input"}
        assert local_shapes(check(model, PAIR, steps=1)[0])[EMBEDDING] == shape
    model = build("qwen3")  # its head and its embedding would each want another block of their weight
    model.tp_plan = model.tp_plan | {"lm_head": "rowwise_split_input"}
    assert local_shapes(check(model, PAIR, steps=1)[0])[EMBEDDING] == (48, 32)
    state, apply, _ = start(build("llama"))
    with pytest.raises(Exception, match="index out of range"):
        fz.evaluate(apply, state, torch.tensor([[3, 48]]))


def test_a_vocabulary_is_cut_only_where_that_is_right(ranks):
    ranks(2, check_vocabularies)


def hidden_loss(model, batch):
    return fz.Loss(model(batch["input_ids"]).last_hidden_state.sin().mean())


def class_loss(model, batch):
    return fz.Loss(model(batch["input_ids"], labels=batch["input_ids"][:, 0] % 2).loss)


def image_loss(model, batch):
    tokens = torch.cat([torch.full((2, 4), 47), batch["input_ids"]], 1)
    pixels = torch.linspace(-1, 1, 2 * 3 * 64).view(2, 3, 8, 8)
    return fz.Loss(model(input_ids=tokens, pixel_values=pixels, labels=tokens).loss)


def check_other_models():
    check(build("llama", "LlamaModel"), PAIR, steps=1, loss_of=hidden_loss)
    check(build("llama", "LlamaForSequenceClassification", pad_token_id=0), PAIR, steps=1, loss_of=class_loss)
    text = models.TEXT | {"head_dim": 8, "num_key_value_heads": 2, "vocab_size": 48}
    model = with_noise(models.build("gemma3", text_config=text, image_token_index=47))
    shapes = local_shapes(check(model, PAIR, steps=1, loss_of=image_loss)[0])
    assert shapes["model.language_model.layers.0.self_attn.k_proj.weight"] == (8, 16)


def test_base_models_other_heads_and_multimodal_wrappers(ranks):
    ranks(2, check_other_models)


def check_adapters():
    biased = build("llama", attention_bias=True, mlp_bias=True)
    state, _, _ = check(with_lora(biased, lora_bias=True, modules_to_save=["lm_head"]), PAIR)
    shapes = {name.removeprefix("base_model.model."): shape for name, shape in local_shapes(state).items()}
    assert [shapes[f"{x}.lora_{y}.default.weight"] for x in (Q, O) for y in "AB"] == [
        *[(3, 32), (16, 3)],
        *[(3, 16), (32, 3)],
    ]
    assert shapes["lm_head.modules_to_save.default.weight"] == (24, 32)
    check(with_lora(build("llama"), target_modules=["embed_tokens", "lm_head"]), PAIR, steps=1)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    check(peft.get_peft_model(build("llama"), prompt), PAIR, steps=1, checkpointing=False)

    model, batch = with_lora(build("llama")), microbatches(0, 0)[0]
    state, apply, _ = start(model)
    with model.disable_adapter():
        assert_close(fz.evaluate(lambda p: apply(p, **batch).logits, state), model(**batch).logits)


def test_adapters_match_one_process_and_can_be_switched_off(ranks):
    ranks(2, check_adapters)


def losses_with_dropout():
    model = with_lora(build("llama"), lora_dropout=0.3)
    mlp = model.get_base_model().model.layers[0].mlp
    mlp.act_fn = torch.nn.Sequential(mlp.act_fn, torch.nn.Dropout(0.3))  # on cut features, as in T5Gemma
    model.gradient_checkpointing_enable()
    if fz.world_size() == 1:
        (params, apply), tx = fz.from_module(model), fz.chain(fz.accumulate(2), fz.sgd(0.1, momentum=0.9))
        state = fz.init(tx, params, device="cpu")
    else:
        state, apply, tx = start(model)
    step, history = fz.make_step(tx, lambda p, batch: token_loss(apply.bind(p), batch)), []
    for number in range(2):
        state, metrics = step(state, fz.Microbatches(microbatches(number, 0)))
        history.append((metrics.loss.item(), metrics.grad_norm.item()))
    return history


def test_lora_and_cut_features_draw_the_dropout_of_one_process(ranks):
    alone = losses_with_dropout()
    assert abs(alone[0][0] - train_alone(with_lora(build("llama")), 1, 1)[0][0]) > 1e-3
    assert_close(ranks(2, losses_with_dropout), [alone, alone])


def check_generation():
    model, mesh = build("qwen3", use_cache=True, eos_token_id=None).eval(), {"data": 2, "tensor": 2}
    state, apply, tx = start(model, mesh)
    shard = fz.data_shard(tx)[0]
    prompt, options = microbatches(0, shard)[0]["input_ids"][:1], {"max_new_tokens": 3 + 2 * shard}

    def generate(prompt, **more):
        return fz.evaluate(
            lambda p: apply.bind(p).generate(prompt, **options, **more), state, gather_once=True
        )

    for more in ({}, {"num_beams": 2}, {"cache_implementation": "static"}):
        assert torch.equal(generate(prompt, **more), model.generate(prompt, **options, **more))
    torch.manual_seed(fz.rank())
    samples = [generate(prompt, do_sample=True).tolist() for _ in range(2)]

    with pytest.raises(fz.FzeroError, match="along 'tensor' passed different inputs to Qwen3ForCausalLM"):
        generate((prompt + fz.rank()) % 48)
    for inputs in ({"input_ids": prompt[:, fz.rank() :]}, {"inputs_embeds": torch.randn(1, 3, 32)}):
        with pytest.raises(fz.FzeroError, match="passed different inputs to Qwen3Model"):
            fz.evaluate(lambda p, inputs: apply.bind(p).model(**inputs), state, inputs)
    return samples


def test_ranks_generate_together_or_get_an_error(ranks):
    first, second, third, fourth = ranks(4, check_generation)
    assert first == second and third == fourth and first[0] != first[1]


def check_files(folder):
    source = folder / "source"
    models.on_first_rank(lambda: build("qwen3").save_pretrained(source))
    params, apply = hf.from_pretrained(source)
    apply, split = hf.parallelize(apply, tensor="tensor")
    tx = fz.chain(fz.accumulate(2), chain(PAIR, split))
    alone = transformers.AutoModelForCausalLM.from_pretrained(source)
    state = fz.init(tx, params, device="cpu")
    models.assert_holds(state, alone)
    step = fz.make_step(tx, lambda p, batch: token_loss(apply.bind(p), batch))
    state, _ = step(state, fz.Microbatches(microbatches(0, 0)))
    train_alone(alone, 1, 1)
    models.on_first_rank(lambda: alone.save_pretrained(folder / "theirs"))
    hf.save_pretrained(folder / "ours", state, apply)
    models.assert_same_folders(folder / "ours", folder / "theirs")

    state, apply, alone = check(with_lora(build("llama")), PAIR, steps=1)
    hf.save_pretrained(folder / "merged", state, apply, merge=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder / "merged")
    assert_close(merged.state_dict(), alone.merge_and_unload().state_dict())

    # `init` finds the tie undone in the files, after `parallelize` has seen it.
    alone, batch = build("qwen3", tie_word_embeddings=False), microbatches(0, 0)[0]
    models.on_first_rank(lambda: alone.save_pretrained(folder / "untied"))
    state, apply, _ = start(build("qwen3"), weights=folder / "untied")
    assert_close(fz.evaluate(lambda p: apply(p, **batch).logits, state), alone(**batch).logits)


def test_weights_stream_in_and_are_saved_whole(ranks, tmp_path):
    ranks(2, check_files, tmp_path)


def check_trees_and_precision():
    model, batch = build("llama"), microbatches(0, 0)[0]
    (params, whole), expected = fz.from_module(model), model(**batch).loss.detach()
    apply, split = hf.parallelize(whole, tensor="tensor")
    tree = {"policy": params, "other": copy.deepcopy(params)}
    state = fz.init(chain(PAIR, split), tree, device="cpu")
    assert_close(fz.evaluate(lambda p: apply(p["policy"], **batch).loss, state), expected)
    with pytest.raises(fz.FzeroError, match=r"use the apply that hf\.parallelize returned"):
        fz.evaluate(lambda p: whole(p["other"], **batch), state)
    state = fz.init(chain(PAIR, {f"policy.{glob}": each for glob, each in split.items()}), tree, device="cpu")
    losses = fz.evaluate(lambda p: [apply(p["policy"], **batch).loss, whole(p["other"], **batch).loss], state)
    assert_close(losses, [expected, expected])

    tx = chain(PAIR, split, 3, fz.mixed_precision(torch.bfloat16), fz.sgd(0.1))
    step = fz.make_step(tx, lambda p, batch: apply(p, **batch).loss)
    loss = step(fz.init(tx, params, device="cpu"), batch)[1].loss
    torch.testing.assert_close(loss.float(), expected, rtol=torch.finfo(torch.bfloat16).eps, atol=0)


def test_nested_params_and_mixed_precision(ranks):
    ranks(2, check_trees_and_precision)


def check_wrong_layouts():
    params, apply = fz.from_module(build("llama"))
    apply, split = hf.parallelize(apply, tensor="tensor")
    partial = {glob: each for glob, each in split.items() if "mlp.up_proj" not in glob}
    for mesh, given, message in [
        (PAIR, {}, r"tensor='tensor', but nothing is split along it; pass the split"),
        ({"data": 2}, {}, r"the mesh has only \['data'\]"),
        (PAIR, partial, r"'model.layers.0.mlp.up_proj.weight' has shape \(40, 32\).*needs \(20, 32\)"),
    ]:
        tx = chain(mesh, given)
        with pytest.raises(fz.FzeroError, match=message):
            step = fz.make_step(tx, lambda p, batch: apply(p, **batch).loss)
            step(fz.init(tx, params, device="cpu"), microbatches(0, 0)[0])
    hooked = build("llama", vocab_size=49)  # the hook might be the caller's own tensor parallelism
    hooked.model.embed_tokens.register_forward_hook(lambda *_: None)
    params, whole = fz.from_module(hooked)
    tiled = hf.parallelize(whole, tiled_loss=True)[0]
    state = fz.init(chain(PAIR, hf.parallelize(whole, tensor="tensor")[1]), params, device="cpu")
    for old in (whole, tiled):
        with pytest.raises(fz.FzeroError, match=r"use the apply that hf\.parallelize returned"):
            fz.evaluate(old, state, torch.tensor([[3, 4]]))
    with pytest.raises(fz.FzeroError, match=r"layers.0.self_attn.k_proj.weight' has 1 heads"):
        start(build("llama", num_key_value_heads=1))
    with pytest.raises(fz.FzeroError, match=r"layers.0.self_attn.q_b_proj.weight' has 3 heads"):
        start(build("deepseek_v3", num_attention_heads=3, num_key_value_heads=3))


def test_a_layout_that_does_not_fit_is_refused(ranks):
    ranks(2, check_wrong_layouts)


def test_the_old_apply_and_the_module_stay_as_they_were():
    model, batch = build("llama"), microbatches(0, 0)[0]
    (params, whole), before = fz.from_module(model), copy.deepcopy(model.config)
    apply, split = hf.parallelize(whole, tensor="tensor")
    assert apply.meta_copy().config is not model.config and model.config == before
    assert not whole.is_outdated()
    assert_close(whole(params, **batch).logits, model(**batch).logits)
    with pytest.raises(fz.FzeroError, match="runs only inside a loss"):
        apply(params, **batch)
    state = fz.init(chain({"tensor": 1}, split), params, device="cpu")
    assert_close(fz.evaluate(lambda p: apply(p, **batch).logits, state), model(**batch).logits)


def with_plan(**changes):
    model = build("llama")
    model.tp_plan = model.tp_plan | {f"model.layers.*.mlp.{name}": style for name, style in changes.items()}
    return model


def quantised():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = build("llama").requires_grad_(False)
    quantize_(model, Int8WeightOnlyConfig())
    return model


def tied_layers():
    model = with_plan(gate_proj="replicate")
    model.model.layers[0].mlp.up_proj.weight = model.model.layers[0].mlp.gate_proj.weight
    return model


PREFIX = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
REFUSED = {
    "gives 'model.layers.0.mlp.up_proj' the style 'packed_colwise'": lambda: with_plan(
        up_proj="packed_colwise"
    ),
    "'model.layers.0.mlp.act_fn', as its SiLU.* is no plain Linear": lambda: with_plan(act_fn="colwise"),
    "T5ForConditionalGeneration has no tp_plan": lambda: models.build("t5"),
    "Linear holds none": lambda: torch.nn.Linear(2, 2),
    "q_proj', as it has LoRA's DoraLinearVariant": lambda: with_lora(build("llama"), use_dora=True),
    "k_proj', as it has an adapter of peft.tuners.ia3": lambda: peft.get_peft_model(
        build("llama"), peft.IA3Config()
    ),
    "PrefixTuningConfig makes keys and values": lambda: peft.get_peft_model(build("llama"), PREFIX),
    "q_proj', as it is quantised": quantised,
    "up_proj', as it is tied": tied_layers,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_cannot_be_cut_is_refused_by_name(message):
    with pytest.raises(fz.FzeroError, match=message):
        hf.parallelize(fz.from_module(REFUSED[message]())[1], tensor="tensor")


def test_bad_arguments_are_refused():
    model = build("llama")
    apply = fz.from_module(model)[1]
    for given, axes, message in [
        (apply, {}, "needs an axis"),
        (apply, {"tensor": 2}, "names an axis of the mesh, and cannot be 2"),
        (apply, {"tensor": "x", "sequence": "x"}, "an axis of its own"),
        (model, {"tensor": "x"}, "not a LlamaForCausalLM"),
        (hf.parallelize(apply, tensor="x")[0], {"sequence": "y"}, "name all axes in one call"),
    ]:
        with pytest.raises(fz.FzeroError, match=message):
            hf.parallelize(given, **axes)
