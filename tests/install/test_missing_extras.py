"""fzero is not in a package index, so an error names the third-party package."""

import sys

import pytest
import torch

import fzero as fz
from fzero.cli import main


@pytest.fixture(autouse=True)
def _no_extras(monkeypatch):
    for name in ("h5py", "tensorboard", "torch.utils.tensorboard", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)


def test_an_hdf5_checkpoint_gives_the_command_for_h5py(tmp_path):
    (tmp_path / "rank0.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(fz.FzeroError, match="pip install h5py"):
        fz.aggregate(tmp_path)


def test_a_tensorboard_monitor_gives_the_command_for_tensorboard(tmp_path):
    tx = fz.sgd(0.1)
    state, step = fz.init(tx, {"w": torch.ones(())}), fz.make_step(tx, lambda params, x: params["w"] * x)
    with pytest.raises(fz.FzeroError, match="pip install tensorboard"):
        fz.extras.Monitor(tensorboard=tmp_path).watch(step)(state, 1.0)


def test_a_plan_from_a_model_config_gives_the_command_for_transformers(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert main(["plan", str(tmp_path), "--world-size", "2"]) == 1
    assert "pip install transformers" in capsys.readouterr().err
