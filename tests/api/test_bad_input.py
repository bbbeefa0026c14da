"""Bad input names its cause and the fix, and leaves the state usable."""

import math
from collections import UserDict

import pytest
import torch

import fzero as fz
from tests import reference as ref

W = {"w": torch.ones(2)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fz.chain(fz.accumulate(2), fz.chain(fz.accumulate(2))), "accumulate twice"),
        (lambda: fz.chain(*[fz.mixed_precision(torch.float16)] * 2), "mixed_precision twice"),
        (lambda: fz.chain(fz.shard_optimizer(), fz.shard_optimizer(fz.zero(2))), "shard_optimizer twice"),
        (lambda: fz.chain(fz.adam), "call it first"),
        (lambda: fz.chain(fz.zero(2)), "fz.shard_optimizer"),
        (lambda: fz.shard_optimizer(2), r"fz.zero\(2\)"),
        (lambda: fz.shard_optimizer(bucket_size=0), "bucket_size"),
        (lambda: fz.shard_optimizer(mesh=(2, 2)), "DeviceMesh"),
        (lambda: fz.zero(4), "stage must be"),
        (lambda: fz.zero(2, offload_params=fz.Host()), "stage 3"),
        (lambda: fz.zero(2, offload_optimizer="cpu"), r"fz.Host\(\)"),
        (lambda: fz.ShardSpec(params=fz.Sharded("a"), optimizer=fz.Sharded("b")), "one axis"),
        (lambda: fz.accumulate(1.5), "whole number"),
        (lambda: fz.clip(0), "max_norm"),
        (lambda: fz.adam(-1), "lr"),
        (lambda: fz.adam(math.nan), "lr"),
        (lambda: fz.adamw("1e-3"), "lr"),
        (lambda: fz.adamw(betas=(0.9, 1.0)), r"betas\[1\]"),
        (lambda: fz.adamw(betas=0.9), "pair"),
        (lambda: fz.lamb(eps=-1), "eps"),
        (lambda: fz.lamb(trust_bounds=(2, 1)), "trust_bounds"),
        (lambda: fz.sgd(0.1, nesterov=True), "nesterov"),
        (lambda: fz.sgd(0.1, weight_decay=-1), "weight_decay"),
        (lambda: fz.mixed_precision("bf16"), "torch.bfloat16"),
        (lambda: fz.mixed_precision(torch.float16, loss_scale=0), "loss_scale"),
        (lambda: fz.DynamicScale(window=0), "window"),
        (lambda: fz.DynamicScale(initial=0.5), "minimum"),
        (lambda: fz.partition({"*": fz.chain(fz.accumulate(2), fz.sgd())}), "move it out"),
        (lambda: fz.init(fz.chain(fz.sgd(), fz.adam()), W), "'w' has the optimizers"),
        (lambda: fz.init(fz.partition({"v": fz.sgd(), "*": fz.sgd()}), W), "'v' matches nothing"),
        (lambda: fz.init(fz.partition({"*": fz.sgd(), "w": fz.adam()}), W), "put it before"),
        (
            lambda: fz.init(fz.partition({"w": fz.sgd()}), W | {"b": torch.ones(1)}),
            r"no pattern matches \['b'\]",
        ),
        (lambda: fz.init(fz.mixed_precision(torch.float16, keep_fp32="norm"), W), "'norm' matches nothing"),
        (
            lambda: fz.init(fz.shard_optimizer(fz.zero(3, overrides={"v": fz.zero(1)})), W),
            "'v' matches nothing",
        ),
        (lambda: fz.init(fz.shard_optimizer(units="v"), W), "'v' matches nothing"),
        (
            lambda: fz.init(fz.chain(fz.sgd(), fz.shard_optimizer(fz.ShardSpec(grads=fz.Sharded()))), W),
            "sharded optimizer",
        ),
        (lambda: fz.init(fz.sgd(), ref.mlp()), "from_module"),
        (lambda: fz.init(fz.sgd(), {"ids": torch.arange(3)}), "'ids' .* fz.Frozen or fz.Buffer"),
        (lambda: fz.init(fz.sgd(), {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}), "the path 'a.b'"),
        (lambda: fz.init(fz.sgd(), {"w": fz.Frozen(torch.ones(1))}), "every leaf is frozen"),
        (lambda: fz.init(fz.sgd(), {}), "no tensors"),
        (lambda: fz.init(fz.sgd(), W, device="abacus"), "device"),
        (lambda: fz.init(fz.sgd(), W, seed=None), "seed"),
        (lambda: fz.make_step(fz.sgd(), None), "loss_fn"),
        (lambda: fz.make_step(fz.sgd(), len)(W, None), "expected the TrainState"),
        (lambda: fz.make_step(fz.clip(1), len)(fz.init(fz.clip(1), W), None), "no optimizer"),
        (lambda: fz.init(fz.sgd(), W).replace(params={"v": torch.ones(2)}), r"no params\['v'\]"),
        (
            lambda: fz.init(fz.sgd(), W).replace(params={"w": torch.ones(3)}),
            r"params\['w'\] has shape \(3,\)",
        ),
        (lambda: fz.apply_gradients(fz.sgd(), fz.init(fz.sgd(), W), {"v": torch.ones(2)}), r"\['v', 'w'\]"),
        (lambda: fz.Microbatches({"x": 1}), "list of batches"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(fz.FzeroError, match=message):
        make()


def total(params, batch):
    return (params["w"] * batch["x"]).sum()


def backward_inside(params, batch):
    total(params, batch).backward()


GOOD = {"x": torch.ones(4, 2)}
OUTSIDE = torch.ones(2, requires_grad=True)


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize(
    ("loss_fn", "batch", "message"),
    [
        (
            total,
            {"x": torch.ones(6, 2)},
            r'accumulate\(4\) cannot split batch\["x"\] of 6 rows; use a multiple of 4',
        ),
        (total, object(), "finds no tensor"),
        (total, fz.Microbatches([GOOD] * 5), "5 microbatches"),
        (lambda p, b: p["w"] * 2, GOOD, r"shape \(2,\), but must be one number"),
        (lambda p, b: (total(p, b), {}), GOOD, r"a tuple.*fz\.Loss"),
        (lambda p, b: None, GOOD, "NoneType"),
        (lambda p, b: fz.Loss(total(p, b), -1), GOOD, "count must be"),
        (lambda p, b: fz.Loss(total(p, b), torch.ones(2)), GOOD, "count is"),
        (lambda p, b: fz.Loss(total(p, b), 1, "text"), GOOD, "aux holds"),
        (lambda p, b: OUTSIDE.sum(), GOOD, r"apply\(params, x\) rather than model\(x\)"),
        (backward_inside, GOOD, "ran backward into 'w'"),
        (lambda p, b: p["w"].mul_(2).sum(), GOOD, "'w' must not be written"),
        (lambda p, b: p["w"].data.zero_().sum(), GOOD, "'w' must not be written"),
    ],
)
def test_a_bad_step_leaves_the_state_usable(stage, loss_fn, batch, message):
    tx = fz.chain(fz.accumulate(4), fz.sgd(0.5), fz.shard_optimizer(fz.zero(stage)))
    state = fz.init(tx, W, device="cpu")
    with pytest.raises(fz.FzeroError, match=message):
        fz.make_step(tx, loss_fn)(state, batch)
    state, _ = fz.make_step(tx, total)(state, UserDict(GOOD))
    assert state.params["w"].tolist() == [0.5, 0.5]


def test_a_state_of_another_chain_is_refused_but_an_equal_chain_is_not():
    state = fz.init(fz.chain(fz.clip(9.0), fz.sgd(0.5)), W, device="cpu")
    with pytest.raises(fz.FzeroError, match=r"another chain.*lr=0\.5.*lr=0\.1"):
        fz.make_step(fz.chain(fz.clip(9.0), fz.sgd(0.1)), total)(state, GOOD)
    assert fz.make_step(fz.chain(fz.clip(9.0), fz.sgd(0.5)), total)(state, GOOD)[0].step == 1


def test_a_schedule_that_raises_leaves_the_state_usable():
    broken = [True]
    tx = fz.sgd(0.5, momentum=lambda count: 1 / (not broken[0]) * 0.9)
    state = fz.init(tx, W, device="cpu")
    with pytest.raises(ZeroDivisionError):
        fz.make_step(tx, total)(state, GOOD)
    broken[0] = False
    assert fz.make_step(tx, total)(state, GOOD)[0].params["w"].tolist() == [-1, -1]


def test_a_loss_without_a_graph_warns():
    with pytest.warns(UserWarning, match="no trained leaf got a gradient"):
        fz.make_step(fz.sgd(), lambda p, b: total(p, b).detach())(fz.init(fz.sgd(), W, device="cpu"), GOOD)


@pytest.mark.parametrize("masters", [True, False])
def test_a_write_through_a_view_is_undone_or_ends_the_state(masters):
    tx = fz.chain(fz.mixed_precision(torch.bfloat16 if masters else torch.float32), fz.sgd(0.5))
    state = fz.init(tx, W, device="cpu")
    with pytest.raises(fz.FzeroError, match="'w' must not be written"):
        fz.evaluate(lambda p: p["w"][:1].zero_(), state)
    if masters:
        assert fz.evaluate(lambda p: p["w"].tolist(), state) == [1, 1]
    else:
        with pytest.raises(fz.FzeroError, match="the only copy of 'w'"):
            fz.full_params(state)
