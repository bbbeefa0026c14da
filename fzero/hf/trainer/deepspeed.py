"""A DeepSpeed config as a trainer's layout. As in transformers, its optimizer and scheduler come first."""

import dataclasses
import logging
from typing import Any

import torch
from torch import nn

from fzero.comm import job
from fzero.errors import FzeroError
from fzero.hf.trainer.arguments import compute_dtype
from fzero.hf.trainer.layouts import Training, frozen_chain, with_precision
from fzero.hf.trainer.optimizer import OptimizerRules
from fzero.hf.trainer.parallel import Parallelism
from fzero.interop import Config, from_deepspeed
from fzero.interop.config import find_world
from fzero.interop.deepspeed_keys import DEEPSPEED
from fzero.interop.parallel import parallel
from fzero.interop.reading import Source, read
from fzero.interop.settings import Settings
from fzero.transforms.hyperparams import Hyperparam
from fzero.transforms.optimizers import Optimizer
from fzero.transforms.recipe import Transform, chain, recipe_of
from fzero.transforms.sharding import Sharding

_MICRO, _STEPS = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
# These notes are for a loop of one's own. Here the trainer fills in "auto", the monitor and the axes are
# wired in, and every save has whole weights.
_SETTLED = ('auto["', "the logging keys", "until you call hf.parallelize", "zero_optimization.stage3_gather_")


class DeepSpeedLayout:
    def __init__(self, source: Source) -> None:
        config, _ = read(source, "hf.sharded")
        given = {key: value for key, value in config.items() if value is not None}
        self._config = dict.fromkeys((_MICRO, _STEPS, "gradient_clipping"), "auto") | given

    def parallelism(self, given: Parallelism) -> Parallelism:
        if given.axes:
            raise FzeroError(
                f"hf.sharded: a DeepSpeed config has its own mesh, so leave {next(iter(given.axes))}= out; "
                "set its tensor_parallel.autotp_size, expert_parallel.autoep_size or sequence_parallel_size"
            )
        settings = Settings(DEEPSPEED, self._config, "hf.sharded")
        return dataclasses.replace(given, axes=parallel(settings, *find_world(None, "hf.sharded")).axes)

    def sharding(self, args: Any) -> Transform:
        return recipe_of(self._inference(args)).get(Sharding)

    def frozen(self, args: Any, module: nn.Module) -> Transform:
        return frozen_chain(self._inference(args), args, module)

    def training(self, args: Any, optimizer: OptimizerRules, max_steps: int) -> Training:
        has_optimizer, has_schedule = "optimizer" in self._config, "scheduler" in self._config

        def trainers_rules(lr: Any) -> Transform:
            return optimizer.rules(lr if has_schedule else None)

        auto = {
            "lr": args.learning_rate,
            "betas": (args.adam_beta1, args.adam_beta2),
            "eps": args.adam_epsilon,
            "weight_decay": args.weight_decay,
            "micro_batch_size": args.per_device_train_batch_size,
            "accumulation_steps": args.gradient_accumulation_steps,
            "max_grad_norm": max(args.max_grad_norm, 0),
            "dtype": compute_dtype(args) or torch.float32,
            "warmup_steps": args.get_warmup_steps(max_steps),
            "total_steps": max_steps,
        }
        config = from_deepspeed(self._config, auto=auto, optimizer=None if has_optimizer else trainers_rules)
        _check_agreement(config, args, max_steps)
        if job.rank() == 0:
            for note in config.notes:
                if not note.startswith(_SETTLED):
                    logging.getLogger("fzero").warning("fzero: in the DeepSpeed config, %s", note)
        tx = with_precision(config.tx, args)
        if not has_optimizer:
            return Training(tx, optimizer.hyperparams, has_schedule, config.monitor)
        if has_schedule:
            return Training(tx, lambda: {}, True, config.monitor)
        return Training(_with_free_rate(tx), lambda: {"lr": optimizer.rate()}, False, config.monitor)

    def _inference(self, args: Any) -> Transform:
        auto = {"dtype": compute_dtype(args) or torch.float32}
        return from_deepspeed(self._config, auto=auto, inference=True).tx


def _with_free_rate(tx: Transform) -> Transform:
    """The same chain, with a learning rate that the trainer's scheduler can set."""
    recipe = recipe_of(tx)
    *clips, optimizer = recipe.rules
    if not isinstance(optimizer, Optimizer):
        raise FzeroError(
            f"lr_scheduler_type cannot drive the DeepSpeed config's {optimizer.name} optimizer; add a "
            "scheduler block, or remove the optimizer block and pass the trainer optimizers="
        )
    return chain(*recipe.settings.values(), *clips, dataclasses.replace(optimizer, lr=Hyperparam("lr", 0.0)))


def _check_agreement(config: Config, args: Any, max_steps: int) -> None:
    """A value that both give must be the same, as transformers demands."""
    betas = (args.adam_beta1, args.adam_beta2)
    arguments = {
        _MICRO: ("per_device_train_batch_size", args.per_device_train_batch_size),
        _STEPS: ("gradient_accumulation_steps", args.gradient_accumulation_steps),
        "gradient_clipping": ("max_grad_norm", max(args.max_grad_norm, 0)),
        "optimizer.params.lr": ("learning_rate", args.learning_rate),
        "optimizer.params.betas": ("adam_beta1 and adam_beta2", betas),
        "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
        "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
        "scheduler.params.warmup_max_lr": ("learning_rate", args.learning_rate),
        "scheduler.params.warmup_num_steps": ("warmup_steps", args.get_warmup_steps(max_steps)),
        "scheduler.params.total_num_steps": ("the number of steps", max_steps),
        "bf16.enabled": ("bf16", compute_dtype(args) == torch.bfloat16),
        "fp16.enabled": ("fp16", compute_dtype(args) == torch.float16),
    }
    clashes = []
    for key, (name, value) in arguments.items():
        found = config.values.get(key)
        if found is not None and found.source.startswith("config") and found.value != value:
            clashes.append(f"{key} is {found.value}, but {name} is {value}")
    if clashes:
        raise FzeroError(
            f'the DeepSpeed config and the TrainingArguments disagree: {"; ".join(clashes)}. Write "auto" '
            "in the config"
        )
