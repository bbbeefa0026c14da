"""User-written rules give the unsharded result under every spec, on a line of ranks or a grid."""

import copy

import optree
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import fzero as fz
from fzero.state.train_state import store_of
from tests import reference as ref
from tests.support import chain, check_module, sgd

BATCHES = [ref.rows(step, dtype=torch.float64) for step in range(4)]


def zeros(params):
    return {"count": 0, "mean": {path: torch.zeros_like(weight) for path, weight in params.items()}}


def smooth(grads, state, params):
    mean = {path: state["mean"][path].lerp(grad, 0.3) for path, grad in grads.items()}
    updates = {path: -(mean[path].tanh() + 0.1 * params[path]) / (2 + state["count"]) for path in grads}
    return updates, {"count": state["count"] + 1, "mean": mean}


def row_sums(params):
    return {path: weight.square().sum(-1, keepdim=True) for path, weight in params.items()}


def by_rows(grads, sums, params):
    sums = {path: sums[path] + added for path, added in row_sums(grads).items()}
    return {path: -0.1 * grad / sums[path].sqrt() for path, grad in grads.items()}, sums


def across_leaves(grads, total, params):
    total = total + sum(grad.abs().max() * params[path].std() for path, grad in grads.items())
    return {path: -0.1 * grad.flip(0) / total for path, grad in grads.items()}, total


RULES = [
    (fz.elementwise, zeros, smooth, {}),
    (fz.rule, zeros, smooth, {}),
    (fz.rule, zeros, smooth, {"per_leaf": True}),
    (fz.rule, row_sums, by_rows, {"per_leaf": True}),
    (fz.rule, lambda params: 1.0, across_leaves, {}),
]


def check_rules(spec, grid=False, **sharding):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")) if grid else None
    placed = fz.shard_optimizer(spec, mesh=mesh, **sharding)
    for make, init, update, options in RULES:
        model, tx = (
            ref.mlp(dtype=torch.float64),
            fz.chain(fz.clip(0.5), make(init, update, **options), placed),
        )
        state, _ = ref.train(tx, model, ref.mse, map(ref.mine, BATCHES[:3]))
        weights = {name: weight.data for name, weight in model.named_parameters()}
        own = init(weights)
        for batch in BATCHES[:3]:
            model.zero_grad()
            ref.mse(model, batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            updates, own = update({name: each.grad for name, each in model.named_parameters()}, own, weights)
            torch._foreach_add_(list(weights.values()), [updates[name] for name in weights])
        ref.assert_same_weights(state, model, 1e-9)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_rules_give_the_unsharded_result(ranks, stage):
    ranks(3, check_rules, fz.zero(stage), bucket_size=80)


def test_rules_work_on_disk(ranks, tmp_path):
    ranks(3, check_rules, fz.zero(3, offload_optimizer=fz.Disk(tmp_path), offload_params=fz.Disk(tmp_path)))


def check_averages(stage):
    model = ref.mlp(dtype=torch.float64)
    tx = chain(stage, fz.sgd(0.1, momentum=0.9), fz.ema(0.8), fz.ema(0.5, name="quick"))
    params, apply = fz.from_module(model)

    def loss_fn(p, batch):
        return ref.mse(lambda x: apply(p, x), batch)

    state, step, optimizer = fz.init(tx, params, device="cpu"), fz.make_step(tx, loss_fn), sgd(model)
    mapped, expected = state.params, copy.deepcopy(model.state_dict())
    for batch in (ref.rows(step, dtype=torch.float64) for step in range(5)):
        _, grads = fz.value_and_grad(tx, loss_fn)(state, ref.mine(batch))
        state, _ = step(state, ref.mine(batch))
        mapped = optree.tree_map(lambda old, new: old.lerp(new, 0.2), mapped, state.params)
        optimizer.zero_grad()
        ref.mse(model, batch).backward()
        optimizer.step()
        expected = {name: old.lerp(model.state_dict()[name], 0.2) for name, old in expected.items()}
        torch.testing.assert_close(fz.unshard(state, grads)["2.weight"], model[2].weight.grad)
    torch.testing.assert_close(fz.unshard(state, mapped), expected, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(fz.full_params(state, slot="ema"), expected, rtol=1e-9, atol=1e-9)
    assert not torch.allclose(fz.full_params(state, slot="quick")["0.bias"], expected["0.bias"])
    assert state.shapes["0.weight"] == (13, 7)
    x = BATCHES[0]["x"]
    torch.testing.assert_close(fz.evaluate(apply, state.replace(params=mapped), x), apply(expected, x))


@pytest.mark.parametrize("stage", [1, 3])
def test_an_average_of_the_weights_by_rule_or_by_tree_map_matches(ranks, stage):
    ranks(3, check_averages, stage)


def check_muon(stage, **options):
    torch.manual_seed(0)
    shapes = [(9, 4), (4, 9), (6, 6), (12, 3), (3, 12), (6, 6)]
    weights = {f"w{index}": torch.randn(shape) for index, shape in enumerate(shapes)}
    tx = chain(stage, fz.muon(0.02, **options), bucket_size=80)
    state, optimizer = fz.init(tx, weights, device="cpu"), torch.optim.Muon(weights.values(), 0.02, **options)
    for _ in range(3):
        grads = {path: torch.randn_like(weight) for path, weight in weights.items()}
        state, _ = fz.apply_gradients(tx, state, grads)
        for path, weight in weights.items():
            weight.grad = grads[path]
        optimizer.step()
    torch.testing.assert_close(fz.full_params(state), weights, rtol=1e-6, atol=1e-6)
    (owners,) = store_of(state).plan.owners.values()
    jobs = [path for path, shard in owners.items() if shard == fz.rank()]
    return len(jobs), sum(slots["muon.momentum"].numel() for slots in state.opt_state.values())


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}], ids=str)
def test_muon_matches_torch_with_its_work_and_state_divided(ranks, stage, options):
    assert ranks(3, check_muon, stage, **options) == [(2, 72)] * 3


