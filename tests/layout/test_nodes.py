"""Dataclasses and registered nodes as params, batches, results and gradients."""

import enum
import warnings
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import optree
import pytest
import torch
from torch import nn
from torch.utils import _pytree

import fzero as fz
from fzero.layout.nodes import flatten, leaves_of, map_tree
from tests import reference as ref
from tests.support import TIGHT, chain, noise

STATIC = {"static": True}
T = torch.ones(2)


class Mode(enum.Enum):
    PLAIN = 1


@dataclass(frozen=True, slots=True)
class Layer:
    w: Any
    activation: Any = torch.tanh
    gain: float = field(default=0.5, metadata=STATIC)

    def __post_init__(self):
        object.__setattr__(self, "gain", self.gain * 3)


@dataclass
class Stats:
    assigned: Any
    written: Any


class Pair(NamedTuple):
    tied: Any
    mode: Mode


class TorchBox:
    def __init__(self, value, label="box"):
        self.value, self.label = value, label
        assert type(value) is not int  # as it would be, if fzero built nodes around placeholders


class OptreeBox:
    def __init__(self, value):
        self.value = value


_pytree.register_pytree_node(
    TorchBox,
    lambda box: ([box.value], box.label),
    lambda values, label: TorchBox(*values, label),
    flatten_with_keys_fn=lambda box: ([(_pytree.GetAttrKey("value"), box.value)], box.label),
)
optree.register_pytree_node(
    OptreeBox, lambda box: ([box.value], None), lambda _, values: OptreeBox(*values), namespace="other"
)


@dataclass
class Model:
    layer: Layer
    pair: Pair
    bias: TorchBox
    base: Any
    module: nn.Module


def make_model(frozen=fz.Frozen, buffer=fz.Buffer):
    w, stats = noise(0, 0, 3, 3), Stats(torch.tensor(0), torch.tensor(0))
    base = {"table": noise(1, 0, 3, 3), "scale": 0.25, "stats": buffer(stats)}
    base["calls"] = OptreeBox(buffer(torch.tensor(0)))
    return Model(Layer(w), Pair(w, Mode.PLAIN), TorchBox(noise(2, 0, 3)), frozen(base), nn.GELU())


def loss_fn(p, batch):
    x, stats = batch.value.value, p.base["stats"]
    stats.assigned = stats.assigned + len(x)
    stats.written.add_(1)
    p.base["calls"].value = p.base["calls"].value + 2
    hidden = p.layer.activation(x @ p.layer.w) * p.layer.gain + p.bias.value
    return (p.module(hidden @ p.pair.tied.T) @ p.base["table"] * p.base["scale"]).square().mean()


def boxed(rows):
    return TorchBox(OptreeBox(rows))


def check_training(stage, directory):
    plain = make_model(lambda x: x, lambda x: x)
    trained = [plain.layer.w.requires_grad_(), plain.bias.value.requires_grad_()]
    optimizer = torch.optim.Adam(trained, 0.05)
    tx = chain(stage, fz.accumulate(2), fz.adam(0.05), **TIGHT)
    state, step = fz.init(tx, make_model(), device="cpu"), fz.make_step(tx, loss_fn)
    assert list(state.opt_state) == ["layer.w", "bias.value"]
    for number in range(3):
        rows = noise(number, 9, 8, 3)
        optimizer.zero_grad()
        (loss := loss_fn(plain, boxed(rows))).backward()
        optimizer.step()
        torch.testing.assert_close(fz.mean_loss(loss_fn, state, [boxed(ref.mine(rows))])[0], loss.detach())
        if number == 0:
            state, _ = step(state, boxed(ref.mine(rows)))
            fz.save(directory, state)
            state = fz.load(directory, fz.init(tx, make_model(), device="cpu"))
            continue
        _, grads = fz.value_and_grad(tx, loss_fn)(state, boxed(ref.mine(rows)))
        tree = state.as_tree(grads if number == 1 else fz.unshard(state, grads))
        assert tree.base["table"] is None and tree.pair.tied is tree.layer.w
        state, _ = fz.apply_gradients(tx, state, tree)
    for whole in (fz.full_params(state), fz.evaluate(lambda p: p, state)):
        torch.testing.assert_close([whole.pair.tied, whole.bias.value], [x.detach() for x in trained])
        assert (whole.layer.gain, whole.pair.mode, whole.bias.label) == (1.5, Mode.PLAIN, "box")
        assert leaves_of([whole.base["stats"], whole.base["calls"]]) == [12, 6, 12]
    for params in (fz.full_params(state), state.as_tree()):
        fresh = fz.init(tx, make_model(), device="cpu").replace(params=params)
        ref.assert_same_bits(fresh.params, state.params)
    first = fz.init(tx, make_model(), device="cpu")
    ref.assert_same_bits(state.replace(params=make_model()).params, first.params)


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_tree_of_every_kind_of_node_trains_resumes_and_comes_back(ranks, stage, tmp_path):
    ranks(2, check_training, stage, tmp_path)


