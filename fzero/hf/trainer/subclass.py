"""Builds the subclass. Its order of bases is: the constructor's wrapper, the caller's class, fzero, Trainer.

So whatever the caller's class overrides reaches fzero through `super()`, as it would reach Trainer.
"""

import functools
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import transformers
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from fzero.errors import FzeroError
from fzero.hf.loading import deferred_loading
from fzero.hf.quantising import check_method
from fzero.hf.trainer.arguments import check_arguments
from fzero.hf.trainer.base import ShardedTrainer
from fzero.hf.trainer.layouts import layout_of
from fzero.hf.trainer.model import make_whole
from fzero.hf.trainer.parallel import Parallelism
from fzero.hf.trainer.places import replace_all
from fzero.layout.deferred import Deferred, computed
from fzero.nn.adapting import Adapting

_ADDED = ("train_state", "unshard_model")  # the public names that Trainer does not have


def subclass(trainer_class: Any, layout: Any, axes: dict[str, str], tiled_loss: bool) -> Any:
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise FzeroError(
            f"hf.sharded takes transformers.Trainer or a subclass of it, not {trainer_class!r}; call the "
            "result, as in hf.sharded(Trainer, fz.zero(3))(model, args)"
        )
    if issubclass(trainer_class, ShardedTrainer):
        raise FzeroError(f"{trainer_class.__name__} is sharded already; pass hf.sharded the plain class")
    if missing := missing_methods():
        raise FzeroError(
            f"the Trainer of transformers {transformers.__version__} lacks {', '.join(missing)}, which "
            "hf.sharded overrides; install a version that docs/trainers.md lists"
        )
    layout = layout_of(layout)
    parallelism = layout.parallelism(Parallelism(axes, tiled_loss))
    parallelism.check_trainer(trainer_class)
    bases = (ShardedTrainer,) if trainer_class is Trainer else (trainer_class, ShardedTrainer)

    @functools.wraps(trainer_class.__init__)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        loaded: WeakSet[nn.Module] = WeakSet()
        with deferred_loading(loaded.add), ExitStack() as self._fzero_adapting:
            _before_construction(self._fzero_adapting, args, kwargs)
            super(made, self).__init__(*args, **kwargs)
        # Any other model that is not sharded by now, such as a teacher, would read its files in each forward.
        for model in set(loaded) - set(self.model.modules()):
            if any(isinstance(x, Deferred) for x in model.parameters()):
                replace_all(model, lambda _, __, part: _with_values(part))

    def precompute(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._fzero_as_reference():  # DPO and KTO may run the model within their constructors
            return super(made, self)._precompute_ref_logps(*args, **kwargs)

    members: dict[str, Any] = {
        "__init__": construct,
        "__doc__": trainer_class.__doc__,
        "_fzero_layout": layout,
        "_fzero_parallelism": parallelism,
    }
    if hasattr(trainer_class, "_precompute_ref_logps"):
        members["_precompute_ref_logps"] = precompute
    made: Any = type(trainer_class.__name__, bases, members)
    return made


def missing_methods() -> list[str]:
    """Those that fzero overrides and this Trainer lacks. It would never call them, and train wrongly."""
    names = [name for name, value in vars(ShardedTrainer).items() if callable(value)]
    overrides = [name for name in names if name not in _ADDED and not name.startswith("_fzero")]
    return [name for name in overrides if not hasattr(Trainer, name)]


def _with_values(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Deferred):
        return tensor
    values = computed(tensor).clone()
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _before_construction(adapting: ExitStack, args: Any, kwargs: dict[str, Any]) -> None:
    """TRL's constructors load models, add adapters and start servers, so this must come first."""
    model = args[0] if args else kwargs.get("model")
    for value in (*args, *kwargs.values()):
        if isinstance(value, TrainingArguments):
            check_arguments(value)
            if isinstance(model, str) and hasattr(value, "model_init_kwargs"):
                # TRL would spread the model over the GPUs of a single process.
                value.model_init_kwargs = {**(value.model_init_kwargs or {}), "device_map": None}
        elif isinstance(value, nn.Module):
            check_method(value)
            make_whole(value)  # an earlier trainer may have sharded it
    deferred = isinstance(model, nn.Module) and any(isinstance(x, Deferred) for x in model.parameters())
    if deferred or isinstance(model, str):
        adapting.enter_context(Adapting())
