"""A state is a value, although steps reuse its memory."""

import copy
import gc
import pickle
import weakref

import optree
import pytest
import torch
from torch import nn

import fzero as fz
from fzero.state.train_state import store_of
from tests import reference as ref


def start(stage=0, donate=True, dtype=torch.bfloat16):
    tx = fz.chain(fz.mixed_precision(dtype), fz.clip(1.0), fz.adamw(0.01), fz.shard_optimizer(fz.zero(stage)))
    params, apply = fz.from_module(ref.mlp())

    def loss_fn(params, batch):
        return ref.mse(lambda x: apply(params, x), batch)

    return tx, loss_fn, fz.init(tx, params, device="cpu"), fz.make_step(tx, loss_fn, donate=donate)


@pytest.mark.parametrize(
    "use",
    [
        lambda state, step: step(state, ref.rows(0)),
        lambda state, step: state.params,
        lambda state, step: state.step,
        lambda state, step: optree.tree_leaves(state),
        lambda state, step: fz.full_params(state),
        lambda state, step: fz.evaluate(len, state),
        lambda state, step: state.replace(step=1),
    ],
)
def test_a_consumed_state_raises_and_shows_the_fix(use):
    _, _, state, step = start()
    assert state.params and state.step == 0
    step(state, ref.rows(0))
    with pytest.raises(fz.FzeroError, match=r"state, metrics = step\(state, batch\)"):
        use(state, step)
    assert repr(state) == "TrainState(consumed)"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_was_taken_from_a_state_keeps_its_value(dtype):
    _, _, state, step = start(dtype=dtype)
    state, metrics = step(state, ref.rows(0))
    taken = [
        optree.tree_leaves(state),
        fz.full_params(state),
        fz.evaluate(lambda p: p["0.bias"][:3], state),
        metrics[:5],
    ]
    kept = copy.deepcopy(taken)
    step(state, ref.rows(1))
    ref.assert_same_bits(taken, kept)


def test_without_donation_the_old_state_lives_on():
    _, _, state, step = start(donate=False)
    before = ref.snapshot(state)
    first, second = (step(state, ref.rows(0))[0] for _ in range(2))
    ref.assert_same_bits(ref.snapshot(copy.deepcopy(state)), before)
    ref.assert_same_bits(ref.snapshot(first), ref.snapshot(second))
    assert not torch.equal(first.params["0.bias"], before["params"]["0.bias"])


def check_mapped(stage):
    _, _, state, step = start(stage)
    state, _ = step(state, ref.mine(ref.rows(0)))
    twin, whole = optree.tree_map(torch.clone, state), fz.full_params(state)
    halved = state.replace(params=optree.tree_map(lambda x: x / 2, state.params))
    ref.assert_same_bits(fz.evaluate(dict, halved), {name: (x / 2).bfloat16() for name, x in whole.items()})
    ref.assert_same_bits(
        fz.full_params(state.replace(params={"2.bias": torch.ones(5)})), whole | {"2.bias": torch.ones(5)}
    )
    assert optree.tree_map(lambda x: x.dtype, state).params["0.bias"] == torch.float32
    after = [ref.snapshot(step(each, ref.mine(ref.rows(1)))[0]) for each in (state, twin)]
    ref.assert_same_bits(*after)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_tree_map_and_replace_give_usable_states_with_fresh_copies(ranks, stage):
    ranks(2, check_mapped, stage)


def check_halves(stage):
    tx, loss_fn, state, step = start(stage, dtype=torch.float32)
    other, batch = copy.deepcopy(state), ref.rows(0)
    metrics, grads = fz.value_and_grad(tx, loss_fn)(state, ref.mine(batch))
    model = ref.mlp()
    ref.mse(model, batch).backward()
    torch.testing.assert_close(
        fz.unshard(state, grads), {name: p.grad for name, p in model.named_parameters()}
    )
    state, applied = fz.apply_gradients(tx, state, optree.tree_map(lambda a, b: (a + b) / 2, grads, grads))
    other, stepped = step(other, ref.mine(batch))
    torch.testing.assert_close([metrics[:5], applied[:5]], [stepped[:5], stepped[:5]])
    torch.testing.assert_close(ref.snapshot(state), ref.snapshot(other))


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_the_two_halves_make_a_step(ranks, stage):
    ranks(2, check_halves, stage)


