"""Ranks that differ: in the leaves they use, the data they have, or what they passed to fzero."""

import itertools

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.comm.collectives import Group, traffic
from fzero.state.train_state import store_of
from tests import reference as ref

STAGES = pytest.mark.parametrize("stage", [0, 1, 2, 3])


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = ref.mlp(), nn.ModuleList(nn.Linear(5, 5) for _ in range(2))

    def forward(self, x, head):
        return self.heads[head](self.trunk(x))


def check_heads(stage, bucket_size):
    def loss_of(forward, parts):
        return sum(ref.mse(lambda x, head=head: forward(x, head), batch) for head, batch in parts) / len(
            parts
        )

    steps = [[(head, ref.rows(2 * step + head)) for head in range(2)] for step in range(3)]
    tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(stage), bucket_size=bucket_size))
    state, history = ref.train(tx, Heads(), loss_of, [[parts[fz.rank()]] for parts in steps])
    model, expected = ref.train_reference(Heads(), sgd, loss_of, steps)
    ref.assert_same_history(history, expected)
    ref.assert_same_weights(state, model)


@STAGES
@pytest.mark.parametrize("bucket_size", [None, 30])
def test_each_rank_may_use_its_own_head(ranks, stage, bucket_size):
    ranks(2, check_heads, stage, bucket_size)


def check_uneven(stage):
    data = [[ref.rows(10 * rank + step) for step in range(4 + 4 * rank)] for rank in range(2)]
    tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(stage)))
    state, history = ref.train(tx, ref.mlp(), ref.mse, fz.lockstep(data[fz.rank()]))
    steps = [[own[step] for own in data if step < len(own)] for step in range(8)]
    model, expected = ref.train_reference(
        ref.mlp(), sgd, lambda m, parts: sum(ref.mse(m, b) for b in parts) / len(parts), steps
    )
    ref.assert_same_history(history, expected)
    ref.assert_same_weights(state, model)


@STAGES
def test_ranks_with_four_and_eight_batches_both_finish(ranks, stage):
    ranks(2, check_uneven, stage)


def check_partial_window(stage):
    windows = [[ref.rows(i) for i in range(start, min(start + 4, 10))] for start in (0, 4, 8)]
    tx = fz.chain(fz.accumulate(4), fz.sgd(0.1), fz.shard_optimizer(fz.zero(stage)))
    state, _ = ref.train(
        tx, ref.mlp(), ref.mse, [fz.Microbatches(map(ref.mine, window)) for window in windows]
    )
    model, _ = ref.train_reference(
        ref.mlp(), sgd, lambda m, parts: sum(ref.mse(m, b) for b in parts) / len(parts), windows
    )
    ref.assert_same_weights(state, model)


@STAGES
def test_a_last_window_of_two_is_averaged_over_two(ranks, stage):
    ranks(2, check_partial_window, stage)


def check_recompute(stage, reentrant):
    batches = [ref.tokens(step) for step in range(3)]
    tx = fz.chain(fz.accumulate(2), fz.sgd(0.1), fz.shard_optimizer(fz.zero(stage), bucket_size=200))
    state, _ = ref.train(
        tx, ref.LM(tied=True, reentrant=reentrant), ref.next_token_loss, map(ref.mine, batches)
    )
    ref.assert_same_weights(
        state, ref.train_reference(ref.LM(tied=True), sgd, ref.next_token_loss, batches)[0]
    )


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_module_with_activation_checkpoints_matches(ranks, stage, reentrant):
    ranks(2, check_recompute, stage, reentrant)


def check_tiny_leaves(stage):
    """A unit of many tiny leaves is collected at once, with gaps, missing and sparse gradients."""
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(9, 7, sparse=True), *(nn.Linear(7, 7) for _ in range(30))])

    def loss_of(layers, keys):
        total = 0
        for key in keys:
            x = layers[0](torch.tensor([key % 9]))
            for layer in list(layers)[1 + key % 3 :: 2 + key % 2]:
                x = x + layer(x).tanh()
            total = total + x.square().mean() / len(keys)
        return total

    tx = fz.chain(fz.accumulate(2), fz.sgd(0.01), fz.shard_optimizer(fz.zero(stage)))
    params, apply = fz.from_module(model)
    state, step = (
        fz.init(tx, params, device="cpu"),
        fz.make_step(tx, lambda p, key: loss_of(apply.bind(p), [key])),
    )
    with pytest.raises(fz.FzeroError, match="ran backward into"):
        fz.make_step(tx, lambda p, _: (p["1.bias"].sum().backward(), p["2.bias"].sum())[1])(
            state, torch.ones(2)
        )
    steps = [list(range(4 * i, 4 * i + 4)) for i in range(3)]
    for keys in steps:
        state, _ = step(state, fz.Microbatches(keys[fz.rank() :: 2]))
    expected, _ = ref.train_reference(model, lambda m: torch.optim.SGD(m.parameters(), 0.01), loss_of, steps)
    ref.assert_same_weights(state, expected)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_many_tiny_leaves_match(ranks, stage):
    ranks(2, check_tiny_leaves, stage)


