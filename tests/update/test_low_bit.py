"""State in fewer than 32 bits: near float64, never stalled, and with the same bits under every layout."""

import json
from pathlib import Path

import pytest
import torch

import fzero as fz
from fzero.state.train_state import store_of
from fzero.update import pieces

BF16, INT8 = torch.bfloat16, torch.int8
SHAPES = {"w": (70, 131), "wide": (4, 6, 128), "b": (45,), "one": (), "none": (0, 3)}
BITS_24 = fz.mixed_precision(BF16, master_bits=24, grad_dtype=BF16)
PURE = fz.mixed_precision(BF16, master_dtype=BF16, grad_dtype=BF16)
UNFUSED = fz.optim.scale(1.0)
CHAINS = {
    "adamw": (BITS_24, fz.adamw(0.01, state_dtype=INT8)),
    "amsgrad and ema": (BITS_24, fz.adam(0.01, amsgrad=True, state_dtype=INT8), fz.ema(0.5)),
    "a rule before": (BITS_24, UNFUSED, fz.adamw(0.01, state_dtype=INT8), fz.ema(0.5)),
    "a rule after": (PURE, fz.sgd(0.01, momentum=0.9, state_dtype=INT8), UNFUSED),
    "16 bits": (PURE, fz.adamw(0.01, state_dtype=BF16)),
    "lion, fp32 masters": (fz.mixed_precision(BF16, grad_dtype=BF16), fz.optim.lion(0.01, mu_dtype=INT8)),
    "mixed": (BITS_24, fz.partition({"w": fz.adamw(0.01), "*": fz.adamw(0.01, state_dtype=INT8)})),
}


