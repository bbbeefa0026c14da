"""`init(weights=)` on a model that was built on the meta device, against `from_pretrained`."""

import copy
import dataclasses
import logging

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import fzero as fz
from fzero import hf
from tests import reference as ref
from tests.hf.models import assert_holds, build, model_class, on_first_rank, saved, start, train_both
from tests.hf.test_peft import METHODS, adapted, base_of
from tests.support import chain


def on_meta(name, change=lambda model: model, **options):
    with torch.device("meta"):
        return fz.from_module(change(build(name, **options)))


def edited(folder, change):
    """Rewrites the tensors of a saved model."""
    file = folder / "model.safetensors"
    on_first_rank(lambda: save_file(change(load_file(file)), file, {"format": "pt"}))
    return folder


def check_conversions(folder):
    for name in ("qwen3_moe", "deepseek_v3", "gemma3", "dinov2", "tied"):
        source = saved(name, folder / name, max_shard_size="8KB")
        assert_holds(start(on_meta(name)[0], weights=source), model_class(name).from_pretrained(source))


def test_renamed_and_fused_weights_are_converted(ranks, tmp_path):
    ranks(2, check_conversions, tmp_path)


def check_head_apart(folder):
    head = torch.randn(17, 16, generator=torch.Generator().manual_seed(1))
    source = edited(saved("t5", folder / "source"), lambda tensors: tensors | {"lm_head.weight": head})
    for way, (params, apply), options in [
        ("meta", on_meta("t5"), {"weights": source}),
        ("name", hf.from_pretrained(source, model_class("t5")), {}),
    ]:
        state, model = start(params, **options), model_class("t5").from_pretrained(source)
        assert_holds(state, model)
        hf.save_pretrained(folder / way, train_both(state, apply, model), apply)
        stored = load_file(folder / way / "model.safetensors")
        torch.testing.assert_close(stored["lm_head.weight"], model.lm_head.weight.detach())
        torch.testing.assert_close(stored["shared.weight"], model.shared.weight.detach())


def test_a_head_that_the_config_ties_but_the_file_stores_apart_is_untied(ranks, tmp_path):
    ranks(2, check_head_apart, tmp_path)


def check_nested(folder):
    source = saved("qwen3_moe", folder / "source")
    model = model_class("qwen3_moe").from_pretrained(source)
    params, _ = on_meta("qwen3_moe", lambda x: nn.ModuleDict({"body": x, "value": nn.Linear(16, 1)}))
    with pytest.raises(fz.FzeroError, match=r"lacks 2 .*'critic.value.weight'.* pass strict=False"):
        start({"critic": params}, weights=source)
    state = start({"critic": params}, weights=source, strict=False)
    whole = fz.full_params(state)["critic"]
    for name, weight in model.named_parameters():
        ref.assert_same_bits(whole[f"body.{name}"], weight.detach())
    fz.save(folder / "run", state)
    on_first_rank(lambda: fz.export(folder / "run", folder / "out"))
    again = start({"critic": params}, weights=folder / "out", seed=1)
    ref.assert_same_bits(fz.full_params(again), fz.full_params(state))


def test_a_model_inside_another_loads_its_own_files_and_an_export_of_the_whole(ranks, tmp_path):
    ranks(2, check_nested, tmp_path)


def check_leftovers(folder):
    def rename(tensors):
        return {name.replace("1.mlp", "1.ffn"): x for name, x in tensors.items()}

    source, (params, _) = edited(saved("llama", folder), rename), on_meta("llama")
    with pytest.raises(
        fz.FzeroError, match=r"lacks 3 .*1\.mlp.*3 tensors that no leaf takes.*1\.ffn"
    ) as raised:
        start(params, weights=source)
    assert "strict" not in str(raised.value)
    with pytest.warns(UserWarning, match=r"1\.mlp.*start afresh.*1\.ffn"):
        start(params, weights=source, strict=False)
    with pytest.raises(fz.FzeroError, match=r"gate_proj.weight' has shape \(8, 16\), but .* \(24, 16\)"):
        start(on_meta("llama", intermediate_size=8)[0], weights=source, strict=False)


