"""What every rule owes: the result of one process under every layout, also after a skip and a resume."""

import math
from functools import cache, partial
from unittest import mock

import pytest
import torch

import fzero as fz
from fzero.update import pieces
from tests import reference as ref
from tests.optim import cases, plain


def is_matrix(path, shape):
    return len(shape) == 2


def torchs(cls, **options):
    return plain.of_torch(partial(cls, **options))


def sign_step(updates, state, params):
    return {path: -0.01 * u.sign() for path, u in updates.items()}, state


def unit_step(updates, state, params):
    return {path: -0.1 * u / u.norm() for path, u in updates.items()}, state


@cache
def rules():
    """For each name, the transform and a maker of its reference."""
    optim, nadam = torch.optim, {"lr": 0.05, "weight_decay": 0.1}
    trust = partial(cases.descend, plain)
    own = {
        "fz.adamw with ema": (fz.chain(fz.adamw(0.05), fz.ema(0.9)), lambda: torchs(optim.AdamW, lr=0.05)),
        "fz.lamb": (
            fz.lamb(0.05),
            lambda: trust(plain.scale_by_adam(eps=1e-6), plain.scale_by_trust_ratio()),
        ),
        "fz.lamb, unfused": (
            fz.chain(fz.optim.trace(0.5), fz.lamb(0.05), fz.ema(0.9)),
            lambda: trust(plain.trace(0.5), plain.scale_by_adam(eps=1e-6), plain.scale_by_trust_ratio()),
        ),
        "fz.muon, wrapped": (
            fz.optim.lookahead(fz.partition({is_matrix: fz.muon(0.05), "*": fz.sgd(0.1)}), 2, 0.5),
            lambda: plain.lookahead(
                plain.partition({True: torchs(optim.Muon, lr=0.05), False: plain.sgd(0.1)}, is_matrix), 2, 0.5
            ),
        ),
        "fz.elementwise": (
            fz.elementwise(lambda _: (), sign_step),
            lambda: lambda u, w, n: sign_step(u, (), w)[0],
        ),
        "fz.rule": (fz.rule(lambda _: (), unit_step), lambda: lambda u, w, n: unit_step(u, (), w)[0]),
        "from_torch, by element": (fz.from_torch(optim.NAdam, **nadam), lambda: torchs(optim.NAdam, **nadam)),
        "from_torch, by leaf": (fz.from_torch(optim.Adafactor), lambda: torchs(optim.Adafactor)),
    }
    return own | {name: (make(fz.optim), partial(make, plain)) for name, make in cases.OPTAX.items()}


def noisy():
    def jitter(updates, state, params):
        kept = {path: torch.bernoulli(torch.full_like(u, 0.7)) for path, u in updates.items()}
        return {
            path: u * kept[path] + state[path] * torch.randn_like(u) for path, u in updates.items()
        }, state

    own = fz.elementwise(lambda params: {path: torch.rand_like(w) for path, w in params.items()}, jitter)
    return fz.chain(own, fz.optim.add_noise(0.5, 0.55, 3), fz.optim.lars(0.1))


def advance(rule, layout, folder, steps):
    """Resumes from `folder`, and leaves a checkpoint there. Its blocks are smaller than its leaves."""
    tx, infinite = fz.chain(rule, layout), {path: g + math.inf for path, g in cases.random(9).items()}
    with mock.patch.object(pieces, "CPU_WINDOW", 100):
        state = fz.load(folder, fz.init(tx, cases.weights(), device="cpu"), missing_ok=True)
        before = ref.snapshot(state)
        skipped, metrics = fz.apply_gradients(tx, state, infinite, donate=False)
        assert metrics.skipped
        ref.assert_same_bits(ref.snapshot(skipped), before)
        for step in steps:
            state, _ = fz.apply_gradients(tx, state, cases.gradients()[step])
    if steps.stop < cases.STEPS:
        fz.save(folder, state)
    return fz.full_params(state)


def run_all(folder, stage, on_disk, steps):
    disk = fz.Disk(folder) if on_disk else None
    spec = fz.zero(stage, offload_optimizer=disk, offload_params=disk if stage == 3 else None)
    layout = fz.shard_optimizer(spec, bucket_size=400, replicate_below=0)
    everything = {name: rule for name, (rule, _) in rules().items()} | {"noise": noisy()}
    return {name: advance(rule, layout, folder / name, steps) for name, rule in everything.items()}


def check_legs(ranks, folder, legs):
    """Each leg is a world size, a stage, and whether the state is on disk."""
    edges = [cases.STEPS * i // len(legs) for i in range(len(legs) + 1)]
    for (world, stage, on_disk), start, stop in zip(legs, edges, edges[1:], strict=False):
        results = ranks(world, run_all, folder, stage, on_disk, range(start, stop))
    expected = {
        name: plain.train(make(), cases.weights(), cases.gradients()) for name, (_, make) in rules().items()
    }
    expected["noise"] = advance(noisy(), fz.chain(), folder / "alone", range(cases.STEPS))
    for result in results:
        for name, weights in result.items():
            torch.testing.assert_close(
                weights, expected[name], rtol=1e-10, atol=1e-10, msg=lambda m, n=name: f"{n}: {m}"
            )


def test_every_rule_follows_one_process_through_layouts(ranks, tmp_path):
    check_legs(ranks, tmp_path, [(3, 3, False), (2, 1, True), (1, 0, False)])


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize(("stage", "on_disk"), [(0, False), (1, False), (1, True), (3, False), (3, True)])
def test_every_rule_follows_one_process_in_each_layout_and_at_another_world_size(
    ranks, tmp_path, world, stage, on_disk
):
    check_legs(ranks, tmp_path, [(world, stage, on_disk), (world % 3 + 1, stage, on_disk)])


def test_the_cases_use_every_name_of_the_module():
    library = mock.Mock()
    for make in cases.OPTAX.values():
        make(library)
    assert set(fz.optim.__all__) - {call[0] for call in library.method_calls} == {
        "add_noise",
        "schedule_free_eval_params",
        *vars(fz.optim.schedules).keys() & fz.optim.__all__,
    }


@pytest.mark.parametrize("eps_in_sqrt", [True, False])
def test_the_variance_of_a_steady_gradient_does_not_round_below_zero(eps_in_sqrt):
    grad = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    tx = fz.optim.rmsprop(1.0, eps=1e-8, eps_in_sqrt=eps_in_sqrt, centered=True, bias_correction=True)
    state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(1000)}), {"w": grad})
    denominator = -grad / state.params["w"]
    exact = 1e-4 if eps_in_sqrt else 1e-8
    assert denominator.min() == pytest.approx(exact, rel=1e-5)
    assert (denominator <= exact + 1e-3 * grad.abs()).all()  # the root of a few roundings of grad ** 2