def tensors(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {path: torch.randn(shape, generator=generator).to(dtype) for path, shape in SHAPES.items()}


def advance(tx, state, steps):
    for step in steps:
        state, _ = fz.apply_gradients(tx, state, tensors(step + 1, BF16))
    return state


def everything(state):
    whole = fz.aggregate(state)
    return {"weights": whole.weights(), "moments": whole.moments()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def layout(name, folder):
    disk = fz.Disk(folder, buffer_bytes=1 << 16)
    split = {"wide": fz.Split("model", 2), "w": fz.Split("model", None)}
    specs = {
        "disk": fz.zero(3, offload_params=disk, offload_optimizer=disk),
        "optimizer on disk": fz.zero(1, offload_optimizer=disk),
        "weights on disk": fz.zero(3, offload_params=disk),
        "split": fz.zero(3, split=split),
        "split rows": fz.zero(0, split={"wide": fz.Split("model", 0)}),
    }
    options = {"mesh": {"data": fz.world_size() // 2, "model": 2}} if "split" in str(name) else {}
    if name == 3:
        options = {"bucket_size": 1, "replicate_below": 0}
    return fz.shard_optimizer(specs.get(name) or fz.zero(name), **options)


def trained(chains, layouts, folder):
    results = {}
    for chain in chains:
        for name in layouts:
            tx = fz.chain(*CHAINS[chain], layout(name, folder))
            state = advance(tx, fz.init(tx, tensors(0), seed=5, device="cpu"), range(3))
            seen = fz.evaluate(lambda params: params["w"].float(), state)
            results[chain, name] = everything(state) | {"seen": seen}
    return results


@pytest.fixture(scope="module")
def alone():
    return {chain: result for (chain, _), result in trained(CHAINS, [0], ".").items()}


@pytest.mark.parametrize(
    ("world", "chains", "layouts"),
    [
        (1, list(CHAINS), ["disk"]),
        (3, list(CHAINS), [1, 3]),
        (2, ["adamw", "a rule before"], [2, "optimizer on disk", "weights on disk", "split", "split rows"]),
        pytest.param(4, list(CHAINS), [0, 2, "disk", "split"], marks=pytest.mark.slow),
    ],
)
def test_every_layout_gives_the_bits_of_one_process(ranks, alone, tmp_path, world, chains, layouts):
    for results in ranks(world, trained, chains, layouts, str(tmp_path)):
        for (chain, name), result in results.items():
            torch.testing.assert_close(
                result, alone[chain], rtol=0, atol=0, msg=f"{chain}, {name}: {{}}".format
            )


@pytest.mark.parametrize("chain", ["adamw", "a rule before", "16 bits"])
def test_the_run_follows_float64(alone, chain):
    weights = {path: x.double() for path, x in tensors(0).items()}
    optimizer = torch.optim.AdamW(weights.values(), 0.01)
    for step in range(3):
        for path, grad in tensors(step + 1, BF16).items():
            weights[path].grad = grad.double()
        optimizer.step()
    got, state = alone[chain], optimizer.state[weights["w"]]
    # Each step rounds to a neighbour: a 16th apart for most codes, and a 128th for bf16.
    bit = 2**-7 if chain == "16 bits" else 2**-4
    for slot, name in (("mu", "exp_avg"), ("nu", "exp_avg_sq")):
        assert (got["moments"]["w"][slot] - state[name]).norm() < bit * state[name].norm()
    error, moved = got["weights"]["w"] - weights["w"], tensors(0)["w"] - weights["w"]
    assert error.norm() < (bit * weights["w"].norm() if chain == "16 bits" else bit / 4 * moved.norm())
    # The loss sees a nearest bf16, which at a tie need not be the even one.
    master = got["weights"]["w"]
    assert_same((got["seen"] - master).abs(), (master.bfloat16() - master).abs())


def test_adamw_takes_seven_bytes_a_parameter():
    tx, params = fz.chain(*CHAINS["adamw"]), {"w": torch.ones(512, 512)}
    slabs = store_of(fz.init(tx, params, device="cpu")).slabs.values()
    assert sum(slab.tensor.nbytes for slab in slabs) == 7.125 * 512**2
    forecast = fz.plan(fz.chain(tx, fz.shard_optimizer(fz.zero(3))), params, world_size=8)
    assert sum(each.device for each in forecast.state.values()) == 7.125 * 512**2 / 8


@pytest.mark.parametrize("rules", [(), (UNFUSED,)], ids=["fused", "unfused"])
@pytest.mark.parametrize(("precision", "moments", "rate"), [(BITS_24, INT8, 2**-20), (PURE, BF16, 2**-12)])
def test_changes_far_below_the_last_bit_add_up(rules, precision, moments, rate):
    adam, steps = fz.adam(0.0, state_dtype=moments), 60
    tx = fz.chain(precision, *rules, fz.partition({"moves": fz.sgd(rate), "decays": adam}))
    ones = torch.ones(8192)
    state = fz.init(tx, {"moves": ones, "decays": ones.clone()}).replace(opt_state={"decays": {"nu": ones}})
    for _ in range(steps):
        state, _ = fz.apply_gradients(tx, state, {"moves": ones, "decays": 0 * ones})
    assert 1 - state.params["moves"].double().mean().item() == pytest.approx(steps * rate, rel=0.03)
    decayed = 1 - state.opt_state["decays"]["nu"].double().mean().item()
    assert decayed == pytest.approx(1 - 0.999**steps, rel=0.03)


@pytest.mark.parametrize("size", [1e-16, 1e15])  # all whose second moments are normal in fp32
def test_gradients_of_any_size_move_the_weights_by_the_rate(size):
    tx = fz.chain(BITS_24, fz.adam(0.01, eps=0.0, state_dtype=INT8))
    grad = size * torch.logspace(-1, 2, 32).repeat(64)
    state = fz.init(tx, {"w": torch.zeros_like(grad)})
    for _ in range(10):
        state, _ = fz.apply_gradients(tx, state, {"w": grad})
    torch.testing.assert_close(
        state.params["w"].view(64, 32).mean(0).cpu(), torch.full((32,), -0.1), rtol=0.03, atol=0
    )


def test_random_bits_follow_the_seed_and_the_leaf():
    tx, ones = fz.chain(PURE, fz.sgd(2**-9)), {"a": torch.ones(256), "b": torch.ones(256)}
    first, second = (fz.apply_gradients(tx, fz.init(tx, ones, seed=seed), ones)[0].params for seed in (0, 1))
    assert not first["a"].equal(first["b"]) and not first["a"].equal(second["a"])


@pytest.mark.parametrize("chain", ["adamw", "a rule before"])
def test_a_skipped_step_and_replace_change_no_bit(alone, chain):
    tx = fz.chain(*CHAINS[chain])
    state = advance(tx, fz.init(tx, tensors(0), seed=5, device="cpu"), range(2))
    state, metrics = fz.apply_gradients(tx, state, tensors(9) | {"one": torch.tensor(torch.inf)})
    assert metrics.skipped and state.opt_state["w"]["mu"].dtype == BF16
    state = fz.init(tx, tensors(7), seed=5, device="cpu").replace(
        params=state.params, opt_state=state.opt_state, step=state.step
    )
    assert_same(fz.full_params(advance(tx, state, [2])), alone[chain]["weights"])


def lamb_run(stage):
    tx = fz.chain(BITS_24, fz.lamb(0.01, state_dtype=INT8), fz.shard_optimizer(fz.zero(stage)))
    return everything(advance(tx, fz.init(tx, tensors(0), device="cpu"), range(2)))


def test_lamb_takes_its_norms_over_encoded_shards(ranks):
    expected, result = lamb_run(0), ranks(2, lamb_run, 3)[0]
    assert_same(result["moments"], expected["moments"])
    # The norms are summed in another order, which may tip a master to its other neighbour.
    torch.testing.assert_close(result["weights"], expected["weights"], rtol=2**-14, atol=0)


def saved(chain, name, folder):
    tx = fz.chain(*chain, layout(name, folder))
    fz.save(Path(folder, "run"), advance(tx, fz.init(tx, tensors(0), seed=5, device="cpu"), range(2)))


def saved_low_bit(name, folder):
    saved(CHAINS["a rule before"], name, folder)


def resumed(names, folder, steps):
    results = []
    for name in names:
        tx = fz.chain(*CHAINS["a rule before"], layout(name, folder))
        loaded = fz.load(
            Path(folder, "run"), advance(tx, fz.init(tx, tensors(8), device="cpu"), [7]), donate=True
        )
        moved = fz.rechain(
            tx, fz.resume(Path(folder, "run"), fz.chain(*CHAINS["a rule before"]), tensors(8), device="cpu")
        )
        results += [everything(advance(tx, state, steps)) for state in (loaded, moved)]
    return results


def test_a_checkpoint_resumes_with_the_same_bits_under_other_layouts(ranks, alone, tmp_path):
    ranks(3, saved_low_bit, 3, str(tmp_path))
    (manifest,) = tmp_path.glob("run/*/manifest.json")
    assert json.loads(manifest.read_text())["version"] == 1
    expected = {name: alone["a rule before"][name] for name in ("weights", "moments")}
    for result in ranks(2, resumed, [1, "disk", "split"], str(tmp_path), [2])[1]:
        assert_same(result, expected)


WIDE = (fz.mixed_precision(BF16, grad_dtype=BF16), UNFUSED, fz.adamw(0.01), fz.ema(0.5))


def saved_wide(folder):
    saved(WIDE, 3, folder)


def test_a_checkpoint_loads_into_and_out_of_fp32_state(ranks, tmp_path):
    ranks(3, saved_wide, str(tmp_path))  # its pieces end inside blocks
    wide = fz.aggregate(tmp_path / "run")
    narrow = resumed([0], str(tmp_path), [])[0]
    assert any(piece.stop % 32 for piece in wide.partitions()["w"]["mu"].pieces[:-1])
    torch.testing.assert_close(narrow["weights"], wide.weights(), rtol=2**-16, atol=0)
    for slot in ("mu", "nu"):
        want = wide.moments()["w"][slot]
        torch.testing.assert_close(
            narrow["moments"]["w"][slot].float(), want, rtol=5 / 32, atol=2**-13 * want.max()
        )
    for result in ranks(2, resumed, [3, "split"], str(tmp_path), [])[0]:
        assert_same(result, narrow)
    saved_low_bit(0, tmp_path)
    back = everything(fz.resume(tmp_path / "run", fz.chain(*WIDE), tensors(8), device="cpu"))
    low = fz.aggregate(tmp_path / "run")
    assert_same(back["weights"], low.weights())
    assert_same(back["moments"]["w"], {slot: x.float() for slot, x in low.moments()["w"].items()})


def cut_inside_blocks(folder):
    """A half of "w" has 35 * 131 elements, so the leaf's windows end inside its blocks too."""
    pieces.CPU_WINDOW, before = 1024, pieces.CPU_WINDOW
    try:
        runs = []
        for stage in (0, 3):
            spec = fz.zero(stage, split={"w": fz.Split("model", 0)})
            sharding = fz.shard_optimizer(spec, mesh={"data": fz.world_size() // 2, "model": 2})
            tx = fz.chain(*CHAINS["a rule before"], sharding)
            fz.save(folder, advance(tx, fz.init(tx, tensors(0), seed=5, device="cpu"), range(2)))
            runs.append(everything(advance(tx, fz.resume(folder, tx, tensors(8), device="cpu"), [2])))
        tx = fz.chain(*CHAINS["a rule before"], sharding)
        return [*runs, everything(advance(tx, fz.init(tx, tensors(0), seed=5, device="cpu"), range(3)))]
    finally:
        pieces.CPU_WINDOW = before


def test_a_split_that_cuts_blocks_counts_its_own(ranks, alone, tmp_path):
    first, *others = ranks(2, cut_inside_blocks, tmp_path)[0]
    for other in others:
        assert_same(other, first)
    expected = alone["a rule before"]["weights"]["w"]
    assert 0 < (first["weights"]["w"] - expected).norm() < (tensors(0)["w"] - expected).norm() / 16


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fz.adam(state_dtype=torch.uint8), "or torch.int8, not torch.uint8"),
        (lambda: fz.mixed_precision(BF16, master_bits=20), "master_bits must be 24, not 20"),
        (lambda: fz.mixed_precision(torch.float16, master_bits=24), "cannot serve torch.float16"),
        (lambda: fz.mixed_precision(BF16, master_bits=24, autocast=True), "autocast=True"),
        (lambda: fz.mixed_precision(BF16, master_bits=24, master_dtype=BF16), "master_dtype=torch.bfloat16"),
    ],
)
def test_what_has_no_format_is_refused(make, message):
    with pytest.raises(fz.FzeroError, match=message):
        make()
