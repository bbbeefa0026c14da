"""A state starts from the meta device or from files, without the whole model on any rank."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fzero as fz
from tests import reference as ref
from tests.support import chain, peak_allocated

LAYERS, WIDTH = 32, 192
LEAF = 4 * WIDTH * WIDTH


def deep():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def from_meta(build, stage=3, **options):
    with torch.device("meta"):
        params, _ = fz.from_module(build())
    return fz.init(fz.shard_optimizer(fz.zero(stage)), params, device="cpu", **options)


def whole(build, stage=3, **options):
    return fz.full_params(from_meta(build, stage, **options))


def start(mapped, **options):
    with torch.device("meta"):
        params, _ = fz.from_module(deep())
    tx = fz.shard_optimizer(fz.zero(3), bucket_size=1)
    peak, state = peak_allocated(lambda: fz.init(tx, params, device="cpu", **options), ignore=mapped)
    return peak / LEAF, fz.full_params(state)


def fill(path, tensor):
    tensor.normal_()


def write_indexed(folder, tensors):
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("source", ["module", "initializer", "file", "index", "directory"])
def test_start_up_peaks_at_a_shard_and_a_leaf_and_ignores_the_world_size(ranks, source, tmp_path):
    stored = deep().state_dict()
    save_file(stored, tmp_path / "one.safetensors")
    write_indexed(tmp_path, stored)
    options = {
        "module": {},
        "initializer": {"initializer": fill},
        "file": {"weights": tmp_path / "one.safetensors"},
        "index": {"weights": tmp_path / "model.safetensors.index.json"},
        "directory": {"weights": tmp_path},
    }[source]
    expected = dict(stored) if "weights" in options else whole(deep, 0, **options)
    mapped = {file.stat().st_size for file in tmp_path.iterdir()}  # a file's mapping is not resident
    for peak, values in ranks(4, start, mapped, **options):
        assert LAYERS / 4 <= peak <= LAYERS / 4 + 1.05
        ref.assert_same_bits(values, expected)


def test_meta_leaves_are_initialised_as_the_module_would():
    def build():
        return nn.ModuleDict({"lm": ref.LM(width=64), "layer": nn.TransformerEncoderLayer(64, 2, 64)})

    made, real = whole(build), build().state_dict()
    for name, value in made.items():
        assert value.mean() == pytest.approx(real[name].mean().item(), abs=0.15), name
        assert value.std() == pytest.approx(real[name].std().item(), rel=0.25), name
    assert not torch.equal(made["lm.blocks.0.up.weight"], made["lm.blocks.1.up.weight"])
    assert not torch.equal(made["lm.head.weight"], whole(build, seed=1)["lm.head.weight"])


def check_unfilled():
    def build():
        return nn.ParameterDict({"gain": nn.Parameter(torch.ones(3))})

    with pytest.raises(fz.FzeroError, match="'gain' is on the meta device, and nothing has filled it"):
        from_meta(build)
    with pytest.raises(ZeroDivisionError, match="in making 'gain'"):
        from_meta(build, initializer=lambda path, tensor: 1 / 0)
    with pytest.raises(fz.FzeroError, match="'w' is on the meta device and has no values"):
        fz.init(chain(3), {"w": torch.empty(3, device="meta")}, device="cpu")
    assert whole(build, initializer=lambda path, tensor: torch.full((3,), 2.0))["gain"].eq(2).all()


def test_a_leaf_that_nothing_fills_is_named(ranks):
    ranks(2, check_unfilled)


def load(tmp_path, stored, shapes, **options):
    save_file(stored, tmp_path / "model.safetensors")
    params = {name: torch.zeros(shape) for name, shape in shapes.items()}
    return fz.init(fz.sgd(0.1), params, device="cpu", weights=tmp_path, **options).params


def test_files_may_differ_from_the_model_by_one_prefix(tmp_path):
    stored = {"a.w": torch.ones(2).half(), "b.w": torch.tensor(2.0)}
    loaded = load(tmp_path, stored, {"body.a.w": 2, "body.b.w": (), "head.a.w": 2}, strict=False)
    assert [value.sum() for value in loaded.values()] == [2, 2, 0]
    assert load(tmp_path, {"body.a.w": torch.ones(2), "head.w": torch.ones(1)}, {"a.w": 2})["a.w"].all()
    with pytest.raises(fz.FzeroError, match="twice, under 'actor' and 'critic'"):
        load(tmp_path, {"actor.a.w": torch.ones(2), "critic.a.w": torch.ones(2)}, {"a.w": 2})


def test_files_that_do_not_fit_are_named(tmp_path):
    with pytest.raises(fz.FzeroError, match="holds no safetensors file"):
        from_meta(deep, weights=tmp_path)
    with pytest.raises(fz.FzeroError, match=r"lacks 1 of the leaves, such as \['v'\]"):
        load(tmp_path, {"w": torch.ones(2)}, {"w": 2, "v": 2})
    with pytest.raises(fz.FzeroError, match=r"'w' has shape \(3,\), but 'w' in .* has \(2,\)"):
        load(tmp_path, {"w": torch.ones(2)}, {"w": 3})
    write_indexed(tmp_path, deep().state_dict())
    with pytest.raises(fz.FzeroError, match="lacks 32"):  # a single file goes before an index
        from_meta(deep, weights=tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "part-1.safetensors").write_bytes(b"cut short")
    with pytest.raises(fz.FzeroError, match=r"cannot read the weights in .*part-1"):
        from_meta(deep, weights=tmp_path)
