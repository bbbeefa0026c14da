"""Rates, callbacks, and the names in torch's profiler."""

from collections import Counter
from unittest import mock

import pytest
import torch

import fzero as fz
from fzero.extras import Monitor
from tests.support import chain

TX = fz.sgd(0.25)


def train(inputs, then=lambda monitor, state: None, **options):
    """What the callback gets from steps of half a second each, with 10 trained weights and 5 frozen ones."""
    params = {"w": torch.ones(10), "f": fz.Frozen(torch.ones(5)), "b": fz.Buffer(torch.ones(7))}
    state, calls, clock = fz.init(TX, params, device="cpu"), [], [0.0]

    def loss_fn(params, x):
        clock[0] += 0.5
        return fz.Loss((params["w"][0] * x).square(), aux={"tokens": torch.tensor(100 * x)})

    options = {"callback": lambda scalars, step: calls.append((step, scalars))} | options
    with (
        mock.patch("fzero.extras.throughput.time", mock.Mock(monotonic=lambda: clock[0])),
        Monitor(**options) as monitor,
    ):
        step = monitor.watch(fz.make_step(TX, loss_fn))
        for x in inputs:
            state, _ = step(state, x)
        then(monitor, state)
    return calls


def test_prints_give_the_rates_since_the_last_one(capsys):
    train([1.0] * 4, steps_per_print=2, batch_size=3, tokens_per_step=50, peak_flops=32_000)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2  # 100 tokens a second, of 6 * 10 + 4 * 5 operations each
    assert all(line.endswith("skipped 0, samples/s 6.0, tokens/s 100, MFU 25.0%") for line in lines)


def test_tokens_may_vary_and_the_flops_be_given(tmp_path):
    options = {"tokens_per_step": lambda metrics: metrics.aux["tokens"], "flops_per_token": 2}
    _, last = train([1.0, 3.0], peak_flops=1600, csv=tmp_path, **options)[-1]
    assert (last["tokens_per_second"], last["mfu"]) == (400, 0.5)
    assert (tmp_path / "Train_Samples_mfu.csv").read_text().split() == ["step,mfu", "2,0.5"]


def mfu():
    return [scalars["mfu"] for _, scalars in train([1.0], tokens_per_step=50, peak_flops=32_000)]


def test_mfu_is_of_all_ranks_and_only_rank_0_calls_back(ranks):
    assert ranks(2, mfu) == [[0.125], []]


def test_the_callback_gets_every_step_in_order_and_then_what_is_logged():
    calls = train([1.0] * 3, lambda monitor, state: monitor.log(state, {"score": 7}), batch_size=8)
    assert [(step, scalars["loss"]) for step, scalars in calls[:3]] == [(1, 1), (2, 1 / 4), (3, 1 / 16)]
    assert calls[3:] == [(3, {"score": 7.0})]


@pytest.mark.parametrize("name", ["callback", "tokens_per_step"])
def test_a_function_that_raises_does_not_cost_the_state(name):
    reached = []
    with pytest.warns(UserWarning, match="Monitor: could not .* ZeroDivisionError"):
        train([1.0] * 2, lambda _, s: reached.append(s.calls), steps_per_print=1, **{name: lambda *_: 1 / 0})
    assert reached == [2]


def test_samples_are_counted_even_if_tokens_cannot_be():
    with pytest.warns(UserWarning, match="could not count the tokens"):
        calls = train([1.0] * 4, batch_size=3, tokens_per_step=lambda metrics: metrics.aux["absent"])
    assert calls[-1][1]["samples_per_second"] == 6


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"callback": "wandb"}, "callback must be a function"),
        ({"tokens_per_step": 0}, "tokens_per_step must be"),
        ({"tokens_per_step": 1, "peak_flops": "H100"}, "peak_flops must be"),
        ({"peak_flops": 1e15}, "needs tokens_per_step"),
        ({"tokens_per_step": 1, "flops_per_token": 6}, "needs tokens_per_step and peak_flops"),
    ],
)
def test_bad_options_are_named(options, reason):
    with pytest.raises(fz.FzeroError, match=reason):
        Monitor(**options)


def profile_a_step():
    tx = fz.chain(fz.accumulate(2), chain(3, replicate_below=0))
    state = fz.init(tx, {"w": torch.ones(8)}, device="cpu")
    step = fz.make_step(tx, lambda params, x: (params["w"] * x).sum())
    with mock.patch("torch.profiler.record_function", side_effect=AssertionError):  # it is off
        state, _ = step(state, torch.ones(2, 8))
    with torch.profiler.profile() as profile:
        step(state, torch.ones(2, 8))
    named = [event for event in profile.events() if event.name.startswith("fzero::")]
    assert all(event.cpu_parent for event in named if event.name != "fzero::step")
    return Counter(event.name.removeprefix("fzero::") for event in named)


def test_the_profiler_names_the_phases_and_is_not_called_while_it_is_off(ranks):
    for counts in ranks(2, profile_a_step):
        assert counts.pop("vote") >= 3
        assert counts == {"step": 1, "forward": 2, "backward": 2, "reduce": 1, "update": 1}
