"""What a step reports besides the loss: merged `aux`, and each leaf's gradient norm."""

import copy
import math
import pickle
import weakref
from dataclasses import astuple, make_dataclass, replace

import optree
import pytest
import torch

import fzero as fz
from fzero.comm.collectives import traffic
from fzero.state.train_state import store_of
from tests import reference as ref
from tests.support import TIGHT, chain, noise, without_collector

BIG = 2**60 + 1  # no float holds it
LENGTHS = [[3, 1], [], [0, 2, 4]]  # of each rank's microbatches
Extremes = make_dataclass("Extremes", ["floats", "ints", "flag"])
Extremes.__module__ = __name__


def microbatches(rank):
    return [noise(index, rank, length, 2) for index, length in enumerate(LENGTHS[rank])]


def reporting_loss(params, x):
    extremes = Extremes(x.sum(0) + 9, torch.tensor(-BIG - len(x)), len(x) == 4)
    aux = {
        "mean": x.mean(),
        "sums": fz.Aux({"x": x.sum(0), "big": BIG + len(x), "parts": True, "mean": fz.Aux(len(x))}, "sum"),
        "max": fz.Aux(extremes, "max"),
        "min": fz.Aux(extremes, "min"),
        "nan": fz.Aux(math.nan if len(x) == 2 else 1.0, "max"),
        "rows": fz.Aux([x[:, 0] > 0, x.T.contiguous().T, len(x), x[:0].half(), params["w"][:1]], "concat"),
    }
    aux = dict(reversed(aux.items())) if len(x) % 2 else aux
    return fz.Loss((x @ params["w"]).sum(), len(x), aux)


def check_merges(stage):
    parts = [x for rank in range(fz.world_size()) for x in microbatches(rank)]
    rows, lengths = torch.cat(parts), torch.tensor([len(x) for x in parts])
    columns, w = torch.stack([x.sum(0) + 9 for x in parts]), torch.ones(2, dtype=torch.float64)
    expected = {
        "mean": rows.mean(),
        "sums": {
            "x": rows.sum(0),
            "big": (BIG + lengths).sum(),
            "parts": torch.tensor(len(parts)),
            "mean": lengths.double().square().sum() / len(rows),
        },
        "max": (columns.amax(0), -BIG - lengths.min(), (lengths == 4).any()),
        "min": (columns.amin(0), -BIG - lengths.max(), (lengths == 4).all()),
        "nan": torch.tensor(math.nan if 2 in lengths else 1.0, dtype=torch.float64),
        "rows": [rows[:, 0] > 0, rows, lengths, rows[:0].half(), w[:1].repeat(len(parts))],
    }
    tx = chain(stage, fz.accumulate(3), fz.sgd(0.1), **TIGHT)
    state, mine = fz.init(tx, {"w": w}, device="cpu"), microbatches(fz.rank())
    _, evaluated = fz.mean_loss(reporting_loss, state, mine)
    _, metrics = fz.make_step(tx, reporting_loss)(state, fz.Microbatches(mine))
    for aux in (evaluated, metrics.aux):
        aux = aux | {name: astuple(aux[name]) for name in ("max", "min")}
        torch.testing.assert_close(aux, expected, equal_nan=True)
        assert int(aux["sums"]["big"]) == len(parts) * BIG + len(rows)


@pytest.mark.parametrize(("world", "stage"), [(1, 0), (3, 0), (3, 3)])
def test_aux_is_merged_over_ragged_microbatches_and_idle_ranks(ranks, world, stage):
    ranks(world, check_merges, stage)


def check_traffic():
    def cost(aux):
        state, step = fz.init(tx, torch.ones(2)), fz.make_step(tx, lambda w, _: fz.Loss(w.sum(), 1, aux))
        state, _ = step(state, 0)
        before = replace(traffic)
        step(state, 0)
        return torch.tensor([traffic.collectives - before.collectives, traffic.votes - before.votes])

    tx = fz.sgd(0.1)
    none = cost(None)
    assert (cost([1.0, fz.Aux(2, "mean")]) - none).tolist() == [0, 0]
    assert (cost([fz.Aux([1.0, 2.0], "max"), fz.Aux(1.0, "min"), fz.Aux(1, "sum")]) - none).tolist() == [2, 0]
    assert (cost(fz.Aux([1.0, 2], "concat")) - none).tolist() == [1, 1]
    assert (cost(fz.Aux(torch.zeros(0), "concat")) - none).tolist() == [0, 1]
    with pytest.raises(fz.FzeroError, match=r"one structure.*'m(in|ax)'.*at 'x'"):
        cost({"x": fz.Aux(1.0, "max" if fz.rank() else "min")})


def test_only_what_is_not_a_mean_communicates_more_and_ranks_must_agree(ranks):
    ranks(3, check_traffic)


def test_an_unknown_merge_is_refused():
    with pytest.raises(fz.FzeroError, match=r"one of.*not 'cat'"):
        fz.Aux(1, "cat")


def check_norms(stage):
    model, batch = ref.mlp(), ref.rows(0)
    scaled = fz.mixed_precision(torch.float32, loss_scale=64.0)
    tx = chain(stage, scaled, fz.accumulate(2), fz.clip(0.01), fz.adam(0.1), **TIGHT)
    params, apply = fz.from_module(model)
    step = fz.make_step(tx, lambda p, rows: ref.mse(lambda x: apply(p, x), rows))
    with without_collector():
        state, metrics = step(fz.init(tx, params, device="cpu"), ref.mine(batch))
        state, _ = step(state, ref.mine(batch))
        store = weakref.ref(store_of(state))
        del state
        assert store() is None
    ref.mse(model, batch).backward()
    expected = {name: weight.grad.norm() for name, weight in model.named_parameters()}
    for each in (pickle.loads(pickle.dumps(metrics)), copy.deepcopy(metrics), metrics._replace(), metrics):
        torch.testing.assert_close(each.grad_norms, expected)
    assert len(metrics) == len(metrics._asdict()) == 6
    mapped = optree.tree_map(float, metrics)
    assert type(mapped) is fz.Metrics and not hasattr(mapped, "grad_norms")


@pytest.mark.parametrize("stage", [0, 3])
def test_grad_norms_are_each_leafs_and_outlive_the_state(ranks, stage):
    ranks(3, check_norms, stage)
