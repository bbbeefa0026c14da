"""16-bit training, loss scaling, and steps that are skipped."""

import itertools
import math

import optree
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from tests import reference as ref


def linear_loss(params, x):
    """Its gradient is `x`."""
    return (params["w"].float() * x).sum()


def start(*transforms, size=3):
    tx = fz.chain(*transforms)
    return fz.init(tx, {"w": torch.zeros(size)}, device="cpu"), fz.make_step(tx, linear_loss)


def check_masters(stage, dtype, autocast):
    """The reference keeps fp32 masters by hand, and runs each rank's microbatches in 16 bits."""
    scale, world = 128.0 if dtype == torch.float16 else 1.0, fz.world_size()
    precision = fz.mixed_precision(dtype, loss_scale=scale, autocast=autocast)
    tx = fz.chain(precision, fz.accumulate(2), fz.sgd(0.1), fz.shard_optimizer(fz.zero(stage)))
    batches = [ref.rows(step) for step in range(3)]
    state, _ = ref.train(tx, ref.mlp(), ref.mse, map(ref.mine, batches))
    masters = ref.mlp()
    for batch in batches:
        total = [torch.zeros_like(p) for p in masters.parameters()]
        for x, y in zip(batch["x"].chunk(2 * world), batch["y"].chunk(2 * world), strict=True):
            model = ref.mlp(dtype=torch.float32 if autocast else dtype)
            model.load_state_dict(masters.state_dict())
            with torch.autocast("cpu", dtype, enabled=autocast):
                loss = ref.mse(model, {"x": x if autocast else x.to(dtype), "y": y})
            for sum_, grad in zip(total, torch.autograd.grad(loss * scale, model.parameters()), strict=True):
                sum_ += grad.float()
        for p, sum_ in zip(masters.parameters(), total, strict=True):
            p.data -= 0.1 * sum_ / (scale * 2 * world)
    ref.assert_same_weights(state, masters)
    seen = fz.evaluate(lambda params: params, state)
    rounded = {name: p if autocast else p.to(dtype) for name, p in fz.full_params(state).items()}
    ref.assert_same_bits(seen, rounded)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_sixteen_bit_steps_update_fp32_masters(ranks, stage, dtype, autocast):
    ranks(2, check_masters, stage, dtype, autocast)


def scored_loss(forward, batch):
    inputs, labels = batch
    losses = F.cross_entropy(forward(inputs).float().flatten(0, 1), labels.flatten())  # NaN with no labels
    return fz.Loss(losses * (labels >= 0).sum(), (labels >= 0).sum(), {"mean": losses.detach()})


def check_token_mean(stage):
    batches = []
    for index, scored in enumerate([1, 9, 0, 30]):
        labels = ref.tokens(10 + index, 5)
        labels.view(-1)[scored:] = -100
        batches.append((ref.tokens(index, 5), labels))
    tx = fz.chain(fz.accumulate(2), fz.sgd(1.0), fz.shard_optimizer(fz.zero(stage)))
    params, apply = fz.from_module(ref.LM())
    step = fz.make_step(tx, lambda p, batch: scored_loss(lambda x: apply(p, x), batch))
    state, metrics = step(fz.init(tx, params, device="cpu"), fz.Microbatches(batches[2 * fz.rank() :][:2]))
    whole = tuple(torch.cat(each) for each in zip(*batches, strict=True))
    model, history = ref.train_reference(
        ref.LM(),
        lambda m: torch.optim.SGD(m.parameters(), 1.0),
        lambda m, b: scored_loss(m, b).total / 40,
        [whole],
    )
    ref.assert_same_history([(metrics.loss.item(), metrics.grad_norm.item())], history)
    torch.testing.assert_close(metrics.aux["mean"], metrics.loss)
    ref.assert_same_weights(state, model)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_token_weighting_is_exact_and_an_empty_microbatch_gives_no_nan(ranks, stage):
    ranks(2, check_token_mean, stage)


