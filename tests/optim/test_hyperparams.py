"""Any numeric hyperparameter may be a schedule, or be set from the loop."""

import inspect

import pytest
import torch

import fzero as fz
from fzero import optim
from tests import reference as ref
from tests.optim import cases
from tests.optim.test_protocol import train
from tests.support import chain

MAKERS = [
    fz.sgd,
    fz.adam,
    fz.adamw,
    fz.lamb,
    fz.muon,
    fz.clip,
    fz.ema,
    *(getattr(optim, x) for x in optim.__all__),
]
GIVEN = {"fast_optimizer": fz.sgd(), "base_optimizer": fz.sgd(), "sync_period": 1}


def scalars(make):
    parameters = inspect.signature(make).parameters.values()
    return [x.name for x in parameters if "Hyperparam" in str(x.annotation)]


@pytest.mark.parametrize(
    "make", [*filter(scalars, MAKERS)], ids=lambda make: f"{make.__module__}.{make.__name__}"
)
def test_every_number_may_be_a_schedule_or_a_hyperparam(make):
    parameters = inspect.signature(make).parameters
    fixed = [name for name, x in parameters.items() if type(x.default) is float and name not in scalars(make)]
    assert all(name.startswith("initial") for name in fixed)

    def run(form):
        values = {name: form(name, 0.25 + index / 16) for index, name in enumerate(scalars(make))}
        for name in values.keys() & {"betas", "trust_bounds"}:
            values[name] = (form("first", 0.5), form("second", 0.75))
        rule = make(**values, **{name: GIVEN[name] for name in parameters if name in GIVEN})
        tx = fz.chain(optim.scale(0.5), rule)
        state = fz.init(tx, {"matrix": cases.weights()["matrix"]})
        state = state.replace(hyperparams={key: 2 * x for key, x in state.hyperparams.items()})
        for grads in cases.gradients()[:2]:
            state, _ = fz.apply_gradients(tx, state, {"matrix": grads["matrix"]})
        return state.params, state.opt_state

    expected = run(lambda name, x: x)
    torch.testing.assert_close(
        run(lambda name, x: lambda count: 0 * count + x), expected, rtol=1e-12, atol=1e-12
    )
    torch.testing.assert_close(
        run(lambda name, x: fz.Hyperparam(name, x / 2)), expected, rtol=1e-12, atol=1e-12
    )


def check_plateau(folder):
    model, batches = ref.mlp(dtype=torch.float64), [ref.rows(step, dtype=torch.float64) for step in range(8)]
    tx = chain(3, fz.adamw(fz.Hyperparam("lr", 0.1)))
    params, apply = fz.from_module(model)
    state = fz.init(tx, params, device="cpu")
    step = fz.make_step(tx, lambda p, batch: ref.mse(lambda x: apply(p, x), batch))
    optimizer, stand_in = torch.optim.AdamW(model.parameters(), 0.1), torch.optim.SGD([torch.zeros(())], 0.1)
    theirs, ours = (
        torch.optim.lr_scheduler.ReduceLROnPlateau(x, factor=0.5, patience=0) for x in (optimizer, stand_in)
    )
    for batch in batches:
        state, metrics = step(state, ref.mine(batch))
        assert float(metrics.lr) == optimizer.param_groups[0]["lr"]
        ours.step(float(metrics.loss))
        state = state.replace(hyperparams={"lr": ours.get_last_lr()[0]}, donate=True)
        optimizer.zero_grad()
        (loss := ref.mse(model, batch)).backward()
        optimizer.step()
        theirs.step(loss.item())
    ref.assert_same_weights(state, model, 1e-9)
    fz.save(folder, state)
    assert fz.load(folder, fz.init(tx, params, device="cpu")).hyperparams == state.hyperparams != {"lr": 0.1}
    assert fz.load(folder, fz.init(tx, params, device="cpu"), only_weights=True).hyperparams == {"lr": 0.1}
    fz.save(folder, fz.init(tx, params, device="cpu"))
    assert fz.load(folder, state).hyperparams == {"lr": 0.1}
    with pytest.raises(fz.FzeroError, match="different steps or hyperparams"):
        step(state.replace(hyperparams={"lr": fz.rank()}), batch)


def test_torchs_reduce_on_plateau_drives_a_hyperparam_that_checkpoints_keep(ranks, tmp_path):
    ranks(2, check_plateau, tmp_path)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rate": 0.1}, r"no Hyperparam 'rate', only \['b1'\]"),
        ({"b1": 1.0}, "'b1' must be a finite number of at least 0 and below 1"),
        ({"b1": float("nan")}, "must be a finite number"),
        (0.1, "must be a dict"),
    ],
)
def test_a_bad_value_is_refused_and_the_state_stays(values, message):
    state = fz.init(optim.adam(0.1, b1=fz.Hyperparam("b1", 0.9)), {"w": torch.ones(1)})
    with pytest.raises(fz.FzeroError, match=message):
        state.replace(hyperparams=values, donate=True)
    assert state.hyperparams == {"b1": 0.9} and state.params["w"] == 1


def test_a_value_that_a_kernel_refuses_leaves_the_state_as_it_was():
    tx, ones = fz.adam(betas=(lambda count: 1.0, 0.9)), {"w": torch.ones(1)}
    state = fz.init(tx, ones)
    with pytest.raises(ValueError, match="betas is"):
        fz.apply_gradients(tx, state, ones)
    assert state.params == ones


def test_one_key_cannot_start_at_two_values():
    with pytest.raises(fz.FzeroError, match="'x' starts at both"):
        train(fz.sgd(fz.Hyperparam("x", 0.1), fz.Hyperparam("x", 0.9)))
