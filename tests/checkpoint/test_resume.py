"""A resumed run is the unbroken run, and what `load` does when the state is not quite the saved one."""

import shutil
from unittest import mock

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.checkpoint import files
from fzero.state.train_state import store_of
from tests import reference
from tests.checkpoint.runs import advance, barrier, chain, failure, fresh, trained, views
from tests.reference import assert_same_bits, snapshot


def broken_and_unbroken(root, tx, make_model, loss_fn, batch_of, **options):
    params, apply = fz.from_module(make_model(0))
    step = fz.make_step(tx, lambda params, batch, number: loss_fn(params, apply, batch, number))

    def run(state, numbers):
        skipped = []
        for number in numbers:
            state, metrics = step(state, reference.mine(batch_of(number)), number)
            skipped += [number] * bool(metrics.skipped)
        return state, skipped

    def everything(state):
        counters = {name: value.item() for name, value in store_of(state).counters._asdict().items()}
        return snapshot(state), counters, state.calls

    halfway, skipped = run(fz.init(tx, params, seed=3, device="cpu"), range(5))
    fz.save(root, halfway)
    history = store_of(halfway).history
    unbroken, _ = run(halfway, range(5, 10))
    loaded = fz.load(root, fresh(tx, make_model(1), seed=4), **options)
    assert store_of(loaded).history == history
    assert_same_bits(everything(run(loaded, range(5, 10))[0]), everything(unbroken))
    return skipped, float(unbroken.loss_scale)


def resume_fp16(root, stage, donate):
    scale = fz.DynamicScale(initial=64, window=4, hysteresis=1)
    tx = fz.chain(
        fz.mixed_precision(torch.float16, loss_scale=scale),
        fz.adamw(lambda count: 0.01 * torch.cos(count / 10)),
        fz.ema(0.9),
        fz.shard_optimizer(fz.zero(stage)),
    )

    def loss_fn(params, apply, batch, number):
        return reference.next_token_loss(lambda x: apply(params, x), batch) * (1e9 if number == 2 else 1)

    def make_model(seed):
        return reference.LM(dropout=0.2, tied=True, layers=1, seed=seed)

    return broken_and_unbroken(root, tx, make_model, loss_fn, reference.tokens, donate=donate)


@pytest.mark.parametrize(("stage", "donate"), [(0, False), (2, True), (3, False), (3, True)])
def test_dropout_a_schedule_and_an_overflow_resume_bit_for_bit(ranks, tmp_path, stage, donate):
    assert ranks(2, resume_fp16, tmp_path, stage, donate) == [([2], 64.0)] * 2


def resume_batch_norm(root):
    def make_model(seed):
        return nn.Sequential(*reference.mlp(seed), nn.BatchNorm1d(5))

    def loss_fn(params, apply, batch, number):
        return reference.mse(lambda x: apply(params, x), batch)

    tx = fz.chain(
        fz.partition({"[02].weight": fz.muon(0.01), "*": fz.sgd(0.1, 0.9)}), fz.shard_optimizer(fz.zero(3))
    )
    broken_and_unbroken(root, tx, make_model, loss_fn, reference.rows)


def test_buffers_and_the_state_of_whole_tensor_rules_resume_bit_for_bit(ranks, tmp_path):
    ranks(2, resume_batch_norm, tmp_path)
    assert fz.aggregate(tmp_path).weights()["3.num_batches_tracked"] == 5


def resume_without_the_swap(root):
    disk = fz.Disk(root / "swap")
    tx = chain(3, torch.bfloat16, offload_optimizer=disk, offload_params=disk)
    state = trained(tx)
    fz.save(root / "run", state)
    fz.save(root / "background", state, background=True).result()
    assert_same_bits(views(fz.load(root / "background", fresh(tx))), views(state))
    unbroken = views(advance(tx, state, [2, 3]))
    barrier()
    shutil.rmtree(root / "swap", ignore_errors=True)
    tx = chain(3, torch.bfloat16)
    assert_same_bits(views(advance(tx, fz.load(root / "run", fresh(tx)), [2, 3])), unbroken)


def test_a_run_offloaded_to_disk_resumes_without_its_swap_files(ranks, tmp_path):
    (tmp_path / "swap").mkdir()
    ranks(2, resume_without_the_swap, tmp_path)


def frozen_first_layer(seed):
    model = reference.mlp(seed)
    model[0].requires_grad_(False)
    return model


def resume_frozen(root):
    tx = chain(3, None, "adamw")
    state = trained(tx, frozen_first_layer(0))
    fz.save(root, state)
    like = fresh(tx, frozen_first_layer(1))
    twin, before = like.replace(step=0), snapshot(like)  # The twin shares the frozen memory.
    assert_same_bits(snapshot(fz.load(root, like, donate=True)), snapshot(state))
    assert_same_bits(snapshot(twin), before)


def test_frozen_leaves_are_restored_and_have_no_moments(ranks, tmp_path):
    ranks(2, resume_frozen, tmp_path)
    whole = fz.aggregate(tmp_path)
    assert set(whole.moments()) == {"2.weight", "2.bias"}
    assert torch.equal(whole.weights()["0.weight"], reference.mlp()[0].weight)


