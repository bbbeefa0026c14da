"""Trainer and Seq2SeqTrainer, against themselves under DDP."""

import pytest
import torch
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback

import fzero as fz
from fzero import hf
from tests.hf.models import assert_same_folders, on_first_rank
from tests.hf.trainer import runs
from tests.hf.trainer.runs import STAGE_3, launched, load, saved, train_both, trainer_of

slow = pytest.mark.slow


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def check_trainer(folder, lora, layout):
    source = saved(folder)

    def make(kind, out):
        evaluation = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
        return trainer_of(kind, load(source, lora), out, {"compute_metrics": accuracy}, **evaluation)

    for trainer in train_both(Trainer, make, folder, layout):
        trainer.save_model()
    on_first_rank(lambda: None)
    assert_same_folders(folder / "ours", folder / "theirs", rtol=0, atol=1e-4)


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=slow)])
def test_trainer_logs_evaluates_and_saves_as_under_ddp(ranks, tmp_path, lora):
    ranks(2, launched, check_trainer, tmp_path, lora, STAGE_3)


@slow
@pytest.mark.parametrize(
    "layout", [fz.zero(0), fz.zero(1), fz.zero(2), fz.zero(3, offload_optimizer=fz.Host())]
)
def test_other_layouts(ranks, tmp_path, layout):
    ranks(2, launched, check_trainer, tmp_path, False, layout)


def check_arguments(folder, changes):
    source = saved(folder)

    def make(kind, out):
        return trainer_of(kind, load(source, attention_dropout=0.1), out, **changes)

    train_both(Trainer, make, folder)


ARGUMENTS = [
    {"optim": "adafactor"},
    {"optim": "sgd", "max_grad_norm": 0.0},
    {"optim": "adagrad", "lr_scheduler_type": "cosine"},
    {"optim": "rmsprop", "learning_rate": 1e-3},
    {"activation_checkpointing": True, "neftune_noise_alpha": 5.0},
    {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
    {"label_smoothing_factor": 0.1, "average_tokens_across_devices": False},
    {"gradient_accumulation_steps": 1, "include_num_input_tokens_seen": "non_padding"},
    {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "eval_steps": 1}
    | {"lr_scheduler_kwargs": {"mode": "max", "patience": 0}},
]


@slow
@pytest.mark.parametrize("changes", ARGUMENTS, ids=str)
def test_arguments_are_honoured(ranks, tmp_path, changes):
    ranks(2, launched, check_arguments, tmp_path, changes)


def check_own_optimizer(folder):
    source = saved(folder)

    def make(kind, out):
        model = load(source)
        head = [{"params": model.lm_head.parameters(), "weight_decay": 0.3}]
        optimizer = torch.optim.Adam([*head, {"params": model.model.layers.parameters()}], eps=1e-5)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-2, 3e-2], 5)  # it moves the betas too
        trainer = trainer_of(kind, model, out, {"optimizers": (optimizer, cycle)})
        if kind is not Trainer:
            trainer.evaluate()  # which shards the model before the optimizer is read
        return trainer

    train_both(Trainer, make, folder)


@slow
def test_an_optimizer_and_a_scheduler_of_ones_own(ranks, tmp_path):
    ranks(2, launched, check_own_optimizer, tmp_path)


class Clamped(torch.optim.Optimizer):
    """It keeps one argument as an attribute, and reads a key that only some groups have."""

    def __init__(self, params, lr, limit=1e9):
        super().__init__(params, {"lr": lr})
        self.limit = limit

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in (x for x in group["params"] if x.grad is not None):
                weight.sub_(weight.grad.clamp(-self.limit, self.limit) * group["lr"] * group.get("scale", 1))


def check_optimizer_class(folder):
    source = saved(folder)

    def make(kind, out, **keys):
        model = load(source)
        optimizer = Clamped([{"params": model.parameters(), "name": "all", **keys}], 1.0, limit=1e-3)
        return trainer_of(kind, model, out, {"optimizers": (optimizer, None)})

    train_both(Trainer, make, folder)
    with pytest.raises(fz.FzeroError, match="cannot honour scale=0 of this Clamped"):
        make(hf.sharded(Trainer, STAGE_3), folder, scale=0).train()


