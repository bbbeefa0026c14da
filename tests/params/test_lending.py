"""A block that needs real memory computes on the gathered unit itself."""

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.api.evaluate import evaluate_anywhere
from fzero.state.train_state import store_of
from tests.support import TIGHT, chain, check_module, noise, peak_allocated

WIDTH = 64


class Pair(nn.Module):
    """Two matrices, of which autograd saves views that do not start where their unit does."""

    def __init__(self, seed):
        super().__init__()
        self.a, self.b = (nn.Parameter(noise(seed, i, WIDTH, WIDTH) / 8) for i in range(2))

    def forward(self, x):
        return (x @ self.a.T + x[:, 1:] @ self.b[1:]).tanh()


class Leaking(Pair):
    """It returns a view of its weight, which must last while many other units come and go."""

    def forward(self, x):
        return super().forward(x), self.b[1]


class Leaks(nn.Sequential):
    def forward(self, x):
        rows = []
        for layer in self:
            x, row = layer(x)
            rows.append(row)
        return x * sum(rows)


def squares(forward, step, rank):
    return forward(noise(step, rank, 3, WIDTH)).square().mean()


def check_blocks(container, block, **sharding):
    check_module(container(*map(block, range(8))), squares, chain(3, **sharding), materialize="?")


@pytest.mark.parametrize("sharding", [{"resident_bytes": 0}, TIGHT], ids=["whole", "cut"])
@pytest.mark.parametrize(("container", "block"), [(nn.Sequential, Pair), (Leaks, Leaking)])
def test_lent_weights_stay_valid_for_as_long_as_anything_holds_them(ranks, container, block, sharding):
    ranks(2, check_blocks, container, block, **sharding)
    check_blocks(container, block, **sharding)


def check_nested():
    params, apply = fz.from_module(nn.Sequential(*map(Pair, range(8))), materialize="?")
    tx, x, trained = chain(3), noise(0, fz.rank(), 3, WIDTH), []

    def loss_fn(params, nests):
        loss = apply(params, x).square().sum()
        if nests:
            evaluate_anywhere(lambda inner: apply(inner, x), state)
        return loss

    for nests in (False, True):
        state = fz.init(tx, params, device="cpu")
        trained.append(fz.full_params(fz.make_step(tx, loss_fn)(state, nests)[0]))
    torch.testing.assert_close(*trained, rtol=0, atol=0)


def test_an_evaluation_between_forward_and_backward_changes_nothing(ranks):
    ranks(2, check_nested)


def allocated_weights():
    """How many tensors of a weight's size, or a unit's, a steady step of frozen blocks allocates."""
    model = nn.Sequential(*map(Pair, range(8))).requires_grad_(False).append(nn.Linear(WIDTH, 1).double())
    params, apply = fz.from_module(model, materialize="[0-7]")
    tx, x = chain(3, resident_bytes=0), noise(0, 0, 1, WIDTH)
    step = fz.make_step(tx, lambda p, x: apply(p, x.requires_grad_()).sum())
    state = fz.init(tx, params, device="cpu")
    for _ in range(2):
        state, _ = step(state, x)
    return peak_allocated(lambda: step(state, x))[0] / model[0].a.nbytes


def test_no_weight_is_copied_and_the_gathered_memory_is_reused(ranks):
    assert max(ranks(2, allocated_weights)) < 1


class Writing(Pair):
    def forward(self, x):
        with torch.no_grad():
            self.b.mul_(2)
        return super().forward(x)


def check_write():
    params, apply = fz.from_module(nn.Sequential(*map(Pair, range(4)), Writing(4)), materialize="?")
    state = fz.init(tx := chain(3), params, device="cpu")
    with pytest.raises(fz.FzeroError, match=r"'4.b' must not be written to"):
        fz.make_step(tx, lambda p, x: apply(p, x).sum())(state, noise(0, 0, 3, WIDTH))
    assert store_of(state).fault is None
    torch.testing.assert_close(fz.full_params(state), params, rtol=0, atol=0)


def test_a_write_is_refused_and_leaves_the_state_as_it_was(ranks):
    ranks(2, check_write)
    check_write()
