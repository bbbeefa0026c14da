"""The methods of Trainer that fzero overrides. Names that begin with `_fzero` are its own."""

import os
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from fzero.api.evaluate import evaluate
from fzero.comm import job
from fzero.errors import FzeroError
from fzero.hf.loading import deferred_loading
from fzero.hf.parallel.tiled import keeping_logits
from fzero.hf.quantising import check_method, freeze_quantised
from fzero.hf.trainer import checkpoints
from fzero.hf.trainer.accelerator import adapt
from fzero.hf.trainer.arguments import check_arguments, check_callbacks, compute_dtype
from fzero.hf.trainer.eight_bit import eight_bit_optimizer
from fzero.hf.trainer.groups import GroupedAccelerator, regroup
from fzero.hf.trainer.layouts import Layout
from fzero.hf.trainer.model import Settings, ShardedModel, is_hugging_face, make_whole
from fzero.hf.trainer.optimizer import OptimizerRules
from fzero.hf.trainer.parallel import Parallelism
from fzero.hf.trainer.step import Stepper, all_lent, draw_as, replaced
from fzero.layout.deferred import Deferred
from fzero.state.train_state import TrainState
from fzero.update.commit import Metrics


class ShardedTrainer(Trainer):
    model: Any
    optimizer: Any
    lr_scheduler: Any
    _fzero_layout: Layout
    _fzero_parallelism: Parallelism
    _fzero_adapting: ExitStack

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._fzero_adapting.close()  # any adapters have been added, and the model may run from here on
        self._fzero_own: ShardedModel | None = None
        self._fzero_frozen: list[ShardedModel] = []
        self._fzero_stepper: Stepper | None = None
        self._fzero_optimizer: Any = None  # the one whose moments the state holds
        super().__init__(*args, **kwargs)
        check_method(self.model)

    @property
    def train_state(self) -> TrainState:
        """The state behind `model`, for fzero's functions. The next step consumes it."""
        return self._fzero_model().state

    def unshard_model(self) -> nn.Module:
        """Gives `model` whole, plain weights on every rank, and drops the optimizer's state. All call it."""
        make_whole(self.model)
        return self.model

    # Construction

    def create_accelerator_and_postprocess(self) -> None:
        check_arguments(self.args)
        if self.args.ddp_timeout != type(self.args).ddp_timeout:
            os.environ.setdefault("FZERO_TIMEOUT", str(self.args.ddp_timeout))
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise FzeroError("accelerate is set up for FSDP or DeepSpeed; launch hf.sharded with torchrun")
        self._fzero_parallelism.check_arguments(self.args)
        if self._fzero_parallelism.declared:
            leaders = self._fzero_parallelism.leaders(self._fzero_layout.sharding(self.args))
            regroup(self.accelerator, leaders)
            objects = self.args.eval_use_gather_object
            self.gather_function = partial(self.accelerator.gather_for_metrics, use_gather_object=objects)
        adapt(self.accelerator, self._fzero_take_frozen)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        with deferred_loading():
            return super().call_model_init(trial)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only this rank's share goes there, later."""

    def _fzero_wrap(self, module: nn.Module) -> ShardedModel:
        check_method(module)
        make_whole(module)
        args = self.args
        device = torch.device("cpu") if args.device.type == "cpu" else args.device  # accelerate says cpu:0
        gathers = getattr(args, "ds3_gather_for_generation", False)
        # Reference and reward models stay uncut. Ranks that share a batch each run all of it through them.
        parallelism = self._fzero_parallelism if module is self.model else Parallelism()
        declared = self._fzero_parallelism.declared
        return ShardedModel(
            module, Settings(device, args.seed, compute_dtype(args), gathers, parallelism, declared)
        )

    def _fzero_take_frozen(self, module: nn.Module) -> None:
        if module is not self.model and all(module is not each.module for each in self._fzero_frozen):
            freeze_quantised(module)
            self._fzero_frozen.append(self._fzero_wrap(module))
            self._fzero_frozen_models()

    def _fzero_frozen_models(self) -> list[ShardedModel]:
        for model in self._fzero_frozen:
            if not (model.is_sharded and model.is_intact):
                # A reference model may share layers with the trained one, so those must not be emptied.
                model.shard(self._fzero_layout.frozen(self.args, model.module), donate=False)
        return self._fzero_frozen

    def _fzero_current(self) -> ShardedModel:
        if self._fzero_own is None or self._fzero_own.module is not self.model:
            self._fzero_own = self._fzero_wrap(self.model)
        return self._fzero_own

    def _fzero_model(self) -> ShardedModel:
        """The model, sharded for inference if it has no state yet."""
        model = self._fzero_current()
        if not (self._fzero_stepper or (model.is_sharded and model.is_intact)):
            model.shard(self._fzero_layout.sharding(self.args))
            self._fzero_optimizer = None
        return model

    def _fzero_as_reference(self) -> AbstractContextManager[None]:
        """In this block the model computes with weights that are rounded as they will be in training."""
        model = self._fzero_model()
        if self._fzero_stepper or compute_dtype(self.args) is None:
            return nullcontext()
        return model.copied(self._fzero_layout.frozen(self.args, model.module))

    # Ranks that share a batch

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self._fzero_group_size()

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) // self._fzero_group_size()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        loader = super().get_resumed_dataloader(dataloader, num_batches)
        return (
            self.accelerator.regrouped(loader) if isinstance(self.accelerator, GroupedAccelerator) else loader
        )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The files may be of another mesh, and a group's collators must draw alike."""
        super()._load_rng_state(checkpoint)
        if isinstance(self.accelerator, GroupedAccelerator):
            draw_as(self.accelerator.own_leader, self._fzero_model().state.device)

    def _fzero_group_size(self) -> int:
        return job.world_size() // self.accelerator.num_processes

    # Training

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            self._fzero_stepper = None

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        check_arguments(self.args)
        check_callbacks(self.callback_handler.callbacks)
        model, layout = self._fzero_current(), self._fzero_layout
        self.model.train()
        if self._created_lr_scheduler:
            self.lr_scheduler, self._created_lr_scheduler = None, False
        self.create_optimizer()
        self.create_scheduler(num_training_steps=max_steps)
        training = layout.training(
            self.args, OptimizerRules(self.optimizer, model.path_of, model.trained()), max_steps
        )
        if model.is_sharded and model.is_intact:
            # A new optimizer starts without moments. A schedule in the chain starts again with them.
            is_new = training.has_schedule or self.optimizer is not self._fzero_optimizer
            if is_new and self._fzero_optimizer is not None:
                model.rechain(layout.sharding(self.args))
                model.state = model.state.replace(step=0, donate=True)
            model.rechain(training.tx)
        else:
            model.shard(training.tx)
        models = [model, *self._fzero_frozen_models()]
        for each in models:
            each.follow_changes()
        self._fzero_optimizer, self.model_wrapped = self.optimizer, self.model
        self._fzero_stepper = Stepper(self.accelerator, models, training)
        self.accelerator._optimizers.append(self._fzero_stepper)
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(self.callback_handler, name, getattr(self, name))
        self.callback_handler.train_dataloader = train_dataloader
        return self.model, train_dataloader

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        assert self._fzero_stepper is not None
        with self._fzero_stepper.serving(self):
            super()._run_epoch(*args, **kwargs)

    def _fzero_metrics(self) -> Metrics:
        assert self._fzero_stepper is not None and self._fzero_stepper.metrics is not None
        return self._fzero_stepper.metrics

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return self._fzero_metrics().grad_norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        return self._fzero_metrics().grad_norm

    def _get_learning_rate(self) -> float:
        stepper = self._fzero_stepper
        if stepper is not None and stepper.training.has_schedule and stepper.metrics is not None:
            return float(stepper.metrics.lr)
        return super()._get_learning_rate()

    # Evaluation

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        models, prediction_step = [self._fzero_model(), *self._fzero_frozen_models()], self.prediction_step
        for model in models:
            model.keep_up()

        def predict(module: nn.Module, inputs: Any, prediction_loss_only: bool, **options: Any) -> Any:
            def run(*params: Any) -> Any:
                logits = nullcontext() if prediction_loss_only else keeping_logits()
                with all_lent(models, params, training=False), logits:
                    return prediction_step(module, inputs, prediction_loss_only, **options)

            return evaluate(run, *(model.state for model in models))

        with replaced(self, "prediction_step", predict):
            return super().evaluation_loop(*args, **kwargs)

    # Files

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        deferred = any(isinstance(weight, Deferred) for weight in self.model.parameters())
        if state_dict is not None or not (deferred or self._fzero_current().is_sharded):
            super()._save(output_dir, state_dict)
            return
        model, folder = self._fzero_model(), output_dir or self.args.output_dir
        assert folder is not None
        if not is_hugging_face(self.model):
            wholes = {}
            for name, weight in self.model.state_dict().items():
                whole = weight.clone()
                if self.args.should_save:
                    wholes[name] = whole.cpu()
            checkpoints.on_first_rank(partial(super()._save, folder, wholes))
            return
        tokenizer = getattr(self.data_collator, "tokenizer", None)
        model.save(folder, tokenizer=tokenizer if self.processing_class is None else self.processing_class)
        checkpoints.on_first_rank(partial(torch.save, self.args, os.path.join(folder, TRAINING_ARGS_NAME)))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        name, only_model = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}", self.args.save_only_model
        folder = os.path.join(self._get_output_dir(trial), name)
        checkpoints.on_first_rank(partial(checkpoints.remove_stale, folder, only_model=only_model))
        super()._save_checkpoint(model, trial)

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        return eight_bit_optimizer(args) or Trainer.get_optimizer_cls_and_kwargs(args, model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpoints.save_training(output_dir, self._fzero_model(), self.optimizer, self.lr_scheduler)

    def _save_scaler(self, output_dir: str) -> None:
        """The state holds the loss scale."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        checkpoints.check_resumable(resume_from_checkpoint)
        # peft's files may hold frozen weights that fzero's leave out, such as resized embeddings.
        if isinstance(self.model, PeftModel) or not checkpoints.has_state(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and checkpoints.has_state(checkpoint):
            checkpoints.load_training(checkpoint, self._fzero_model(), self.optimizer, self.lr_scheduler)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if best is not None and checkpoints.has_state(best):
            checkpoints.load_weights(best, self._fzero_model())
        else:
            super()._load_best_model()
