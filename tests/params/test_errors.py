"""Mistakes and failures are raised on all ranks, and the state survives them."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from fzero.comm.collectives import traffic
from tests import reference as ref
from tests.support import TIGHT, chain, noise, sgd


def fail(*_):
    raise KeyError("no such token")


def check_failure(stage, where):
    model, tx = ref.LM().double(), chain(stage, fz.accumulate(2), fz.sgd(0.1, momentum=0.9), **TIGHT)
    params, apply = fz.from_module(model)

    def loss_fn(p, batch, failing):
        bound = apply.bind(p)
        if failing and where == "start":
            fail()
        if failing and where == "forward":
            bound.blocks[1].register_forward_pre_hook(fail)
        if failing and where == "backward":
            bound.blocks[0].register_forward_hook(lambda _, args, output: output.register_hook(fail) and None)
        return ref.next_token_loss(bound, batch)

    state, step = fz.init(tx, params, device="cpu"), fz.make_step(tx, loss_fn)
    for number in range(3):  # the first has no agreed order yet
        start = time.monotonic()
        with pytest.raises(KeyError, match=r"rank 1 raised KeyError.*no such token") as caught:
            step(state, ref.mine(ref.tokens(number)), fz.rank() == 1)
        assert caught.value.rank == 1 and time.monotonic() - start < 10
        with pytest.raises(KeyError):
            failing = fz.rank() == 1 or stage < 3  # only sharded weights make an evaluation collective
            fz.evaluate(lambda p, on: loss_fn(p, ref.tokens(0), False) and on and fail(), state, failing)
        state, _ = step(state, ref.mine(ref.tokens(number)), False)
    trained, _ = ref.train_reference(model, sgd, ref.next_token_loss, map(ref.tokens, range(3)))
    ref.assert_same_weights(state, trained, 1e-9)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_one_ranks_exception_is_raised_on_all_and_training_goes_on(ranks, stage):
    for where in ("start", "forward", "backward"):
        ranks(2, check_failure, stage, where)


def check_uneven():
    model, tx = ref.mlp(dtype=torch.float64), chain(3, **TIGHT)
    shares = [[ref.rows(10 * rank + n, 6, torch.float64) for n in range(2 + 2 * rank)] for rank in range(2)]
    state, _ = ref.train(tx, model, ref.mse, fz.lockstep(shares[fz.rank()]))
    steps = [[share[n] for share in shares if n < len(share)] for n in range(4)]
    trained, _ = ref.train_reference(
        model, sgd, lambda m, bs: sum(ref.mse(m, b) for b in bs) / len(bs), steps
    )
    ref.assert_same_weights(state, trained, 1e-9)


def test_uneven_data_needs_one_line(ranks):
    ranks(2, check_uneven)


def assign(weight):
    weight.data = torch.zeros(3, 3)


WRITES = {
    "method": lambda w: w.mul_(2),
    "item": lambda w: w.__setitem__(0, 1.0),
    "data": lambda w: w.data.clamp_(0, 0.1),
    "assignment": assign,
    "view": lambda w: w.detach()[0].zero_(),
    "out": lambda w: torch.neg(torch.ones_like(w), out=w.detach()),
    "init": torch.no_grad()(lambda w: nn.init.uniform_(w)),
    "foreach": torch.no_grad()(lambda w: torch._foreach_mul_([w], 2)),
    "max_norm": lambda w: F.embedding(torch.tensor([0]), w, max_norm=0.1),
}


def check_writes(stage):
    for name, write in WRITES.items():
        tx = chain(stage, fz.mixed_precision(torch.bfloat16), fz.sgd(1.0))
        state = fz.init(tx, {"layer": {"w": torch.ones(3, 3)}}, device="cpu")

        def loss_fn(p, writing, write=write):
            if writing:
                write(p["layer"]["w"])
            return p["layer"]["w"].square().sum()

        step = fz.make_step(tx, loss_fn)
        with pytest.raises(fz.FzeroError, match=r"'layer\.w' must not be written"):
            step(state, fz.rank() == 1)
        state, _ = step(state, False)
        assert fz.full_params(state)["layer"]["w"].eq(-1).all(), name


@pytest.mark.parametrize("stage", [1, 3])
def test_writing_to_a_weight_names_it_and_changes_nothing(ranks, stage):
    ranks(2, check_writes, stage)


def check_escape(stage):
    tx, kept = chain(stage), []
    state = fz.init(tx, {"layer": {"w": noise(0, 0, 3, 3)}}, device="cpu")
    state, _ = fz.make_step(tx, lambda p, _: kept.append(p["layer"]["w"]) or kept[0].sum())(state, None)
    fz.evaluate(lambda p: kept.append(p["layer"]["w"]), state)
    for weight in kept:
        assert "layer.w" in repr(weight)
        for use in (torch.sum, lambda w: torch.cat([w, w]), lambda w: w.T.float() + 1, lambda w: w.tolist()):
            with pytest.raises(fz.FzeroError, match=r"'layer\.w' was used after"):
                use(weight)
    returned = fz.evaluate(lambda p: [p["layer"]["w"], p["layer"]["w"].T], state)
    expected = fz.full_params(state)["layer"]["w"]
    fz.make_step(tx, lambda p, _: p["layer"]["w"].sum())(state, None)
    ref.assert_same_bits(returned, [expected, expected.T])


@pytest.mark.parametrize("stage", [1, 3])
def test_using_a_weight_after_its_call_names_it(ranks, stage):
    ranks(2, check_escape, stage)


def check_printing():
    state = fz.init(chain(3), {"w": torch.ones(64)}, device="cpu")
    before = (traffic.collectives, traffic.votes)
    if fz.rank() == 0:
        assert "rank 0 of 2" in f"{state} {state!r} {state.params} {state.opt_state} {state.shapes}"
    assert (traffic.collectives, traffic.votes) == before
    assert "'w', shape (64,)" in fz.evaluate(lambda p: f"{p} {p['w']}", state)
    assert traffic.collectives == before[0]


def test_printing_never_communicates(ranks):
    ranks(2, check_printing)


def check_different_calls():
    tx = chain(3)
    state, step = (
        fz.init(tx, {"w": torch.ones(64)}, device="cpu"),
        fz.make_step(tx, lambda p, _: p["w"].sum()),
    )
    with pytest.raises(fz.FzeroError, match="some ranks are in step while others are in evaluate"):
        step(state, None) if fz.rank() else fz.evaluate(lambda p: p["w"].sum(), state)
    assert step(state, None)[1].loss == 64


def test_ranks_in_different_calls_get_an_error_not_a_hang(ranks):
    ranks(2, check_different_calls)


def test_a_spec_that_names_a_missing_axis_names_the_leaf():
    tx = fz.shard_optimizer(fz.zero(3, overrides={"head.*": fz.zero(3, axis="model")}))
    with pytest.raises(fz.FzeroError, match=r"'head\.weight' names the axis 'model'"):
        fz.init(tx, fz.from_module(ref.LM())[0], device="cpu")


def test_a_cast_cannot_be_reshaped_in_place():
    state = fz.init(chain(3), {"w": torch.ones(2, 3)}, device="cpu")
    with pytest.raises(fz.FzeroError, match="'w' cannot change its shape in place"):
        fz.evaluate(lambda p: p["w"].half().t_(), state)
