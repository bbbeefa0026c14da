import pytest
import torch
from torch import nn

import fzero as fz
from fzero.extras import Eigenvalue
from tests.extras.models import LAYERS, loss_fn, make_params, make_rows, sharded

PRECISE = Eigenvalue("layers", max_iter=500, tol=1e-9, stability=0)


def dominant(hessian):
    return float(max(torch.linalg.eigvalsh(hessian), key=abs))


def exact(rows):
    def of_layer(index):
        def mean_loss(flat):
            params = make_params()
            params["layers"][index] = {"w": flat[:9].view(3, 3), "b": flat[9:]}
            return loss_fn(params, rows).total / len(rows)

        layer = make_params()["layers"][index]
        flat = torch.cat([layer["w"].flatten(), layer["b"]])
        return dominant(torch.autograd.functional.hessian(mean_loss, flat))

    return {f"layers.{index}": of_layer(index) for index in range(LAYERS)}


def test_plain_params_match_the_exact_hessian_and_stay_untouched():
    params, rows = make_params(), make_rows(7)
    before = torch.get_rng_state()
    assert PRECISE(loss_fn, params, rows) == pytest.approx(exact(rows), rel=1e-7)
    assert torch.equal(torch.get_rng_state(), before) and not params["layers"][0]["w"].requires_grad
    torch.testing.assert_close(params, make_params(), rtol=0, atol=0)


def test_a_state_for_inference_is_measured_too():
    state, rows = fz.init(sharded(3), make_params(), device="cpu"), make_rows(7)
    assert PRECISE(loss_fn, state, rows) == pytest.approx(exact(rows), rel=1e-7)


def on_ranks(stage, directory):
    offload = {"offload_params": fz.Disk(directory)} if directory else {}
    tx = fz.chain(fz.accumulate(2), fz.sgd(0.1), sharded(stage, **offload))
    state, rows = fz.init(tx, make_params(), device="cpu"), make_rows(7)
    batch = fz.Microbatches([[rows[:1], rows[1:5]], [rows[5:]], []][fz.rank()])
    values = Eigenvalue("layers", 2, tol=1e-7, stability=0)(loss_fn, state, batch)
    return values, float(fz.make_step(tx, loss_fn)(state, batch)[1].loss)


@pytest.mark.parametrize(
    "stage, disk", [(1, False), (3, False), pytest.param(3, True, marks=pytest.mark.slow)]
)
def test_a_sharded_state_gives_the_hessian_of_the_global_batch_and_trains_on(ranks, tmp_path, stage, disk):
    rows, results = make_rows(7), ranks(3, on_ranks, stage, tmp_path if disk else None)
    assert results[0] == results[1] == results[2]
    assert results[0][0] == pytest.approx(dict(list(exact(rows).items())[:2]), rel=1e-5)
    assert results[0][1] == pytest.approx(float(loss_fn(make_params(), rows).total) / 7)


def fails_on_one_rank(stage):
    def bad(params, rows):
        if fz.rank() == 1:
            raise KeyError("labels")
        return loss_fn(params, rows)

    with pytest.raises(KeyError, match=r"rank 1.*labels"):
        PRECISE(bad, fz.init(sharded(stage), make_params(), device="cpu"), make_rows(2))
    return True


@pytest.mark.parametrize("stage", [0, 3])
def test_an_error_on_one_rank_reaches_all(ranks, stage):
    assert all(ranks(3, fails_on_one_rank, stage))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bit_states_come_close(dtype, autocast):
    tx = fz.chain(fz.mixed_precision(dtype, autocast=autocast), fz.sgd(0.1), sharded(3))
    state, rows = fz.init(tx, make_params(torch.float32), device="cpu"), make_rows(7)
    assert Eigenvalue("layers", tol=1e-3)(loss_fn, state, rows) == pytest.approx(exact(rows), rel=0.05)


def test_a_module_with_fused_attention_and_dropout():
    torch.manual_seed(0)
    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 2, batch_first=True), nn.Linear(4, 1)).double()
    model[0].requires_grad_(False).self_attn.in_proj_bias.requires_grad_()
    params, apply = fz.from_module(model)
    x = torch.randn(2, 5, 4, dtype=torch.float64)
    values = Eigenvalue("", 1, max_iter=300, tol=1e-8, stability=0)(
        lambda params, x: apply(params, x).square().mean(),
        fz.init(fz.chain(fz.sgd(0.1), sharded(3)), params, device="cpu"),
        x,
    )

    def mean_loss(flat):
        weights = {"0.self_attn.in_proj_bias": flat}
        return torch.func.functional_call(model.eval(), weights, x).square().mean()

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        hessian = torch.autograd.functional.hessian(mean_loss, model[0].self_attn.in_proj_bias)
    assert values == pytest.approx({"0": dominant(hessian)}, rel=1e-5)


def test_flat_unused_frozen_and_non_finite_blocks_give_zero():
    params = {
        "layers": [torch.ones(2), torch.ones(2), fz.Frozen(torch.ones(2)), torch.zeros(2), torch.ones(2)]
    }

    def loss(params, _):
        linear, _, frozen, at_a_pole, curved = params["layers"]
        return (linear + frozen**2 + at_a_pole.sqrt() - 2 * curved**2).sum()

    values = PRECISE(loss, params, None)
    assert list(values.values()) == pytest.approx([0, 0, 0, 0, -4])


def test_random_draws_repeat_in_every_product_and_buffers_are_left_alone():
    params, draws = {"layers": [torch.ones(2)], "seen": fz.Buffer(torch.tensor(0))}, []

    def loss(params, _):
        params["seen"].add_(1)
        draws.append(float(torch.rand(())))
        return (torch.tensor([1.0, 0.9]) * params["layers"][0] ** 2).sum()

    Eigenvalue("layers", max_iter=4, tol=0)(loss, params, None)
    assert draws == draws[:1] * 4 and params["seen"].value == 0


def test_relative_values_and_the_interval():
    assert Eigenvalue.relative({"a": -8.0, "b": 2.0, "c": 0.0}) == {"a": 1.0, "b": 0.25, "c": 1.0}
    assert [Eigenvalue("layers", every=2).due(step) for step in range(3)] == [True, False, True]


@pytest.mark.parametrize("blocks", [("encoder",), ("layers", 4)])
def test_missing_blocks_are_reported_with_real_paths(blocks):
    with pytest.raises(fz.FzeroError, match=rf"{blocks[0]}.*layers\.0\.w"):
        Eigenvalue(*blocks)(loss_fn, make_params(), make_rows(2))
