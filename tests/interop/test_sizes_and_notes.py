"""Sizes that a formula gave, and notes about `auto=`."""

import pytest
import torch

import fzero as fz
from fzero.interop.deepspeed_keys import DEEPSPEED
from fzero.interop.table import leaves

BASE = {"train_batch_size": 2, "gradient_clipping": 1, "optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}
ON, OFF, AUTO = ({"enabled": value} for value in (True, False, "auto"))


def sized(size):
    names = "reduce_bucket_size stage3_prefetch_bucket_size stage3_param_persistence_threshold sub_group_size"
    names += " stage3_max_live_parameters stage3_max_reuse_distance allgather_bucket_size"
    disk = {"device": "nvme", "nvme_path": "swap", "buffer_size": size, "max_in_cpu": size}
    zero = dict.fromkeys(names.split(), size) | {"stage": 3, "offload_param": disk}
    return fz.from_deepspeed(BASE | {"zero_optimization": zero})


@pytest.mark.parametrize("size", [0.9 * 768 * 768, "530841.6"])
def test_a_size_that_only_affects_speed_is_rounded_down(size):
    assert sized(size).tx == sized(530841).tx


def test_only_sizes_that_change_results_must_be_whole():
    picked = {path: key for path, key in leaves(DEEPSPEED) if key.picked and key.default is None}
    assert [path for path, key in picked.items() if key.kind.convert(8.5) != 8] == ["train_batch_size"]
    with pytest.raises(fz.FzeroError, match="reduce_bucket_size must be a number of at least 0"):
        sized(-0.5)


@pytest.mark.parametrize(
    ("blocks", "dtype", "cause"),
    [
        ({"bf16": ON, "fp16": OFF}, torch.bfloat16, "bf16.enabled is true"),
        ({"bfloat16": ON, "fp16": AUTO}, torch.bfloat16, "bfloat16.enabled is true"),
        ({"bf16": OFF, "fp16": ON}, torch.float16, "fp16.enabled is true"),
        ({"amp": ON}, torch.float16, "amp.enabled is true"),
        ({"torch_autocast": ON | {"dtype": "bf16"}}, torch.bfloat16, "torch_autocast.enabled is true"),
        ({"bf16": OFF, "fp16": OFF}, torch.float32, "the config enables neither fp16 nor bf16"),
    ],
)
def test_a_dtype_gets_a_note_only_if_the_run_has_another(blocks, dtype, cause):
    def notes(given):
        return [n for n in fz.from_deepspeed(BASE | blocks, auto={"dtype": given}).notes if "dtype" in n]

    assert notes(dtype) == []
    other = torch.float16 if dtype != torch.float16 else torch.bfloat16
    assert notes(other) == [f'auto["dtype"] is not used: {cause}, so the run is in {dtype}']


def test_a_note_quotes_no_key_that_the_config_lacks():
    assert fz.from_deepspeed(BASE, auto={"betas": (0.9, 0.999), "lr": 0.5}).notes == ()
    assert fz.from_deepspeed(BASE, auto={"betas": (0.9, 0.95)}).notes == (
        'auto["betas"] is not used: the config does not ask for it with "auto", so the run has (0.9, 0.999)',
    )