def test_leaves_never_start_afresh_without_a_word_beside_unused_tensors(ranks, tmp_path):
    ranks(2, check_leftovers, tmp_path)


def test_any_model_is_told_of_missing_unused_and_untied_names(tmp_path, caplog):
    def load(params, **options):
        return fz.init(fz.sgd(0.1), params, device="cpu", weights=tmp_path, **options)

    save_file({"a": torch.ones(2), "b": torch.zeros(2)}, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match=r"\['c'\], which start afresh.*\['b'\]"):
        load({"a": torch.zeros(2), "c": torch.zeros(2)}, strict=False)
    with caplog.at_level(logging.WARNING, "fzero"):
        load({"a": torch.zeros(2)})
        load({name: torch.zeros(2) for name in "abc"}, strict=False)
    assert "no leaf takes, such as ['b']" in caplog.messages[0] and "['c']" in caplog.messages[1]
    with pytest.warns(UserWarning, match="'a' and 'b' differ in the files"):
        load(dict.fromkeys("ab", torch.zeros(2)))


def check_codes(folder):
    name = "model.layers.0.mlp.up_proj.weight"
    for dtype in (torch.int8, torch.float8_e4m3fn):
        codes = {name: torch.full((24, 16), 127).to(dtype), f"{name}_scale": torch.ones(24, 1)}
        source = edited(saved("llama", folder / str(dtype)), lambda tensors, codes=codes: tensors | codes)
        for params, options in [
            (hf.from_pretrained(source)[0], {}),
            (on_meta("llama")[0], {"weights": source}),
            ({name: torch.zeros(24, 16)}, {"weights": source}),
        ]:
            with pytest.raises(fz.FzeroError, match=f"'{name}' in the files holds quantised codes"):
                start(params, **options)


def test_quantised_codes_are_never_cast(ranks, tmp_path):
    ranks(2, check_codes, tmp_path)


def check_vocabulary(folder):
    for name, size in [("llama", 20), ("tied", 20), ("llama", 12)]:
        source = saved(name, folder / name)
        model = model_class(name).from_pretrained(source)
        torch.manual_seed(0)
        model.resize_token_embeddings(size)
        torch.manual_seed(fz.rank())
        params, _ = hf.from_pretrained(source, prepare=lambda x, size=size: x.resize_token_embeddings(size))
        assert_holds(start(params), model)
        # New rows are the mean of the old ones, with noise of a 30,000th of their spread.
        whole = fz.full_params(start(on_meta(name, vocab_size=size)[0], weights=source))
        for path, weight in model.named_parameters():
            ref.assert_same_bits(whole[path][:17], weight.detach()[:17])
            torch.testing.assert_close(whole[path], weight.detach(), rtol=0, atol=2e-5)


def test_a_vocabulary_is_resized_as_transformers_does(ranks, tmp_path):
    ranks(2, check_vocabulary, tmp_path)


def check_new_head(folder):
    source, kind = saved("llama", folder), transformers.AutoModelForSequenceClassification
    torch.manual_seed(fz.rank())
    params, _ = hf.from_pretrained(source, kind, num_labels=3)
    torch.manual_seed(0)
    assert_holds(start(params), kind.from_pretrained(source, num_labels=3))


def test_a_new_head_starts_as_in_transformers(ranks, tmp_path):
    ranks(2, check_new_head, tmp_path)