def check_many_tokens(stage, grad_dtype, comm_dtype):
    counts = [[8192, 4096], [2048, 8192]]
    tx = fz.chain(
        fz.mixed_precision(torch.float16, loss_scale=4096, grad_dtype=grad_dtype),
        fz.accumulate(2),
        fz.sgd(1.0),
        fz.shard_optimizer(fz.zero(stage), comm_dtype=comm_dtype),
    )
    step = fz.make_step(tx, lambda p, x: fz.Loss((p["w"] * x).float().sum(), len(x)))
    batch = [torch.full((count, 1), count / 2048, dtype=torch.float16) for count in counts[fz.rank()]]
    state, metrics = step(fz.init(tx, {"w": torch.ones(1)}, device="cpu"), fz.Microbatches(batch))
    mean = sum(count * count / 2048 for each in counts for count in each) / sum(map(sum, counts))
    narrow = torch.float16 in (grad_dtype, comm_dtype)
    assert not metrics.skipped
    assert metrics.loss.item() == pytest.approx(mean, rel=1e-6)
    assert 1 - fz.full_params(state)["w"].item() == pytest.approx(mean, rel=2**-10 if narrow else 1e-6)


@pytest.mark.parametrize(
    "dtypes", [(torch.float32, None), (torch.float16, None), (torch.float32, torch.float16)]
)
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_fp16_holds_the_token_mean_at_8192_tokens(ranks, stage, dtypes):
    ranks(2, check_many_tokens, stage, *dtypes)


def sent_and_weights(comm_dtype):
    from fzero.comm.collectives import traffic

    state, step = start(
        fz.sgd(1.0), fz.shard_optimizer(fz.zero(0), comm_dtype=comm_dtype, predivide=2), size=4096
    )
    before = traffic.sent_bytes
    state, _ = step(state, torch.full((4096,), 1.0 + fz.rank()))
    return traffic.sent_bytes - before, state.params["w"].unique().tolist()


def test_a_narrow_communication_dtype_halves_the_bytes(ranks):
    (wide, weights), (narrow, same) = (
        ranks(2, sent_and_weights, dtype)[0] for dtype in (None, torch.bfloat16)
    )
    assert weights == same == [-1.5]
    assert narrow == pytest.approx(wide / 2, rel=0.01)


def check_overflow(stage, fused):
    rules = [fz.adam(fz.schedules.warmup(0.1, 10, start=0.01)), *[fz.ema(0.5)] * (not fused)]
    scale = fz.DynamicScale(initial=8, hysteresis=1)
    tx = fz.chain(
        fz.mixed_precision(torch.float16, loss_scale=scale),
        fz.accumulate(4),
        *rules,
        fz.shard_optimizer(fz.zero(stage)),
    )

    def loss_fn(params, x):
        params["seen"].add_(1)
        return linear_loss(params, x)

    def run(*poisoned):
        state = fz.init(tx, {"w": torch.zeros(20), "seen": fz.Buffer(torch.zeros(()))}, device="cpu")
        for bad in poisoned:
            x, before = torch.ones(4, 20), ref.snapshot(state)
            x[1, 0] = math.inf if bad and fz.rank() == 1 else 1
            state, metrics = fz.make_step(tx, loss_fn)(state, x)
            assert metrics.skipped == bad
            if bad:
                ref.assert_same_bits(ref.snapshot(state), before)
                assert state.loss_scale == 4
        return ref.snapshot(state), metrics.lr

    ref.assert_same_bits(run(False, True, False), run(False, False))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_an_overflow_on_one_rank_skips_on_all_and_leaves_no_trace(ranks, stage, fused):
    ranks(2, check_overflow, stage, fused)


def test_clipping_follows_unscaling_and_averaging():
    state, step = start(
        fz.mixed_precision(torch.float16, loss_scale=1024),
        fz.accumulate(2),
        fz.clip(1.0),
        fz.sgd(1.0),
        size=4,
    )
    u = torch.full((1, 4), 0.5)
    state, metrics = step(state, torch.cat([10 * u, -9 * u]))
    assert metrics.grad_norm == 0.5
    assert torch.equal(state.params["w"], -0.5 * u[0])


