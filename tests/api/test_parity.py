"""Every layout gives the single-process result."""

import itertools
import random

import pytest
import torch

import fzero as fz
from fzero.comm.collectives import traffic
from tests import reference as ref

OPTIMIZERS = {
    "sgd": (fz.sgd, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}),
    "dampened": (fz.sgd, torch.optim.SGD, {"lr": 0.1, "momentum": 0.5, "dampening": 0.3, "maximize": True}),
    "adam": (fz.adam, torch.optim.Adam, {"lr": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    "adamw": (fz.adamw, torch.optim.AdamW, {"lr": 0.01, "betas": (0.8, 0.95)}),
}


def check_mlp(stage, k, name, steps=20, **sharding):
    ours, theirs, options = OPTIMIZERS[name]
    tx = fz.chain(
        fz.accumulate(k), fz.clip(0.5), ours(**options), fz.shard_optimizer(fz.zero(stage), **sharding)
    )
    batches = [ref.rows(step) for step in range(steps)]
    state, history = ref.train(tx, ref.mlp(), ref.mse, map(ref.mine, batches))
    model, expected = ref.train_reference(
        ref.mlp(), lambda m: theirs(m.parameters(), **options), ref.mse, batches, 0.5
    )
    ref.assert_same_history(history, expected, 2e-6)
    ref.assert_same_weights(state, model, 2e-6)
    assert state.step == steps
    return history


@pytest.mark.parametrize(("world", "stage", "k"), list(itertools.product([1, 2, 3], [0, 1, 2, 3], [1, 4])))
def test_every_stage_matches_torch_on_the_global_batch(ranks, transport, world, stage, k):
    for name in ("sgd", "adamw"):
        histories = ranks(world, check_mlp, stage, k, name)
        assert all(history == histories[0] for history in histories)


@pytest.mark.parametrize("name", ["dampened", "adam"])
def test_other_optimizer_keywords_match_torch(ranks, name):
    ranks(3, check_mlp, 2, 2, name, steps=4, bucket_size=40)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_the_collectives_that_nccl_gets_match_too(ranks, monkeypatch, stage):
    monkeypatch.setenv("FZERO_COLLECTIVES", "native")
    ranks(3, check_mlp, stage, 2, "sgd", steps=3, bucket_size=70)


def random_tree(draw, depth=2):
    if depth == 0 or (depth < 2 and draw.random() < 0.5):
        shape = [draw.choice([0, 1, 1, 2, 3, 5, 9, 17]) for _ in range(draw.randrange(4))]
        return torch.randn(shape, dtype=torch.float64)
    children = [random_tree(draw, depth - 1) for _ in range(draw.randint(1, 4))]
    return draw.choice([list, tuple, lambda xs: {f"k{9 - i}": x for i, x in enumerate(xs)}])(children)


def check_random_case(seed, mesh=None):
    import optree

    draw, world = random.Random(seed), fz.world_size()
    torch.manual_seed(seed)
    tree = {"first": torch.randn(3, dtype=torch.float64), "rest": random_tree(draw)}
    ours, theirs, options = OPTIMIZERS[draw.choice(list(OPTIMIZERS))]
    k, max_norm = draw.choice([1, 2, 3]), draw.choice([None, 0.3])
    sharding = {
        "bucket_size": draw.choice([None, 1, 30, 500]),
        "overlap": draw.random() < 0.7,
        "predivide": draw.choice([1, 3]),
        "replicate_below": draw.choice([None, 0, 6]),
        "prefetch_bytes": draw.choice([None, 0, 10**6]),
    }
    parts = [*[fz.clip(max_norm or 1)] * bool(max_norm), ours(**options)]
    spec = fz.zero(draw.randint(1, 3), axis="shard") if mesh else fz.zero(draw.randrange(4))
    for setting in (fz.accumulate(k), fz.shard_optimizer(spec, mesh=mesh, **sharding)):
        parts.insert(draw.randint(0, len(parts)), setting)

    def loss_fn(params, key):
        # Each microbatch uses its own choice of leaves, in its own order, and has its own count.
        own, leaves = random.Random(key), optree.tree_leaves(params)
        total = params["first"].sum()
        for leaf in own.choices(leaves, k=own.randrange(2 * len(leaves))):
            total = total.sin() + (leaf * own.random()).tanh().sum()
        return fz.Loss(total, own.randint(1, 9))

    tx = fz.chain(*parts)
    state, step = fz.init(tx, tree, device="cpu"), fz.make_step(tx, loss_fn)
    expected = optree.tree_map(lambda x: x.clone().requires_grad_(), tree)
    leaves = optree.tree_leaves(expected)
    optimizer = theirs(leaves, **options)
    for _ in range(4):
        keys = [[draw.random() for _ in range(draw.randint(rank == 0, k))] for rank in range(world)]
        state, metrics = step(state, fz.Microbatches(keys[fz.rank()]))
        losses = [loss_fn(expected, key) for each in keys for key in each]
        loss = sum(each.total for each in losses) / sum(each.count for each in losses)
        for leaf in leaves:
            leaf.grad = torch.zeros_like(leaf)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(leaves, max_norm or float("inf"))
        optimizer.step()
        torch.testing.assert_close((metrics.loss, metrics.grad_norm), (loss, norm), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(fz.full_params(state), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("world", "seed"), list(itertools.product([1, 2, 3], range(16))))
def test_random_trees_chains_and_calls_match_torch(ranks, transport, world, seed):
    ranks(world, check_random_case, 100 * world + seed)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(s, marks=pytest.mark.slow) for s in range(6, 40))]
)
def test_random_cases_match_under_hybrid_sharding(ranks, transport, seed):
    ranks(4, check_random_case, seed, {"replica": 2, "shard": 2})


