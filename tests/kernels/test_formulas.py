"""Every backend against float64: torch.optim where it has the optimizer, the paper's formula for LAMB."""

import math

import pytest
import torch

import fzero_kernels as fk
from tests.kernels.cases import DTYPES, assert_keeps, assert_rounds_to, assert_same, exact


def optim_step(make, params, grads, scale, state, **options):
    """One float64 step of a torch optimizer, in place, from the given state."""
    optimizer = make(params, foreach=False, **options)
    for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
        param.grad = grad * scale
        optimizer.state[param] = {name: values[index] for name, values in state.items()}
    optimizer.step()


def test_sum_squares_matches_float64_and_shows_every_inf_and_nan(target):
    def check(case):
        tensors = case.poison(case.tensors())
        want = torch.stack([tensor.square().sum() for tensor in exact(tensors)])
        got = fk.sum_squares(tensors, backend=target.backend)
        torch.testing.assert_close(got.cpu(), want, rtol=1e-12, atol=0, equal_nan=True)
        norm, overflow = fk.norm(tensors, backend=target.backend)
        torch.testing.assert_close(norm.cpu(), want.sum().sqrt(), rtol=1e-12, atol=0, equal_nan=True)
        assert overflow.item() == any(not tensor.isfinite().all() for tensor in tensors)

    target.for_all(check)


@pytest.mark.parametrize("dtype", DTYPES)
def test_extreme_finite_values_neither_overflow_nor_vanish(target, dtype):
    info = torch.finfo(dtype)
    values = [info.max, info.tiny, info.tiny * info.eps]
    tensors = [torch.full((1030,), value, dtype=dtype, device=target.device) for value in values]
    got = fk.sum_squares(tensors, backend=target.backend).tolist()
    assert got == pytest.approx([1030 * value**2 for value in values], rel=1e-12, abs=0)


def test_adam_matches_torch_optim(target):
    def check(case):
        moments = case.pick(*DTYPES)
        params, grads = case.tensors(), case.tensors()
        state = {"exp_avg": case.tensors(moments), "exp_avg_sq": case.tensors(moments, positive=True)}
        if amsgrad := case.pick(False, True):
            state["max_exp_avg_sq"] = case.tensors(moments, positive=True)
        copies = case.pick(True, False) and case.tensors()
        case.poison(grads)
        step, scale, decoupled = case.pick(1, 2, 1000), case.pick(1.0, -0.37), case.pick(True, False)
        options = {"lr": 0.05, "betas": case.pick((0.9, 0.999), (0.0, 0.5)), "eps": case.pick(1e-8, 0.1)}
        options["weight_decay"] = case.pick(0.1, 0.0)
        want, before = exact(params), exact(grads)
        want_state = {name: exact(values) for name, values in state.items()}
        counts = {"step": [torch.tensor(step - 1.0) for _ in params]}
        make = torch.optim.AdamW if decoupled else torch.optim.Adam
        optim_step(make, want, before, scale, want_state | counts, amsgrad=amsgrad, **options)
        fk.adam_(
            *(params, grads, state["exp_avg"], state["exp_avg_sq"]),
            max_nus=state.get("max_exp_avg_sq"),
            copies=copies or None,
            **case.scalars(options | {"step": step, "grad_scale": scale, "decoupled": decoupled}),
        )
        assert_keeps(params, want)
        assert_same(grads, before)
        assert_keeps(state["exp_avg_sq"], want_state["exp_avg_sq"])
        assert_keeps(state.get("max_exp_avg_sq", []), want_state.get("max_exp_avg_sq", []))
        # torch's lerp makes NaN of an infinite gradient for some betas, and Inf for others.
        unify = lambda tensors: [t.nan_to_num(math.nan, math.nan, math.nan) for t in tensors]  # noqa: E731
        assert_keeps(unify(state["exp_avg"]), unify(want_state["exp_avg"]))
        if copies:
            assert_same(copies, params)

    target.for_all(check)


def test_adam_without_bias_correction_uses_the_raw_moments(target):
    p, g, mu, nu = (torch.full((3,), value, device=target.device) for value in (1.0, 2.0, 0.0, 0.0))
    fk.adam_([p], [g], [mu], [nu], step=1, lr=0.1, bias_correction=False, backend=target.backend)
    assert p.tolist() == pytest.approx([1 - 0.1 * 0.2 / math.sqrt(0.004)] * 3, rel=1e-6)


