"""Each collective and its gradient against one process, and what happens when ranks do not agree."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from fzero.collectives import SyncBatchNorm, all_gather, all_to_all, axis_index, axis_size, pmean, psum
from tests import reference as ref
from tests.support import TIGHT, chain, noise

# For each collective: this rank's call, and what one process makes of all ranks' tensors for rank r.
CASES = {
    "psum": (psum, lambda xs, r: sum(xs)),
    "pmean": (pmean, lambda xs, r: sum(xs) / len(xs)),
    "all_gather": (lambda x: all_gather(x, dim=-1), lambda xs, r: torch.cat(xs, -1)),
    "all_to_all": (
        lambda x: all_to_all(x, split_dim=1, concat_dim=0),
        lambda xs, r: torch.cat([x.chunk(len(xs), 1)[r] for x in xs]),
    ),
    "all_to_all on one dimension": (
        lambda x: all_to_all(x, split_dim=-1, concat_dim=-1),
        lambda xs, r: torch.cat([x.chunk(len(xs), 1)[r] for x in xs], 1),
    ),
}


def check_second_derivative(name):
    """The loss holds a gradient through the collective, so this checks its transpose twice over."""
    (ours, theirs), ranks, w = CASES[name], range(fz.world_size()), noise(0, 0, 6, 6)

    def loss_fn(params, x):
        y = ours((x.requires_grad_() @ params["w"]).sin())
        (slope,) = torch.autograd.grad((y.cos() * (1 + fz.rank())).sum(), x, create_graph=True)
        return fz.Loss(y.square().sum() + slope.square().sum(), 1 + 3 * fz.rank())

    tx = chain(3, **TIGHT)
    state = fz.init(tx, {"w": w}, device="cpu")
    _, grads = fz.value_and_grad(tx, loss_fn)(state, noise(1, fz.rank(), 2, 6))
    xs = [noise(1, rank, 2, 6).requires_grad_() for rank in ranks]
    ys = [theirs([(x @ w.requires_grad_()).sin() for x in xs], rank) for rank in ranks]
    slopes = torch.autograd.grad(sum((ys[r].cos() * (1 + r)).sum() for r in ranks), xs, create_graph=True)
    (sum(t.square().sum() for t in (*ys, *slopes)) / sum(1 + 3 * rank for rank in ranks)).backward()
    torch.testing.assert_close(fz.unshard(state, grads)["w"], w.grad, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("world", [1, 3])
def test_a_collective_has_the_gradients_of_one_process(ranks, world, name):
    ranks(world, check_second_derivative, name)


def check_evaluate(stage):
    state, rank = fz.init(chain(stage, **TIGHT), {"w": torch.ones(2)}, device="cpu"), fz.rank()

    def fn(params):
        flags = all_gather(torch.ones(rank, 2, dtype=torch.bool))
        return psum(params["w"]).tolist(), flags.shape, int(psum(rank)), float(pmean(rank)), axis_index()

    assert fz.evaluate(fn, state) == ([3, 3], (3, 2), 3, 1.0, rank)
    batches = [torch.full((2,), 1.0 + rank)] * rank  # one rank has none, and the last has two
    for given in (batches, fz.lockstep(batches)):
        loss, _ = fz.mean_loss(lambda p, x: psum(p["w"] @ x), state, given)
        assert loss == pytest.approx((10 + 10 + 6) / 3)


@pytest.mark.parametrize("stage", [0, 3])
def test_collectives_serve_evaluate_and_mean_loss_on_uneven_ranks(ranks, stage):
    ranks(3, check_evaluate, stage)


def check_constant_input():
    def loss_fn(params, _):
        own = params["w"][None] if fz.rank() == 0 else torch.empty(0, 2)  # it needs no gradient
        return (all_gather(own) * (1 + fz.rank())).sum()

    tx = fz.sgd(1.0)
    _, grads = fz.value_and_grad(tx, loss_fn)(fz.init(tx, {"w": torch.ones(2)}, device="cpu"), None)
    assert grads["w"].tolist() == [2, 2]


def test_a_rank_that_brings_no_rows_still_sends_its_gradient_back(ranks):
    ranks(3, check_constant_input)


def fail(x):
    raise KeyError("bad row")


FAULTS = {
    "raises": (fail, KeyError, "rank 1 raised KeyError: 'bad row'"),
    "skips": (lambda x: x, fz.FzeroError, "rank 0 is in psum.* rank 1 has finished"),
    "other kind": (all_gather, fz.FzeroError, "do not make the same collectives"),
    "other shape": (lambda x: psum(x.view(2, 1)), fz.FzeroError, "do not make the same collectives"),
    "other dtype": (lambda x: psum(x.double()), fz.FzeroError, "torch.float64"),
    "drops the result": (lambda x: psum(x).detach() + x, fz.FzeroError, "must use the results"),
    "unknown axis": (lambda x: psum(x, "rows"), fz.FzeroError, "no axis 'rows'"),
}


def check_fault(name, stage):
    (faulty, kind, text), tx = FAULTS[name], chain(stage, fz.sgd(1.0), **TIGHT)
    step = fz.make_step(tx, lambda p, meet: (meet(p["v"] * 2) @ p["w"]).sum())
    state, _ = step(fz.init(tx, {"v": torch.ones(2), "w": torch.ones(2)}, device="cpu"), psum)
    before, started = fz.full_params(state), time.monotonic()
    with pytest.raises(kind, match=text):
        step(state, faulty if fz.rank() == 1 else psum)
    assert time.monotonic() - started < 10
    ref.assert_same_bits(fz.full_params(state), before)
    assert step(state, psum)[1].loss == 6 * before["v"] @ before["w"]


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("name", FAULTS)
def test_a_rank_that_fails_or_differs_raises_on_all_and_keeps_the_state(ranks, name, stage):
    ranks(3, check_fault, name, stage)


def check_evaluate_fails_first():
    state = fz.init(fz.sgd(0.1), {"w": torch.ones(2)}, device="cpu")
    with pytest.raises(KeyError, match="bad row"):
        fz.evaluate(lambda p: (fail if fz.rank() == 1 else psum)(p["w"]), state)
    assert fz.evaluate(lambda p: psum(p["w"]), state).tolist() == [3, 3]


def test_an_error_before_the_first_collective_of_an_unsharded_evaluate_reaches_all(ranks):
    ranks(3, check_evaluate_fails_first)


def check_idle_all_to_all():
    tx = fz.sgd(0.1)
    state, step = (
        fz.init(tx, {"w": torch.ones(3)}, device="cpu"),
        fz.make_step(tx, lambda p, _: all_to_all(p["w"]).sum()),
    )
    with pytest.raises(fz.FzeroError, match=r"is in all_to_all.* rank 2 has finished"):
        step(state, fz.Microbatches([None] * (fz.rank() < 2)))
    with pytest.raises(fz.FzeroError, match="only inside a loss"):
        psum(torch.ones(()))
    with pytest.raises(fz.FzeroError, match=r"cannot cut dimension 0 of \(2,\) into 3"):
        fz.evaluate(lambda p: all_to_all(p["w"][:2]), state)
    assert axis_size() == 3


def test_what_a_collective_cannot_do_is_refused(ranks):
    ranks(3, check_idle_all_to_all)


def check_batch_norm(momentum):
    def build():
        torch.manual_seed(0)
        layers = (nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, momentum=momentum), nn.Tanh(), nn.Conv2d(3, 1, 1))
        return nn.Sequential(*layers).double()

    sizes = [[4, 1, 2], [3, 0, 2], [2, 3, None]]  # by step and rank: rows, or no microbatch at all
    parts = [
        [noise(s, r, n or 0, 2, 2, 2) + 1e3 * r for r, n in enumerate(row)] for s, row in enumerate(sizes)
    ]
    (params, apply), tx = fz.from_module(SyncBatchNorm.convert(build())), chain(3, **TIGHT)
    state, step = (
        fz.init(tx, params, device="cpu"),
        fz.make_step(tx, lambda p, x: fz.Loss(apply(p, x).sin().sum(), len(x))),
    )
    for row, xs in zip(sizes, parts, strict=True):
        state, _ = step(state, fz.Microbatches([] if row[fz.rank()] is None else [xs[fz.rank()]]))
    optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)  # noqa: E731
    model, _ = ref.train_reference(
        build(), optimizer, lambda m, x: m(x).sin().sum() / len(x), map(torch.cat, parts)
    )
    torch.testing.assert_close(fz.full_params(state), dict(model.state_dict()), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(fz.evaluate(apply, state, parts[0][0]), model.eval()(parts[0][0]).detach())


@pytest.mark.parametrize("momentum", [0.1, None])
def test_synchronised_batch_norm_is_batch_norm_on_the_global_batch(ranks, momentum):
    ranks(3, check_batch_norm, momentum)


def test_a_batch_norm_with_a_forward_of_its_own_is_not_converted():
    fused = type("Fused", (nn.BatchNorm1d,), {"forward": lambda self, x: F.relu(x)})
    with pytest.raises(fz.FzeroError, match="'1' is a Fused"):
        SyncBatchNorm.convert(nn.Sequential(nn.BatchNorm1d(2), fused(2)))


def test_the_planner_counts_collectives_in_the_loss():
    def sent(meet):
        params = {"w": torch.empty(1000, device="meta")}
        return fz.plan(
            fz.sgd(0.1), params, world_size=4, loss_fn=lambda p, _: meet(p["w"] * 2).sum()
        ).sent_bytes

    def all_reduce(nbytes):
        return 2 * nbytes * 3 // 4

    forward, backward, shared_count = all_reduce(4000), all_reduce(4000), all_reduce(8)
    assert sent(psum) - sent(lambda x: x) == forward + backward + shared_count
