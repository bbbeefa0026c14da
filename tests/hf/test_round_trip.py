"""Loading, training and saving, against `from_pretrained`, PyTorch and `save_pretrained` in one process."""

import errno
import warnings
from functools import partial
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from peft import LoraConfig
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fzero as fz
from fzero import hf
from fzero.checkpoint.export import write_whole
from fzero.state.redistribute import redistribute
from tests.hf import models
from tests.hf.models import assert_holds, assert_same_folders, model_class, saved, start, train_both
from tests.reference import assert_same_bits
from tests.support import TIGHT, noise, peak_allocated


def image_loss(forward, step, rank):
    images = noise(step, rank, 2, 3, 8, 8, dtype=torch.float32)
    return forward(pixel_values=images).last_hidden_state[..., 0].square().mean()


def check_round_trip(name, folder, shard_size):
    source = saved(name, folder / "source", max_shard_size="8KB")
    params, apply = hf.from_pretrained(source, model_class(name))
    state, model = start(params), model_class(name).from_pretrained(source)
    assert_holds(state, model)
    state = train_both(state, apply, model, image_loss if name == "dinov2" else models.text_loss)
    hf.save_pretrained(folder / "ours", state, apply, max_shard_size=shard_size)
    models.on_first_rank(lambda: model.save_pretrained(folder / "theirs", max_shard_size=shard_size))
    assert_same_folders(folder / "ours", folder / "theirs")


@pytest.mark.parametrize("name", models.MODELS)
def test_a_model_loads_trains_and_saves_as_in_transformers(ranks, name, tmp_path):
    ranks(2, check_round_trip, name, tmp_path, "1GB" if name in ("llama", "t5") else "6KB")


def check_compiled_blocks(folder):
    model = models.build("tied")
    expected = {name: x.clone() for name, x in model.state_dict().items()}
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    with warnings.catch_warnings(action="ignore"):  # the second wrapper has a state_dict hook
        params, apply = fz.from_module(model)
    state = start(params)
    hf.save_pretrained(folder / "saved", state, apply)
    fz.save(folder / "run", state)
    models.on_first_rank(lambda: fz.export(folder / "run", folder / "all"))
    models.on_first_rank(lambda: fz.export(folder / "run", folder / "once", ties_once=True))
    assert_same_bits(load_file(folder / "all" / "model.safetensors"), expected)
    del expected["lm_head.weight"]
    for name in ("saved", "once"):
        assert_same_bits(load_file(folder / name / "model.safetensors"), expected)
        assert_same_bits(fz.full_params(start(params, weights=folder / name)), fz.full_params(state))


def test_wrapper_names_are_dropped_and_a_tie_is_stored_once(ranks, tmp_path):
    ranks(2, check_compiled_blocks, tmp_path)


def check_generator(folder):
    source = saved("qwen3_moe", folder)
    params, apply = hf.from_pretrained(source)
    state = start(params)
    with mock.patch("fzero.hf.tensors.redistribute", wraps=redistribute) as gathers:
        assert_same_bits(dict(hf.whole_tensors(state, apply)), load_file(source / "model.safetensors"))
    assert gathers.call_count == len(state.opt_state)
    params, apply = hf.from_pretrained(source, peft=LoraConfig(target_modules=["q_proj"]))
    state = start(params)
    assert_same_bits(
        dict(hf.whole_tensors(state, apply, merge=True)), load_file(source / "model.safetensors")
    )
    with pytest.raises(fz.FzeroError, match="the ranks asked for different whole tensors"):
        next(hf.whole_tensors(state, apply, merge=fz.rank() == 0))


def test_whole_tensors_come_under_the_hubs_names_and_each_leaf_is_gathered_once(ranks, tmp_path):
    ranks(2, check_generator, tmp_path)


def check_memory(folder, merge):
    layers = 12
    model = models.build("qwen3_moe", num_hidden_layers=layers, hidden_size=64, moe_intermediate_size=256)
    models.on_first_rank(lambda: model.save_pretrained(folder / "source"))
    whole, leaf = 4 * model.num_parameters(), max(x.nbytes for x in model.parameters())
    mapped = {(folder / "source" / "model.safetensors").stat().st_size}  # a mapping is not resident
    lora = LoraConfig(r=2, target_modules=[], target_parameters=["experts.gate_up_proj"])
    tx = fz.shard_optimizer(fz.zero(3), **TIGHT)

    def load():
        params, apply = hf.from_pretrained(folder / "source", peft=lora if merge else None)
        return fz.init(tx, params, device="cpu"), apply

    peak, (state, apply) = peak_allocated(load, mapped)
    assert whole / 2 <= peak < whole / 2 + 4 * leaf < 0.75 * whole
    save = partial(hf.save_pretrained, folder / "ours", state, apply, merge=merge)
    assert peak_allocated(save)[0] < 7 * leaf


