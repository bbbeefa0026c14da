"""Config files from public repositories, where a folder of them lies beside the project."""

import functools
from pathlib import Path

import hjson
import pytest
import torch

import fzero as fz
from tests import reference as ref
from tests.interop.test_deepspeed import AUTO

FILES = sorted((Path(__file__).parents[3] / "shared" / "ds_configs").glob("*.json"))
REFUSED = {
    "small_tune": "stage is the list .* autotuning",
    "ds_config_gpt_TEMPLATE": "train_batch_size is the unfilled placeholder",
    "deepspeed_onebitadam_bsz96_config": "OneBitAdam is refused: 1-bit",
    "deepspeed_bsz24_fp16_eigenvalue_quantize_config": "quantize_training is refused: quantised",
    "zero3pp": "zero_quantized_weights is refused: quantised",
}
ONE_RANK = ("Examples__ds_offload_nvme_aio", "Megatron-DeepSpeed__ds_config")  # Their batch sizes say so.


def redirect(block, folder):
    return block | {key: str(folder) for key in ("nvme_path", "output_path") if key in block}


def train(path, folder):
    settings = hjson.loads(path.read_text(), object_hook=functools.partial(redirect, folder=folder))
    config = fz.from_deepspeed(settings, auto=AUTO, optimizer=fz.adamw(1e-2))
    model, tokens = ref.LM(), ref.tokens(0)
    params, apply = fz.from_module(model)
    state = fz.init(config.tx, params, device="cpu")
    own = tokens if fz.data_shard(config.tx)[1] == 1 else ref.mine(tokens)  # a tensor axis shares its batch
    batch = fz.Microbatches(list(own.chunk(min(2, config.accumulation_steps))))
    norms = []
    with config.monitor as monitor:
        step = monitor.watch(
            fz.make_step(config.tx, lambda p, x: ref.next_token_loss(lambda t: apply(p, t), x))
        )
        for _ in range(30):  # A loss scale may have to come down first.
            state, metrics = step(state, batch)
            norms += [] if metrics.skipped else [metrics.grad_norm.item()]
            if len(norms) == 5:
                break
    _, [(before, norm)] = ref.train_reference(
        model, lambda m: torch.optim.SGD(m.parameters()), ref.next_token_loss, [tokens]
    )
    model.load_state_dict(fz.full_params(state))
    assert len(norms) == 5 and norms[0] == pytest.approx(norm, rel=0.02)
    assert ref.next_token_loss(model, tokens).item() < before


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_it_trains_or_is_refused_for_its_true_cause(ranks, tmp_path, path):
    if cause := REFUSED.get(path.stem.rpartition("__")[2]):
        with pytest.raises(fz.FzeroError, match=cause):
            fz.from_deepspeed(path)
    elif path.stem.endswith(ONE_RANK):
        train(path, tmp_path)
    else:
        ranks(2, train, path, tmp_path)
