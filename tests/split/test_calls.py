"""Tensor and expert parallelism written by hand: batches, seeds, metrics, idle ranks and faults."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fzero as fz
from fzero.checkpoint import files
from fzero.collectives import all_to_all, axis_size, psum
from tests import reference as ref
from tests.support import noise

SHAPES = {"up": (8, 4), "down": (4, 8), "experts": (4, 4, 4)}
TENSOR = {"up": fz.Split("tensor", 0), "down": fz.Split("tensor", 1)}
EXPERT = {"experts": fz.Split("expert", 0, same_batch=False)}
MESH = {"expert": 2, "tensor": 2}


def weights(dtype=torch.float64):
    return {name: noise(0, n, *shape).to(dtype) / 2 for n, (name, shape) in enumerate(SHAPES.items())}


def chain(stage, *more, split=TENSOR | EXPERT, mesh=MESH):
    layout = fz.shard_optimizer(fz.zero(stage, split=split), mesh=mesh, replicate_below=0)
    return fz.chain(fz.accumulate(3), fz.sgd(0.1, momentum=0.9), layout, *more)


def whole_forward(w, x):
    hidden = torch.tanh(x @ w["up"].T) @ w["down"].T
    return torch.einsum("bi,bij->bj", hidden, w["experts"][x.argmax(1)])


def split_forward(w, x):
    hidden = psum(torch.tanh(x @ w["up"].T) @ w["down"].T, "tensor")
    chosen, order = x.argmax(1).sort()
    own = len(w["experts"])
    sizes = torch.bincount(chosen // own, minlength=axis_size("expert"))
    rows, local = (all_to_all(each, "expert", sizes=sizes) for each in (hidden[order], chosen % own))
    done = torch.einsum("bi,bij->bj", rows, w["experts"][local])
    return all_to_all(done, "expert", sizes=all_to_all(sizes, "expert"))[order.argsort()]


def loss_fn(w, x):
    errors = checkpoint(split_forward, w, x.to(w["up"].dtype), use_reentrant=False) - x
    w["seen"] += len(x)
    return fz.Loss(errors.square().sum(), len(x), {"rows": fz.Aux(len(x), "sum"), "x": fz.Aux(x, "concat")})


# By step and batch, the rows of each microbatch: uneven, empty, fewer, and none at all.
ROWS = [([3, 1], [5, 2]), ([4], [0]), ([2, 3, 1], [6]), ([], [1, 2]), ([], [])]


def microbatches(step, index):
    return [noise(step, 10 * index + n, rows, 4) for n, rows in enumerate(ROWS[step][index])]


def initial(tx, dtype=torch.float64):
    return fz.init(tx, weights(dtype) | {"seen": fz.Buffer(torch.tensor(0), merge="sum")}, device="cpu")


def all_rows(step):
    return torch.cat([x for index in range(2) for x in microbatches(step, index)])


def whole_loss(w, step):
    return (whole_forward(w, all_rows(step)) - all_rows(step)).square().sum() / len(all_rows(step))


def one_process():
    sgd = lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)  # noqa: E731
    return ref.train_reference(torch.nn.ParameterDict(weights()), sgd, whole_loss, range(4))


def train_unevenly(stages):
    model, expected = one_process()
    for stage in stages:
        tx = chain(stage)
        state, step, (index, count), history = initial(tx), fz.make_step(tx, loss_fn), fz.data_shard(tx), []
        assert (index, count) == (fz.rank() // 2, 2)
        for number in range(4):
            state, metrics = step(state, fz.Microbatches(microbatches(number, index)))
            history.append((metrics.loss.item(), metrics.grad_norm.item()))
            assert metrics.aux["rows"] == len(all_rows(number))
            ref.assert_same_bits(metrics.aux["x"], all_rows(number))
        state, metrics = step(state, fz.Microbatches([]))
        assert metrics.skipped
        ref.assert_same_history(history, expected, 1e-9)
        ref.assert_same_weights(state, model, 1e-9)
        assert state.params["seen"] == sum(len(all_rows(number)) for number in range(4))
        for number in range(4):
            loss, aux = fz.mean_loss(loss_fn, state, microbatches(number, index))
            torch.testing.assert_close(loss, whole_loss(model, number).detach(), rtol=1e-9, atol=0)
            assert aux["rows"] == len(all_rows(number))
    assert fz.evaluate(lambda w: (w["down"].shape, w["experts"].shape), state) == ((4, 4), (2, 4, 4))


def test_uneven_and_idle_ranks_follow_one_process(ranks, transport):
    ranks(4, train_unevenly, (1, 3) if transport == "shared" else (0, 2))


def in_sixteen_bits():
    model, _ = one_process()
    for dtype, tolerance in ((torch.bfloat16, 0.1), (torch.float16, 0.02)):
        tx = chain(3, fz.mixed_precision(dtype, loss_scale=64.0, grad_dtype=dtype))
        state, step = initial(tx, torch.float32), fz.make_step(tx, loss_fn)
        for number in range(4):
            state, _ = step(state, fz.Microbatches(microbatches(number, fz.data_shard(tx)[0])))
        for name, expected in model.items():
            moved = (expected - weights()[name]).norm()
            assert (fz.full_params(state)[name] - expected).norm() < tolerance * moved


def test_mixed_precision_stays_near(ranks):
    ranks(4, in_sixteen_bits)


def forgetting_a_psum():
    tx = chain(1, split=TENSOR)
    with pytest.warns(UserWarning, match="return different losses"):
        fz.make_step(tx, lambda w, x: w["up"].square().sum())(initial(tx), torch.ones(3))


def test_a_term_on_a_block_alone_is_warned_of(ranks):
    ranks(4, forgetting_a_psum)


def draws_and_data():
    tx, masks = chain(1, split={"*": fz.Split("tensor", None)}), []

    def dropping(w, rows):
        masks.append(F.dropout(torch.ones(64)).tolist())
        return w["up"].sum()

    loader = fz.extras.Loader(range(7), 4, layout=tx, accumulation_steps=1)
    state, batches = initial(tx), list(loader)
    fz.make_step(tx, dropping)(state, batches[0])
    return masks, [row for batch in batches for part in batch for row in part.tolist()]


def test_seeds_and_the_loader_follow_the_data_axes(ranks):
    first, twin, other, others_twin = ranks(4, draws_and_data)
    assert (first, other) == (twin, others_twin)
    assert first[0] != other[0]
    assert sorted(first[1] + other[1]) == list(range(7))


def faults(folder):
    tx = chain(3)
    state, step = initial(tx), fz.make_step(tx, loss_fn)
    own = fz.Microbatches(microbatches(0, fz.data_shard(tx)[0]))
    for differing in (noise(0, fz.rank() == 3, 3, 4), {"n": fz.rank() == 3, "x": torch.ones(3)}):
        with pytest.raises(fz.FzeroError, match=r"ranks 2 and 3 passed different batches.*\['tensor'\]"):
            step(state, differing)
        with pytest.raises(fz.FzeroError, match="ranks 2 and 3 passed different batches"):
            fz.mean_loss(loss_fn, state, [differing])

    def failing(w, x):
        loss = loss_fn(w, x)
        return loss if fz.rank() != 1 else 1 / 0

    with pytest.raises(ZeroDivisionError, match="rank 1"):
        fz.make_step(tx, failing)(state, own)
    with pytest.raises(fz.FzeroError, match=r"out of microbatches.*psum would mix"):
        uneven = fz.Microbatches(microbatches(2, fz.data_shard(tx)[0]))
        fz.make_step(tx, lambda w, x: psum(loss_fn(w, x).total))(state, uneven)
    with pytest.raises(fz.FzeroError, match="sizes must have a number for each of 2 ranks"):
        fz.evaluate(lambda w: all_to_all(torch.ones(3), "expert", sizes=[1, 1]), state)
    with pytest.raises(fz.FzeroError, match="first state is not split alike"):
        fz.evaluate(lambda w, teacher: None, fz.init(fz.sgd(0.1), weights()), state)
    with pytest.raises(fz.FzeroError, match="Eigenvalue does not serve"):
        fz.extras.Eigenvalue("")(loss_fn, state, own)
    full = mock.patch.object(
        files, "write", side_effect=OSError("disk full") if fz.rank() == 2 else files.write
    )
    with full, pytest.raises(OSError, match="disk full"):
        fz.save(folder, state)
    state, metrics = step(state, own)
    fz.save(folder, state)
    return metrics.loss.item()


def test_faults_raise_on_all_ranks_and_leave_the_state_usable(ranks, tmp_path):
    assert ranks(4, faults, tmp_path) == pytest.approx([whole_loss(weights(), 0).item()] * 4, rel=1e-12)


def refusals():
    split = fz.Split
    for given, mesh, message in [
        ({"up": split("model", 0)}, MESH, "names the axis 'model', which is missing"),
        ({"upp": split("tensor", 0)}, MESH, "'upp' matches nothing"),
        ({"up": split("tensor", 2)}, MESH, "no dimension 2"),
        ({"odd": split("tensor", 0)}, MESH, "2 ranks, which does not divide dimension 0 of 'odd'"),
        ({"*": split("tensor", 0)}, MESH, "'table' is a buffer"),
        ({"up": (split("tensor", 0), split("expert", -2))}, MESH, "cut 'up' along one dimension"),
        ({"up": (split("tensor", 0, heads=2), split("expert", None, heads=2))}, MESH, "'up' has 2 heads"),
    ]:
        with pytest.raises(fz.FzeroError, match=message):
            params = {"table": fz.Buffer(torch.ones(2)), "odd": torch.ones(3)} | weights()
            fz.init(chain(1, split=given, mesh=mesh), params)


def test_a_split_that_cannot_be_is_refused_at_the_start(ranks):
    ranks(4, refusals)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fz.Split(0, "tensor"), "axis must be the name"),
        (lambda: fz.Split("tensor", 0.5), "dim must be"),
        (lambda: fz.zero(3, split={"w": ("tensor", 0)}), "must map patterns to splits"),
        (lambda: fz.zero(3, split=fz.Split("tensor", 0)), "must map patterns to splits"),
        (lambda: fz.zero(3, overrides={"w": fz.zero(1, split=TENSOR)}), "move it to the outer spec"),
        (lambda: fz.zero(3, split=EXPERT | {"w": fz.Split("expert", 0)}), "differs from the others"),
    ],
)
def test_a_malformed_split_is_refused(make, message):
    with pytest.raises(fz.FzeroError, match=message):
        make()


def hooks_and_edits():
    tx, params = chain(0, split=TENSOR), weights()
    params["down"].requires_grad_().register_hook(lambda grad: grad.flip(1))
    state, x = fz.init(tx, params), noise(0, 0, 3, 4)
    block = slice(fz.rank() % 2 * 4, fz.rank() % 2 * 4 + 4)
    ref.assert_same_bits(state.params["down"], weights()["down"][:, block])
    _, grads = fz.value_and_grad(tx, lambda w, x: psum(x @ w["down"] @ w["up"], "tensor").sum() / 3)(state, x)
    whole = {name: w.requires_grad_() for name, w in weights().items()}
    ((x @ whole["down"] @ whole["up"]).sum() / 9).backward()
    torch.testing.assert_close(fz.unshard(state, grads)["down"], whole["down"].grad.flip(1))
    edited = state.replace(params={"down": 2 * weights()["down"], "up": 3 * state.params["up"]})
    ref.assert_same_bits(fz.full_params(edited)["down"], 2 * weights()["down"])
    ref.assert_same_bits(fz.full_params(edited)["up"], 3 * weights()["up"])


def test_hooks_and_edits_speak_of_whole_tensors(ranks):
    ranks(4, hooks_and_edits)
