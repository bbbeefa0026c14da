"""Expert parallelism on real ranks, against plain PyTorch in one process on the same microbatches."""

import copy
from unittest import mock

import peft
import pytest
import torch

import fzero as fz
from fzero import hf
from fzero.comm.collectives import traffic
from fzero.state.stored import Entry
from tests.hf.models import on_first_rank
from tests.hf.parallel.support import (
    MIXTURES,
    assert_close,
    build,
    chain,
    check,
    microbatches,
    token_loss,
    train_alone,
)

TWO = {"experts": 2}
ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def start(model, mesh, stage=3, *rules):
    params, apply = fz.from_module(model)
    apply, split = hf.parallelize(apply, experts="experts")
    tx = chain(mesh, split, stage, *rules)
    return fz.init(tx, params, device="cpu"), apply, tx


def adapted(**options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(build("qwen3_moe"), config)


def check_mixtures():
    for name in MIXTURES:
        check(name, {"experts": 4})
    check("qwen3_moe", {"data": 2, "experts": 2})


@pytest.mark.slow
def test_mixtures_train_as_in_one_process(ranks):
    ranks(4, check_mixtures)


def check_stages_and_implementations():
    for stage, kind in enumerate(["eager", "batched_mm", "grouped_mm", "auto"]):
        model = build("qwen3_moe", experts_implementation=kind)
        check(model, TWO, stage=stage, checkpointing=stage % 2 == 0)
    model = build("deepseek_v3")
    model.activation_checkpointing_enable({"use_reentrant": True})
    check(model, TWO, checkpointing=False)


def test_every_stage_and_implementation(ranks):
    ranks(2, check_stages_and_implementations)


def check_biases():
    for kind in ("eager", "grouped_mm"):
        sizes = {"head_dim": 8, "sliding_window": 4, "experts_implementation": kind}
        check(build("mixtral", "GptOssForCausalLM", **sizes), TWO)


def test_experts_with_biases(ranks):
    ranks(2, check_biases)


def check_gemma4():
    sizes = {"vocab_size_per_layer_input": 48, "hidden_size_per_layer_input": 8, "head_dim": 8}
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    state = check(build("llama", "Gemma4ForCausalLM", global_head_dim=8, **sizes, **experts), TWO, steps=1)[0]
    shapes = fz.evaluate(lambda p: {name: x.shape for name, x in p.items()}, state)
    assert shapes["model.layers.0.experts.down_proj"] == (2, 32, 16)
    assert shapes["model.layers.0.mlp.down_proj.weight"] == (32, 40)


@pytest.mark.slow
def test_dense_layers_in_a_plan_for_experts_stay_whole(ranks):
    ranks(2, check_gemma4)


def check_idle():
    def uneven(step, shard):  # the ranks take turns to have none
        return microbatches(step, shard)[: [[2, 1], [0, 1], [2, 0]][step][shard]]

    check("mixtral", TWO, steps=3, batches=uneven)
    for stage, kind in [(3, "grouped_mm"), (1, "eager")]:
        model = build("deepseek_v3", experts_implementation=kind)
        model.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 10  # all tokens go to these two
        before = model.model.layers[1].mlp.experts.down_proj.detach().clone()
        state = check(model, TWO, stage=stage)[0]
        moved = (fz.full_params(state)["model.layers.1.mlp.experts.down_proj"] != before).flatten(1).any(1)
        assert moved.tolist() == [True] * 2 + [False] * 6


def test_ranks_with_no_microbatch_or_no_token_for_their_experts(ranks):
    ranks(2, check_idle)


def check_lora():
    check(adapted(), TWO)
    check(adapted(**ON_EXPERTS), TWO)
    model = adapted(**ON_EXPERTS)  # with two adapters, peft adds whole updates
    model.add_adapter("second", model.peft_config["default"])
    model.base_model.set_adapter(["default", "second"])
    check(model, TWO, stage=2, checkpointing=False)


def test_lora_beside_and_on_the_experts(ranks):
    ranks(2, check_lora)


def check_bf16():
    model = build("deepseek_v3")
    for autocast in (False, True):
        rules = fz.mixed_precision(torch.bfloat16, autocast=autocast), fz.accumulate(2), fz.sgd(0.1)
        params, whole = fz.from_module(model)
        results = []
        for apply, split in [(whole, {}), hf.parallelize(whole, experts="experts")]:
            tx = chain(TWO, split, 3, *rules)
            step = fz.make_step(tx, lambda p, batch, apply=apply: token_loss(apply.bind(p), batch))
            metrics = step(fz.init(tx, params, device="cpu"), fz.Microbatches(microbatches(0, fz.rank())))[1]
            results.append((metrics.loss.item(), metrics.grad_norm.item()))
        exact = train_alone(copy.deepcopy(model), 2, 1)[0]
        assert results[1][0] == pytest.approx(results[0][0], rel=1e-6)  # each token meets the same roundings
        assert results[1] == pytest.approx(exact, rel=2**-6)


def test_bf16(ranks):
    ranks(2, check_bf16)


def check_inference(stage):
    model = build("qwen3_moe", output_router_logits=False, use_cache=True, pad_token_id=0).eval()
    state, apply, _ = start(model, TWO, stage)
    batches = [microbatches(0, 0), microbatches(0, 1)[:1]]
    tokens = batches[fz.rank()][0]["input_ids"][:, : 3 + fz.rank()]
    with torch.no_grad():
        assert_close(fz.evaluate(lambda p: apply(p, tokens).logits, state), model(tokens).logits)
        losses = [token_loss(model, batch) for own in batches for batch in own]
    mean = fz.mean_loss(lambda p, batch: token_loss(apply.bind(p), batch), state, batches[fz.rank()])[0]
    assert_close(mean, sum(each.total for each in losses) / sum(each.count for each in losses))
    for beams, once in [(1, False), (2, True)]:
        options = {"max_new_tokens": 2 + 4 * fz.rank(), "num_beams": beams}  # rank 0 finishes first
        ours = fz.evaluate(lambda p, x=options: apply.bind(p).generate(tokens, **x), state, gather_once=once)
        assert ours.tolist() == model.generate(tokens, **options).tolist()
    with pytest.raises(fz.FzeroError, match=r"all_to_all.*has finished"):
        fz.evaluate(lambda p: fz.rank() and apply(p, tokens), state)


@pytest.mark.parametrize("stage", [0, 3])
def test_evaluate_and_generate_with_ranks_that_finish_apart(ranks, stage):
    ranks(2, check_inference, stage)


def check_traffic():
    sent = []
    for width in (16, 64):
        state, apply, tx = start(build("qwen3_moe", moe_intermediate_size=width), TWO)
        step = fz.make_step(tx, lambda p, batch, apply=apply: token_loss(apply.bind(p), batch))
        before = traffic.sent_bytes
        step(state, microbatches(0, fz.rank())[0])
        sent.append(traffic.sent_bytes - before)
    # Only the routing differs: at most all 48 rows of 32 floats, there and back in both passes of 2 layers.
    assert abs(sent[1] - sent[0]) <= 48 * 32 * 4 * 8 < 4 * 3 * 32 * (64 - 16) * 4 * 2


def test_no_expert_travels(ranks, monkeypatch):
    monkeypatch.setenv("FZERO_COLLECTIVES", "pairwise")
    ranks(2, check_traffic)


def check_files(folder):
    model, read, names = build("qwen3_moe"), Entry.read, []
    on_first_rank(lambda: model.save_pretrained(folder / "hub"))

    def recording(entry, first, stop):
        names.append(entry.offset)
        return read(entry, first, stop)

    with mock.patch.object(Entry, "read", recording):
        params, apply = hf.from_pretrained(folder / "hub")
        apply, split = hf.parallelize(apply, experts="experts")
        state = fz.init(chain(TWO, split), params, device="cpu")
    entries = fz.state.stored.entries_of(folder / "hub" / "model.safetensors")
    experts = {name for name, entry in entries.items() if entry.offset in names and ".experts." in name}
    assert {int(name.split(".")[5]) for name in experts} == set(range(4 * fz.rank(), 4 * fz.rank() + 4))
    hf.save_pretrained(folder / "saved", state, apply)
    again = type(model).from_pretrained(folder / "saved")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_rank_reads_only_its_own_experts_and_all_are_saved(ranks, tmp_path):
    ranks(2, check_files, tmp_path)


def check_odd_count():
    with pytest.raises(fz.FzeroError, match=r"experts\.gate_up_proj.* 5"):
        start(build("mixtral", num_local_experts=5), TWO)


def test_the_axis_must_divide_the_experts(ranks):
    ranks(2, check_odd_count)


def with_plan(**changes):
    model = build("qwen3_moe")
    model.ep_plan.update({f"model.layers.*.mlp.{name}": style for name, style in changes.items()})
    return model


def with_scales():
    model = build("qwen3_moe")
    model.model.layers[1].mlp.experts.register_buffer("scales", torch.ones(8))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build("llama"), "LlamaForCausalLM has no experts"),
        (lambda: build("deepseek_v3", first_k_dense_replace=2), "DeepseekV3ForCausalLM has no experts"),
        (lambda: with_plan(gate="ep_router"), r"mlp\.gate': 'ep_router'"),
        (with_scales, r"'scales' of 'model\.layers\.1\.mlp\.experts'"),
        (lambda: adapted(modules_to_save=["experts"]), r"mlp\.experts' inside peft's ModulesToSaveWrapper"),
    ],
)
def test_what_cannot_be_cut_is_refused_by_name(make, message):
    with pytest.raises(fz.FzeroError, match=message):
        hf.parallelize(fz.from_module(make())[1], experts="experts")


def check_tensor_axis():
    model, rows = build("qwen3_moe", output_router_logits=False).eval(), []
    tokens = microbatches(0, fz.rank() // 2)[0]["input_ids"][:1]
    with torch.no_grad():
        expected = [model(tokens[:, :length]).logits for length in (11, 1)]  # one token leaves a rank none
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda _, args, y: rows.append(len(y)))
    params, apply = fz.from_module(model)
    apply, split = hf.parallelize(apply, experts="experts", tensor="tensor")
    state = fz.init(chain({"experts": 2, "tensor": 2}, split), params, device="cpu")
    assert_close(fz.evaluate(lambda p: [apply(p, tokens[:, :n]).logits for n in (11, 1)], state), expected)
    return sum(rows)


def test_beside_a_tensor_axis_each_token_meets_its_experts_once(ranks):
    assert sum(ranks(4, check_tensor_axis)) == 2 * (11 + 1) * 2  # batches, tokens and choices
