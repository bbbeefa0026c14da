"""Buffers: how ranks merge them, and the ways in which a loss or a loop may update them."""

import math

import optree
import pytest
import torch
from torch import nn

import fzero as fz
from fzero.comm.collectives import traffic
from fzero.params import merge
from tests import reference as ref
from tests import support

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
COMPLEX = [torch.complex64, torch.complex128]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


def chain(*settings):
    return support.chain(3, *settings, fz.sgd(0.1), replicate_below=0)


def step_to(buffers, values, *settings, idle=(), state=None):
    """The state after a step in which this rank, unless it is `idle`, writes `values` to the buffers."""

    def loss_fn(params, _):
        for name, value in values.items():
            params[name].copy_(value)
        return params["w"].sum()

    tx = chain(*settings)
    state = state or fz.init(tx, {"w": torch.ones(4), **buffers}, device="cpu")
    return fz.make_step(tx, loss_fn)(state, fz.Microbatches([] if fz.rank() in idle else [0]))[0]


def as_bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8).tolist()


def extremes(dtype):
    if dtype == torch.bool:
        return torch.tensor([True, False, True])
    if dtype in INTEGERS:
        info = torch.iinfo(dtype)
        return torch.tensor([info.max, 1, info.min, info.max - 1, 0], dtype=dtype)
    info = torch.finfo(dtype)
    values = [info.max, 0.5, 1e9, 0.5, math.inf, 0.1, -math.inf, math.nan, -0.0, info.tiny / 4, -info.max]
    return torch.tensor(values, dtype=torch.float64).to(dtype)


def in_one_part_and_in_many(check):
    for limit in (merge.GATHER_BYTES, 0):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(merge, "GATHER_BYTES", limit)
            check()


def check_agreed():
    buffers, values = {}, {}
    for dtype in [*FLOATS, *COMPLEX, *INTEGERS, torch.bool, torch.float8_e4m3fn]:
        for how in (None, "first") if dtype.is_complex else (None, "first", "max"):
            old = extremes(dtype)
            buffers[f"{dtype} {how}"] = fz.Buffer(old, merge=how)
            values[f"{dtype} {how}"] = torch.cat([old[1:], old[:1]])
        if dtype != torch.bool:
            buffers[f"{dtype} untouched"] = fz.Buffer(extremes(dtype), merge="sum")

    def check():
        for idle in [(), (0,)]:
            after = step_to(buffers, values, idle=idle).params
            for name, buffer in buffers.items():
                assert as_bytes(after[name]) == as_bytes(values.get(name, buffer.value)), name

    in_one_part_and_in_many(check)


def test_values_on_which_ranks_agree_keep_their_bits_in_every_dtype(ranks):
    ranks(3, check_agreed)


def check_merges():
    def own(rank, dtype):
        return ((torch.arange(37) * (rank + 2)) % 11 * 6).to(dtype)

    def check(idle):
        buffers, values, expected = {}, {}, {}
        for dtype in [*FLOATS, *INTEGERS]:
            old = torch.full((37,), 30)
            all_ranks = torch.stack([own(rank, torch.int64) for rank in range(3) if rank not in idle])
            results = {
                "sum": old + (all_ranks - old).sum(0),
                "max": all_ranks.amax(0),
                "first": all_ranks[0],
                "none": old if fz.rank() in idle else own(fz.rank(), torch.int64),
            } | ({"mean": all_ranks.double().mean(0)} if dtype in FLOATS else {})
            for how, result in results.items():
                name = f"{dtype} {how}"
                buffers[name], values[name] = (
                    fz.Buffer(old.to(dtype, copy=True), merge=how),
                    own(fz.rank(), dtype),
                )
                expected[name] = result.to(dtype)
        after = step_to(buffers, values, idle=idle).params
        ref.assert_same_bits({name: after[name] for name in expected}, expected)

    in_one_part_and_in_many(lambda: [check(idle) for idle in [(), (0,)]])
    rank, top = fz.rank(), torch.finfo(torch.float64).max
    values = {
        "huge": torch.tensor([top, top, top / 4][rank], dtype=torch.float64),
        "complex": torch.tensor(complex(rank, 0.1)),
        "flags": torch.tensor([rank == 1, False]),
        "unsigned": torch.tensor([1, 2**64 - 1, 2][rank], dtype=torch.uint64),
    }
    after = step_to({name: fz.Buffer(torch.zeros_like(x)) for name, x in values.items()}, values).params
    assert after["huge"].item() == pytest.approx(0.75 * top, rel=1e-15)
    assert after["complex"] == torch.tensor(1 + 0.1j) and after["flags"].tolist() == [True, False]
    assert after["unsigned"].item() == 2**64 - 1


