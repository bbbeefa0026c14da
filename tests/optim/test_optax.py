"""Each rule of `fz.optim` against optax itself, in float64."""

import inspect
import re
import sys
import types

import numpy as np
import optree
import pytest
import torch

import fzero as fz
from tests.examples.running import EXAMPLES, run
from tests.optim import cases
from tests.optim.test_protocol import train

pytestmark = pytest.mark.peer


@pytest.fixture(scope="module")
def optax():
    """optax, but with masks and labels that take a leaf's path and shape."""
    jax, library = pytest.importorskip("jax"), pytest.importorskip("optax")
    jax.config.update("jax_enable_x64", True)

    def adapt(value):
        return (
            (lambda params: {path: value(path, x.shape) for path, x in params.items()})
            if value is cases.wide
            else value
        )

    def adapted(function):
        return lambda *args, **kwargs: function(
            *map(adapt, args), **{name: adapt(x) for name, x in kwargs.items()}
        )

    found = {
        name: getattr(library, name, None) or getattr(library.contrib, name) for name in fz.optim.__all__
    }
    return types.SimpleNamespace(**{name: adapted(x) for name, x in found.items()}, real=library, found=found)


def arrays(tensors):
    return {path: x.numpy() for path, x in tensors.items()}


@pytest.mark.parametrize("name", cases.OPTAX)
def test_a_rule_gives_what_optax_gives(optax, name):
    theirs, params = cases.OPTAX[name](optax), arrays(cases.weights())
    params = optax.real.LookaheadParams.init_synced(params) if "lookahead" in name else params
    state = theirs.init(params)
    for grads in cases.gradients():
        updates, state = theirs.update(arrays(grads), state, params)
        params = optax.real.apply_updates(params, updates)
    ours = train(cases.OPTAX[name](fz.optim))
    pairs = [(ours.params, getattr(params, "fast", params))]
    if "lookahead" in name:
        pairs.append((fz.full_params(ours, slot="lookahead.slow"), params.slow))
    if name == "schedule_free":
        pairs.append(
            (fz.optim.schedule_free_eval_params(ours), optax.schedule_free_eval_params(state, params))
        )
    tolerance = 1e-6 if "factor" in name or name == "lookahead" else 1e-10  # a rate of decay is in float32
    for found, expected in pairs:
        expected = {path: torch.tensor(np.asarray(x)) for path, x in expected.items()}
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_the_example_ends_where_the_program_in_its_comments_does(optax, monkeypatch):
    original, names = re.sub(r"#: ?(.*)\n.*", r"\1", (EXAMPLES / "from_optax.py").read_text()), {}
    assert "fz" not in original and "torch" not in original
    monkeypatch.setattr(sys, "argv", ["from_optax.py", "--steps", "30"])
    exec(original, names)
    expected = optree.tree_map(lambda x: torch.tensor(np.asarray(x)), names["trained"])
    torch.testing.assert_close(run("from_optax.py", "--steps", 30).trained, expected, rtol=1e-5, atol=1e-5)


def test_noise_has_optaxs_variance(optax):
    zeros, theirs = {"w": torch.zeros(200_000)}, optax.add_noise(0.5, 0.55, 0)
    state, total = theirs.init(arrays(zeros)), 0
    for _ in range(4):
        updates, state = theirs.update(arrays(zeros), state)
        total += updates["w"]
    ours = train(fz.optim.add_noise(0.5, 0.55, 0), zeros, [zeros] * 4).params["w"]
    assert float(ours.std()) == pytest.approx(float(total.std()), rel=0.01)


@pytest.mark.parametrize(
    "name", sorted(set(fz.optim.__all__) - {"chain", "partition", "schedule_free_eval_params"})
)
def test_arguments_have_optaxs_names_order_and_defaults(optax, name):
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [
            (x.name, x.default if isinstance(x.default, int | float | str | None) else ...)
            for x in parameters
        ]

    expected = described(optax.found[name])
    assert described(getattr(fz.optim, name)) == [x for x in expected if x[0] != "mask_compatible_extra_args"]


SCHEDULES = [
    lambda o: o.constant_schedule(0.3),
    lambda o: o.linear_schedule(-0.1, 0.7, 9, 3),
    lambda o: o.linear_schedule(0.1, 0.7, 0),
    lambda o: o.cosine_decay_schedule(0.3, 11, 0.1, 1.5),
    lambda o: o.warmup_cosine_decay_schedule(0.01, 0.3, 4, 15, 0.02, 2.0),
    lambda o: o.warmup_cosine_decay_schedule(0.0, 0.3, 0, 15),
    lambda o: o.exponential_decay(0.3, 4, 0.5, 2, end_value=0.05),
    lambda o: o.exponential_decay(0.3, 3, 1.5, 1, True, 1.0),
    lambda o: o.join_schedules(
        [o.linear_schedule(0, 1, 5), lambda n: 0.25, o.cosine_decay_schedule(1, 6)], [5, 8]
    ),
]


@pytest.mark.parametrize("make", SCHEDULES)
def test_a_schedule_gives_what_optaxs_gives(optax, make):
    ours, theirs = make(fz.optim), make(optax.real)
    expected = [float(theirs(count)) for count in range(20)]
    assert [float(ours(count)) for count in range(20)] == pytest.approx(expected, rel=1e-12, abs=1e-15)
