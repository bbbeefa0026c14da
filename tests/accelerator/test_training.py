"""Steps on an accelerator match plain torch in one process on the CPU."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from tests import reference as ref
from tests.accelerator import support
from tests.accelerator.simulator import record
from tests.accelerator.support import TOLERANCE, assert_same_run, cases, check_parity, device, train

WORLDS, STAGES = (1, 2), range(4)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def layout(stage, **options):
    return fz.shard_optimizer(fz.zero(stage), **{"bucket_size": 80, "resident_bytes": 0} | options)


@pytest.mark.parametrize(
    ("world", "stage"), cases([(1, 3), (2, 0), (2, 1), (2, 2), (2, 3)], product(WORLDS, STAGES))
)
def test_every_stage_matches(device_ranks, world, stage):
    device_ranks(world, check_parity, str(stage))


@pytest.mark.parametrize(
    ("world", "stage", "optimizer"), cases([(2, 2, "lamb")], product(WORLDS, STAGES, ["lamb", "sgd"]))
)
def test_the_other_optimizers_match(device_ranks, world, stage, optimizer):
    device_ranks(world, check_parity, str(stage), optimizer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"overlap": False}, {"bucket_size": None, "resident_bytes": None}], ids=str
)
@pytest.mark.parametrize("stage", STAGES)
def test_other_schedules_of_the_collectives_match(device_ranks, stage, options):
    device_ranks(2, check_parity, str(stage), **options)


def check_hybrid():
    sharding = fz.shard_optimizer(fz.zero(3, axis="shard"), mesh={"replica": 2, "shard": 2}, bucket_size=80)
    batches = [ref.rows(step) for step in range(3)]
    run = train(fz.chain(fz.accumulate(2), fz.sgd(0.1), sharding), ref.mlp(), ref.mse, map(ref.mine, batches))
    assert_same_run(run, ref.train_reference(ref.mlp(), sgd, ref.mse, batches))


@pytest.mark.slow
def test_hybrid_sharding_uses_its_groups_in_one_order(sim):
    sim(4, check_hybrid)


def check_recompute(stage, reentrant):
    batches = [ref.tokens(step) for step in range(2)]
    tx = fz.chain(fz.accumulate(2), fz.sgd(0.1), layout(stage, bucket_size=200))
    run = train(tx, ref.LM(tied=True, reentrant=reentrant), ref.next_token_loss, map(ref.mine, batches))
    assert_same_run(run, ref.train_reference(ref.LM(tied=True), sgd, ref.next_token_loss, batches))


@pytest.mark.parametrize(("stage", "reentrant"), cases([], product(STAGES, [False, True])))
def test_tied_weights_and_activation_checkpoints_match(device_ranks, stage, reentrant):
    device_ranks(2, check_recompute, stage, reentrant)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.layers = nn.Linear(7, 5), nn.ModuleList(nn.Linear(5, 5) for _ in range(3))

    def forward(self, x, route):
        x = self.first(x)
        for index in route:
            x = self.layers[int(index)](x).tanh()
        return x


def routed_loss(forward, parts):
    losses = [ref.mse(lambda x, route=route: forward(x, route), batch) for route, batch in parts]
    return sum(losses) / len(losses)


def check_diverging(stage):
    """Ranks take other layers in other orders, and in the last step only rank 0 has data."""
    routes = [["012", "210"], ["0", "11"], ["", "20"], ["1"]]
    steps = [
        [(route, ref.rows(2 * i + rank)) for rank, route in enumerate(each)] for i, each in enumerate(routes)
    ]
    own = [[parts[fz.rank()]] for parts in steps if fz.rank() < len(parts)]
    run = train(fz.chain(fz.sgd(0.1), layout(stage, bucket_size=30)), Routed(), routed_loss, fz.lockstep(own))
    assert_same_run(run, ref.train_reference(Routed(), sgd, routed_loss, steps))


@pytest.mark.parametrize("stage", cases([3], STAGES))
def test_ranks_may_diverge(device_ranks, stage):
    device_ranks(2, check_diverging, stage)


def scored_loss(forward, batch):
    inputs, labels = batch
    mean = F.cross_entropy(forward(inputs).flatten(0, 1), labels.flatten())  # NaN with no labels
    return fz.Loss(mean * (labels >= 0).sum(), (labels >= 0).sum(), {"mean": mean.detach()})


def check_token_mean(stage):
    batches = []
    for index, scored in enumerate([1, 9, 0, 30]):
        labels = ref.tokens(10 + index, 5)
        labels.view(-1)[scored:] = -100
        batches.append((ref.tokens(index, 5), labels))
    tx = fz.chain(fz.accumulate(2), fz.sgd(0.1), fz.shard_optimizer(fz.zero(stage)))
    state, step = support.start(tx, ref.LM(layers=0), scored_loss)
    state, metrics = step(state, fz.Microbatches(batches[2 * fz.rank() :][:2]))
    whole = tuple(torch.cat(each) for each in zip(*batches, strict=True))
    expected = ref.train_reference(ref.LM(layers=0), sgd, lambda m, b: scored_loss(m, b).total / 40, [whole])
    assert_same_run((state, [(metrics.loss.item(), metrics.grad_norm.item())]), expected)
    torch.testing.assert_close(metrics.aux["mean"], metrics.loss)


@pytest.mark.parametrize("stage", cases([2], STAGES))
def test_counts_that_stay_on_the_device_weigh_tokens_exactly(device_ranks, stage):
    device_ranks(2, check_token_mean, stage)


def check_errors(stage, phase):
    """Rank 0 fails once in the second microbatch of a step, with collectives under way."""
    calls = []

    def fail(*_):
        raise KeyError("planted")

    def loss_of(forward, batch):
        calls.append(None)
        x, fails = batch["x"].clone().requires_grad_(), len(calls) == 4 and fz.rank() == 0
        if fails and phase == "backward":
            x.register_hook(fail)
        loss = ref.mse(forward, batch | {"x": x})
        return fail() if fails and phase == "forward" else loss

    batches = [ref.rows(step) for step in range(3)]
    state, step = support.start(fz.chain(fz.accumulate(2), fz.sgd(0.1), layout(stage)), ref.mlp(), loss_of)
    state, _ = step(state, ref.mine(batches[0]))
    with pytest.raises(KeyError, match="planted"):
        step(state, ref.mine(ref.rows(9)))
    model, history = ref.train_reference(ref.mlp(), sgd, ref.mse, batches)
    assert_same_run(support.advance(state, step, map(ref.mine, batches[1:])), (model, history[1:]))


@pytest.mark.parametrize(
    ("world", "stage", "phase"), cases([(2, 3, "backward")], product(WORLDS, STAGES, ["forward", "backward"]))
)
def test_an_error_on_one_rank_raises_on_all_and_leaves_the_state_usable(device_ranks, world, stage, phase):
    device_ranks(world, check_errors, stage, phase)


def check_rules(stage, per_leaf):
    """Momentum, with each leaf's step scaled to one length. That needs whole leaves."""

    def init(params):
        return {path: torch.zeros_like(weight) for path, weight in params.items()}

    def update(grads, momenta, params):
        momenta = {path: 0.9 * momenta[path] + grad for path, grad in grads.items()}
        return {path: -0.1 * m / (m.norm() if per_leaf else 1) for path, m in momenta.items()}, momenta

    class Reference(torch.optim.Optimizer):
        def __init__(self, model):
            super().__init__(model.parameters(), {})
            self.params = dict(model.named_parameters())
            self.momenta = init(self.params)

        def step(self):
            moves, self.momenta = update(
                {path: p.grad for path, p in self.params.items()}, self.momenta, None
            )
            for path, move in moves.items():
                self.params[path].data += move

    batches = [ref.rows(step) for step in range(3)]
    tx = fz.chain(
        fz.rule(init, update, per_leaf=True) if per_leaf else fz.elementwise(init, update), layout(stage)
    )
    run = train(tx, ref.mlp(), ref.mse, map(ref.mine, batches))
    assert_same_run(run, ref.train_reference(ref.mlp(), Reference, ref.mse, batches))