def test_gradients_carry_the_buffer_updates():
    tx, (params, apply) = fz.sgd(0.1), fz.from_module(nn.BatchNorm1d(7))
    state = fz.init(tx, params, device="cpu")
    _, grads = fz.value_and_grad(tx, lambda p, x: apply(p, x).sum())(state, ref.rows(0)["x"])
    assert state.params["num_batches_tracked"] == 0
    assert (
        fz.apply_gradients(tx, state, optree.tree_map(torch.neg, grads))[0].params["num_batches_tracked"] == 1
    )


@pytest.mark.parametrize("stage", [0, 3])
def test_a_dropped_state_frees_its_memory_without_the_collector(stage):
    gc.disable()
    try:
        _, _, state, step = start(stage)
        state, _ = step(state, ref.rows(0))
        fz.evaluate(len, state)
        slabs = [weakref.ref(slab) for slab in store_of(state).slabs.values()]
        del state
        assert not any(slab() for slab in slabs)
    finally:
        gc.enable()


def test_init_leaves_its_inputs_alone_unless_they_are_donated():
    model = ref.mlp()
    ref.train(fz.sgd(0.1), model, ref.mse, [ref.rows(0)])
    ref.assert_same_bits(model.state_dict(), ref.mlp().state_dict())
    assert all(p.grad is None for p in model.parameters())
    state = fz.init(fz.sgd(0.1), fz.from_module(model)[0], donate=True, device="cpu")
    assert sum(p.numel() for p in model.parameters()) == 0
    ref.assert_same_weights(state, ref.mlp(), 0)


def test_any_pytree_keeps_its_structure_constants_and_ties():
    shared = torch.ones(2)
    tree = {"z": [shared, (shared, None)], "heads": 4, "table": fz.Frozen(torch.arange(3))}
    tx = fz.sgd(1.0)
    step = fz.make_step(tx, lambda p, _: (p["z"][0] * p["heads"] + p["z"][1][0] * p["table"][2]).sum())
    state, _ = step(fz.init(tx, tree, device="cpu"), None)
    whole = fz.full_params(state)
    assert list(state.params) == ["z.0", "table"]
    assert (list(whole), whole["heads"], whole["z"][1][1]) == (list(tree), 4, None)
    assert whole["z"][0] is whole["z"][1][0] and whole["z"][0].tolist() == [-5, -5]


def test_modules_train_in_a_step_and_not_in_evaluate_unless_told():
    model = nn.Sequential(nn.Linear(7, 500), nn.Dropout(0.5)).eval()

    def dropped(training):
        params, apply = fz.from_module(model, training=training)
        tx, x = fz.sgd(0.0), ref.rows(0)["x"]
        step = fz.make_step(tx, lambda p, x: fz.Loss((y := apply(p, x)).sum(), 1, (y == 0).float().mean()))
        state, metrics = step(fz.init(tx, params, device="cpu"), x)
        return round(metrics.aux.item(), 1), round(
            (fz.evaluate(apply, state, x) == 0).float().mean().item(), 1
        )

    assert [dropped(mode) for mode in (None, True, False)] == [(0.5, 0.0), (0.5, 0.5), (0.0, 0.0)]
    assert not model.training


def test_a_state_is_not_pickled():
    with pytest.raises(fz.FzeroError, match=r"fz\.save"):
        pickle.dumps(start()[2])