def scales(pattern, **options):
    state, step = start(
        fz.mixed_precision(torch.float16, loss_scale=fz.DynamicScale(8, **options)), fz.sgd(0.1)
    )
    trace = []
    for mark in pattern:
        state, _ = step(
            state, fz.Microbatches([]) if mark == "0" else torch.full((3,), math.inf if mark == "x" else 1.0)
        )
        trace.append(int(state.loss_scale))
    return trace


def test_the_scale_doubles_after_exactly_a_window_of_clean_steps():
    assert scales("......", window=3) == [8, 8, 16, 16, 16, 32]
    assert scales("..x...", window=3, hysteresis=1) == [8, 8, 4, 4, 4, 8]
    assert scales("....", window=1, maximum=32) == [16, 32, 32, 32]


def test_hysteresis_forgives_overflows_until_it_is_spent():
    assert scales("x.xx..xx", window=2, hysteresis=2) == [8, 8, 4, 2, 2, 4, 4, 2]
    assert scales("x.x.xx", window=9, hysteresis=2, refill=True) == [8, 8, 8, 8, 8, 4]
    assert scales("xxxx", hysteresis=1, minimum=2) == [4, 2, 2, 2]


def test_a_step_without_data_is_skipped_and_leaves_the_scale_alone():
    assert scales(".00.", window=2) == [8, 8, 8, 16]
    state, step = start(fz.adamw(0.1))
    state, metrics = step(state, fz.Microbatches([]))
    assert (bool(metrics.skipped), int(state.step), state.calls, float(metrics.loss)) == (True, 0, 1, 0.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_inf_without_a_loss_scale_is_skipped(dtype):
    state, step = start(fz.mixed_precision(dtype), fz.adam(0.1))
    state, metrics = step(state, torch.tensor([1.0, math.inf, 1.0]))
    assert metrics.skipped
    assert all(leaf.isfinite().all() for leaf in optree.tree_leaves(state))


def test_a_huge_finite_gradient_is_clipped_not_skipped():
    state, step = start(fz.clip(1.0), fz.sgd(1.0), size=1)
    state, _ = step(state, torch.tensor([1e30]))
    assert state.params["w"].item() == pytest.approx(-1)


def check_nan_leaf():
    tx = fz.chain(fz.mixed_precision(torch.bfloat16), fz.adam(0.1), fz.shard_optimizer(fz.zero(2)))
    step = fz.make_step(tx, lambda p, x: p["fine"].sum() + (p["sick"] * x).sum())
    state = fz.init(tx, {"fine": torch.ones(9), "sick": torch.ones(2)}, device="cpu")
    x = math.nan if fz.rank() == 0 else 1.0
    for _ in range(20):
        state, metrics = step(state, x)
        assert metrics.skipped
    with pytest.raises(fz.FzeroError, match=r"more than 20 steps .* of 'sick'\. "):
        step(state, x)
    assert not step(state, 1.0)[1].skipped


def test_a_long_run_of_skips_names_the_leaf_on_every_rank(ranks):
    ranks(2, check_nan_leaf)


def test_a_good_step_resets_the_run_of_skips():
    state, step = start(fz.skip_limit(3), fz.sgd(0.1))
    for value in [math.nan, math.nan, 1.0] + [math.nan] * 3:
        state, _ = step(state, torch.full((3,), value))
    with pytest.raises(fz.FzeroError, match="more than 3 steps"):
        step(state, torch.full((3,), math.nan))
    assert torch.equal(state.params["w"], torch.full((3,), -0.1))


def test_skips_that_lower_the_scale_do_not_count():
    state, step = start(
        fz.mixed_precision(torch.float16, loss_scale=fz.DynamicScale(32)), fz.skip_limit(1), fz.sgd(0.1)
    )
    for _ in range(7):  # one forgiven, five that halve, and one at the floor
        state, _ = step(state, torch.full((3,), math.nan))
    with pytest.raises(fz.FzeroError, match="'w'"):
        step(state, torch.full((3,), math.nan))


@pytest.mark.parametrize("masters", [True, False])
def test_the_state_keeps_its_form_through_applied_and_skipped_steps(masters):
    tx = fz.chain(*[fz.mixed_precision(torch.bfloat16)] * masters, fz.accumulate(3), fz.adam(0.1))
    state, forms = fz.init(tx, {"w": torch.ones(3, dtype=torch.bfloat16)}, device="cpu"), []
    for value in (1.0, math.nan, 1.0):
        forms.append((optree.tree_structure(state), [(x.shape, x.dtype) for x in optree.tree_leaves(state)]))
        state, _ = fz.make_step(tx, linear_loss)(state, torch.full((3, 3), value))
    assert forms[0] == forms[1] == forms[2]
    assert state.params["w"].dtype == (torch.float32 if masters else torch.bfloat16)


class Rotary(ref.LM):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.tensor([1.0, 0.1, 0.01, 0.001]).repeat(2), persistent=False)
        self.register_buffer("positions", torch.arange(300))

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + torch.outer(self.positions[: tokens.shape[1]].to(self.inv_freq), self.inv_freq).sin().to(x)
        return self.head(self.blocks[0].norm(x))


