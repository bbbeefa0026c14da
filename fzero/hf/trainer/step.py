"""Turns Trainer's calls of `training_step`, one for each microbatch, into one step of fzero's."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fzero.api.step import make_step
from fzero.comm.calls import collective
from fzero.comm.control import ControlGroup
from fzero.errors import FzeroError
from fzero.grads.batch import Microbatches
from fzero.hf.trainer.layouts import Training
from fzero.hf.trainer.model import ShardedModel
from fzero.storage.device import generator_states, set_generator_states
from fzero.update.commit import Metrics


class _Microbatch(NamedTuple):
    inputs: Any
    num_items_in_batch: Any


class _Generators(NamedTuple):
    """The states of the global generators."""

    python: Any
    numpy: Any
    tensors: list[Tensor]

    @classmethod
    def read(cls, device: torch.device) -> "_Generators":
        return cls(random.getstate(), np.random.get_state(), generator_states(device))

    def write(self, device: torch.device) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        set_generator_states(device, self.tensors)


@collective("resume")
def draw_as(rank: int, device: torch.device) -> None:
    """Gives this rank's global generators the states that they have on `rank`."""
    ControlGroup().exchange(_Generators.read(device))[rank].write(device)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Hides a method of one object, whichever subclass defines it."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextmanager
def all_lent(models: Sequence[ShardedModel], params: Sequence[Any], *, training: bool) -> Iterator[None]:
    """The first model is the trainer's own, and the others are frozen."""
    with ExitStack() as stack:
        for model, own in zip(models, params, strict=True):
            stack.enter_context(model.lent(own, training=training and model is models[0]))
        yield


class Stepper:
    """Holds microbatches back until the last of a step, and then runs the trainer's own code on each."""

    def __init__(self, accelerator: Any, models: Sequence[ShardedModel], training: Training) -> None:
        self._accelerator, self._models, self.training = accelerator, models, training
        self._device, self._shares_batches = models[0].state.device, bool(models[0].settings.declared)
        step = make_step(models[0].with_split(training.tx), self._loss)
        self._step = step if training.monitor is None else training.monitor.watch(step)
        self._trained = models[0].trained()
        self.metrics: Metrics | None = None
        self._training_step: Callable[..., Tensor] | None = None
        self._waiting: list[_Microbatch] = []
        self._losses: list[Tensor] = []
        self._generators = _Generators.read(self._device)

    @property
    def step_was_skipped(self) -> bool:
        """accelerate asks its optimizers this, and Trainer then holds the scheduler back."""
        return self.metrics is not None and bool(self.metrics.skipped)

    @contextmanager
    def serving(self, trainer: Any) -> Iterator[None]:
        self._training_step = trainer.training_step
        try:
            with replaced(trainer, "training_step", self._take):
                yield
        finally:
            self._training_step, self._waiting = None, []

    def _take(self, module: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model, *others = self._models
        self._waiting.append(_Microbatch(inputs, num_items_in_batch))
        if not self._accelerator.sync_gradients:
            return torch.zeros((), device=model.state.device)
        if model.is_sharded and not (model.is_intact and model.trained() == self._trained):
            raise FzeroError(
                "parameters of the model were added, replaced, frozen or unfrozen during training, which "
                "hf.sharded cannot follow; stop, change the model, and call trainer.train() again"
            )
        module.train()  # TRL's logs tell training from evaluation by the mode
        for each in self._models:
            each.keep_up()
        model.state = model.state.replace(hyperparams=self.training.hyperparams(), donate=True)
        self._generators, self._losses = _Generators.read(self._device), []
        # The step sees the inputs only to check that ranks which must share them do.
        checked = [each.inputs if self._shares_batches else None for each in self._waiting]
        batch = Microbatches(list(enumerate(checked)))
        model.state, self.metrics = self._step(model.state, batch, *(other.state for other in others))
        self._generators.write(self._device)
        self._waiting = []
        return torch.stack(self._losses).sum()

    def _loss(self, params: Mapping[str, Tensor], numbered: tuple[int, Any], *others: Any) -> Tensor:
        assert self._training_step is not None
        index, _ = numbered
        losses: list[Tensor] = []
        microbatch, count = self._waiting[index], len(self._waiting)
        self._accelerator.gradient_state._set_sync_gradients(index == count - 1)
        # A step seeds the generators anew. Trainer's own stream of numbers goes on instead, so that dropout
        # and sampling draw what they would without fzero, and its checkpoints restore them.
        # Ranks that share a batch keep the step's seeds, which are the same whatever a callback has drawn.
        if not self._shares_batches:
            self._generators.write(self._device)
        with (
            all_lent(self._models, [params, *others], training=True),
            replaced(self._accelerator, "backward", lambda loss, **options: losses.append(loss)),
        ):
            logged = self._training_step(self._models[0].module, *microbatch)
        if not self._shares_batches:
            self._generators = _Generators.read(self._device)
        if not losses:
            raise FzeroError("under hf.sharded, training_step must call self.accelerator.backward(loss)")
        self._losses.append(logged.detach().float().reshape(()))
        # Trainer has scaled the losses so that they add up, and fzero takes their mean.
        return torch.stack([loss.reshape(()) for loss in losses]).sum() * count
