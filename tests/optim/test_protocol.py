"""Rules that users write as classes, and what the engine promises them."""

import math
from dataclasses import dataclass
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fzero as fz
from fzero import optim
from fzero.layout.blocks import Block
from fzero.transforms.hyperparams import Clock
from fzero.transforms.tile import TileStart
from fzero.update import pieces
from tests import reference as ref
from tests.optim import cases, plain
from tests.support import chain, peak_allocated


def train(tx, weights=None, gradients=None):
    state = fz.init(tx, weights or cases.weights(), device="cpu")
    for grads in gradients or cases.gradients():
        state, _ = fz.apply_gradients(tx, state, grads)
    return state


@settings(max_examples=60)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_tiles_sum_and_spread_like_the_whole_leaf(shape, data):
    whole = torch.arange(float(math.prod(shape))).view(shape)
    dims = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    edges = [0, *sorted(data.draw(st.lists(st.integers(0, whole.numel()), max_size=4))), whole.numel()]
    zero, expected = torch.tensor(0), whole.sum(dims, keepdim=True)
    spans = pairwise(edges)
    block = Block(tuple(shape))
    tiles = [fz.Tile("w", TileStart(block, a), whole.flatten()[a:b], zero, Clock(zero, {})) for a, b in spans]
    ref.assert_same_bits(sum(tile.sum(tile.params, dims) for tile in tiles), expected)
    ref.assert_same_bits(
        torch.cat([tile.spread(expected) for tile in tiles]), expected.expand(shape).flatten()
    )


@dataclass(frozen=True)
class Cautious(fz.Rule):
    """Drops what points uphill. It writes to its arguments, draws, and keeps a number for the whole leaf."""

    inner: fz.Transform

    def init(self, tile):
        return {"steps": 0, "last": torch.zeros_like(tile.params)}

    def update(self, updates, state, tile):
        new = tile.apply(self.inner, updates) + 0 * torch.rand_like(updates)
        tile.params.zero_()
        state["last"].copy_(new.mul_(new * updates < 0))
        return new / (1 + state["steps"]), {"steps": state["steps"] + 1, "last": state["last"]}


@dataclass(frozen=True)
class Delay(fz.Rule):
    pure = True

    def init(self, tile):
        return torch.zeros_like(tile.params)

    def update(self, updates, state, tile):
        return state, updates


def check_wrapper():
    inner, waiting = plain.lars(0.1), {}

    def cautious(grads, weights, count):
        delayed = {path: waiting.get(path, 0 * g) for path, g in grads.items()}
        waiting.update(inner(grads, weights, count))
        return {path: u * (u * grads[path] < 0) / (1 + count) for path, u in delayed.items()}

    with mock.patch.object(pieces, "CPU_WINDOW", 50):
        state = train(chain(3, Cautious(fz.chain(optim.lars(0.1), Delay())), replicate_below=0))
    torch.testing.assert_close(
        fz.full_params(state), plain.train(cautious, cases.weights(), cases.gradients())
    )


def test_a_wrapper_of_ones_own_may_write_to_its_arguments_or_return_them(ranks):
    ranks(2, check_wrapper)


@dataclass(frozen=True)
class Blurred(fz.Rule):
    inner: fz.Transform

    def measure(self, updates, state, tile):
        return [tile.sum(updates.square())]

    def update(self, updates, state, tile):
        noise = torch.randn_like(updates) * tile.totals[0].sqrt_() / tile.count.add_(1)
        return tile.apply(self.inner, updates + noise), state


def blurred(stage):
    state = train(chain(stage, Blurred(fz.chain(fz.clip(1.0), fz.sgd(1.0))), replicate_below=0))
    return fz.full_params(state), state.step


def test_a_wrapper_draws_by_position_also_for_an_inner_rule_that_measures(ranks):
    torch.testing.assert_close(ranks(2, blurred, 3)[0], (blurred(0)[0], torch.tensor(cases.STEPS)))


@pytest.mark.parametrize("options", [{}, {"maximize": True}])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_a_rule_after_a_fused_optimizer_sees_its_update_however_small(name, options):
    weights, gradients = cases.weights(torch.float32), cases.gradients(torch.float32)
    tx = fz.chain(getattr(fz, name.lower())(1e-10, weight_decay=0.5, **options), optim.scale(1e9))
    expected = plain.of_torch(lambda w: getattr(torch.optim, name)(w, 0.1, weight_decay=0.5, **options))
    found = train(tx, weights, gradients).params
    torch.testing.assert_close(found, plain.train(expected, weights, gradients), rtol=1e-5, atol=1e-5)


def check_loss():
    def polyak(grads, state, params, loss):
        return {path: -0.1 * loss * g for path, g in grads.items()}, state

    def loss_fn(p, target):
        return (p["w"] - target).square().mean()

    for make in (fz.elementwise, fz.rule):
        tx = chain(3, make(lambda params: (), polyak, with_loss=True))
        state, target = fz.init(tx, {"w": torch.zeros(4)}, device="cpu"), 1.0 + 2 * fz.rank()
        with pytest.raises(fz.FzeroError, match="a rule reads the loss, but there is none"):
            fz.apply_gradients(tx, state, {"w": torch.ones(4)})
        _, grads = fz.value_and_grad(tx, loss_fn)(state, target)
        by_halves, _ = fz.apply_gradients(tx, state, dict(grads), donate=False)
        for each in (by_halves, fz.make_step(tx, loss_fn)(state, target)[0]):
            torch.testing.assert_close(fz.full_params(each)["w"], torch.full((4,), 0.1 * 5.0))


