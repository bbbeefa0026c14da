import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import fzero as fz
from fzero.layout.mesh import Mesh
from tests import reference as ref


def _train(axis, as_sizes):
    sizes = {"node": 2, "gpu": 2}
    mesh = sizes if as_sizes else init_device_mesh("cpu", (2, 2), mesh_dim_names=tuple(sizes))
    tx = fz.chain(fz.clip(0.5), fz.adam(1e-2), fz.shard_optimizer(fz.zero(3, axis=axis), mesh=mesh))
    batches = [ref.rows(step) for step in range(3)]
    state, history = ref.train(tx, ref.mlp(), ref.mse, map(ref.mine, batches))
    model, expected = ref.train_reference(
        ref.mlp(), lambda model: torch.optim.Adam(model.parameters(), 1e-2), ref.mse, batches, max_norm=0.5
    )
    ref.assert_same_history(history, expected)
    ref.assert_same_weights(state, model)
    return state.params["0.weight"].tolist()


@pytest.mark.parametrize(("axis", "twins"), [("gpu", [0, 1, 0, 1]), ("node", [0, 0, 2, 2])])
def test_sizes_place_shards_as_a_device_mesh_does_and_train_as_one_process(ranks, axis, twins):
    shares = ranks(4, _train, axis, True)
    assert [shares.index(share) for share in shares] == twins
    assert shares == ranks(4, _train, axis, False)


def test_the_last_axis_holds_neighbouring_ranks():
    mesh = Mesh.of({"node": 2, "gpu": 3})
    assert mesh.rows("gpu").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert mesh.rows("node").tolist() == [[0, 3], [1, 4], [2, 5]]


def test_sizes_must_multiply_to_the_world_size():
    sizes, params = {"node": 2, "gpu": 8}, {"w": torch.ones(4)}
    tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(3, axis="gpu"), mesh=sizes))
    with pytest.raises(fz.FzeroError, match="must hold all 1 of the job"):
        fz.init(tx, params)
    with pytest.raises(fz.FzeroError, match="must hold all 32 of the job; give sizes"):
        fz.plan(tx, params, world_size=32)
    with pytest.raises(fz.FzeroError, match=r"\{'node': 2, 'gpu': 8\} holds 16 ranks.* multiply to 32"):
        Mesh.of(sizes).check(32)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({}, "axis names to sizes"),
        ({0: 2}, "axis names to sizes"),
        ({"node": -1, "gpu": 8}, "size of 'node' must be a whole number of at least 1, not -1"),
        ({"node": 0.5, "gpu": 8}, "size of 'node'"),
        ({"gpu": "8"}, "size of 'gpu'"),
    ],
)
def test_bad_sizes_are_named(mesh, message):
    with pytest.raises(fz.FzeroError, match=message):
        fz.shard_optimizer(mesh=mesh)
