"""Params and states behave as values: copies carry all that the original did, and share nothing with it."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import optree
import pytest
import torch
from torch import nn

import fzero as fz
from tests import reference as ref
from tests.support import chain

COPIES = {
    "tree_map": lambda params: optree.tree_map(torch.clone, params),
    "deepcopy": copy.deepcopy,
    "comprehension": lambda params: {key: optree.tree_map(torch.clone, x) for key, x in params.items()},
    "nested": lambda params: optree.tree_map(torch.clone, {"model": params})["model"],
}


def check_copied_tie(how):
    model = ref.LM(tied=True)
    params = COPIES[how](fz.from_module(model)[0])
    weights = fz.aggregate(fz.init(chain(3, replicate_below=0), params, device="cpu")).weights()
    ref.assert_same_bits(weights, dict(model.state_dict()))


@pytest.mark.parametrize("how", COPIES)
def test_copied_params_export_both_names_of_a_tied_weight(ranks, how):
    ranks(2, check_copied_tie, how)


def train_batch_norm(how):
    torch.manual_seed(0)
    params, apply = fz.from_module(nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5)))
    tx = fz.chain(fz.mixed_precision(torch.bfloat16), chain(3, replicate_below=0))
    step = fz.make_step(tx, lambda p, batch: ref.mse(lambda x: apply(p, x), batch))
    states = [fz.init(tx, each, device="cpu") for each in (params, COPIES[how](params))]
    original, copied = (fz.full_params(step(state, ref.mine(ref.rows(0)))[0]) for state in states)
    ref.assert_same_bits(copied, original)
    assert copied["1.num_batches_tracked"] == 1


@pytest.mark.parametrize("how", COPIES)
def test_copied_params_keep_batch_norm_in_fp32(ranks, how):
    ranks(2, train_batch_norm, how)


@pytest.mark.parametrize("how", COPIES)
def test_copied_meta_params_keep_their_initialisers(how):
    with torch.device("meta"):
        params, _ = fz.from_module(nn.LayerNorm(2))
    state = fz.init(fz.sgd(0.1), COPIES[how](params), device="cpu")
    ref.assert_same_bits(state.params, {"weight": torch.ones(2), "bias": torch.zeros(2)})


@pytest.mark.parametrize("prefix", ["", "model."])
def test_converting_a_part_of_a_model_leaves_the_first_params_their_tie(prefix):
    model = ref.LM(tied=True)
    params, _ = fz.from_module(model)
    head, _ = fz.from_module(model.head)
    params = {prefix + key: value for key, value in params.items()} if prefix else params
    assert set(fz.aggregate(fz.init(fz.sgd(0.1), params)).weights()) == {
        prefix + n for n in model.state_dict()
    }
    assert list(fz.aggregate(fz.init(fz.sgd(0.1), head)).weights()) == ["weight"]


def test_the_keys_of_params_are_saved_and_lent_as_plain_strings():
    params, file = fz.from_module(ref.mlp())[0], io.BytesIO()
    torch.save(params, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    lent = fz.evaluate(list, fz.init(fz.sgd(0.1), params))
    assert list(loaded) == lent == list(params) and {type(key) for key in (*loaded, *lent)} == {str}


def check_writes_to_reads(mapped):
    state = fz.init(chain(3, fz.adam(0.1), replicate_below=0), {"w": torch.ones(64)}, device="cpu")
    state = optree.tree_map(torch.clone, state) if mapped else state
    earlier, expected = state.params["w"], copy.deepcopy(ref.snapshot(state))
    state.params["w"].mul_(5)
    state.params["w"].numpy()[:] = 3
    state.opt_state["w"]["mu"].data.add_(1)
    optree.tree_map(lambda leaf: leaf.add_(1), state)
    for counter in (state.step, state.loss_scale):
        counter += 7
    ref.assert_same_bits(ref.snapshot(state), expected)
    ref.assert_same_bits(ref.snapshot(optree.tree_map(lambda leaf: leaf, state)), expected)
    assert earlier.eq(1).all() and fz.full_params(state)["w"].eq(1).all() and state.loss_scale == 1


@pytest.mark.parametrize("mapped", [False, True])
def test_a_write_to_what_a_state_gave_out_changes_nothing_else(ranks, mapped):
    ranks(2, check_writes_to_reads, mapped)


def check_layouts_do_not_mix():
    def state(axis, shapes=((4, 4), (8,))):
        layout = fz.shard_optimizer(
            fz.zero(3, axis=axis), mesh={"a": 2, "b": 2}, replicate_below=0, bucket_size=99
        )
        return fz.init(fz.chain(fz.sgd(0.1), layout), [torch.ones(shape) for shape in shapes], device="cpu")

    assert all(x.eq(2).all() for x in fz.full_params(optree.tree_map(torch.add, state("a"), state("a"))))
    for other in (state("b"), state("a", shapes=((2, 8), (8,)))):
        with pytest.raises(ValueError, match=r"[Mm]ismatch"):
            optree.tree_map(torch.add, state("a"), other)


def test_states_whose_shares_differ_cannot_be_mapped_together(ranks):
    ranks(4, check_layouts_do_not_mix)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("n", torch.tensor(0))

    def forward(self, x):
        self.n = self.n + 1
        return super().forward(x)


def two_states():
    torch.manual_seed(0)
    (params, apply), tx = fz.from_module(model := Counting()), chain(3, fz.sgd(0.1), replicate_below=0)
    other = fz.init(fz.shard_optimizer(fz.zero(3), replicate_below=0), {"v": torch.arange(9.0)}, device="cpu")
    return model, apply, tx, fz.init(tx, params, device="cpu"), other


def check_evaluate_within_a_step():
    model, apply, tx, state, other = two_states()
    entered, applied = threading.Event(), threading.Event()

    def total(params):
        entered.set()
        assert applied.wait(20)
        return params["v"].sum()

    def loss_fn(params, x):
        evaluation = pool.submit(fz.evaluate, total, other)
        assert entered.wait(20), evaluation.result(0)
        loss = apply(params, x).sum()
        applied.set()
        assert evaluation.result() == 36
        return loss

    with ThreadPoolExecutor(1) as pool:
        state, _ = fz.make_step(tx, loss_fn)(state, torch.ones(3))
    whole = fz.full_params(state)
    assert whole["n"] == 1
    torch.testing.assert_close(whole["weight"], model.weight.detach() - 0.1)


@pytest.mark.parametrize("world", [1, 2])
def test_a_second_thread_evaluates_another_state_during_a_step(ranks, world):
    ranks(world, check_evaluate_within_a_step)


def check_free_running_threads():
    model, apply, tx, state, other = two_states()
    step = fz.make_step(tx, lambda params, x: apply(params, x).sum())
    with ThreadPoolExecutor(1) as pool:
        totals = [pool.submit(fz.evaluate, lambda p, n: p["v"].sum() * n, other, n) for n in range(30)]
        for _ in range(30):
            state, _ = step(state, torch.ones(3))
    assert [total.result() for total in totals] == [36 * n for n in range(30)]
    torch.testing.assert_close(fz.full_params(state)["weight"], model.weight.detach() - 3.0)


def test_threads_that_run_freely_do_not_mix_their_collectives(ranks):
    ranks(2, check_free_running_threads)


def check_thread_on_one_rank():
    other = two_states()[-1]
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr("fzero.comm.calls._PATIENCE", 0.1)
        call = (fz.evaluate, lambda params: params["v"].sum(), other)
        assert (pool.submit(*call).result() if fz.rank() == 0 else fz.evaluate(*call[1:])) == 36


def test_one_rank_may_serve_from_a_thread_while_the_others_loop(ranks):
    ranks(3, check_thread_on_one_rank)
    ranks(1, int)  # a later test must get a new job, in which second threads have their own groups
