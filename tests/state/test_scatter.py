"""One rank makes each leaf of a model on the meta device, and all get the values of a single process."""

from collections import Counter

import pytest
import torch

import fzero as fz
from fzero.storage.device import HOST, seeded
from tests import reference as ref

SHAPES = {"big": (41, 37), "mid": (300,), "small": (3, 5), "one": (), "none": (0, 4), "last": (129, 2)}
GRID = {"mesh": {"node": 2, "gpu": 2}}
LAYOUTS = {
    "replicated": lambda folder: fz.shard_optimizer(fz.zero(0)),
    "stage 1": lambda folder: fz.shard_optimizer(fz.zero(1)),
    "stage 3": lambda folder: fz.shard_optimizer(fz.zero(3), replicate_below=20),
    "disk": lambda folder: fz.shard_optimizer(fz.zero(3, offload_optimizer=fz.Disk(folder))),
    "inner axis": lambda folder: fz.shard_optimizer(fz.zero(3, axis="gpu"), replicate_below=0, **GRID),
    "outer axis": lambda folder: fz.shard_optimizer(fz.zero(2, axis="node"), bucket_size=1, **GRID),
}


def draw(path, tensor):
    return tensor.random_(100) if path == "count" else tensor.normal_()


def metas():
    trained = {path: torch.empty(shape, device="meta") for path, shape in SHAPES.items()}
    frozen, count = torch.empty(70, device="meta").half(), torch.empty(9, dtype=torch.int16, device="meta")
    return trained | {"frozen": frozen, "count": count}


def start(layout, folder):
    params, made = metas() | {"given": torch.full((33,), 1.0 + fz.rank())}, []
    params |= {"frozen": fz.Frozen(params["frozen"]), "count": fz.Buffer(params["count"])}

    def initializer(path, tensor):
        made.append(path)
        draw(path, tensor)

    tx = fz.chain(fz.adam(0.1), LAYOUTS[layout](folder))
    return made, fz.full_params(fz.init(tx, params, seed=5, device="cpu", initializer=initializer))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_leaf_is_made_once_and_reaches_every_rank(ranks, tmp_path, layout):
    expected = {"given": torch.ones(33)}
    for path, meta in metas().items():
        with seeded(HOST, (5, path)):
            expected[path] = draw(path, torch.empty_like(meta, device="cpu"))
    results = ranks(4, start, layout, tmp_path)
    assert Counter(path for made, _ in results for path in made) == Counter(metas().keys() - {"none"})
    for made, values in results:
        assert len(made) <= 2
        ref.assert_same_bits({path: values[path] for path in expected}, expected)