def run_with_dropout(stage):
    tx = fz.chain(
        fz.mixed_precision(torch.bfloat16),
        fz.accumulate(2),
        fz.clip(1.0),
        fz.lamb(0.01),
        fz.shard_optimizer(fz.zero(stage)),
    )
    model, batches = ref.LM(dropout=0.3), [ref.mine(ref.tokens(step)) for step in range(3)]
    runs = []
    for seed in (7, 7, 8):
        torch.manual_seed(len(runs))
        before = torch.get_rng_state()
        runs.append(fz.full_params(ref.train(tx, model, ref.next_token_loss, batches, seed=seed)[0]))
        assert torch.equal(before, torch.get_rng_state())
    ref.assert_same_bits(runs[0], runs[1])
    assert not torch.equal(runs[0]["head.weight"], runs[2]["head.weight"])


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_same_seed_gives_the_same_bits_and_spares_the_callers_generator(ranks, stage):
    ranks(3, run_with_dropout, stage)


def steady_traffic(stage, k):
    tx = fz.chain(fz.accumulate(k), fz.sgd(0.1), fz.shard_optimizer(fz.zero(stage), bucket_size=5000))
    params, apply = fz.from_module(ref.LM(layers=8, width=64, tied=True))
    step = fz.make_step(tx, lambda p, batch: ref.next_token_loss(lambda x: apply(p, x), batch))
    state = fz.init(tx, params, device="cpu")
    for _ in range(2):
        sent, votes = traffic.sent_bytes, traffic.votes
        state, _ = step(state, ref.tokens(0))
    whole = 4 * sum(p.numel() for p in params.values()) * (fz.world_size() - 1) / fz.world_size()
    return (traffic.sent_bytes - sent) / whole, traffic.votes - votes


@pytest.mark.parametrize(("stage", "passes", "votes"), [(0, 2, 4), (1, 2, 4), (2, 5, 7), (3, 12, 7)])
def test_a_steady_step_sends_what_the_zero_paper_says(ranks, stage, passes, votes):
    for sent, voted in ranks(3, steady_traffic, stage, 4):
        assert 0.9 * passes < sent < passes * (1.0 if stage == 3 else 1.01)
        assert voted == votes


class Wide(torch.nn.Module):
    """Blocks of six units each, all recomputed."""

    def __init__(self):
        super().__init__()
        layers = [[torch.nn.Linear(32, 32, bias=False) for _ in range(6)] for _ in range(8)]
        self.blocks = torch.nn.ModuleList(torch.nn.Sequential(*each) for each in layers)

    def forward(self, x):
        for block in self.blocks:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        return x.sum()


def recomputed_traffic():
    tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(3)))
    params, apply = fz.from_module(Wide())
    state = fz.init(tx, params, device="cpu")
    for _ in range(2):
        sent = traffic.sent_bytes
        state, _ = fz.make_step(tx, apply)(state, torch.ones(2, 32))
    return (traffic.sent_bytes - sent) / (4 * 48 * 32 * 32 / 2)


def test_recomputation_gathers_nothing_a_third_time(ranks):
    assert all(2.5 < passes <= 3 for passes in ranks(2, recomputed_traffic))