@slow
def test_the_settings_of_an_optimizer_class_of_ones_own_are_kept_or_refused(ranks, tmp_path):
    ranks(2, launched, check_optimizer_class, tmp_path)


class Distilling(Trainer):
    def __init__(self, model, *args, **kwargs):
        super().__init__(model, *args, **kwargs)
        self.teacher = load(model.name_or_path)

    def compute_loss(self, model, inputs, **options):
        target = self.teacher(inputs["input_ids"]).logits.detach().flip(-1)
        return (model(inputs["input_ids"]).logits - target).square().mean()


def check_teacher(folder):
    source = saved(folder)
    ours, _ = train_both(Distilling, lambda kind, out: trainer_of(kind, load(source), out), folder)
    assert all(type(weight) is torch.nn.Parameter for weight in ours.teacher.parameters())


@slow
def test_a_model_that_a_constructor_loads_for_itself_gets_real_weights(ranks, tmp_path):
    ranks(2, launched, check_teacher, tmp_path)


class Branches(torch.nn.Module):
    """No model of transformers. Each rank uses its own branch, and BatchNorm has buffers."""

    def __init__(self):
        super().__init__()
        self.branches = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
        self.head = torch.nn.Linear(4, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, labels):
        self.calls += self.training
        return {"loss": (self.head(self.branches[fz.rank()](x).tanh())[:, 0] - labels).square().mean()}