def test_each_merge_joins_the_ranks_that_had_data(ranks):
    ranks(3, check_merges)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = ref.mlp(dtype=torch.float64)
        self.register_buffer("tokens_per_expert", torch.zeros(5, dtype=torch.int64))
        self.register_buffer("load", torch.zeros(5), persistent=False)

    def forward(self, x):
        scores = self.gate(x)
        counts = scores.argmax(1).bincount(minlength=5)
        self.tokens_per_expert += counts
        self.load = self.load + counts
        return scores


def check_counter():
    batches = [ref.rows(step, dtype=torch.float64) for step in range(3)]
    tx = chain(fz.accumulate(2), fz.merge_buffers({"tokens_*": "sum", "load": "sum"}))
    state, _ = ref.train(tx, Router(), ref.mse, map(ref.mine, batches))
    model, _ = ref.train_reference(Router(), lambda m: torch.optim.SGD(m.parameters(), 0.1), ref.mse, batches)
    ref.assert_same_weights(state, model, 1e-12)
    for name, buffer in model.named_buffers():
        ref.assert_same_bits(state.params[name], buffer)


def test_a_counter_that_is_summed_by_pattern_matches_one_process(ranks):
    ranks(2, check_counter)


def check_unmerged(folder):
    buffers = {"queue": fz.Buffer(torch.zeros(2), merge="none")}
    state = step_to(buffers, {"queue": torch.tensor(fz.rank() + 1.0)}, fz.merge_buffers({"*": "max"}))
    assert fz.full_params(state)["queue"].tolist() == [fz.rank() + 1] * 2
    fz.save(folder, state)
    assert fz.load(folder, state).params["queue"].tolist() == [1, 1]


def test_an_unmerged_buffer_is_each_ranks_own_and_a_checkpoint_holds_rank_0s(ranks, tmp_path):
    ranks(2, check_unmerged, tmp_path)


def count_collectives():
    def collectives(buffers):
        state = step_to(buffers, {})
        before = traffic.collectives
        step_to(buffers, {}, state=state)
        return traffic.collectives - before

    mixed = {str(dtype): fz.Buffer(torch.ones(3, dtype=dtype)) for dtype in FLOATS + INTEGERS}
    return [
        collectives(x) - collectives({}) for x in ({"own": fz.Buffer(torch.ones(1), merge="none")}, mixed)
    ]


def test_all_merged_buffers_share_one_collective(ranks):
    assert ranks(2, count_collectives) == [[0, 1]] * 2


def test_merging_reads_no_value_on_the_host():
    buffers = {how: fz.Buffer(torch.ones(3), merge=how) for how in ("mean", "sum", "max", "first")}

    def check():  # a plan runs the step on the meta device, where any read fails
        assert fz.plan(chain(), {"w": torch.ones(4), **buffers}, world_size=3).world_size == 3

    in_one_part_and_in_many(check)


def check_different_merges():
    buffer = fz.Buffer(torch.ones(1), merge=["sum", "max"][fz.rank()])
    with pytest.raises(fz.FzeroError, match="merge of 'n'"):
        step_to({"n": buffer}, {})


def test_ranks_must_ask_for_the_same_merge(ranks):
    ranks(2, check_different_merges)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fz.Buffer(torch.ones(1), merge="avg"), "one of .*'avg'"),
        (lambda: fz.merge_buffers({"n": "avg"}), "'n' must be one of"),
        (lambda: fz.merge_buffers("sum"), "takes a dict"),
        (lambda: step_to({}, {}, fz.merge_buffers({"w": "sum"})), "'w' matches nothing"),
        (lambda: step_to({"n": fz.Buffer(torch.tensor(1), merge="mean")}, {}), "'n' is torch.int64"),
        (lambda: step_to({"n": fz.Buffer(torch.tensor(True), merge="sum")}, {}), "'n' is torch.bool"),
        (lambda: step_to({"n": fz.Buffer(torch.tensor(1j), merge="max")}, {}), "'n' is torch.complex64"),
    ],
)
def test_a_merge_that_cannot_work_is_refused(call, message):
    with pytest.raises(fz.FzeroError, match=message):
        call()