def test_a_rule_reads_the_mean_loss_of_all_ranks(ranks):
    ranks(2, check_loss)


def check_exceptions():
    failing = {"path": "a"}

    def update(grads, state, params):
        if failing["path"] in grads and fz.rank() == 1:
            raise ValueError("bad tile")
        return grads, state

    tx = chain(0, fz.elementwise(lambda params: (), update), fz.sgd(0.1))
    ones = {"a": torch.ones(3), "b": torch.ones(3)}
    state = fz.init(tx, ones, device="cpu")
    with pytest.raises(ValueError, match="bad tile"):
        fz.apply_gradients(tx, state, ones)
    ref.assert_same_bits(state.params, ones)
    failing["path"] = "b"
    with pytest.raises(ValueError, match="bad tile"):
        fz.apply_gradients(tx, state, ones)
    with pytest.raises(fz.FzeroError, match="an update stopped half-way"):
        fz.full_params(state)


def test_an_exception_in_the_first_tile_keeps_the_state_and_a_later_one_makes_all_ranks_refuse_it(ranks):
    ranks(2, check_exceptions)


@pytest.mark.parametrize(
    "optimizer", [fz.adamw(0.1), fz.lamb(0.1), fz.sgd(0.1, 0.9), optim.lion(0.1)], ids=repr
)
@pytest.mark.parametrize("on_disk", [False, True])
def test_an_average_leaves_the_bits_of_the_optimizer_before_it(optimizer, on_disk, tmp_path):
    layout = fz.shard_optimizer(fz.zero(1, offload_optimizer=fz.Disk(tmp_path) if on_disk else None))
    weights, gradients = cases.weights(torch.float32), cases.gradients(torch.float32)
    averaged = train(fz.chain(optimizer, fz.ema(lambda n: n / (n + 1)), layout), weights, gradients)
    history = [train(optimizer, weights, gradients[:n]).params for n in range(1, cases.STEPS + 1)]
    ref.assert_same_bits(averaged.params, history[-1])
    mean = {path: torch.stack([each[path] for each in history]).mean(0) for path in weights}
    torch.testing.assert_close(fz.full_params(averaged, slot="ema"), mean)


@pytest.mark.parametrize("make", [fz.adam, fz.lamb])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_second_moment_decays_after_a_spike(make, dtype):
    tx, spike = make(1e-3, state_dtype=dtype), torch.linspace(9, 11, 5)
    state = train(tx, {"w": torch.zeros(5)}, [{"w": spike}] + [{"w": torch.zeros(5)}] * 1000)
    torch.testing.assert_close(
        state.opt_state["w"]["nu"].float(), 1e-3 * spike**2 * 0.999**1000, rtol=0.03, atol=0
    )


def test_noise_has_its_variance_and_never_repeats():
    zeros = {name: torch.zeros(2 * pieces.CPU_WINDOW) for name in "ab"}
    first, both = (train(optim.add_noise(4.0, 2.0), zeros, [zeros] * steps).params for steps in (1, 2))
    other = train(optim.add_noise(4.0, 2.0, key=1), zeros, [zeros]).params
    draws = (
        torch.stack([*first["a"].chunk(2), *(x[: pieces.CPU_WINDOW] for x in (first["b"], other["a"]))]) / 2
    )
    draws = torch.cat([draws, (both["a"] - first["a"])[None, : pieces.CPU_WINDOW]])
    torch.testing.assert_close(draws.cov(), torch.eye(5), rtol=0, atol=0.02)


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_extra_memory_of_a_chain_does_not_grow_with_the_model(on_disk, tmp_path):
    disk = fz.Disk(tmp_path, buffer_bytes=1 << 19) if on_disk else None
    tx = fz.chain(
        optim.lookahead(optim.adafactor(0.1, momentum=0.9), 2, 0.5),
        fz.shard_optimizer(fz.zero(1, offload_optimizer=disk)),
    )

    def peak(rows):
        weights = {"w": torch.ones(rows, 512)}
        state, peaks = fz.init(tx, weights, device="cpu"), []

        def measured(*args, update=fz.update.commit.update):
            size, result = peak_allocated(lambda: update(*args))
            peaks.append(size)
            return result

        with mock.patch("fzero.api.step.update", measured), mock.patch.object(pieces, "CPU_WINDOW", 1 << 15):
            fz.apply_gradients(tx, state, weights)
        return peaks[0]

    assert peak(4096) - peak(512) < (4096 - 512) * 512 / 10  # of 4 bytes an element, in each copy


def test_schedule_free_evaluates_at_the_mean_of_the_iterates():
    state = train(optim.schedule_free(optim.sgd(0.5), 0.5), {"w": torch.zeros(2)}, [{"w": torch.ones(2)}] * 4)
    torch.testing.assert_close(optim.schedule_free_eval_params(state), {"w": torch.full((2,), -1.25)})