@pytest.mark.parametrize(
    ("world", "stage", "per_leaf"), cases([(2, 3, True)], product(WORLDS, STAGES, [False, True]))
)
def test_a_users_rule_matches(device_ranks, world, stage, per_leaf):
    device_ranks(world, check_rules, stage, per_leaf)


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 13), nn.BatchNorm1d(13), nn.Linear(13, 5))


def check_buffers(stage):
    """All ranks get the same rows, so one process has the same batch statistics."""
    batches = [ref.rows(step) for step in range(3)]
    run = train(fz.chain(fz.sgd(0.1), layout(stage)), normed(), ref.mse, batches)
    model, history = ref.train_reference(normed(), sgd, ref.mse, batches)
    assert_same_run(run, (model, history))
    whole, buffers = fz.full_params(run[0], device="cpu"), dict(model.named_buffers())
    torch.testing.assert_close(
        {name: whole[name] for name in buffers}, buffers, rtol=TOLERANCE, atol=TOLERANCE
    )


@pytest.mark.parametrize(("world", "stage"), cases([(2, 3)], product(WORLDS, STAGES)))
def test_buffers_match(device_ranks, world, stage):
    device_ranks(world, check_buffers, stage)


def check_evaluate(stage, gather_once):
    """Each rank does another amount of work, right behind a step whose update has not run."""
    params, apply = fz.from_module(ref.mlp())
    tx = fz.chain(fz.sgd(0.1), layout(stage))

    def loss_fn(params, batch):
        return ref.mse(lambda x: apply(params, x), batch)

    state, _ = fz.make_step(tx, loss_fn)(fz.init(tx, params), ref.mine(ref.rows(0)))
    model, _ = ref.train_reference(ref.mlp(), sgd, ref.mse, [ref.rows(0)])
    inputs = [ref.rows(step)["x"] for step in range(1 + 2 * fz.rank())]
    outputs = fz.evaluate(lambda p, xs: [apply(p, x) for x in xs], state, inputs, gather_once=gather_once)
    loss, _ = fz.mean_loss(loss_fn, state, [ref.mine(ref.rows(5))])
    assert {each.device for each in (*outputs, loss)} == {device()}
    expected = [*map(model, inputs), ref.mse(model, ref.rows(5))]
    torch.testing.assert_close(
        [each.cpu() for each in (*outputs, loss)], expected, rtol=TOLERANCE, atol=TOLERANCE
    )