@pytest.mark.parametrize("merge", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_rank_peaks_at_its_share_and_a_few_leaves(ranks, merge, tmp_path, monkeypatch):
    monkeypatch.setenv("FZERO_COLLECTIVES", "pairwise")  # torch's allocator does not see shared memory
    ranks(2, check_memory, tmp_path, merge)


def test_saving_replaces_old_weights_and_writes_the_tokenizer(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    params, apply = hf.from_pretrained(saved("llama", tmp_path), dtype=torch.bfloat16)
    state, plain = start(params, fz.mixed_precision(torch.bfloat16), fz.sgd(0.1)), start(params)
    for size, files in [("4KB", 4), ("1GB", 1)]:
        hf.save_pretrained(tmp_path, state, apply, tokenizer=tokenizer, max_shard_size=size)
        assert len(list(tmp_path.glob("model*"))) == files
        model = model_class("llama").from_pretrained(tmp_path)
        assert model.dtype == torch.bfloat16
        assert_holds(plain, model)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids("b") == 1


def test_pickled_weights_load_too(tmp_path):
    model = models.build("tied")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    params, apply = hf.from_pretrained(tmp_path)
    assert_holds(start(params), model)
    # Deferred weights also serve a plain call, which reads each as it is needed.
    torch.testing.assert_close(models.text_loss(partial(apply, params)), models.text_loss(model))


def test_a_terminal_shows_progress(tmp_path, monkeypatch, capsys):
    params, _ = hf.from_pretrained(saved("llama", tmp_path))
    start(params)
    assert "Loading weights" not in capsys.readouterr().err
    monkeypatch.setenv("FORCE_COLOR", "1")
    start(params)
    assert "Loading weights" in capsys.readouterr().err


def test_what_cannot_work_is_refused_by_name(tmp_path):
    with pytest.raises(fz.FzeroError, match="does not take device_map="):
        hf.from_pretrained(tmp_path, device_map="auto")
    params, apply = hf.from_pretrained(saved("llama", tmp_path))
    with pytest.raises(fz.FzeroError, match=r"the state has no leaf 'model\.embed_tokens\.weight'"):
        hf.save_pretrained(tmp_path, start({"policy": params}), apply)
    with pytest.raises(fz.FzeroError, match="merge=True needs a PeftModel"):
        hf.save_pretrained(tmp_path, start(params), apply, merge=True)
    plain, plain_apply = fz.from_module(torch.nn.Linear(2, 2))
    with pytest.raises(fz.FzeroError, match="Linear is no model of transformers or peft"):
        hf.save_pretrained(tmp_path, start(plain), plain_apply)
    models.build("llama").save_pretrained(tmp_path)
    with pytest.raises(fz.FzeroError, match=r"model\.safetensors has changed since it was opened"):
        start(params)


def check_failed_write(folder):
    params, apply = hf.from_pretrained(saved("llama", folder))
    state = start(params)
    with pytest.raises(fz.FzeroError, match="cannot write"):
        hf.save_pretrained(folder / "config.json" / "out", state, apply)
    hf.save_pretrained(folder / "out", state, apply)


def test_a_folder_that_cannot_be_written_fails_on_all_ranks(ranks, tmp_path):
    ranks(2, check_failed_write, tmp_path)


@pytest.mark.parametrize("first", ["4KB", "1GB"])
def test_a_save_that_fails_leaves_the_earlier_model(first, tmp_path):
    def fills_the_disk(file, *args):
        if "00002-of" in file.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_whole(file, *args)

    params, apply = hf.from_pretrained(saved("llama", tmp_path, max_shard_size=first), dtype=torch.float64)
    state, before = start(params), {path: path.read_bytes() for path in tmp_path.iterdir()}
    with mock.patch("fzero.hf.saving.write_whole", fills_the_disk), pytest.raises(OSError, match="No space"):
        hf.save_pretrained(tmp_path, state, apply, max_shard_size="8KB")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_saving_says_when_frozen_weights_were_rounded(tmp_path, caplog):
    params, apply = hf.from_pretrained(
        saved("llama", tmp_path), prepare=lambda x: x.lm_head.requires_grad_(False)
    )
    for keep, rounds in (("lm_head.*", False), ((), True)):
        state = start(params, fz.mixed_precision(torch.bfloat16, keep_fp32=keep), fz.sgd(0.1))
        hf.save_pretrained(tmp_path / "out", state, apply)
        ours, source = (
            load_file(x / "model.safetensors")["lm_head.weight"] for x in (tmp_path / "out", tmp_path)
        )
        assert (
            ("such as 'lm_head.weight', were held in 16 bits" in caplog.text) == rounds != ours.equal(source)
        )


def test_a_model_that_accelerate_has_offloaded_is_refused(tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    model = model_class("llama").from_pretrained(saved("llama", tmp_path), device_map=places)
    with pytest.raises(fz.FzeroError, match="load the model without a device_map"):
        fz.from_module(model)
