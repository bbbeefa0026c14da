"""optax's schedules. test_optax.py compares their values with optax's own."""

import pytest
import torch

import fzero as fz
from fzero import optim


def joined():
    return optim.join_schedules([optim.linear_schedule(-1.0, -0.5, 2), optim.constant_schedule(-0.1)], [2])


def test_a_joined_schedule_drives_a_chain_that_is_built_twice():
    state = fz.init(optim.scale_by_schedule(joined()), {"w": torch.zeros((), dtype=torch.float64)})
    for _ in range(4):
        state, _ = fz.apply_gradients(
            optim.scale_by_schedule(joined()), state, {"w": torch.ones(()).double()}
        )
    assert float(state.params["w"]) == pytest.approx(-1 - 0.75 - 0.1 - 0.1, rel=1e-14)


def test_a_shifted_count_below_zero_gets_the_first_value():
    assert optim.warmup_cosine_decay_schedule(0.5, 1, 2, 6)(-1) == 0.5


def test_the_count_is_never_read_on_the_host():
    parts = [joined(), optim.warmup_cosine_decay_schedule(0, 1, 2, 4), optim.exponential_decay(1, 2, 0.5)]
    value = optim.join_schedules([*parts, lambda count: 0.1], [1, 2, 3])(torch.tensor(1, device="meta"))
    assert value.is_meta and value.shape == ()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.warmup_cosine_decay_schedule(0, 1, 10, 10), "includes the warm-up, .* at least 11"),
        (lambda: optim.linear_schedule(float("nan"), 0, 5), "init_value must be a finite number"),
        (lambda: optim.exponential_decay(1, 0, 0.5), "transition_steps must be a whole number"),
        (lambda: optim.join_schedules([joined()], [3]), "1 schedules and 1 boundaries"),
        (lambda: optim.join_schedules([joined(), 0.1], [3]), "constant_schedule"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(fz.FzeroError, match=message):
        make()


@pytest.mark.parametrize(
    ("name", "hint"), [("MultiSteps", "fz.Microbatches"), ("clip", "fz.clip clips the norm")]
)
def test_a_name_that_optax_means_otherwise_says_so(name, hint):
    with pytest.raises(AttributeError, match=hint):
        getattr(optim, name)