def test_a_map_over_the_params_keeps_the_merge():
    mapped = optree.tree_map(torch.neg, fz.Buffer(torch.ones(1), False, "sum"))
    assert (mapped.persistent, mapped.merge) == (False, "sum")


def check_assignments():
    def make(mark):
        zero = lambda: mark(torch.zeros((), dtype=torch.float64))  # noqa: E731
        tree = {"n": zero(), "deep": {"list": [zero()]}, "pair": (zero(), zero()), "number": zero()}
        return tree | {"cast": mark(torch.tensor(0.1)), "stack": [zero(), mark(torch.ones(()))]}

    def loss_fn(params, _):
        params["w"] = 2 * params["w"]
        params["n"] = params["n"] + 1
        params["deep"]["list"][0] = params["deep"]["list"][0] + params["w"].sum().detach()
        params["pair"] = (params["pair"][0] + 2, params["pair"][1])
        params["number"] = 7
        return params["w"].square().sum() * params["n"]

    def for_own_use(params, batch):
        params["cast"] = params["cast"].bfloat16()
        params["stack"].pop(0)
        return loss_fn(params, batch)

    tx, weight = chain(fz.accumulate(2)), support.noise(0, 0, 3)
    state, expected = fz.init(tx, {"w": weight, **make(fz.Buffer)}, device="cpu"), make(lambda x: x)
    for _ in range(2):
        state, _ = fz.make_step(tx, for_own_use)(state, torch.ones(2))
        weight = weight.detach().requires_grad_()
        for _ in range(2):
            expected["w"] = weight
            (loss_fn(expected, None) / 2).backward()
        weight = weight - 0.1 * weight.grad
    expected |= {"w": weight.detach(), "number": torch.tensor(7.0, dtype=torch.float64)}
    torch.testing.assert_close(fz.full_params(state), expected, rtol=1e-12, atol=1e-12)


def test_assigning_to_a_buffer_in_the_params_updates_it_and_to_a_weight_does_not(ranks):
    ranks(2, check_assignments)


@pytest.mark.parametrize("value", [torch.ones(3), None])
def test_assigning_another_shape_in_the_params_is_refused(value):
    def loss_fn(params, _):
        params["stats"]["n"] = value
        return params["w"].sum()

    state = fz.init(chain(), {"w": torch.ones(2), "stats": {"n": fz.Buffer(torch.ones(2))}}, device="cpu")
    with pytest.raises(fz.FzeroError, match=r"'stats\.n' must keep its shape"):
        fz.make_step(chain(), loss_fn)(state, 0)


def check_plain_dict():
    model = nn.Sequential(nn.BatchNorm1d(7), ref.mlp()).double()
    batches, tx = [ref.rows(step, dtype=torch.float64) for step in range(2)], chain()
    params, apply = fz.from_module(model)
    state = fz.init(tx, params, device="cpu")
    gradients = fz.value_and_grad(tx, lambda p, batch: ref.mse(lambda x: apply(p, x), batch))
    for batch in batches:
        _, grads = gradients(state, batch)
        state, _ = fz.apply_gradients(tx, state, {path: 2 * grad for path, grad in grads.items()})
    model, _ = ref.train_reference(model, lambda m: torch.optim.SGD(m.parameters(), 0.2), ref.mse, batches)
    torch.testing.assert_close(fz.full_params(state), dict(model.state_dict()), rtol=1e-12, atol=1e-12)
    state, _ = fz.apply_gradients(tx, state, dict(grads))  # no forward has run on this state
    assert state.params["0.num_batches_tracked"] == 2


def test_statistics_survive_a_dict_comprehension_over_the_gradients(ranks):
    ranks(2, check_plain_dict)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.bool, torch.complex64])
def test_a_microbatch_whose_count_is_a_tensor_of_zero_leaves_buffers_of_any_dtype(dtype):
    def loss_fn(params, count):
        params["seen"].copy_(count.expand(3))
        return fz.Loss(params["w"] * count, count)

    tx = fz.chain(fz.accumulate(2), fz.sgd(0.1))
    state = fz.init(tx, {"w": torch.ones(()), "seen": fz.Buffer(torch.zeros(3, dtype=dtype))})
    state, _ = fz.make_step(tx, loss_fn)(state, fz.Microbatches([torch.tensor(1), torch.tensor(0)]))
    assert state.params["seen"].tolist() == [1, 1, 1]
