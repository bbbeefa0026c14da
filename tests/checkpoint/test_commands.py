"""`fzero inspect` and `fzero export`."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import fzero as fz
from benchmarks.checkpoint import EXPORT, LEAF, LEAF_BYTES
from fzero.checkpoint import files
from fzero.cli import main
from tests import reference
from tests.checkpoint.ort_files import whole_state, write_flat
from tests.checkpoint.runs import chain, flip, fresh, trained
from tests.reference import assert_same_bits


def run(*args):
    return main(list(map(str, args)))


def tied_lm(seed):
    model = reference.LM(tied=True, seed=seed)
    model.register_buffer("table", torch.rand(3))
    model.register_buffer("count", torch.tensor(seed))
    model.register_buffer("cache", torch.rand(3), persistent=False)
    return model


def save_tied(root):
    batches = [reference.mine(reference.tokens(step)) for step in range(2)]
    state, _ = reference.train(chain(3), tied_lm(5), reference.next_token_loss, batches)
    fz.save(root, state, extra={"epoch": 1})
    return fz.evaluate(fz.from_module(tied_lm(5))[1], state, reference.tokens(9))


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    root = tmp_path_factory.mktemp("tied")
    return root, ranks(2, save_tied, root)[0]


def test_an_export_loads_strictly_and_gives_the_same_logits(saved, tmp_path):
    root, logits = saved
    assert run("export", root, tmp_path / "lm.safetensors") == 0
    model = tied_lm(6)
    model.load_state_dict(load_file(tmp_path / "lm.safetensors"), strict=True)
    torch.testing.assert_close(model(reference.tokens(9)), logits, rtol=0, atol=1e-6)
    assert model.count == 5


def test_the_dtype_applies_to_weights_and_not_to_buffers(saved, tmp_path):
    assert run("export", saved[0], tmp_path, "--dtype", "bf16") == 0
    weights = fz.aggregate(saved[0]).weights()
    expected = {name: w if name in ("table", "count") else w.bfloat16() for name, w in weights.items()}
    assert_same_bits(load_file(tmp_path / "model.safetensors"), expected)


def test_moments_are_never_read(saved, tmp_path):
    with mock.patch.object(
        files.CheckedFile, "read", autospec=True, side_effect=files.CheckedFile.read
    ) as spy:
        run("export", saved[0], tmp_path)
    assert spy.called and not [call for call in spy.call_args_list if " of " in call.args[1]]


def test_inspect_shows_counters_leaves_and_ranges(saved, capsys):
    assert run("inspect", saved[0], "--verify") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"ranks 2", "optimizer adam", 'extra {"epoch": 1}', "tags step2"} <= set(lines)
    assert "embed.weight = head.weight trained [17, 8] float32 mu nu 0[0:72] 1[72:136]" in lines


def test_verify_finds_what_a_plain_inspect_does_not_read(tmp_path, capsys):
    shard = fz.save(tmp_path, trained(chain())) / "rank-00000.safetensors"
    flip(shard, -1)
    assert run("inspect", tmp_path) == 0
    assert run("inspect", tmp_path, "--verify") == 1
    assert f"{shard} is damaged" in capsys.readouterr().err


def test_a_failed_export_leaves_the_old_file(tmp_path, capsys):
    fz.save(tmp_path / "run", fz.init(chain(), {"w": torch.tensor([1.0, 1e6])}))
    assert run("export", tmp_path / "run", tmp_path / "out") == 0
    assert run("export", tmp_path / "run", tmp_path / "out", "--dtype", "fp16") == 1
    assert "'w' holds 1e+06, which overflows torch.float16" in capsys.readouterr().err
    assert [load_file(path)["w"].tolist() for path in (tmp_path / "out").iterdir()] == [[1.0, 1e6]]


def test_an_adapter_exports_without_its_base_and_says_so(tmp_path, capsys):
    fz.save(tmp_path, fz.init(chain(), {"base": fz.Frozen(torch.ones(9)), "a": torch.ones(2)}), frozen=False)
    assert run("export", tmp_path, tmp_path / "out") == 0
    assert "1 frozen leaves were not saved" in capsys.readouterr().out
    assert list(load_file(tmp_path / "out/model.safetensors")) == ["a"]


def test_ort_files_export(tmp_path):
    write_flat(tmp_path, 3, True, "lamb")
    assert run("inspect", tmp_path, "--verify") == run("export", tmp_path, tmp_path / "out") == 0
    assert_same_bits(load_file(tmp_path / "out/model.safetensors"), whole_state()["param"])


def test_a_directory_without_a_checkpoint_is_an_error(tmp_path, capsys):
    assert run("inspect", tmp_path) == run("export", tmp_path / "absent", tmp_path) == 1
    assert capsys.readouterr().err.count("there is no checkpoint in") == 2


def test_from_pretrained_accepts_an_export_with_tied_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=17, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    fz.save(tmp_path / "run", fresh(chain(3), model))
    assert run("export", tmp_path / "run", tmp_path / "out") == 0
    config.save_pretrained(tmp_path / "out")
    loaded, report = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and loaded.lm_head.weight is loaded.transformer.wte.weight
    assert torch.equal(loaded(reference.tokens(0)).logits, model(reference.tokens(0)).logits)


def save_forty_leaves(root):
    fz.save(root, fz.init(chain(3), {f"w{i}": torch.full(LEAF, float(i)) for i in range(40)}, device="cpu"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_export_needs_the_memory_of_a_few_leaves(ranks, tmp_path):
    ranks(4, save_forty_leaves, tmp_path)
    kib = int(subprocess.check_output([sys.executable, "-c", EXPORT, tmp_path, tmp_path / "out"]))
    assert 1024 * kib < 5 * LEAF_BYTES
    assert [
        w.unique().tolist() for w in map(load_file(tmp_path / "out/model.safetensors").get, ["w0", "w39"])
    ] == [[0], [39]]


def test_a_reader_that_has_left_ends_a_command_quietly(tmp_path):
    fz.save(tmp_path, trained(chain()))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fzero", "inspect", tmp_path]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