def test_sgd_matches_torch_optim(target):
    def check(case):
        params, grads, copies = case.tensors(), case.poison(case.tensors()), case.tensors()
        options = {"lr": 0.05, "weight_decay": case.pick(0.1, 0.0)} | case.pick(
            {"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.9, "nesterov": True}, {"dampening": 0.3}
        )
        momenta = case.tensors() if "momentum" in options or case.pick(False, True) else None
        step, scale = case.pick(5, 1), case.pick(1.0, -0.37)
        want, want_momenta = exact(params), exact(momenta or [])
        warm = step > 1 and "momentum" in options
        optim_step(
            torch.optim.SGD,
            want,
            exact(grads),
            scale,
            {"momentum_buffer": want_momenta} if warm else {},
            **options,
        )
        fk.sgd_(
            params,
            grads,
            momenta,
            copies=copies,
            **case.scalars(options | {"step": step, "grad_scale": scale}),
        )
        assert_keeps(params, want)
        assert_same(copies, params)
        if warm:
            assert_keeps(momenta, want_momenta)

    target.for_all(check)


def test_sgd_starts_its_momentum_at_the_undamped_gradient(target):
    p, g, momentum = (torch.full((3,), value, device=target.device) for value in (1.0, 2.0, math.nan))
    fk.sgd_([p], [g], [momentum], step=1, lr=0.25, momentum=0.9, dampening=0.5, backend=target.backend)
    assert (momentum.tolist(), p.tolist()) == ([2.0] * 3, [0.5] * 3)


def test_lion_matches_its_formula(target):
    def check(case):
        params, grads, mus, copies = (case.tensors() for _ in range(4))
        step, scale, decay = case.pick(1, 7), case.pick(1.0, -0.37, 0.0), case.pick(0.1, 0.0)
        b1 = case.pick(0.9, 0.0)
        pairs = list(zip(exact(mus), exact(grads), strict=True))
        signs = [(b1 * mu + (1 - b1) * scale * g).sign() for mu, g in pairs]
        want = [p - 0.05 * (sign + decay * p) for p, sign in zip(exact(params), signs, strict=True)]
        options = {"step": step, "lr": 0.05, "betas": (b1, 0.99), "grad_scale": scale, "weight_decay": decay}
        fk.lion_(params, grads, mus, copies=copies, **case.scalars(options))
        assert_keeps(params, want)
        assert_keeps(mus, [0.99 * mu + 0.01 * scale * g for mu, g in pairs])
        assert_same(copies, params)

    target.for_all(check)


def test_an_average_matches_lerp(target):
    def check(case):
        averages, params = case.tensors(), case.tensors()
        before = exact(params)
        want = [mean.lerp(p, 0.3) for mean, p in zip(exact(averages), before, strict=True)]
        fk.average_(averages, params, **case.scalars({"decay": 0.7}))
        assert_rounds_to(averages, want)
        assert_same(params, before)

    target.for_all(check)


def test_lamb_matches_its_formula(target):
    def check(case):
        moments = case.pick(*DTYPES)
        params, grads, copies = case.tensors(), case.poison(case.tensors()), case.tensors()
        mus, nus = case.tensors(moments), case.tensors(moments, positive=True)
        if case.pick(False, True):
            params[0].zero_()
        step, scale, decay, eps = (
            case.pick(1, 7),
            case.pick(1.0, -0.37),
            case.pick(0.1, 0.0),
            case.pick(1e-6, 0.1),
        )
        unbias, inside, bounds = (
            case.pick(True, False),
            case.pick(False, True),
            case.pick((0, math.inf), (1.5, 2)),
        )
        want = exact(params)
        want_mus = [0.9 * mu + 0.1 * scale * g for mu, g in zip(exact(mus), exact(grads), strict=True)]
        want_nus = [
            0.999 * nu + 0.001 * (scale * g) ** 2 for nu, g in zip(exact(nus), exact(grads), strict=True)
        ]
        options = {"step": step, "lr": 0.05, "grad_scale": scale, "weight_decay": decay, "eps": eps}
        options |= {"bias_correction": unbias, "eps_inside_sqrt": inside}
        fk.lamb_(params, grads, mus, nus, trust_bounds=bounds, copies=copies, **case.scalars(options))
        assert_keeps(mus, want_mus)
        assert_keeps(nus, want_nus)
        for p, mu, nu in zip(want, exact(mus), exact(nus), strict=True):
            if unbias:
                mu, nu = mu / (1 - 0.9**step), nu / (1 - 0.999**step)
            u = mu / ((nu + eps).sqrt() if inside else nu.sqrt() + eps) + decay * p
            p -= 0.05 * u * (1 if p.norm() == 0 or u.norm() == 0 else (p.norm() / u.norm()).clamp(*bounds))
        assert_keeps(params, want)
        assert_same(copies, params)

    target.for_all(check)


def test_lamb_on_shards_with_summed_squares_equals_lamb_on_the_whole(target):
    torch.manual_seed(0)
    whole = [torch.rand(3000, device=target.device) for _ in range(4)]
    shards = [list(tensor.clone().split([1, 1999, 0, 1000])) for tensor in whole]
    options = {"step": 3, "weight_decay": 0.1, "backend": target.backend}
    fk.lamb_(*([tensor] for tensor in whole), lr=0.1, **options)
    ratio = fk.trust_ratios(fk.lamb_moments_(*shards, **options).sum(0, keepdim=True))
    fk.lamb_apply_(shards[0], *shards[2:], ratio.expand(4), lr=0.1, **options)
    assert_same([torch.cat(parts) for parts in shards], whole)


def test_lamb_ignores_what_lies_past_the_end_when_eps_is_zero(target):
    p, g, mu, nu = ([torch.full((4,), value, device=target.device)] for value in (3.0, 1.0, 0.0, 0.0))
    squares = fk.lamb_moments_(p, g, mu, nu, step=1, eps=0.0, backend=target.backend)
    assert squares[0].tolist() == pytest.approx([36, 4], rel=1e-6)


def test_scale_into_matches_float64_and_a_zero_weight_hides_nan(target):
    def check(case):
        dsts, srcs = case.poison(case.tensors()), case.poison(case.tensors())
        weight, add = case.pick(-0.37, 0.0, 3), case.pick(False, True)
        want = [
            (dst if add else 0) + (weight * src if weight else torch.zeros_like(src))
            for dst, src in zip(exact(dsts), exact(srcs), strict=True)
        ]
        options = case.scalars({"weight": weight, "add": add})
        for dst, src in zip(dsts, srcs, strict=True):
            fk.scale_into_(dst, src, **options)
        assert_rounds_to(dsts, want)

    target.for_all(check)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casts_round_to_nearest_even_over_the_whole_range(target, dtype):
    # Every exponent and sign, at and beside the ties of both formats; NaN payloads are among them.
    high = torch.arange(512)[:, None, None] << 23 | torch.tensor([0, 1, 2, 127])[:, None] << 16
    low = torch.tensor([0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (high | low).flatten().to(torch.int32).view(torch.float32).to(target.device)
    narrow, wide = torch.empty_like(values, dtype=dtype), torch.empty_like(values)
    fk.scale_into_(narrow, values, 1.0, add=False, backend=target.backend)
    fk.scale_into_(wide, narrow, 1.0, add=False, backend=target.backend)
    assert_same([narrow, wide], [values.to(dtype)] * 2)


def test_a_skipped_call_writes_nothing(target):
    p, mu, nu, peak, copy = ([torch.full((1100,), 2.0, device=target.device)] for _ in range(5))
    g = [torch.full((1100,), math.nan, device=target.device)]
    options = {"step": 1, "skip": torch.tensor(True, device=target.device), "backend": target.backend}
    fk.adam_(p, g, mu, nu, max_nus=peak, copies=copy, lr=0.1, **options)
    fk.sgd_(p, g, mu, momentum=0.9, copies=copy, lr=0.1, **options)
    fk.lamb_(p, g, mu, nu, copies=copy, lr=0.1, **options)
    assert fk.lamb_moments_(p, g, mu, nu, **options).tolist() == [[0, 0]]
    assert all((tensor == 2).all() for tensor in p + mu + nu + peak + copy)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.int32, torch.uint8])
def test_scalars_may_have_any_real_dtype_and_are_read_at_every_call(target, dtype):
    p, g = (fk.TensorList([torch.ones(2, 3, device=target.device)]) for _ in range(2))
    two, skip = torch.tensor(2, dtype=dtype, device=target.device), torch.tensor(False, device=target.device)
    for _ in range(2):
        fk.sgd_(p, g, None, step=two, lr=two, grad_scale=two, skip=skip, backend=target.backend)
        two += 1
    assert (p[0] == 1 - 2 * 2 - 3 * 3).all()


def test_an_update_has_the_same_bits_however_the_tensor_is_split(target):
    torch.manual_seed(0)
    whole = [torch.rand(5000, device=target.device) for _ in range(4)]
    parts = [tensor.clone().split([3, 1030, 3967]) for tensor in whole]
    options = {"step": 3, "lr": 0.1, "weight_decay": 0.1, "grad_scale": 0.3, "backend": target.backend}
    fk.adam_(*([tensor] for tensor in whole), **options)
    fk.adam_(*parts, **options)
    assert_same([torch.cat(each) for each in parts], whole)


@pytest.mark.parametrize("gradient", [1e20, -5e20])
@pytest.mark.parametrize("variant", ["adam", "amsgrad", "lamb", "lamb with eps inside"])
def test_a_huge_gradient_moves_the_weight_by_the_rate(target, variant, gradient):
    values = (1.0, gradient, 0.0, 0.0, 0.0)
    p, g, mu, nu, peak = ([torch.full((20,), value, device=target.device)] for value in values)
    options = {"step": 1, "lr": 0.1, "backend": target.backend}
    if variant.startswith("lamb"):
        fk.lamb_(p, g, mu, nu, eps_inside_sqrt=variant != "lamb", **options)
    else:
        fk.adam_(p, g, mu, nu, max_nus=peak if variant == "amsgrad" else None, **options)
    assert p[0].tolist() == pytest.approx([1 - math.copysign(0.1, gradient)] * 20, rel=1e-6)


def test_a_gradient_whose_square_overflows_leaves_the_weight_as_in_torch(target):
    values = (1.0, torch.finfo(torch.float32).max, 1e37, 0.0)
    p, g, mu, nu = ([torch.full((20,), value, device=target.device)] for value in values)
    fk.adam_(p, g, mu, nu, step=1, lr=0.1, backend=target.backend)
    assert p[0].tolist() == [1.0] * 20
