"""Trainers on meshes with tensor, expert and sequence axes, against DDP with one rank for each batch."""

import pytest
import torch
import transformers
from torch.utils.data import IterableDataset
from transformers import Trainer

import fzero as fz
from fzero import hf
from tests.hf import models
from tests.hf.parallel import support
from tests.hf.trainer import runs
from tests.hf.trainer.runs import arguments, assert_same_logs, launched, logs, trainer_of

EVALUATION = {"eval_strategy": "steps", "eval_steps": 2, "include_num_input_tokens_seen": "non_padding"}


def sharded(kind, mesh, tiled_loss=False):
    """Without a mesh it is the plain trainer, and a DeepSpeed config has its own."""
    if mesh is None or "zero_optimization" in mesh:
        return kind if mesh is None else hf.sharded(kind, mesh)
    layout = fz.shard_optimizer(fz.zero(3), mesh=mesh, replicate_below=0)
    return hf.sharded(kind, layout, **support.axes_of(mesh), tiled_loss=tiled_loss)


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        for row in runs.rows(self.count):
            ids = torch.tensor((row["input_ids"] * 3)[:7])
            yield {"input_ids": ids, "labels": ids.masked_fill(ids < 6, -100)}


def count_rows(prediction):
    return {"rows": len(prediction.label_ids), "mean": float(prediction.predictions[:, 0].mean())}


def outcome(trainer, folder):
    trainer.save_model(folder / "model")
    models.on_first_rank(lambda: None)
    saved = type(trainer.model).from_pretrained(folder / "model")
    return {"logs": logs(trainer), "weights": runs.weights(saved), "flos": trainer.state.total_flos}


def run(folder, name, mesh, *, tiled_loss=False, stream=False, resume=None, **changes):
    extra = {"compute_metrics": count_rows}
    if stream:
        extra |= {"train_dataset": Stream(21), "eval_dataset": Stream(7), "data_collator": None}
    model, kind = support.build(name), sharded(Trainer, mesh, tiled_loss)
    if mesh is None:
        changes["ddp_find_unused_parameters"] = True
    trainer = trainer_of(kind, model, folder, extra, gradient_checkpointing=True, **EVALUATION | changes)
    trainer.train(resume_from_checkpoint=resume)
    predicted = trainer.predict(trainer.eval_dataset, ignore_keys=["router_logits", "aux_loss"])
    ids = torch.tensor([runs.tokens(4)])
    return outcome(trainer, folder) | {
        "batch": trainer.get_total_train_batch_size(trainer.args),
        "predictions": torch.as_tensor(predicted.predictions),
        "logits": model.eval()(ids).logits.detach(),
    }


def assert_same(ours, theirs):
    for own in ours:
        assert_same_logs(own.pop("logs"), theirs["logs"])
        assert own.pop("flos") == pytest.approx(theirs["flos"], rel=1e-6)
        torch.testing.assert_close(own, {name: theirs[name] for name in own}, rtol=0, atol=1e-4)


def test_tensor_and_sequence_axes_train_evaluate_and_save_as_one_process(ranks, tmp_path):
    [alone] = ranks(1, launched, run, tmp_path / "alone", "qwen3", None)
    mesh = {"tensor": 2, "sequence": 2}
    assert_same(ranks(4, launched, run, tmp_path / "ours", "qwen3", mesh, tiled_loss=True), alone)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_groups_take_the_data_of_ddps_ranks_and_resume_on_another_mesh(ranks, tmp_path, stream):
    options = {"stream": stream, "save_strategy": "steps", "save_steps": 2}
    ddp, _ = ranks(2, launched, run, tmp_path / "ddp", "llama", None, **options)
    # The ranks of a group are not neighbours.
    assert_same(ranks(4, launched, run, tmp_path / "a", "llama", {"sequence": 2, "data": 2}, **options), ddp)
    options["resume"] = str(tmp_path / "a" / "checkpoint-2")
    losses = [line["loss"] for line in ddp["logs"] if "loss" in line]
    ddp["logs"][-1]["train_loss"] = sum(losses[2:]) / 2  # Trainer's mean is of the steps since it resumed
    assert_same(ranks(4, launched, run, tmp_path / "b", "llama", {"data": 2, "tensor": 2}, **options), ddp)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh", "changes"),
    [
        ("deepseek_v3", {"experts": 2, "sequence": 2}, {"eval_use_gather_object": False}),
        ("deepseek_v3", {"experts": 2, "tensor": 2}, {"average_tokens_across_devices": False}),
        ("llama", {"data": 2, "sequence": 2}, {"label_smoothing_factor": 0.1}),
        (
            "llama",
            {"data": 2, "tensor": 2},
            {"stream": True, "accelerator_config": {"dispatch_batches": False}},
        ),
        ("llama", {"zero_optimization": {"stage": 3}, "tensor_parallel": {"autotp_size": 2}}, {}),
        ("llama", {"zero_optimization": {"stage": 1}, "sequence_parallel_size": 2}, {}),
    ],
)
def test_other_meshes_and_deepspeed_configs(ranks, tmp_path, name, mesh, changes):
    ddp, _ = ranks(2, launched, run, tmp_path / "ddp", name, None, **changes)
    assert_same(ranks(4, launched, run, tmp_path / "ours", name, mesh, **changes), ddp)


def unpaired(number):
    return {"prompt": runs.text(number), "completion": f" {runs.text(number + 41)}", "label": number % 3 > 0}