def test_buffers_and_marked_leaves_keep_their_dtype():
    params, apply = fz.from_module(Rotary())
    tx = fz.chain(fz.mixed_precision(torch.bfloat16, keep_fp32="*.norm.*"), fz.sgd(0.1))
    step = fz.make_step(tx, lambda p, batch: ref.next_token_loss(lambda x: apply(p, x), batch))
    state, _ = step(fz.init(tx, params, device="cpu"), ref.tokens(0))
    dtypes = fz.evaluate(lambda p: {name: x.dtype for name, x in p.items()}, state)
    names = ("inv_freq", "positions", "blocks.0.norm.weight", "head.weight")
    assert [dtypes[name] for name in names] == [torch.float32, torch.int64, torch.float32, torch.bfloat16]
    logits = fz.evaluate(apply, state, torch.zeros(1, 300, dtype=torch.int64))
    assert logits.dtype == torch.bfloat16
    assert not torch.equal(logits[0, 256], logits[0, 257])


def test_the_batch_is_cast_only_on_request_and_a_mismatch_says_how():
    def run(**options):
        tx = fz.chain(fz.mixed_precision(torch.bfloat16, **options), fz.sgd(1.0))
        state = fz.init(tx, {"w": torch.ones(1, 2)}, device="cpu")
        return fz.make_step(tx, lambda p, x: F.linear(x, p["w"]).sum())(state, torch.ones(1, 2))[1].loss

    with pytest.raises(RuntimeError, match="cast_batch=True"):
        run()
    assert run(cast_batch=True) == 2


def test_sixteen_bit_masters_and_moments_are_options():
    tx = fz.chain(
        fz.mixed_precision(torch.bfloat16, master_dtype=torch.bfloat16),
        fz.adam(0.5, state_dtype=torch.bfloat16),
    )
    state, _ = fz.make_step(tx, linear_loss)(fz.init(tx, {"w": torch.ones(3)}, device="cpu"), torch.ones(3))
    ref.assert_same_bits(state.params["w"], torch.full((3,), 0.5, dtype=torch.bfloat16))
    assert state.opt_state["w"]["nu"].dtype == torch.bfloat16


def check_orders():
    parts = [
        fz.clip(0.1),
        fz.accumulate(2),
        fz.mixed_precision(torch.bfloat16),
        fz.shard_optimizer(fz.zero(2)),
    ]
    results = []
    for order in itertools.permutations(parts):
        tx = fz.chain(fz.chain(*order[:2]), *order[2:], fz.sgd(0.1))
        results.append(fz.full_params(ref.train(tx, ref.mlp(), ref.mse, [ref.mine(ref.rows(0))])[0]))
        ref.assert_same_bits(results[-1], results[0])
    moved = nn.utils.get_total_norm([results[0][name] - p for name, p in ref.mlp().named_parameters()])
    assert moved.item() == pytest.approx(0.01, rel=1e-4)


def test_the_four_transforms_commute(ranks):
    ranks(2, check_orders)