def check_failing_rule():
    failing = [True]

    def update(grads, state, params):
        if failing and fz.rank() == 1:
            raise ValueError("bad matrix")
        return grads, state

    tx = chain(3, fz.rule(lambda params: (), update), fz.sgd(0.1, momentum=0.9))
    state = fz.init(tx, {"w": torch.zeros(40)}, device="cpu")
    step = fz.make_step(tx, lambda p, scale: p["w"].sum() * scale)
    with pytest.raises(ValueError, match=r"rank 1 raised.*bad matrix"):
        step(state, 1.0)
    failing.clear()
    state, metrics = step(state, float("inf"))
    assert metrics.skipped
    torch.testing.assert_close(fz.full_params(step(state, 1.0)[0])["w"], torch.full((40,), -0.1))


def test_a_rule_that_fails_and_a_skipped_step_change_nothing(ranks):
    ranks(3, check_failing_rule)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (fz.chain(fz.ema(0.9), fz.sgd(0.1)), "'w' has a rule after fz.ema"),
        (fz.ema(0.9), "'w' has no optimizer"),
        (fz.muon(), "muon takes matrices, but 'w' has shape"),
        (fz.elementwise(lambda params: torch.zeros(2, 2), smooth), "state 'rule' of 'w' has shape"),
        (fz.rule(lambda params: (), lambda grads, state, params: grads), r"must return \(updates, state\)"),
        (fz.rule(lambda params: (), lambda *_: ({"w": torch.ones(1)}, ())), r"gave shape \(1,\) for 'w'"),
        (fz.rule(lambda params: (), lambda grads, *_: (grads, [1])), "changed the structure"),
    ],
)
def test_a_bad_rule_is_named(tx, message):
    with pytest.raises(fz.FzeroError, match=message):
        fz.apply_gradients(tx, fz.init(tx, {"w": torch.ones(3)}, device="cpu"), {"w": torch.ones(3)})


MIXED = {"0.weight": fz.zero(3), "0.bias": fz.zero(0), "2.weight": fz.zero(2, axis="copies")}


def test_rules_give_the_unsharded_result_on_a_grid(ranks):
    ranks(4, check_rules, fz.zero(3, axis="shards", overrides=MIXED), grid=True)


def check_grid(spec):
    def loss_of(forward, step, rank):
        return sum(ref.next_token_loss(forward, ref.tokens(9 * step + rank + n)) for n in range(1 + rank % 3))

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    tx = fz.chain(fz.sgd(0.1, momentum=0.9), fz.shard_optimizer(spec, mesh=mesh, bucket_size=1))
    state, _, _ = check_module(ref.LM().double(), loss_of, tx)
    return {name: share.tolist() for name, share in state.params.items()}


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_grid_shards_on_one_axis_and_replicates_on_the_other(ranks, stage):
    overrides = {"embed.*": fz.zero(3), "head.*": fz.zero(3, axis="copies"), "*.down.*": fz.zero(0)}
    shares = ranks(4, check_grid, fz.zero(stage, axis="shards", overrides=overrides))

    def holders(name):
        return [[share[name] for share in shares].index(each[name]) for each in shares]

    assert holders("blocks.0.up.weight") == [0, 1, 0, 1]
    assert holders("head.weight") == [0, 0, 2, 2]
    assert holders("embed.weight") == [0, 1, 2, 3]
    assert holders("blocks.0.down.weight") == [0, 0, 0, 0]