def run_trl(folder, trainer_name, name, mesh):
    import trl

    from tests.hf.trainer.test_trl import data, preference, sentence

    source = folder / "source"
    scorer = {"class_name": "LlamaForSequenceClassification", "num_labels": 1}
    model = support.build(name, **scorer if trainer_name == "Reward" else {})
    models.on_first_rank(lambda: [each.save_pretrained(source) for each in (model, runs.tokenizer())])
    row = {"SFT": sentence, "KTO": unpaired}.get(trainer_name, preference)
    args = arguments(folder, getattr(trl, f"{trainer_name}Config"), eval_strategy="steps", eval_steps=2)
    kind = sharded(getattr(trl, f"{trainer_name}Trainer"), mesh)
    torch.manual_seed(0)
    given = {"train_dataset": data(row), "eval_dataset": data(row, 7)}
    if trainer_name == "DPO":  # against an equal model, rounding would decide the first accuracies
        given["ref_model"] = support.build(name, intermediate_size=24)
    trainer = kind(str(source), args=args, **given)
    trainer.train()
    return outcome(trainer, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer_name", "name", "mesh"),
    [
        ("SFT", "qwen3", {"data": 2, "tensor": 2}),
        ("SFT", "llama", {"data": 2, "tensor": 2}),
        ("SFT", "qwen3_moe", {"experts": 2, "sequence": 2}),
        ("DPO", "llama", {"data": 2, "tensor": 2}),
        ("DPO", "llama", {"data": 2, "sequence": 2}),
        ("KTO", "llama", {"data": 2, "tensor": 2}),
        ("Reward", "llama", {"data": 2, "sequence": 2}),
    ],
)
def test_trainers_of_trl(ranks, tmp_path, trainer_name, name, mesh):
    pytest.importorskip("trl")
    ddp, _ = ranks(2, launched, run_trl, tmp_path / "ddp", trainer_name, name, None)
    assert_same(ranks(4, launched, run_trl, tmp_path / "ours", trainer_name, name, mesh), ddp)


def check_groups(folder):
    kind, model = sharded(Trainer, {"tensor": 2}), support.build("llama")

    def uneven(rows):
        return runs.collator()([row | {"labels": [3 + fz.rank()] * len(row["labels"])} for row in rows])

    trainer = trainer_of(kind, model, folder, {"data_collator": uneven})
    with pytest.raises(fz.FzeroError, match="passed different batches"):
        trainer.train()
    assert trainer.accelerator.gather_for_metrics(["a row"]) == ["a row"]
    assert trainer.accelerator.reduce(torch.tensor(3)) == 3
    with pytest.raises(fz.FzeroError, match="batch_rebalance"):
        trainer_of(kind, model, folder, train_sampling_strategy="batch_rebalance")
    alone = support.build("llama")
    trainer = trainer_of(kind, support.build("llama"), folder)
    trainer.evaluate()
    for each in (alone, trainer.model):
        with torch.no_grad():
            each.model.layers[0].mlp.down_proj.weight.add_(torch.arange(40) / 40)
    prompt = {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(trainer.model.generate(**prompt), alone.generate(**prompt))
    torch.manual_seed(fz.rank())
    sampled = trainer.model.generate(**prompt | {"do_sample": True})
    runs.assert_same_weights(trainer.unshard_model(), alone)
    return sampled.tolist()


def test_a_group_is_one_process_with_one_batch_and_a_whole_model(ranks, tmp_path):
    first, second = ranks(2, launched, check_groups, tmp_path)
    assert first == second


def generated(folder, mesh):
    model, kind = support.build("mixtral", output_router_logits=False), transformers.Seq2SeqTrainer
    model.generation_config.eos_token_id = list(range(0, 48, 3))  # so that the ranks finish apart
    generation = {"predict_with_generate": True, "generation_max_length": 14}
    args = arguments(folder, transformers.Seq2SeqTrainingArguments, **generation)
    trainer = sharded(kind, mesh)(model, args, runs.collator(), processing_class=runs.tokenizer())
    return trainer.predict(runs.rows(7)).predictions.tolist()


@pytest.mark.slow
def test_predict_with_generate_on_an_expert_or_a_tensor_axis(ranks, tmp_path):
    ddp = ranks(2, launched, generated, tmp_path, None)
    assert ranks(2, launched, generated, tmp_path, {"experts": 2}) == ddp
    alone = ranks(1, launched, generated, tmp_path, None)
    assert ranks(2, launched, generated, tmp_path, {"tensor": 2}) == alone * 2


def test_what_cannot_be_right_is_refused():
    layout = fz.shard_optimizer(mesh={"x": 1})
    generating = type("GRPOTrainer", (Trainer,), {"__module__": "trl.trainer"})
    for kind, given, axes, message in [
        (Trainer, fz.zero(3), {"tensor": "x"}, r"tensor='x', but the layout's mesh has the axes \[\]"),
        (Trainer, fz.zero(3, split={"*": fz.Split("x", 0)}), {}, "the layout has a split"),
        (Trainer, {"sequence_parallel_size": 2}, {"sequence": "x"}, "a DeepSpeed config has its own mesh"),
        (generating, layout, {"sequence": "x"}, "cannot run GRPOTrainer with sequence='x'"),
    ]:
        with pytest.raises(fz.FzeroError, match=message):
            hf.sharded(kind, given, **axes)
