"""Draws from torch, NumPy and `random` in a loss depend on the state, and leave the caller's alone."""

import random

import numpy as np
import torch

import fzero as fz
from tests import reference as ref
from tests import support


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item(), random.gauss(), np.random.randn()


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def start(draws):
    def loss_fn(params, _):
        draws.append(draw())
        return (params["w"] - sum(draws[-1])).square().sum()

    tx = support.chain(3, fz.accumulate(2), fz.sgd(0.1), replicate_below=0)
    return fz.init(tx, {"w": torch.ones(3)}, device="cpu"), fz.make_step(tx, loss_fn), loss_fn


def check_resume(folder):
    draws, batch = [], torch.ones(2)
    state, step, loss_fn = start(draws)
    state, _ = step(state, batch)
    fz.save(folder, state)
    results = []
    for seed in range(2):
        seed_all(seed)
        state, metrics = step(state, batch)
        results.append((metrics.loss, fz.mean_loss(loss_fn, state, [batch] * 2)[0], fz.full_params(state)))
        state = fz.load(folder, start([])[0])
    ref.assert_same_bits(*results)
    return [number for numbers in draws[:6] for number in numbers]


def test_a_resumed_run_draws_the_same_and_no_two_draws_are_alike(ranks, tmp_path):
    first, second = ranks(2, check_resume, tmp_path)
    assert len({*first, *second}) == 2 * 6 * 5


def test_the_caller_and_its_loader_draw_as_if_the_loss_drew_nothing():
    seed_all(3)
    expected, seen = [draw() for _ in range(5)], []
    state, step, loss_fn = start([])
    seed_all(3)
    seen.append(draw())  # which leaves half of a pair of normal numbers waiting
    state, _ = step(state, torch.ones(2))
    fz.mean_loss(loss_fn, state, (seen.append(draw()) for _ in range(3)))
    assert [*seen, draw()] == expected


def test_numpy_may_have_another_bit_generator():
    usual, draws = np.random.get_bit_generator(), []
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        for _ in range(2):
            state, step, _ = start(draws)
            step(state, torch.ones(2))
        assert draws[:2] == draws[2:] and np.random.rand() == np.random.default_rng(1).random()
    finally:
        np.random.set_bit_generator(usual)
