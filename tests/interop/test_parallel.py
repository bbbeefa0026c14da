"""DeepSpeed's keys for tensor, sequence and expert parallelism."""

import pytest
import torch

import fzero as fz
from fzero.transforms.recipe import recipe_of
from fzero.transforms.sharding import Sharding

BASE = {
    "train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
    "zero_optimization": {"stage": 3},
}
TENSOR, SEQUENCE = {"tensor_parallel": {"autotp_size": 2}}, {"sequence_parallel_size": 2}
EXPERTS = {"expert_parallel": {"enabled": True, "autoep_size": 2}}


@pytest.mark.parametrize(
    ("keys", "mesh", "micro"),
    [
        (TENSOR, {"data": 4, "tensor": 2}, 1),
        ({"tensor_parallel": {"autotp_size": 0, "tp": {"tp_size": 4}}}, {"data": 2, "tensor": 4}, 2),
        (SEQUENCE | {"data_parallel_size": 4}, {"data": 4, "sequence": 2}, 1),
        (EXPERTS | {"train_batch_size": 16}, {"data": 4, "experts": 2}, 1),
        (TENSOR | SEQUENCE | EXPERTS, {"data": 1, "experts": 2, "sequence": 2, "tensor": 2}, 2),
    ],
)
def test_the_keys_make_a_mesh_and_the_batch_counts_its_data_ranks(keys, mesh, micro):
    config = fz.from_deepspeed(BASE | keys, world_size=8)
    made = recipe_of(config.tx).get(Sharding).mesh
    assert (made.names, made.shape) == (tuple(mesh), tuple(mesh.values()))
    assert config.axes == {axis: axis for axis in mesh if axis != "data"}
    assert (config.micro_batch_size, config.world_size) == (micro, 8)
    assert any("hf.parallelize" in note for note in config.notes)
    exec(config.code, printed := {})
    assert printed["tx"] == config.tx and printed["axes"] == config.axes


def test_sizes_of_one_and_blocks_that_are_off_make_no_mesh():
    keys = {"tensor_parallel": {"autotp_size": 1}, "expert_parallel": {"autoep_size": 2}}
    config = fz.from_deepspeed(BASE | keys | {"sequence_parallel_size": 1}, world_size=2)
    assert not config.axes and config.tx == fz.from_deepspeed(BASE, world_size=2).tx
    assert any(note.startswith("expert_parallel is off") for note in config.notes)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tensor_parallel": {"autotp_size": 3}}, "not a multiple of tensor_parallel.autotp_size 3"),
        ({"tensor_parallel": {"autotp_size": 2, "tp_size": 4}}, "autotp_size is 2 and .*tp_size is 4"),
        (TENSOR | {"train_batch_size": 6}, r"world size 2 \(4 ranks in groups of 2"),
    ],
)
def test_bad_keys(keys, message):
    with pytest.raises(fz.FzeroError, match=message):
        fz.from_deepspeed(BASE | keys, world_size=4)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"sequence_parallel_size": 3}, "3 does not divide the number of data ranks, 4"),
        (SEQUENCE | {"data_parallel_size": 4}, "leave 2 data ranks, but data_parallel_size is 4"),
        (SEQUENCE | {"train_micro_batch_size_per_gpu": 1}, "counts a batch for each of 4 ranks"),
    ],
)
def test_a_sequence_axis_that_does_not_fit_is_noted_and_every_rank_counts(keys, reason):
    config = fz.from_deepspeed(BASE | keys, world_size=4)
    assert config.tx == fz.from_deepspeed(BASE, world_size=4).tx and not config.axes
    assert config.micro_batch_size == 1
    assert any(
        note.startswith("sequence_parallel_size has no effect") and reason in note for note in config.notes
    )


def test_expert_keys_that_cannot_be_followed_are_noted():
    keys = {"expert_parallel": {"enabled": True, "autoep_size": 8, "top_k": 1}}
    config = fz.from_deepspeed(BASE | keys, world_size=4)
    assert config.tx == fz.from_deepspeed(BASE, world_size=4).tx and not config.axes
    assert all(
        any(f"{key} has no effect" in note for note in config.notes) for key in ("autoep_size", "top_k")
    )


def _train(cut):
    config, generator = fz.from_deepspeed(BASE | TENSOR), torch.Generator().manual_seed(0)
    up, down, data = (torch.randn(shape, generator=generator) for shape in [(3, 4), (4, 1), (8, 3)])
    if cut:
        config = config.with_split({"up": fz.Split("tensor", 1), "down": fz.Split("tensor", 0)})

    def loss_fn(p, x):
        y = (x @ p["up"]).tanh() @ p["down"]
        assert p["up"].shape == (3, 2 if cut else 4) and len(x) == 2
        return (fz.collectives.psum(y, config.axes["tensor"]) if cut else y).square().mean()

    [batch] = config.loader(data)
    state, _ = fz.make_step(config.tx, loss_fn)(fz.init(config.tx, {"up": up, "down": down}), batch)
    (data @ up.requires_grad_()).tanh().matmul(down).square().mean().backward()
    torch.testing.assert_close(fz.full_params(state)["up"], up.detach() - 0.1 * up.grad)


@pytest.mark.parametrize("cut", [False, True])
def test_the_chain_trains_as_one_process_whether_or_not_the_model_is_cut(ranks, cut):
    ranks(4, _train, cut)