def watch_backward(stage, overlap, unused):
    """The collectives issued before backward reached the first layer, and the share of gradients held."""
    params = {
        f"{i}.{name}": torch.ones(1000 if name == "w" else 8)
        for i in range(32)
        for name in ["w", "idle"][: 1 + unused]
    }
    tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(stage), bucket_size=1100, overlap=overlap))
    early, held = [], []

    def loss_fn(params, x):
        x = x * params["0.w"]
        before = traffic.collectives
        x.register_hook(lambda _: early.append(traffic.collectives - before))
        x.register_hook(lambda _: held.append(sum(p.grad is not None for p in params.values())))
        for i in range(1, 32):
            x = x * params[f"{i}.w"]
        return x.sum()

    state = fz.init(tx, params, device="cpu")
    state, _ = fz.make_step(tx, loss_fn)(state, torch.ones(1000))
    assert held == [0]
    return early[0], store_of(state).grad_pool.peak_bytes / (4 * 32_000)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_reductions_start_during_backward(ranks, stage):
    assert ranks(2, watch_backward, stage, True, False)[0][0] == 31


def test_without_overlap_whole_gradients_are_reduced_after_backward(ranks):
    assert ranks(2, watch_backward, 1, False, False)[0][0] == 0


@pytest.mark.parametrize(("unused", "bound"), [(False, 0.1), (True, 0.35)])
def test_stage_two_never_holds_all_gradients(ranks, unused, bound):
    assert all(0 < share < bound for _, share in ranks(2, watch_backward, 2, True, unused))


def check_buffers(stage):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(7), nn.Linear(7, 5))
        model.register_buffer("constant", torch.tensor([0.1, 1 / 3, -torch.inf]))
        return model

    def recomputed(forward, batch):
        return ref.mse(lambda x: torch.utils.checkpoint.checkpoint(forward, x, use_reentrant=False), batch)

    tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(stage)))
    batch = ref.rows(fz.rank()) if fz.rank() < 2 else fz.Microbatches([])
    state, _ = ref.train(tx, build(), recomputed, [batch])
    means = torch.stack([ref.rows(rank)["x"].mean(0) for rank in range(2)])
    torch.testing.assert_close(state.params["0.running_mean"], 0.1 * means.mean(0))
    assert state.params["0.num_batches_tracked"] == 1
    ref.assert_same_bits(state.params["constant"], build().constant)


@pytest.mark.parametrize("stage", [0, 3])
def test_buffers_are_averaged_over_the_ranks_with_data_and_updated_once(ranks, stage):
    ranks(3, check_buffers, stage)


def run_sparse(stage, sparse, rows):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(500, 16, sparse=stage == 1), nn.Linear(16, 1))
    tx = fz.chain(fz.accumulate(2), fz.adam(0.1), fz.shard_optimizer(fz.zero(stage), sparse_grads=sparse))
    batches = [
        torch.randint(500, (rows,), generator=torch.Generator().manual_seed(step)) for step in range(2)
    ]
    sent = []

    def counted():
        for batch in batches:
            before = traffic.sent_bytes
            yield ref.mine(batch)
            sent.append(traffic.sent_bytes - before)

    def loss_of(forward, batch):
        return forward(batch).square().mean()

    state, _ = ref.train(tx, model, loss_of, counted())
    model[0].sparse = False
    ref.assert_same_weights(
        state,
        ref.train_reference(model, lambda m: torch.optim.Adam(m.parameters(), 0.1), loss_of, batches)[0],
        1e-5,
    )
    return sent[-1]


@pytest.mark.parametrize(("stage", "share"), [(0, 0.1), (1, 0.6), (2, 0.4), (3, 0.6)])
def test_embedding_gradients_can_travel_as_rows(ranks, stage, share):
    assert ranks(3, run_sparse, stage, True, 12)[0] < share * ranks(3, run_sparse, stage, False, 12)[0]


def test_rows_give_way_to_a_dense_sum_when_there_are_many(ranks):
    assert ranks(3, run_sparse, 0, "0.weight", 3000)[0] < 1.01 * ranks(3, run_sparse, 0, False, 3000)[0]


def check_first_rank_wins():
    tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(2)))
    items = [(name, torch.full((9,), float(fz.rank() + i))) for i, name in enumerate("abc")]
    state = fz.init(tx, dict(items[:: -1 if fz.rank() else 1]), seed=fz.rank() + 5, device="cpu")
    assert {name: x.unique().item() for name, x in fz.full_params(state).items()} == {"a": 0, "b": 1, "c": 2}
    assert store_of(state).history.seed == 5


