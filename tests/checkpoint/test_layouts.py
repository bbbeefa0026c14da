"""Every layout loads into every other."""

import itertools

import pytest
import torch

import fzero as fz
from tests import reference
from tests.checkpoint.runs import advance, chain, fresh, trained, views
from tests.reference import assert_same_bits

WORLDS = (1, 2, 3)
# Stage None is one process at W=1, and data parallel above.
LAYOUTS = list(itertools.product([None, 1, 2, 3], [None, torch.bfloat16], ["adam", "lamb"]))


def flat(state):
    tensors = {(path, "param"): value for path, value in state.params.items()}
    tensors |= {
        (path, slot): value for path, slots in state.opt_state.items() for slot, value in slots.items()
    }
    return {key: value.flatten() for key, value in tensors.items()}


def join(shares, sizes):
    """Whole tensors from what each rank's state shows, without any checkpoint code."""
    whole = {}
    for key in shares[0]:
        parts = [share[key] for share in shares]
        replicated = all(len(part) == sizes[key[0]] for part in parts)
        assert not replicated or all(torch.equal(part, parts[0]) for part in parts)
        whole[key] = parts[0] if replicated else torch.cat(parts)
    return whole


def same(actual, expected):
    return actual.keys() == expected.keys() and all(torch.equal(actual[key], expected[key]) for key in actual)


def folder(root, world, layout):
    return root / "-".join(map(str, (world, *layout)))


def save_all(root):
    results = {}
    for index, layout in enumerate(LAYOUTS):
        state = trained(chain(*layout), reference.mlp(seed=100 * fz.world_size() + index))
        fz.save(folder(root, fz.world_size(), layout), state)
        results[layout] = flat(state), views(state), ranges(fz.aggregate(state))
    return results


def ranges(whole):
    return {
        (path, slot): (tensor.shape, [(piece.rank, piece.start, piece.stop) for piece in tensor.pieces])
        for path, slots in whole.partitions().items()
        for slot, tensor in slots.items()
    }


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    return root, {world: ranks(world, save_all, root) for world in WORLDS}


SIZES = {name: p.numel() for name, p in reference.mlp().named_parameters()}


def joined(results, layout):
    return join([result[layout][0] for result in results], SIZES)


@pytest.mark.parametrize("world", WORLDS)
def test_aggregation_equals_the_joined_shards_and_the_live_views(saved, world):
    root, results = saved
    for layout in LAYOUTS:
        whole = views(folder(root, world, layout))
        tensors = {(path, "param"): value for path, value in whole["weights"].items()}
        tensors |= {(path, slot): t for path, slots in whole["moments"].items() for slot, t in slots.items()}
        assert same({key: value.flatten() for key, value in tensors.items()}, joined(results[world], layout))
        assert whole["step"] == 2 and whole["weights"]["0.weight"].shape == (13, 7)

        partitions = ranges(fz.aggregate(folder(root, world, layout)))
        for _, live_views, live_partitions in (result[layout] for result in results[world]):
            assert_same_bits(live_views, whole)
            assert live_partitions == partitions
        for key, (_, pieces) in partitions.items():
            for rank, start, stop in pieces:
                assert torch.equal(tensors[key].flatten()[start:stop], results[world][rank][layout][0][key])


def load_all(root, pairs):
    likes, results = {}, []
    for target, world, source in pairs:
        like = likes[target] = likes.get(target) or fresh(chain(*target))
        state = fz.load(folder(root, world, source), like)
        weights = fz.evaluate(lambda params: {path: w.clone() for path, w in params.items()}, state)
        # As lists, which cross between processes much faster than tensors.
        results.append(
            (
                {key: value.tolist() for key, value in flat(state).items()},
                {path: (w.dtype, w.flatten().tolist()) for path, w in weights.items()},
                int(state.step),
            )
        )
    return results


PAIRS = [(to, world, of) for to in LAYOUTS for world in WORLDS for of in LAYOUTS if to[2] == of[2]]


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("world", WORLDS)
def test_every_layout_loads_into_every_other(ranks, saved, world, stride):
    root, results = saved
    pairs = PAIRS[world % stride :: stride]
    loaded = ranks(world, load_all, root, pairs, timeout=280)
    for (target, source_world, source), by_rank in zip(pairs, zip(*loaded, strict=True), strict=True):
        expected, case = joined(results[source_world], source), (source_world, source, target)
        shares = [{key: torch.tensor(values) for key, values in share.items()} for share, _, _ in by_rank]
        assert same(join(shares, SIZES), expected), case
        dtype = target[1] or torch.float32
        rounded = {path: (dtype, expected[path, "param"].to(dtype).tolist()) for path in SIZES}
        assert all(weights == rounded and step == 2 for _, weights, step in by_rank), case


def save_stage3(root):
    fz.save(root, trained(chain(3), steps=3))


def resume(root, stage):
    tx = chain(stage)
    return fz.full_params(advance(tx, fz.load(root, fresh(tx)), range(3, 6)))


def test_a_run_goes_on_at_another_world_size_as_if_unbroken(ranks, tmp_path):
    ranks(2, save_stage3, tmp_path)
    batches = [reference.rows(step) for step in range(6)]
    model, _ = reference.train_reference(
        reference.mlp(), lambda model: torch.optim.Adam(model.parameters(), 0.01), reference.mse, batches
    )
    for weights in [*ranks(3, resume, tmp_path, 1), resume(tmp_path, None)]:
        torch.testing.assert_close(weights, model.state_dict(), rtol=1e-6, atol=1e-6)