def adapter(base_seed, seed=0):
    base = torch.randn(200, 200, generator=torch.Generator().manual_seed(base_seed))
    torch.manual_seed(seed)
    return {"base": fz.Frozen(base), "a": torch.randn(200, 2), "b": torch.randn(2, 200)}


def save_adapter(root):
    state = fz.init(chain(3, torch.bfloat16), adapter(0), device="cpu")
    folder = fz.save(root, state, frozen=False)
    like = fz.init(chain(3, torch.bfloat16), adapter(0, seed=1), device="cpu")
    assert_same_bits(snapshot(fz.load(root, like)), snapshot(state))
    other = failure(fz.load, root, fz.init(chain(3), adapter(1), device="cpu"))
    return sum(path.stat().st_size for path in folder.iterdir()), other


def test_an_adapter_is_saved_without_its_base_and_needs_that_base(ranks, tmp_path):
    for size, other in ranks(2, save_adapter, tmp_path):
        assert 3 * 800 * 4 < size < 3 * 800 * 4 + 4000
        assert "other values for 'base'" in other
    for dtype in (None, torch.float16):  # The same base, rounded in another way.
        loaded = fz.load(tmp_path, fz.init(chain(None, dtype), adapter(0, seed=1)))
        assert torch.equal(loaded.params["a"], adapter(0)["a"])
    params = {name: value for name, value in adapter(0).items() if name != "base"}
    assert "the state lacks 'base'" in failure(fz.load, tmp_path, fz.init(chain(), params))