def test_rank_zeros_values_order_and_seed_win(ranks):
    ranks(3, check_first_rank_wins)


def init_differently(what):
    odd = fz.rank() == 1
    params = {
        "w": torch.ones(3 + (odd and what == "shape")),
        "b": "text" if odd and what == "leaf" else torch.ones(2),
    }
    params |= {"bad": torch.ones(2).numpy()} if odd and what == "error" else {}
    tx = fz.chain(
        fz.sgd(0.2 if odd and what == "lr" else 0.1),
        fz.shard_optimizer(fz.zero(1 + (odd and what == "stage"))),
    )
    with pytest.raises(fz.FzeroError) as raised:
        fz.init(tx, params, device="cpu")
    return str(raised.value)


@pytest.mark.parametrize(
    ("what", "named"),
    [
        ("shape", "leaf 'w'"),
        ("leaf", "leaf 'b'"),
        ("lr", "lr=0.2"),
        ("stage", "grads=Sharded"),
        ("error", "'bad'"),
    ],
)
def test_ranks_whose_trees_or_chains_differ_all_raise_at_init(ranks, what, named):
    assert all(named in message and "rank 1" in message for message in ranks(3, init_differently, what))


def check_one_bad_rank():
    tx = fz.chain(fz.accumulate(2), fz.sgd(1.0), fz.shard_optimizer(fz.zero(2)))
    state = fz.init(tx, {"w": torch.zeros(20)}, device="cpu")
    step = fz.make_step(tx, lambda p, x, aux=None: fz.Loss((p["w"] * x).sum(), 1, aux))
    with pytest.raises(fz.FzeroError, match=r"rank 1 .* cannot split batch of 3 rows"):
        step(state, torch.ones(2 + (fz.rank() == 1), 20))
    with pytest.raises(fz.FzeroError, match="aux must have one structure"):
        step(state, torch.ones(2, 20), {f"key{fz.rank()}": 1.0})
    with pytest.raises(fz.FzeroError, match="some ranks are in step while others are in unshard"):
        fz.full_params(state) if fz.rank() == 0 else step(state, torch.ones(2, 20))
    state, metrics = step(state, torch.ones(2, 20) if fz.rank() else fz.Microbatches([]), {"rank": fz.rank()})
    assert metrics.aux == {"rank": 1.5}
    assert fz.full_params(state)["w"].unique().tolist() == [-1]


def test_bad_input_on_one_rank_raises_on_all_and_training_goes_on(ranks):
    ranks(3, check_one_bad_rank)


def run_out_of_memory(failing):
    """Rank 1 cannot allocate its gather number `failing`. Returns the collectives that this rank issued."""
    tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(3)))
    params, apply = fz.from_module(ref.LM(layers=3))
    step = fz.make_step(tx, lambda p, batch: ref.next_token_loss(lambda x: apply(p, x), batch))
    state, _ = step(fz.init(tx, params, device="cpu"), ref.tokens(0))
    pool, count, issued, calls = store_of(state).gather_pool, Group._use, [], itertools.count()
    take = pool.take

    def fail(*args):
        if fz.rank() == 1 and next(calls) == failing:
            raise torch.OutOfMemoryError("full")
        return take(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="rank 1"):
        patch.setattr(pool, "take", fail)
        patch.setattr(
            Group, "_use", lambda g, *what: issued.append((what[0], len(what[1]))) or count(g, *what)
        )
        step(state, ref.tokens(0))
    assert step(state, ref.tokens(0))[0].step == 2
    return issued


def test_running_out_of_memory_in_a_gather_keeps_the_order_of_collectives(ranks):
    for failing in range(0, 24, 3):
        first, second = ranks(2, run_out_of_memory, failing)
        assert first == second


def check_mean_loss(stage):
    tx, (params, apply) = fz.shard_optimizer(fz.zero(stage)), fz.from_module(ref.mlp())
    state, data = fz.init(tx, params, device="cpu"), [ref.rows(i, count=i + 1) for i in range(3)]

    def loss_fn(params, batch):
        loss = ref.mse(lambda x: apply(params, x), batch)
        return fz.Loss(loss * len(batch["x"]), len(batch["x"]), {"twice": 2 * loss})

    own = [[data[0], fz.Microbatches([data[1]])], [data[2]], []][fz.rank()]
    expected = ref.mse(ref.mlp(), {name: torch.cat([batch[name] for batch in data]) for name in "xy"})
    torch.testing.assert_close(fz.mean_loss(loss_fn, state, own), (expected, {"twice": 2 * expected}))
    with pytest.raises(KeyError, match=r"^rank 2 raised KeyError"):
        fz.mean_loss(loss_fn, state, own or [{}])


@pytest.mark.parametrize("stage", [0, 3])
def test_a_validation_loss_is_the_mean_over_uneven_ranks(ranks, stage):
    ranks(3, check_mean_loss, stage)