class Gathering(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.kept = self.model.head.weight

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = super().compute_loss(model, inputs)
        largest = self.accelerator.gather(loss.detach()).max()
        return loss / largest + 0.1 * self.kept.square().sum() + 0.1 * self.model.head.bias.sum()


def check_subclass(folder):
    data = [{"x": torch.arange(4.0).cos() * number, "labels": number / 9} for number in range(20)]

    def make(kind, out):
        torch.manual_seed(0)
        return kind(Branches(), runs.arguments(out), train_dataset=data)

    for trainer in train_both(Gathering, make, folder):
        trainer.kept.data = trainer.kept.data * 2
        trainer.save_model()
    on_first_rank(lambda: None)
    assert_same_folders(folder / "ours", folder / "theirs", rtol=0, atol=1e-4)


@slow
def test_a_subclass_that_gathers_in_its_loss_while_ranks_use_different_weights(ranks, tmp_path):
    ranks(2, launched, check_subclass, tmp_path)


class Meddling(TrainerCallback):
    """Reads, writes and runs the model between steps."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.first, self.samples = model.lm_head.weight.detach().clone(), []

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        model.lm_head.weight.data[:3] = self.first[:3]
        optimizer.param_groups[0]["weight_decay"] *= 2
        prompt = torch.tensor([runs.tokens(fz.rank())])
        self.samples.append(model.generate(prompt, max_new_tokens=2 + 3 * fz.rank()).tolist())


def check_callbacks(folder):
    source, callbacks = saved(folder), []

    def make(kind, out):
        callbacks.append(Meddling())
        return trainer_of(kind, load(source), out, {"callbacks": callbacks[-1:]}, report_to="tensorboard")

    train_both(Trainer, make, folder)
    assert callbacks[0].samples == callbacks[1].samples and len(callbacks[1].samples) == 4
    assert list((folder / "ours").rglob("events.out.*"))


@slow
def test_callbacks_and_loggers(ranks, tmp_path):
    ranks(2, launched, check_callbacks, tmp_path)


class Changing(TrainerCallback):
    """Adds hooks to weights, and changes the module, once the model is sharded."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        model.lm_head.weight.register_hook(torch.zeros_like)

    def on_step_end(self, args, state, control, model, **kwargs):
        model.model.norm.variance_epsilon = 0.1 * state.global_step
        if state.global_step == 2:
            model.model.layers[0].mlp.register_forward_hook(lambda layer, inputs, output: 9 * output)


def check_changes(folder):
    source = saved(folder)

    def make(kind, out):
        trainer = trainer_of(kind, load(source), out, {"callbacks": [Changing()]})
        norm = trainer.model.model.norm.weight.requires_grad_(False)
        norm.label = "kept"
        if kind is not Trainer:
            trainer.evaluate()  # which shards the model
        trainer.model.model.norm.weight.requires_grad_(True).register_hook(torch.neg)
        return trainer

    ours, _ = train_both(Trainer, make, folder)
    norm = ours.unshard_model().model.norm.weight
    norm.sum().backward()
    assert norm.label == "kept" and norm.grad.eq(-1).all()


@slow
def test_hooks_and_settings_that_come_after_sharding_are_followed(ranks, tmp_path):
    ranks(2, launched, check_changes, tmp_path)


def check_precision(folder, name):
    source = saved(folder)
    theirs = trainer_of(Trainer, load(source), folder)
    theirs.train()
    ours = trainer_of(hf.sharded(Trainer, STAGE_3), load(source), folder, **{name: True})
    ours.train()
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[name]
    assert fz.evaluate(lambda params: params["lm_head.weight"].dtype, ours.train_state) == dtype
    assert ours.train_state.params["lm_head.weight"].dtype == torch.float32
    assert ours.model(torch.tensor([[3, 4]])).logits.dtype == torch.float32
    runs.assert_same_logs(runs.logs(ours), runs.logs(theirs), tolerance=8 * torch.finfo(dtype).eps)


@slow
@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_mixed_precision_stays_near_fp32(ranks, tmp_path, name):
    ranks(2, launched, check_precision, tmp_path, name)


def check_autocast(folder):
    source = saved(folder)
    layout = fz.chain(fz.mixed_precision(torch.bfloat16, autocast=True), STAGE_3)
    train_both(Trainer, lambda kind, out: trainer_of(kind, load(source), out, bf16=True), folder, layout)


@slow
def test_with_autocast_in_the_layout_bf16_is_that_of_ddp(ranks, tmp_path):
    ranks(2, launched, check_autocast, tmp_path)


def check_compiled(folder):
    source = saved(folder)

    def make(kind, out):
        model = load(source)
        if kind is not Trainer:
            model.model.layers[0].mlp.compile(backend="eager")
        return trainer_of(kind, model, out)

    train_both(Trainer, make, folder)


@slow
def test_compiled_blocks(ranks, tmp_path):
    ranks(2, launched, check_compiled, tmp_path)


class Overflowing(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * (1e30 if self.state.global_step == 1 else 1)


def check_overflow(folder):
    trainer = trainer_of(hf.sharded(Overflowing, STAGE_3), load(saved(folder)), folder, fp16=True)
    trainer.train()
    rates = [line["learning_rate"] for line in runs.logs(trainer)[:4]]
    assert rates == pytest.approx([0, 1e-2, 1e-2, 2e-2 / 3]) and trainer.train_state.step == 3


@slow
def test_a_skipped_step_holds_the_scheduler_back(ranks, tmp_path):
    ranks(2, launched, check_overflow, tmp_path)


def check_seq2seq(folder, lora):
    source, decoded = saved(folder, "t5"), []
    data = [{"input_ids": runs.tokens(number), "labels": runs.tokens(number + 31)} for number in range(20)]

    def record(prediction):
        decoded.append(prediction.predictions.tolist())
        return {"total": prediction.predictions.sum()}

    def make(kind, out):
        generation = {"predict_with_generate": True, "generation_max_length": 6, "generation_num_beams": 2}
        args = runs.arguments(
            out, Seq2SeqTrainingArguments, eval_strategy="steps", eval_steps=4, **generation
        )
        model = load(source, lora, "t5", dropout_rate=0.1)
        return kind(model, args, runs.collator(), data, data[:7], runs.tokenizer(), compute_metrics=record)

    ours, theirs = train_both(Seq2SeqTrainer, make, folder)
    assert decoded[0] == decoded[1] and len(decoded) == 2
    assert (ours.predict(data[:3]).predictions == theirs.predict(data[:3]).predictions).all()


@slow
@pytest.mark.parametrize("lora", [False, True])
def test_seq2seq_trains_and_generates_as_under_ddp(ranks, tmp_path, lora):
    ranks(2, launched, check_seq2seq, tmp_path, lora)
