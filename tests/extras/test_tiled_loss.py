import pytest
import torch
from torch.nn import functional as F

import fzero as fz
from fzero.extras import tiled_cross_entropy
from tests.support import TIGHT, chain, check_function, noise, peak_allocated

WIDTH, CLASSES = 6, 11


def _labels(step, rank, *shape):
    labels = torch.randint(CLASSES, shape, generator=torch.Generator().manual_seed(10 * step + rank))
    labels[0, :2] = -100
    return labels


def _capped_with_adapter(p):
    return lambda x: 3 * torch.tanh((F.linear(x, p["head"], p["bias"]) + x @ p["down"] @ p["up"]) / 3)


def _params():
    shapes = {"body": (WIDTH, WIDTH), "head": (CLASSES, WIDTH), "bias": (CLASSES,)}
    shapes |= {"down": (WIDTH, 2), "up": (2, CLASSES)}
    return {name: noise(9, number, *shape) for number, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize("tile", [1, 4, 10, 99])
@pytest.mark.parametrize("as_function", [False, True])
def test_the_loss_and_its_gradients_are_those_of_whole_logits(tile, as_function):
    p = {name: x.requires_grad_() for name, x in _params().items()}
    hidden, labels = noise(0, 0, 2, 5, WIDTH).requires_grad_(), _labels(0, 0, 2, 5)
    head = _capped_with_adapter(p) if as_function else p["head"]
    loss = tiled_cross_entropy(hidden, head, labels, tile=tile)
    logits = head(hidden) if as_function else hidden @ head.T
    expected = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    ours, theirs = (
        torch.autograd.grad(x, [hidden, *p.values()], materialize_grads=True) for x in (loss.total, expected)
    )
    torch.testing.assert_close((loss.total, ours), (expected, theirs))
    assert loss.count == 8


def test_nothing_counts_without_labels_or_tokens():
    hidden, head = torch.ones(3, WIDTH, requires_grad=True), torch.ones(CLASSES, WIDTH)
    for rows in (3, 0):
        loss = tiled_cross_entropy(hidden[:rows], head, torch.full((rows,), 7), ignore_index=7)
        assert (loss.total, loss.count) == (0, 0)
        assert not torch.autograd.grad(loss.total, hidden)[0].any()


def test_a_head_with_dropout_draws_the_same_mask_in_backward():
    hidden, head = noise(0, 0, 2, 5, WIDTH).requires_grad_(), _params()["head"]

    def loss_of(hidden):
        torch.manual_seed(0)
        return tiled_cross_entropy(hidden, lambda x: F.dropout(x) @ head.T, _labels(0, 0, 2, 5), tile=3).total

    assert torch.autograd.gradcheck(loss_of, hidden)


def _train_on_sharded_weights():
    def loss_of(p, step, rank):
        hidden = noise(step, rank, 2, 3 + 4 * rank, WIDTH) @ p["body"]  # the ranks' numbers of tiles differ
        labels, head = _labels(step, rank, *hidden.shape[:2]), _capped_with_adapter(p)
        if isinstance(p["head"], torch.nn.Parameter):  # the reference
            logits = (head(hidden), hidden @ p["head"].T)
            return sum(F.cross_entropy(x.flatten(0, 1), labels.flatten()) for x in logits)
        losses = [tiled_cross_entropy(hidden, each, labels, tile=4) for each in (head, p["head"])]
        return sum(loss.total / loss.count for loss in losses)

    check_function(_params(), loss_of)


def test_sharded_weights_train_as_in_one_process(ranks):
    ranks(2, _train_on_sharded_weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_with_a_frozen_head(dtype):
    params = {name: _params()[name].float() for name in ("body", "head")}
    inputs, labels = noise(0, 0, 2, 20, WIDTH).to(dtype), _labels(0, 0, 2, 20)
    scale = 256.0 if dtype == torch.float16 else None
    tx = chain(3, fz.mixed_precision(dtype, loss_scale=scale), fz.sgd(1.0), **TIGHT)
    state = fz.init(tx, params | {"head": fz.Frozen(params["head"])})
    step = fz.make_step(tx, lambda p, x: tiled_cross_entropy(x @ p["body"], p["head"], labels, tile=7))
    state, metrics = step(state, inputs)
    body = params["body"].to(dtype).requires_grad_()
    logits = F.linear(inputs @ body, params["head"].to(dtype)).float()
    expected = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    expected.backward()
    torch.testing.assert_close(metrics.loss, expected.detach())
    moved = params["body"] - fz.full_params(state)["body"]
    assert (moved - body.grad).norm() < 2 * torch.finfo(dtype).eps * moved.norm()


@pytest.mark.parametrize("form", ["weight", "module", "derived", "autocast"])
def test_the_gradients_of_many_tiles_add_up_in_fp32(form):
    hidden, labels = (noise(0, 0, 1, 256, WIDTH) + 1).bfloat16(), _labels(0, 0, 1, 256).clamp(max=2)
    layer = torch.nn.Linear(WIDTH, CLASSES, dtype=torch.float32 if form == "autocast" else torch.bfloat16)
    layer.load_state_dict({"weight": _params()["head"].bfloat16() / 8, "bias": torch.zeros(CLASSES)})
    derived = layer.weight * 1
    head = {"weight": layer.weight, "derived": lambda x: x @ derived.T}.get(form, layer)
    with torch.autocast("cpu", enabled=form == "autocast"):
        total = tiled_cross_entropy(hidden, head, labels, tile=1).total
    exact = layer.weight.detach().double().requires_grad_()
    F.cross_entropy(hidden[0].double() @ exact.T, labels[0], reduction="sum").backward()
    for _ in range(2):  # a second backward starts afresh
        (grad,) = torch.autograd.grad(total, layer.weight, retain_graph=True)
        assert (grad - exact.grad).norm() < 2**-8 * exact.grad.norm()  # one rounding


def test_the_peak_is_that_of_a_tile():
    hidden, head = torch.ones(2048, 4, requires_grad=True), torch.ones(512, 4, requires_grad=True)
    labels = torch.zeros(2048, dtype=torch.int64)
    peak, _ = peak_allocated(lambda: tiled_cross_entropy(hidden, head, labels, tile=64).total.backward())
    assert peak < 5 * 64 * 512 * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"labels": torch.zeros(3, 2).long()},
            r"labels of shape \(2, 3\), not torch.int64 of shape \(3, 2\)",
        ),
        ({"labels": torch.zeros(2, 3)}, "not torch.float32"),
        ({"labels": [0, 1]}, "not Tensor, Tensor and list"),
        ({"head": torch.ones(4, 5)}, r"must be \(vocabulary, 4\)"),
        ({"head": "lm_head"}, "a weight or a function, not 'lm_head'"),
        ({"head": lambda x: x.sum(0)}, "a row of logits for each token"),
        ({"tile": 0}, "positive number of tokens, not 0"),
    ],
)
def test_bad_input(changes, message):
    good = {"hidden": torch.ones(2, 3, 4), "head": torch.ones(5, 4), "labels": torch.zeros(2, 3).long()}
    with pytest.raises(fz.FzeroError, match=message):
        tiled_cross_entropy(**good | changes)