def test_the_planner_takes_such_a_tree():
    tx = chain(3, fz.adam(0.1))
    for options in ({}, {"loss_fn": loss_fn, "batch": boxed(noise(0, 0, 2, 3))}):
        assert fz.plan(tx, make_model(), world_size=2, **options).state_bytes > 0


def test_the_quick_walks_agree_with_flatten_and_plain_optree_is_left_alone():
    tree = {"z": (Layer(T), None, [1, Pair(T, 2)]), "a": boxed(T)}
    assert leaves_of(tree) == flatten(tree)[1] == [T, torch.tanh, 1, T, 2, T]
    assert flatten(map_tree(lambda x: x, tree)) == flatten(tree)
    assert optree.tree_is_leaf(tree["a"]) and optree.tree_is_leaf(Layer(T))


def test_a_frozen_module_keeps_its_ties_and_gives_plain_keys():
    base = fz.from_module(ref.LM(tied=True))[0]
    state = fz.init(fz.sgd(0.1), {"w": T, "base": fz.Frozen(base)})
    assert {type(key) for key in fz.full_params(state)["base"]} == {str}
    zeros = torch.zeros(17, 8)
    assert not state.replace(params={"base": {"head.weight": zeros}}).params["base.embed.weight"].any()


@dataclass
class Derived:
    w: Any

    def __post_init__(self):
        self.twice = 2 * self.w


def closure(tensor):
    return lambda x: x * tensor


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones(2), "'x' is a ndarray.*torch.as_tensor"),
        (fz.Frozen([np.ones(2)]), "'x.0' is a ndarray"),
        (Layer(T, nn.Sequential(nn.Sequential(nn.PReLU()))), "'x.activation' is a Sequential.*from_module"),
        (nn.BatchNorm1d(2, affine=False), "from_module"),
        (SimpleNamespace(inner={"w": [T]}), "'x' is a SimpleNamespace that hides"),
        (partial(torch.mul, T), "'x' is a partial that hides"),
        (closure(T), "'x' is a function that hides"),
        (Layer(T, gain=T), "Layer.gain holds tensors"),
        (Derived(T), "Derived.twice holds tensors"),
        (TorchBox(T, label=T), "TorchBox keeps tensors"),
        (fz.Buffer(0), "buffer 'x' is a int"),
    ],
)
def test_hidden_tensors_are_refused_by_name(value, message):
    with pytest.raises(fz.FzeroError, match=message):
        fz.init(fz.sgd(0.1), {"w": T, "x": value})


def test_python_floats_are_named_in_one_warning_unless_marked():
    params = {"w": T, "a": 0.1, "b": [np.float32(2)], "n": 3, "kept": fz.Frozen(0.1), "layer": Layer(T)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state = fz.init(fz.sgd(1.0), params)
        state, _ = fz.make_step(fz.sgd(1.0), lambda p, _: p["w"].sum() * (p["a"] + p["kept"]))(state, 0)
    (warning,) = caught
    assert "['a', 'b.0']" in str(warning.message) and warning.filename == __file__
    torch.testing.assert_close(state.params["w"], 0.8 * T)


def test_values_that_do_not_fit_the_tree_are_refused():
    tx = fz.sgd(0.1)
    state = fz.init(tx, {"a": [T], "b": T, "n": 3})
    for use in (lambda x: state.replace(params=x), lambda x: fz.apply_gradients(tx, state, x, donate=False)):
        use({"a": [2 * T], "b": 2 * T, "n": 3})
        use({"a": [None], "b": 2 * T})
        with pytest.raises(fz.FzeroError, match=r"different values at 'a\.0' and 'b'"):
            use({"a": [T], "b": 2 * T})
        with pytest.raises(fz.FzeroError, match=r"'a\.1'"):
            use({"a": [T, T]})
    with pytest.raises(fz.FzeroError, match=r"params\['n'\] is the constant 3"):
        state.replace(params={"n": 4})
    with pytest.raises(fz.FzeroError, match="no leaf 'a'"):
        state.as_tree({"a": T})


@dataclass
class Rows:
    x: Any
    sizes: list = field(metadata=STATIC)


def test_a_static_field_of_a_batch_goes_whole_to_each_microbatch():
    tx, seen = fz.chain(fz.accumulate(2), fz.sgd(0.1)), []

    def record(params, batch):
        seen.append((len(batch.x), batch.sizes))
        return params.sum()

    fz.make_step(tx, record)(fz.init(tx, T), Rows(torch.ones(4), [1, 2, 3, 4]))
    assert seen == [(2, [1, 2, 3, 4])] * 2
