"""Five architectures against one process, under each kind of parallelism, each pair, and all three."""

from itertools import combinations

import pytest

from tests.hf.parallel.support import DENSE, KINDS, MODELS, check

# On four ranks a single kind has them all, or shares them with ZeRO.
MESHES = [
    *({kind: 4} for kind in KINDS),
    *({"data": 2, kind: 2} for kind in KINDS),
    *(dict.fromkeys(pair, 2) for pair in combinations(KINDS, 2)),
    dict.fromkeys(KINDS, 2),
]
QUICK = [
    ("llama", {"data": 2, "tensor": 2}),
    ("qwen3", {"tensor": 2, "sequence": 2}),
    ("deepseek_v3", {"tensor": 2, "experts": 2}),
    ("qwen3_moe", {"experts": 2, "sequence": 2}),
]


def cases():
    for mesh in MESHES:
        for name in MODELS:
            if not (name in DENSE and "experts" in mesh):
                label = "-".join([name, *(f"{axis}{size}" for axis, size in mesh.items())])
                yield pytest.param(
                    name, mesh, id=label, marks=() if (name, mesh) in QUICK else pytest.mark.slow
                )


def check_mesh(name, mesh):
    check(name, mesh)


@pytest.mark.parametrize(("name", "mesh"), list(cases()))
def test_training_matches_one_process(ranks, name, mesh):
    ranks(8 if len(mesh) == 3 else 4, check_mesh, name, mesh, timeout=280)
