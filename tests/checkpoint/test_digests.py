"""The digest of a state, and the check of replicas."""

from pathlib import Path

import pytest
import torch

import fzero as fz
from fzero.cli import main
from fzero.state.train_state import store_of
from tests.support import noise

SHAPES = {"big": (600, 500), "small": (6,), "empty": (0,)}  # the first has several checksums


def trained(spec=None, **sharding):
    tx = fz.chain(
        fz.mixed_precision(torch.bfloat16), fz.adam(0.1), fz.shard_optimizer(spec or fz.zero(0), **sharding)
    )
    weights = {name: noise(0, 0, *shape).float() for name, shape in SHAPES.items()}
    others = {"base": fz.Frozen(torch.ones(3)), "count": fz.Buffer(torch.tensor(3))}
    return fz.apply_gradients(tx, fz.init(tx, weights | others, device="cpu"), weights)[0]


def digests(folder):
    mesh, split = {"a": 2, "b": 2}, {"big": fz.Split("b", 1), "small": fz.Split("a", 0)}
    states = [trained(), trained(fz.zero(3)), trained(fz.zero(2, axis="a"), mesh=mesh)]
    states.append(trained(fz.zero(1, split=split), mesh=mesh))
    for state in states:
        fz.check_replicas(state)
    return {fz.digest(each) for state in states for each in (state, fz.save(folder, state))}


def test_the_digest_is_equal_across_layouts_and_in_inspect(ranks, tmp_path, capsys):
    expected = fz.digest(trained())
    assert ranks(4, digests, tmp_path) == [{expected}] * 4
    assert main(["inspect", str(tmp_path)]) == 0
    assert ["digest", expected] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_any_change_shows_in_the_digest():
    state = trained()
    nudged, moment = state.params["big"], state.opt_state["small"]["nu"]
    nudged[599, 499] = nudged[599, 499].nextafter(torch.tensor(9.0))
    changed = [
        state.replace(params={"big": nudged}),
        state.replace(params={"base": torch.zeros(3)}),
        state.replace(params={"count": torch.tensor(4)}),
        state.replace(opt_state={"small": {"nu": moment.flip(0)}}),
        state.replace(step=2),
    ]
    assert len({fz.digest(each) for each in (state, *changed)}) == 6
    assert fz.digest(state.replace(extra={"epoch": 1})) == fz.digest(state)


def test_a_checkpoint_of_the_first_release_has_a_digest_and_an_adapter_has_none(tmp_path):
    folders = {path.parent for path in (Path(__file__).parent / "data/v1").rglob("manifest.json")}
    whole = [x for x in folders if all(tensor.sample is None for tensor in fz.aggregate(x).tensors)]
    assert whole and all(len(fz.digest(folder)) == 16 for folder in whole)
    with pytest.raises(fz.FzeroError, match="without its frozen leaves"):
        fz.digest(fz.save(tmp_path, trained(), frozen=False))


def drifting():
    for spec, slot, message in [
        (fz.zero(0), "mu", "rank 2 has drifted from its replicas in mu of 'big'"),
        (fz.zero(1), None, "rank 2 has drifted from its replicas in the weights of 'big'"),
        (fz.zero(3, axis="b"), "param", r"the ranks \[0, 2\] differ, with no majority, in 'big'"),
    ]:
        state = trained(spec, mesh={"a": 2, "b": 2})
        store = store_of(state)
        unit, segment = store.plan.locations["big"]
        if fz.rank() == 2:
            values = (
                store.tensors["big", slot].share() if slot else store.weights(unit).tensor[segment.start :]
            )
            values[5] += 1
        with pytest.raises(fz.FzeroError, match=message):
            fz.check_replicas(state)


def test_a_drifted_replica_is_named_on_all_ranks(ranks):
    ranks(4, drifting)
