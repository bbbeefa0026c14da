"""A compiled loss gets from collectives what one process computes, and fzero's own code is not compiled."""

import copy

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.collectives import SyncBatchNorm, all_gather, all_to_all, axis_index, axis_size, pmean, psum
from tests import reference as ref
from tests.support import TIGHT, chain, noise


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="eager")


def compiled_parts_of_fzero():
    """The names of those that torch.compile has taken for frames of their own since its last reset."""
    codes = (each() for each in torch._dynamo.convert_frame.input_codes.seen)
    return {code.co_name for code in codes if code and code.co_filename.startswith(fz.__path__[0])}


def check_values():
    def fn(params, x):
        assert torch.compiler.is_compiling()
        return psum(x), pmean(x), all_gather(x, dim=1), all_to_all(x), axis_index(), axis_size()

    state, fast, rank = fz.init(fz.sgd(0.1), {"w": torch.ones(())}, device="cpu"), compiled(fn), fz.rank()
    for number in range(2):
        xs = [noise(number, r, 2, 3) for r in range(2)]
        expected = sum(xs), sum(xs) / 2, torch.cat(xs, 1), torch.stack([x[rank] for x in xs]), rank, 2
        torch.testing.assert_close(fz.evaluate(fast, state, xs[rank]), expected)
    assert not compiled_parts_of_fzero()


def test_each_collective_gives_its_own_result(ranks):
    ranks(2, check_values)


def check_loss(stage):
    def loss_fn(params, x):
        own = x.requires_grad_() @ params["w"]
        total = (own @ all_gather(own).T).logsumexp(1).sum() / psum(x.detach().square().sum())
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        return total + slope.square().sum()

    w, xs = noise(0, 0, 4, 4), [noise(1, r, 3 + r, 4) for r in range(2)]
    tx, fast = chain(stage, **TIGHT), compiled(loss_fn)
    state = fz.init(tx, {"w": w}, device="cpu")
    x, w = torch.cat(xs).requires_grad_(), w.clone().requires_grad_()
    total = (x @ w @ (x @ w).T).logsumexp(1).sum() / x.detach().square().sum()
    ((total + torch.autograd.grad(total, x, create_graph=True)[0].square().sum()) / 2).backward()
    for _ in range(2):
        _, grads = fz.value_and_grad(tx, fast)(state, xs[fz.rank()].clone())
        torch.testing.assert_close(fz.unshard(state, grads)["w"], w.grad)
    plain = compiled(lambda p, x: (x @ p["w"] @ all_gather(x).T).logsumexp(1).sum() / psum(x.square().sum()))
    expected = (x @ w @ x.T).logsumexp(1).sum() / x.square().sum() / 2
    assert float(fz.mean_loss(plain, state, [xs[fz.rank()]])[0]) == pytest.approx(expected.item())


@pytest.mark.parametrize("stage", [0, 3])
def test_a_compiled_loss_has_the_value_and_the_gradient_of_one_process(ranks, stage):
    ranks(2, check_loss, stage)


def check_batch_norm():
    torch.manual_seed(0)
    layers = [each for n in range(2, 12) for each in (nn.Linear(n, n + 1), nn.BatchNorm1d(n + 1), nn.Tanh())]
    twin = nn.Sequential(*layers).double()
    params, apply = fz.from_module(compiled(SyncBatchNorm.convert(copy.deepcopy(twin))))
    tx, batches = chain(3, fz.sgd(0.1), **TIGHT), [noise(number, 0, 7, 2) for number in range(2)]
    state = fz.init(tx, params, device="cpu")
    step = fz.make_step(tx, lambda p, x: fz.Loss(apply(p, x).sin().sum(), len(x)))
    for x in batches:
        state, _ = step(state, x.split(5)[fz.rank()])
    twin, _ = ref.train_reference(
        twin, lambda m: torch.optim.SGD(m.parameters(), 0.1), lambda m, x: m(x).sin().sum() / len(x), batches
    )
    trained = {name.removeprefix("_orig_mod."): x for name, x in fz.full_params(state).items()}
    torch.testing.assert_close(trained, dict(twin.state_dict()))
    assert not compiled_parts_of_fzero()


def test_a_compiled_model_with_sharded_weights_may_hold_synchronised_batch_norm(ranks):
    ranks(2, check_batch_norm)


def check_nested_call():
    teacher = fz.init(fz.sgd(0.1), {"w": torch.full((2,), 3.0)}, device="cpu")

    def loss_fn(params, x):
        target, _ = fz.mean_loss(lambda p, x: p["w"] @ psum(x), teacher, [x])
        return params["w"] @ psum(x) * target * fz.evaluate(lambda p: p["w"][0] / 3, teacher)

    tx, fast = fz.sgd(0.1), compiled(loss_fn)
    state = fz.init(tx, {"w": torch.ones(2)}, device="cpu")
    for scale in (1.0, 2.0):
        _, grads = fz.value_and_grad(tx, fast)(state, torch.full((2,), scale * (1 + fz.rank())))
        assert grads["w"].tolist() == [54 * scale**2] * 2


def test_a_compiled_loss_may_make_a_call_of_its_own(ranks):
    ranks(2, check_nested_call)
