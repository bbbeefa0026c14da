"""Each path names one tensor, and tensors that share memory are found."""

import itertools

import pytest
import torch

import fzero as fz
from fzero.layout.overlaps import overlaps
from fzero.layout.tree import describe
from tests import reference as ref

T, U = torch.ones(2), torch.zeros(2)


@pytest.mark.parametrize(
    ("tree", "path"),
    [
        ({"a": {"b": U}, "x": T, "a.b": T}, "a.b"),
        ({"x": T, "a.b": T, "a": {"b": U}}, "a.b"),
        ({1: T, "1": U}, "1"),
        ({"x": T, "y": U, 1: T, "1": U}, "1"),
        ({"a": [T], "a.0": fz.Frozen(U)}, "a.0"),
        ({".": T}, "."),
        ({"": {"": T}}, "."),
    ],
)
def test_a_path_that_names_two_tensors_or_nothing_is_refused(tree, path):
    with pytest.raises(fz.FzeroError, match=f"the path '{path}'"):
        fz.init(fz.sgd(0.1), tree)


@pytest.mark.parametrize("first", [False, True])
def test_the_alias_of_a_modules_tie_cannot_name_another_leaf(first):
    params, other = fz.from_module(ref.LM(tied=True))[0], {"head.weight": T}
    with pytest.raises(fz.FzeroError, match=r"the path 'head.weight'.*'embed.weight'"):
        fz.init(fz.sgd(0.1), other | params if first else params | other)


def test_a_tie_that_is_spelt_out_again_has_its_alias_once():
    params = fz.from_module(ref.LM(tied=True))[0]
    tree, _ = describe(params | {"head.weight": params["embed.weight"]})
    assert tree.leaves[0].aliases == ("head.weight",)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_views_overlap_exactly_if_a_write_to_one_reaches_the_other(device):
    def views(x):
        blocks = [x, x[:2], x[2:], x[1:3], x[:, :3], x[:, 3:], x[:, ::2], x[:, 1::2], x.T[2], x[3, 5], x[:0]]
        return [*blocks, x.view(torch.int16)[:, 5:7], x.clone()]

    real, given = views(torch.zeros(4, 6)), views(torch.zeros(4, 6, device=device))
    for a, b in itertools.combinations(range(len(real)), 2):
        real[b].zero_()
        real[a].fill_(1.1)
        expected = {"a": ["b"], "b": ["a"]} if real[b].any() else {}
        assert overlaps({"a": given[a], "b": given[b]}) == expected, (a, b)


@pytest.mark.parametrize("path", [".a", "a.", "a..b"])
def test_a_path_with_an_empty_step_trains_at_stage_3(path):
    tx = fz.chain(fz.sgd(1.0), fz.shard_optimizer(fz.zero(3), replicate_below=0))
    state, _ = fz.make_step(tx, lambda p, _: p[path].sum())(fz.init(tx, {path: T}), 0)
    assert fz.full_params(state)[path].tolist() == [0, 0]