def count_reads(root):
    state = fz.init(chain(3), {"w": torch.randn(6, files.BLOCK_BYTES // 4)}, device="cpu")
    fetch = files.CheckedFile._fetch
    with mock.patch.object(files.CheckedFile, "_fetch", autospec=True, side_effect=fetch) as spy:
        share = fz.load(root, state).params["w"]
    return sum(len(call.args[2]) for call in spy.call_args_list) // files.BLOCK_BYTES, share[[0, -1]].tolist()


def test_a_rank_reads_only_its_own_ranges(ranks, tmp_path):
    numel = 6 * files.BLOCK_BYTES // 4
    fz.save(tmp_path, fz.init(chain(), {"w": torch.arange(numel, dtype=torch.float32).view(6, -1)}))
    assert ranks(2, count_reads, tmp_path) == [(9, [0, numel // 2 - 1]), (9, [numel // 2, numel - 1])]


def resume_diverging(root):
    def make_model(seed):
        torch.manual_seed(seed)
        return nn.ModuleList(nn.Linear(7, 7) for _ in range(4))

    def loss_fn(params, apply, batch, number):
        x, generator = batch["x"], torch.Generator().manual_seed(10 * number + fz.rank())
        for layer in torch.randint(4, (2 + fz.rank(),), generator=generator).tolist():
            x = nn.functional.linear(x, params[f"{layer}.weight"], params[f"{layer}.bias"]).tanh()
        return x.square().mean()

    broken_and_unbroken(root, fz.chain(fz.accumulate(2), chain(3)), make_model, loss_fn, reference.rows)


def test_three_diverging_ranks_resume_bit_for_bit_at_stage_3(ranks, tmp_path):
    ranks(3, resume_diverging, tmp_path)


def test_one_call_starts_or_resumes(tmp_path):
    like = fresh(chain())
    assert fz.load(tmp_path / "absent", like, missing_ok=True) is like
    assert fz.load(tmp_path, like, missing_ok=True, tag="best") is like
    assert "missing_ok=True" in failure(fz.load, tmp_path, like)
    fz.save(tmp_path, trained(chain()), extra={"position": [1, 2]})
    state = fz.load(str(tmp_path), like, missing_ok=True)
    assert state.step == 2 and advance(chain(), state, [2]).extra == {"position": [1, 2]}


def test_the_newest_a_tag_or_a_folder_can_be_loaded(tmp_path):
    like = fresh(chain())
    first = fz.save(tmp_path, like.replace(step=7))
    fz.save(tmp_path, like.replace(step=9), tag="best")
    fz.save(tmp_path, like.replace(step=8))
    loaded = fz.load(tmp_path, like), fz.load(tmp_path, like, tag="best"), fz.load(first, like)
    assert [int(state.step) for state in loaded] == [8, 9, 7]
    assert "it has step7, best, step8" in failure(fz.load, tmp_path, like, tag="worst", missing_ok=True)
    assert "leave out the tag" in failure(fz.load, first, like, tag="best", missing_ok=True)


def test_one_more_trained_leaf_is_refused_unless_asked_for(tmp_path):
    model = reference.mlp()
    model[0].bias.requires_grad_(False)
    state = trained(chain(), model)
    fz.save(tmp_path, state)
    assert "lacks mu of '0.bias', nu of '0.bias'; pass strict=False" in failure(
        fz.load, tmp_path, fresh(chain())
    )
    loaded = fz.load(tmp_path, fresh(chain()), strict=False)
    assert_same_bits(loaded.params, state.params)
    assert_same_bits(
        loaded.opt_state, state.opt_state | {"0.bias": dict.fromkeys(["mu", "nu"], torch.zeros(13))}
    )


def test_only_weights_starts_a_new_optimizer_on_them(tmp_path):
    state = trained(chain())
    fz.save(tmp_path, state)
    tx = chain(None, None, "lamb", fz.ema(0.9))
    loaded = fz.load(tmp_path, fresh(tx), only_weights=True)
    assert_same_bits(snapshot(loaded), snapshot(fz.init(tx, state.params)))


def test_a_new_rule_starts_from_the_loaded_weights_and_old_rules_go_on(tmp_path):
    old = fz.elementwise(lambda p: {k: w * 2 for k, w in p.items()}, lambda u, s, p: (u, s), name="old")
    new = fz.elementwise(lambda p: {k: w * 3 for k, w in p.items()}, lambda u, s, p: (u, s), name="new")
    state = trained(chain(None, None, "adam", old))
    fz.save(tmp_path, state)
    loaded = fz.load(tmp_path, fresh(chain(None, None, "adam", old, new)), strict=False)
    expected = {path: slots | {"new": 3 * state.params[path]} for path, slots in state.opt_state.items()}
    assert_same_bits(loaded.opt_state, expected)


def test_a_state_for_inference_takes_the_weights(tmp_path):
    state = trained(chain())
    fz.save(tmp_path, state)
    assert_same_bits(fz.load(tmp_path, fresh(fz.shard_optimizer(fz.zero(3)))).params, state.params)


def test_a_buffer_that_is_not_persistent_stays_the_models_own(tmp_path):
    def state(value):
        return fz.init(
            chain(), {"w": torch.ones(2), "table": fz.Buffer(torch.tensor(value), persistent=False)}
        )

    fz.save(tmp_path, state(1.0))
    assert fz.load(tmp_path, state(2.0)).params["table"] == 2


def test_the_loss_scale_carries_over_only_between_dynamic_scales(tmp_path):
    def state(loss_scale):
        return fresh(fz.chain(fz.adam(), fz.mixed_precision(torch.float16, loss_scale=loss_scale)))

    def carried(saved, like):
        return float(fz.load(fz.save(tmp_path, state(saved)), state(like)).loss_scale)

    assert carried(fz.DynamicScale(8), fz.DynamicScale(64)) == 8
    assert carried(fz.DynamicScale(8), fz.DynamicScale(64, minimum=16)) == 16
    assert carried(1, fz.DynamicScale(64)) == 64
    assert carried(fz.DynamicScale(8), 32) == 32


def odd_params(value):
    return {
        "w": torch.full((5, 3), value, dtype=torch.float64),
        "scalar": torch.tensor(value),
        "empty": torch.zeros(0, 3),
        "a/b": fz.Frozen(torch.full((3,), int(value), dtype=torch.int8)),
        "mask": fz.Buffer(torch.tensor([value > 0, True])),
    }


def round_trip_odd_leaves(root):
    state = fz.init(chain(3), odd_params(3.0), device="cpu")
    for background in (False, True):
        saved = fz.save(root, state, background=background)
        folder = saved.result() if background else saved
        assert_same_bits(
            views(fz.load(folder, fz.init(chain(1), odd_params(0.0), device="cpu"))), views(state)
        )


def test_scalars_empty_leaves_and_other_dtypes_round_trip(ranks, tmp_path):
    ranks(3, round_trip_odd_leaves, tmp_path)
    expected = {name: getattr(leaf, "value", leaf) for name, leaf in odd_params(3.0).items()}
    assert_same_bits(fz.aggregate(tmp_path).weights(), expected)


def test_only_weights_does_not_inherit_the_data_position(tmp_path):
    fz.save(tmp_path, fresh(chain()), extra={"next_batch": 9})
    assert fz.load(tmp_path, fresh(chain()), only_weights=True).extra is None


def test_files_that_are_put_into_a_checkpoint_do_not_change_its_format(tmp_path):
    (fz.save(tmp_path, fresh(chain()).replace(step=4)) / "samples.h5").touch()
    assert fz.load(tmp_path, fresh(chain())).step == 4


def test_a_load_without_room_for_two_states_says_what_to_do(tmp_path):
    fz.save(tmp_path, state := fresh(chain()))
    full = mock.patch("fzero.storage.slab.allocate", side_effect=torch.OutOfMemoryError)
    with full, pytest.raises(torch.OutOfMemoryError, match="pass donate=True"):
        fz.load(tmp_path, state)
    with full:
        assert fz.load(tmp_path, state, donate=True).calls == 0


def test_resume_says_when_it_starts_afresh(tmp_path, caplog):
    fz.save(tmp_path, fz.resume(tmp_path, fz.sgd(0.1), {"w": torch.ones(2)}))
    assert fz.resume(tmp_path, fz.sgd(0.1), {"w": torch.zeros(2)}).params["w"].tolist() == [1, 1]
    assert caplog.messages == [
        f"fzero: there is no checkpoint in {str(tmp_path)!r}, so the run starts afresh"
    ]
