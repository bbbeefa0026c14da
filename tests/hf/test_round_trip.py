"""Loading, training and saving, against `from_pretrained`, PyTorch and `save_pretrained` in one process."""

import pytest
import torch

from fzero import hf
from tests.hf import models
from tests.hf.models import assert_holds, assert_same_folders, model_class, saved, start, train_both
from tests.support import noise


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