@pytest.mark.parametrize(
    "mask",
    [
        "a.*",
        ["a.weight", "a.bias"],
        lambda path, shape: shape != (3,),
        {"a": True, "b": fz.Frozen(False)},
        {"a.weight", "a.bias"},
        {"a.weight": True, "a.bias": True, "b": False},
    ],
)
def test_a_mask_may_be_globs_a_function_or_a_pytree(mask):
    weights = {"a": {"weight": torch.ones(2, 2), "bias": torch.ones(2)}, "b": torch.ones(3)}
    tx = fz.chain(optim.masked(optim.scale(3.0), mask), fz.sgd(1.0))
    grads = fz.init(tx, weights).params
    assert [float(x.mean()) for x in train(tx, weights, [grads]).params.values()] == [-2, -2, 0]


def test_labels_may_be_a_pytree():
    weights = {"a": [torch.ones(1), torch.ones(1)], "b": torch.ones(1)}
    tx = optim.partition(
        transforms={"fast": fz.sgd(2.0), "slow": fz.sgd(1.0)},
        param_labels={"a": ["slow", "fast"], "b": "fast"},
    )
    assert [float(x) for x in train(tx, weights, [weights]).params.values()] == [0, -1, -1]


def test_a_partition_may_be_allowed_an_empty_group():
    groups = {"lm_head.*": fz.sgd(9.0), cases.wide: fz.sgd(9.0), "*": fz.sgd(1.0)}
    ones = {"w": torch.ones(2)}
    assert train(fz.partition(groups, allow_empty=True), ones, [ones]).params["w"].tolist() == [0, 0]


def test_two_rules_of_one_name_keep_their_states_apart():
    tx = fz.chain(optim.trace(0.5), optim.trace(0.25), fz.adam(0.1), fz.ema(0.5), fz.ema(0.9))
    assert list(fz.init(tx, {"mu": torch.ones(2)}).opt_state["mu"]) == [
        "trace",
        "trace_2",
        "mu",
        "nu",
        "ema",
        "ema_2",
    ]


def a_rule(**members):
    return type(
        "Bad", (fz.Rule,), {"update": lambda self, updates, state, tile: (updates, state)} | members
    )()


@dataclass(frozen=True)
class Idle(fz.Rule):
    inner: fz.Transform

    def update(self, updates, state, tile):
        return updates, state


BAD = {
    "must define update": fz.Rule,
    r"must return \(updates, state\), not a Tensor": lambda: a_rule(update=lambda self, u, s, t: u),
    r"gave shape \(\) for 'w'": lambda: a_rule(update=lambda self, u, s, t: (u.sum(), s)),
    "has the scope 'shard'": lambda: a_rule(scope="shard"),
    "one dimension must be shaped like the weights": lambda: a_rule(init=lambda self, tile: torch.zeros(2)),
    "must return a list of real tensors": lambda: a_rule(measure=lambda self, u, s, t: u.sum()),
    "draws random numbers in `measure`": lambda: a_rule(measure=lambda self, u, s, t: [torch.rand(())]),
    "takes a transform that is an attribute": lambda: a_rule(
        update=lambda self, u, s, t: t.apply(fz.sgd(), u)
    ),
    r"so no dims \[2\]": lambda: a_rule(measure=lambda self, u, s, t: [t.sum(u, [2])]),
    "the state 'bad' is a str": lambda: a_rule(init=lambda self, tile: "text"),
    "must call tile.apply": lambda: Idle(fz.lamb()),
    "a rule after fz.ema, or around it": lambda: optim.lookahead(fz.chain(fz.sgd(), fz.ema(0.5)), 2, 0.5),
    "'muon' sees whole tensors": lambda: optim.lookahead(fz.muon(), 2, 0.5, reset_state=True),
    "accumulate serves all leaves": lambda: optim.lookahead(fz.accumulate(2), 2, 0.5),
    "a function of a leaf's path and shape": lambda: optim.adamw(0.1, mask=lambda params: params),
    "have no entry for 'w'": lambda: optim.adamw(0.1, mask={"v": True}),
    "the pattern 'v' matches nothing": lambda: optim.adamw(0.1, mask="v"),
    "'w' has no optimizer": lambda: optim.masked(fz.sgd(), False),
    "'w' has the label 2": lambda: fz.partition(
        {1: fz.sgd()}, lambda path, shape: len(shape), allow_empty=True
    ),
    "the group 1 has no leaf": lambda: fz.partition(
        {1: fz.sgd(), 2: fz.sgd()}, lambda path, shape: len(shape)
    ),
    r"axis=\(2,\) does not fit 'w'": lambda: optim.adaptive_grad_clip(0.1, axis=2),
    "b1 must be a finite number": lambda: optim.lion(0.1, b1=1.0),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_rule_is_named(message):
    with pytest.raises(fz.FzeroError, match=message):
        train(BAD[message](), {"w": torch.ones(3, 2)}, [{"w": torch.ones(3, 2)}])
