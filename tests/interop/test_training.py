"""Configs that train or generate on real ranks, against plain PyTorch in one process."""

import csv
import math

import pytest
import torch
import torch.distributed as dist

import fzero as fz
from tests import reference as ref


def run_from_loader(settings, folder):
    config = fz.from_deepspeed(settings)
    params, apply = fz.from_module(ref.mlp())
    state = fz.init(config.tx, params, device="cpu")
    data = ref.rows(0, count=50)
    dataset = torch.utils.data.StackDataset(**data)
    with config.monitor as monitor:
        step = monitor.watch(fz.make_step(config.tx, lambda p, batch: ref.mse(lambda x: apply(p, x), batch)))
        for batch in config.loader(dataset, shuffle=False):
            state, _ = step(state, batch)
    fz.save(folder / "run", state, **config.save_options)

    def adamw(model):
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
        rates = iter([0.01, 0.01, 0.02, 0.03])
        optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=next(rates)))
        return optimizer

    batches = [{name: rows[i : i + 12] for name, rows in data.items()} for i in range(0, 48, 12)]
    model, history = ref.train_reference(ref.mlp(), adamw, ref.mse, batches, max_norm=0.5)
    ref.assert_same_weights(state, model)
    return config.values["train_micro_batch_size_per_gpu"], [loss for loss, _ in history]


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_whole_config_trains_as_torch_does_and_logs_it(ranks, tmp_path, stage):
    warmup = {"warmup_min_lr": 0.01, "warmup_num_steps": 2, "warmup_type": "linear"}
    settings = {
        "train_batch_size": 12,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "prescale_gradients": True,
        "graph_harvesting": True,
        "dataloader_drop_last": True,
        "optimizer": {"type": "Adam", "params": {"lr": 0.03, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupLR", "params": warmup},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 50,
            "stage3_param_persistence_threshold": 5,
            "offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)},
            "offload_param": {"device": "cpu"},
        },
        "csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "logs"},
        "checkpoint": {"tag_validation": "Warn"},
        "dump_state": True,
    }
    (micro, losses), _ = ranks(2, run_from_loader, settings, tmp_path)
    assert (micro.value, micro.source) == (3, "solved for 2 ranks (from the running process group)")
    with open(tmp_path / "logs" / "Train_Samples_train_loss.csv") as file:
        samples, logged = zip(*list(csv.reader(file))[1:], strict=True)
    assert samples == ("12", "24", "36", "48")
    assert list(map(float, logged)) == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp_trains_a_model_with_batch_norm(level):
    model = torch.nn.Sequential(ref.mlp(), torch.nn.BatchNorm1d(5))
    amp = {"enabled": True, "opt_level": level, "max_loss_scale": 128}
    tx = fz.from_deepspeed({"train_batch_size": 24, "amp": amp}, optimizer=fz.sgd(0.1)).tx
    batches = [ref.rows(step) for step in range(3)]
    state, _ = ref.train(tx, model, ref.mse, batches)
    expected, _ = ref.train_reference(model, lambda m: torch.optim.SGD(m.parameters(), 0.1), ref.mse, batches)
    ref.assert_same_weights(state, expected, tolerance=1e-3)  # fp16 has 11 bits


def run_lamb(correct):
    params = {"lr": 0.01, "weight_decay": 0.01, "max_coeff": 0.3, "bias_correction": correct}
    settings = {
        "train_batch_size": 2,
        "optimizer": {"type": "Lamb", "params": params},
        "zero_optimization": 2,
    }
    tx = fz.from_deepspeed(settings).tx
    generator = torch.Generator().manual_seed(0)
    # Norms that give a trust ratio of 1, one at each clamp, and one between them.
    weights = {str(size): size * torch.randn(7, generator=generator) for size in (0, 0.001, 0.3, 100)}
    state = fz.init(tx, weights, device="cpu")
    step = fz.make_step(tx, lambda p, grads: sum((p[name] * grads[name]).sum() for name in p))
    expected = {name: (weight.double(), 0, 0) for name, weight in weights.items()}
    for t in range(1, 6):
        grads = {name: 10 * torch.randn(7, generator=generator) for name in weights}
        state, _ = step(state, grads)
        for name, (weight, m, v) in expected.items():
            m, v = 0.9 * m + 0.1 * grads[name].double(), 0.999 * v + 0.001 * grads[name].double() ** 2
            update = m / (v.sqrt() + 1e-8) + 0.01 * weight
            ratio = (weight.norm() / update.norm()).clamp(0.01, 0.3) if weight.any() else 1
            correction = math.sqrt(1 - 0.999**t) / (1 - 0.9**t) if correct else 1
            expected[name] = weight - 0.01 * correction * ratio * update, m, v
    expected = {name: weight.float() for name, (weight, _, _) in expected.items()}
    torch.testing.assert_close(fz.full_params(state), expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("bias_correction", [True, False])
def test_lamb_follows_deepspeeds_formula_and_does_not_clip(ranks, bias_correction):
    ranks(2, run_lamb, bias_correction)


def run_layer_drop(stage):
    config = fz.from_deepspeed(
        {
            "train_batch_size": 12,
            "optimizer": {"type": "SGD", "params": {"lr": 0.5}},
            "progressive_layer_drop": {"enabled": True, "theta": 0.2, "gamma": 1},
            "eigenvalue": {"enabled": True, "layer_name": "blocks", "max_iter": 3},
            "zero_optimization": {"stage": stage, "param_persistence_threshold": 0, "reduce_bucket_size": 64},
        }
    )
    gates = []

    def loss_fn(params, batch, step):
        x = batch["x"]
        for index, weight in enumerate(params["blocks"]):
            gates.append(config.layer_drop.gate(step, index, 4))
            x = x + gates[-1] * torch.tanh(x @ weight) if gates[-1] else x
        return x.square().mean()

    weights = torch.randn(4, 7, 7, generator=torch.Generator().manual_seed(0)) / 10
    state = fz.init(config.tx, {"blocks": [w.clone() for w in weights]}, device="cpu")
    step = fz.make_step(config.tx, loss_fn)
    for index in range(6):
        state, _ = step(state, ref.mine(ref.rows(index, count=12)), state.calls)
    taken = list(gates)
    return taken, fz.full_params(state), config.eigenvalue(loss_fn, state, ref.mine(ref.rows(0)), None)


def test_layer_drop_and_eigenvalues_do_not_depend_on_the_stage(ranks):
    plain, sharded = (ranks(2, run_layer_drop, stage) for stage in (0, 3))
    assert 0.0 in plain[0][0] and plain[0][0] != plain[1][0] and len(plain[0][2]) == 4
    torch.testing.assert_close(sharded, plain, rtol=1e-5, atol=1e-6)


def run_sparse(sparse):
    settings = {
        "train_batch_size": 12,
        "optimizer": {"type": "SGD", "params": {"lr": 0.5}},
        "sparse_gradients": sparse,
    }
    model = ref.LM()
    model.embed = torch.nn.Embedding(5000, 8)
    batches = [ref.tokens(step) for step in range(3)]
    with torch.profiler.profile(record_shapes=True) as profile:
        state, _ = ref.train(
            fz.from_deepspeed(settings).tx, model, ref.next_token_loss, map(ref.mine, batches)
        )
    expected, _ = ref.train_reference(
        model, lambda m: torch.optim.SGD(m.parameters(), 0.5), ref.next_token_loss, batches
    )
    ref.assert_same_weights(state, expected)
    sends = [
        e
        for e in profile.events()
        if e.name.startswith("gloo:") and e.name not in ("gloo:recv", "gloo:broadcast")
    ]
    return sum(math.prod(shape) for event in sends for shape in event.input_shapes)


def test_sparse_gradients_give_the_dense_result_from_fewer_elements(ranks):
    dense, sparse = (ranks(2, run_sparse, sparse)[0] for sparse in (False, True))
    assert 0 < sparse < dense / 10


def run_ort():
    options = {
        "batch": {"gradient_accumulation_steps": 2},
        "distributed": {
            "world_rank": dist.get_rank(),
            "world_size": 2,
            "deepspeed_zero_optimization": {"stage": 1},
        },
    }
    batches = [ref.rows(step) for step in range(5)]
    state, _ = ref.train(fz.from_ort(options).tx, ref.mlp(), ref.mse, map(ref.mine, batches))
    model, _ = ref.train_reference(
        ref.mlp(), lambda m: torch.optim.Adam(m.parameters()), ref.mse, batches, 1.0
    )
    ref.assert_same_weights(state, model)
    with pytest.raises(
        fz.FzeroError, match=r"world_rank is ., but this run's is . \(from the running process"
    ):
        fz.from_ort({"distributed": {"world_rank": 1 - dist.get_rank()}})


def test_ort_options_train_and_must_agree_with_the_running_group(ranks):
    ranks(2, run_ort)


def run_generation(precision, device, folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = (
        "prefetch_bucket_size",
        "param_persistence_threshold",
        "max_live_parameters",
        "max_reuse_distance",
    )
    offload = {
        "nvme_path": str(folder),
        "pin_memory": True,
        "buffer_count": 5,
        "buffer_size": 1e9,
        "max_in_cpu": 1e9,
    }
    settings = {
        precision: {"enabled": True},
        "zero_optimization": {
            "stage": 3,
            "offload_param": {"device": device, **offload},
            "overlap_comm": True,
            "contiguous_gradients": True,
            "sub_group_size": 1e8,
            "reduce_bucket_size": "auto",
            **{f"stage3_{name}": "auto" for name in sizes},
        },
        "aio": {
            "block_size": 262144,
            "queue_depth": 32,
            "thread_count": 1,
            "single_submit": False,
            "overlap_events": True,
        },
        "train_batch_size": fz.world_size(),
        "train_micro_batch_size_per_gpu": 1,
    }
    torch.manual_seed(0)
    shape = {"vocab_size": 256, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape, initializer_range=0.5, bos_token_id=0, eos_token_id=0)).eval()
    params, apply = fz.from_module(model)
    state = fz.init(fz.from_deepspeed(settings).tx, params, device="cpu")

    def generate(module):
        prompt = torch.tensor([list(f"rank {fz.rank()}".encode())])
        length = 6 + 3 * fz.rank()
        return module.generate(prompt, min_new_tokens=length, max_new_tokens=length, pad_token_id=0)[
            0
        ].tolist()

    text = fz.evaluate(lambda params: generate(apply.bind(params)), state)
    assert text == generate(model.to(torch.float16 if precision == "fp16" else torch.bfloat16))
    assert len(set(text[6:])) > 1


@pytest.mark.parametrize("device", ["nvme", "cpu"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_an_inference_config_generates_what_the_plain_model_does(ranks, tmp_path, precision, device):
    ranks(2, run_generation, precision, device, tmp_path)