class Shifting(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.weight, self.how = nn.Parameter(torch.ones(1)), how
        self.register_buffer("shift", torch.full((1,), 2.0))

    def forward(self, x):
        y = self.weight * (self.shift if self.how != "data" else self.shift.clone()) * x
        if self.how == "data":
            self.shift.data = self.shift + 10
        else:
            self.shift = self.shift.repeat(2) if self.how == "grow" else self.shift + 10
        return y.sum()


@pytest.mark.parametrize(("how", "bind"), [("assign", False), ("assign", True), ("data", False)])
def test_a_buffer_that_is_assigned_to_is_updated_after_backward(how, bind):
    tx, (params, apply) = fz.chain(fz.accumulate(2), fz.sgd(1.0)), fz.from_module(Shifting(how))
    step = fz.make_step(tx, lambda p, x: apply.bind(p)(x) if bind else apply(p, x))
    state, _ = step(fz.init(tx, params, device="cpu"), torch.ones(2))
    assert (state.params["weight"].item(), state.params["shift"].item()) == (1 - (2 + 12) / 2, 22)


def test_a_buffer_cannot_change_its_shape():
    params, apply = fz.from_module(Shifting("grow"))
    with pytest.raises(fz.FzeroError, match="'shift' must keep its shape"):
        fz.make_step(fz.sgd(), apply)(fz.init(fz.sgd(), params, device="cpu"), torch.ones(1))


def test_each_microbatch_gets_its_own_containers():
    def loss_fn(params, x, teacher):
        params["w"] = params["w"] + teacher.pop("w")
        return (params["w"] * x).square().mean()

    tx, ones = fz.chain(fz.accumulate(4), fz.sgd(1.0)), {"w": torch.ones(1)}
    states = fz.init(tx, ones, device="cpu"), fz.init(fz.chain(), ones, device="cpu")
    assert fz.make_step(tx, loss_fn)(states[0], torch.ones(4), states[1])[1].grad_norm == 4


def test_a_write_to_a_frozen_leaf_ends_every_state_that_shares_it():
    state = fz.init(fz.sgd(), {"w": torch.ones(1), "table": fz.Frozen(torch.ones(2))}, device="cpu")
    with pytest.raises(fz.FzeroError, match="'table' must not be written"):
        fz.make_step(fz.sgd(), lambda p, _: p["table"][0].zero_() + p["w"], donate=False)(state, None)
    with pytest.raises(fz.FzeroError, match="the only copy of 'table'"):
        fz.full_params(state)


def test_an_explicit_training_mode_reaches_parts_that_were_in_eval_mode():
    params, apply = fz.from_module(nn.Sequential(nn.Linear(1, 1), nn.Dropout().eval()), training=True)
    assert apply.bind(params)[1].training


def test_a_donated_replace_reuses_the_memory_and_loses_nothing_to_bad_input():
    _, _, state, _ = start()
    whole, store = fz.full_params(state), store_of(state)
    with pytest.raises(fz.FzeroError, match="has shape"):
        state.replace(params={"2.bias": torch.ones(5), "0.bias": torch.ones(1, 1)}, donate=True)
    torch.testing.assert_close(fz.full_params(state), whole, rtol=0, atol=0)
    changed = state.replace(params={"2.bias": torch.ones(5)}, donate=True)
    assert store_of(changed) is store
    assert fz.evaluate(lambda params: params["2.bias"].tolist(), changed) == [1.0] * 5
    with pytest.raises(fz.FzeroError, match="consumed"):
        fz.full_params(state)


def test_a_donated_replace_leaves_the_frozen_leaves_of_other_states_alone():
    first = fz.init(fz.sgd(0.1), {"w": torch.ones(2), "table": fz.Frozen(torch.ones(2))})
    second = first.replace(step=1).replace(params={"table": torch.zeros(2)}, donate=True)
    assert [state.params["table"].tolist() for state in (first, second)] == [[1, 1], [0, 0]]


def test_further_arguments_are_moved_like_the_batch_but_never_cast():
    tx, seen = fz.chain(fz.mixed_precision(torch.bfloat16, cast_batch=True), fz.sgd(0.1)), []

    def loss_fn(params, x, extra):
        seen.append((x.dtype, extra["weights"].dtype, extra["weights"].device.type))
        return (params["w"] * x).sum()

    state = fz.init(tx, {"w": torch.ones(2)}, device="meta")
    fz.mean_loss(loss_fn, state, [torch.ones(2)], {"weights": torch.ones(2)})
    fz.value_and_grad(tx, loss_fn)(state, torch.ones(2), {"weights": torch.ones(2)})
    assert seen == [(torch.bfloat16, torch.float32, "meta")] * 2