def check_fp32_modules(folder):
    source, tokens = saved("t5", folder), ref.tokens(0)
    model = model_class("t5").from_pretrained(source, dtype=torch.float16)
    assert {weight.dtype for weight in model.parameters()} == {torch.float16, torch.float32}
    assert_holds(start(hf.from_pretrained(source, model_class("t5"), dtype=torch.float16)[0]), model)
    assert_holds(start(on_meta("t5", lambda x: x.half())[0], weights=source), model)
    params, apply = hf.from_pretrained(source, model_class("t5"))
    state = fz.init(chain(3, fz.mixed_precision(torch.float16), fz.sgd(0.1)), params, device="cpu")
    logits = fz.evaluate(lambda p: apply(p, input_ids=tokens, labels=tokens).logits, state)
    with torch.no_grad():
        ref.assert_same_bits(logits, model(input_ids=tokens, labels=tokens).logits)


def test_modules_that_transformers_keeps_in_fp32_stay_so(ranks, tmp_path):
    ranks(2, check_fp32_modules, tmp_path)


def with_adapter(method):
    return on_meta(base_of(method), lambda x: peft.get_peft_model(x, copy.deepcopy(METHODS[method])))


def check_new_adapters(folder):
    source, tokens = saved("llama", folder), ref.tokens(0)
    for method in ("modules_to_save", "dora", "gaussian", "pissa", "ia3"):
        (params, apply), model = with_adapter(method), adapted(source, method)
        state = start(params, weights=source, strict=False)
        whole = fz.full_params(state)
        torch.testing.assert_close(fz.evaluate(apply, state, tokens).logits, model(tokens).logits.detach())
        drawn = [] if method == "pissa" else [name for name in whole if "lora_A" in name]
        for name, weight in model.named_parameters():
            if name not in drawn:
                ref.assert_same_bits(whole[name], weight.detach())
        if drawn:
            theirs = torch.cat([model.get_parameter(name) for name in drawn])
            assert 0.7 < torch.cat([whole[name] for name in drawn]).std() / theirs.std() < 1.4
    # With no files, the adapter starts over the base that the initialisers make.
    whole = fz.full_params(start(with_adapter("dora")[0]))
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    norms = whole[f"{layer}.base_layer.weight"].norm(dim=1)
    torch.testing.assert_close(whole[f"{layer}.lora_magnitude_vector.default.weight"], norms)


def test_adapters_on_the_meta_device_start_as_peft_starts_them(ranks, tmp_path):
    ranks(2, check_new_adapters, tmp_path)


def check_saved_adapter(folder):
    source = saved("llama", folder / "base")
    for method in ("modules_to_save", "dora", "pissa"):
        trained = adapted(source, method)
        with torch.no_grad():
            for weight in (x for x in trained.parameters() if x.requires_grad):
                weight.add_(0.1)
        on_first_rank(lambda trained=trained: trained.save_pretrained(folder / "adapter"))
        base = model_class("llama").from_pretrained(source)
        model = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)
        for params, options in [
            (hf.from_pretrained(source, peft=folder / "adapter")[0], {}),
            (hf.from_pretrained(folder / "adapter")[0], {}),
            (with_adapter(method)[0], {"weights": [source, folder / "adapter"]}),
        ]:
            state = start(params, **options)
            assert_holds(state, model)
            assert set(state.opt_state) == {name for name, x in model.named_parameters() if x.requires_grad}
    with pytest.warns(UserWarning, match="holds an adapter"):
        start(on_meta("llama")[0], weights=[source, folder / "adapter"])


def test_a_base_and_a_saved_adapter_load_together(ranks, tmp_path):
    ranks(2, check_saved_adapter, tmp_path)


@pytest.mark.parametrize("change", [{"lora_alpha": 64}, {"use_rslora": True}, {"init_lora_weights": "pissa"}])
def test_an_adapter_that_was_saved_with_another_meaning_is_refused(change, tmp_path):
    source, config = saved("llama", tmp_path / "base"), dataclasses.replace(METHODS["lora"], **change)
    peft.get_peft_model(model_class("llama").from_pretrained(source), config).save_pretrained(
        tmp_path / "own"
    )
    with pytest.raises(fz.FzeroError, match=f"adapter_config.json has {next(iter(change))}="):
        start(with_adapter("lora")[0], weights=[source, tmp_path / "own"])