@pytest.mark.parametrize(
    ("world", "stage", "gather_once"), cases([(2, 3, False)], product(WORLDS, [1, 3], [False, True]))
)
def test_evaluate_matches(device_ranks, world, stage, gather_once):
    device_ranks(world, check_evaluate, stage, gather_once)


def check_halves(stage):
    params, apply = fz.from_module(ref.mlp())
    tx, batches = fz.chain(fz.sgd(0.1), layout(stage)), [ref.rows(step) for step in range(2)]
    gradients = fz.value_and_grad(tx, lambda p, batch: ref.mse(lambda x: apply(p, x), batch))

    def step(state, batch):
        return fz.apply_gradients(tx, state, gradients(state, batch)[1], donate=False)

    first = fz.init(tx, params)
    run = support.advance(first, step, map(ref.mine, batches))
    assert_same_run(run, ref.train_reference(ref.mlp(), sgd, ref.mse, batches))
    ref.assert_same_weights(first, ref.mlp(), 0)


@pytest.mark.parametrize(("world", "stage"), cases([], product(WORLDS, STAGES)))
def test_the_two_halves_of_a_step_match_and_leave_the_old_state(device_ranks, world, stage):
    device_ranks(world, check_halves, stage)


def check_sparse_rows(stage):
    """Only the embedding's rows that a rank has used travel."""
    batches = [ref.tokens(step, count=2, length=3) for step in range(2)]
    tx = fz.chain(fz.sgd(0.1), layout(stage, sparse_grads="embed.weight"))
    run = train(tx, ref.LM(layers=0), ref.next_token_loss, map(ref.mine, batches))
    assert_same_run(run, ref.train_reference(ref.LM(layers=0), sgd, ref.next_token_loss, batches))
    assert record.collectives["all_to_all"] == 4


@pytest.mark.parametrize("stage", cases([], [0, 2]))
def test_sparse_reductions_match(sim, stage):
    sim(2, check_sparse_rows, stage)


def check_narrow_integers():
    table = torch.arange(4096, dtype=torch.int16)  # a type that NCCL does not know
    state = fz.init(layout(3), {"table": fz.Frozen(table), "steps": fz.Buffer(table[:5])})
    whole = {"table": table, "steps": table[:5]}
    ref.assert_same_bits(fz.evaluate(lambda params: {k: v.cpu() for k, v in params.items()}, state), whole)
    ref.assert_same_bits(fz.full_params(state, device="cpu"), whole)


def test_leaves_of_any_dtype_travel(device_ranks):
    device_ranks(2, check_narrow_integers)


def check_dropout():
    """The masks depend on the state alone, and the caller's generator is left as it was."""
    module = torch.get_device_module()
    state, _ = support.start(tx := fz.sgd(0.0), ref.mlp(), ref.mse)
    step = fz.make_step(tx, lambda p, x: F.dropout(p["0.weight"], 0.5).sum(), donate=False)
    losses = []
    for seed in range(2):
        torch.manual_seed(seed)
        before = module.get_rng_state()
        losses.append([loss for loss, _ in support.advance(state, step, [None] * 2)[1]])
        assert torch.equal(module.get_rng_state(), before)
    assert losses[0] == losses[1]
    assert losses[0][0] != losses[0][1]


def test_dropout_on_the_device_is_seeded_by_the_state(device_ranks):
    device_ranks(1, check_dropout)


def test_the_caller_may_refill_a_pinned_batch_once_the_step_returns(device_ranks):
    device_ranks(1, support.check_refilled_batch)
