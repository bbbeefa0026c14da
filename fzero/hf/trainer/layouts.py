"""From a layout and the training arguments to chains."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from fzero.errors import FzeroError
from fzero.extras import Monitor
from fzero.hf.trainer.arguments import compute_dtype
from fzero.hf.trainer.optimizer import OptimizerRules
from fzero.hf.trainer.parallel import Parallelism
from fzero.layout.spec import ShardSpec
from fzero.transforms.precision import DynamicScale, Precision, mixed_precision
from fzero.transforms.recipe import Accumulate, Reproducible, Transform, accumulate, chain, recipe_of
from fzero.transforms.rules import clip
from fzero.transforms.sharding import Sharding, shard_optimizer


class Training(NamedTuple):
    """How to train. `hyperparams()` gives the values for the next step."""

    tx: Transform
    hyperparams: Callable[[], dict[str, float]]
    has_schedule: bool = False  # the chain sets the learning rate, and the trainer's scheduler does not
    monitor: Monitor | None = None


class Layout(Protocol):
    def parallelism(self, given: Parallelism) -> Parallelism:
        """What the keywords of `hf.sharded` and the layout ask for together."""

    def sharding(self, args: Any) -> Transform:
        """For a model that is not being trained yet. Its weights must not be rounded."""

    def frozen(self, args: Any, module: nn.Module) -> Transform:
        """For a reference or reward model."""

    def training(self, args: Any, optimizer: OptimizerRules, max_steps: int) -> Training: ...


@dataclass(frozen=True)
class ChainLayout:
    """A `shard_optimizer`, perhaps in a chain with other settings."""

    settings: Transform

    def parallelism(self, given: Parallelism) -> Parallelism:
        given.check_layout(self.settings)
        return given

    def sharding(self, args: Any) -> Transform:
        return recipe_of(self.settings).get(Sharding)

    def frozen(self, args: Any, module: nn.Module) -> Transform:
        return frozen_chain(self.settings, args, module)

    def training(self, args: Any, optimizer: OptimizerRules, max_steps: int) -> Training:
        clips = [clip(args.max_grad_norm)] if args.max_grad_norm > 0 else []
        steps = accumulate(args.gradient_accumulation_steps)
        tx = chain(with_precision(self.settings, args), steps, *clips, optimizer.rules())
        return Training(tx, optimizer.hyperparams)


def layout_of(layout: Any) -> Layout:
    if isinstance(layout, Mapping | str | os.PathLike):
        from fzero.hf.trainer.deepspeed import DeepSpeedLayout  # it imports this module

        return DeepSpeedLayout(layout)
    if isinstance(layout, ShardSpec):
        return ChainLayout(shard_optimizer(layout))
    if not isinstance(layout, Transform):
        raise FzeroError(
            "hf.sharded: layout must be a spec such as fz.zero(3), a fz.shard_optimizer(...) or a DeepSpeed "
            f"config, not {layout!r}"
        )
    recipe = recipe_of(layout)
    if recipe.rules or Accumulate in recipe.settings:
        raise FzeroError(
            f"hf.sharded: the layout holds {recipe.rules[0].name if recipe.rules else 'accumulate'}, but the "
            "TrainingArguments set the optimizer, clipping and accumulation; take it out of the layout"
        )
    if Reproducible in recipe.settings:
        raise FzeroError(
            "hf.sharded cannot keep the promise of fz.reproducible(): a trainer deals its data and seeds its "
            "dropout by rank; write a loop with fz.extras.Loader(micro_batch_size=...)"
        )
    return ChainLayout(layout)


def frozen_chain(tx: Transform, args: Any, module: nn.Module) -> Transform:
    """The sharding and precision of `tx`, without the globs that name parts which this model lacks."""
    paths = [path for path, _ in module.named_parameters(remove_duplicate=False)]

    def fits(glob: str, tail: str = "") -> bool:
        return any(fnmatchcase(path, glob) or fnmatchcase(path, glob + tail) for path in paths)

    sharding = recipe_of(tx).get(Sharding)
    spec = replace(
        sharding.spec, overrides={glob: x for glob, x in sharding.spec.overrides.items() if fits(glob)}
    )
    units = tuple(glob for glob in sharding.units if fits(glob, ".*"))
    sharding = replace(sharding, spec=spec, units=units, sparse_grads=())
    if getattr(args, "sync_ref_model", False):  # in 16 bits, TRL's running average would be rounded away
        return sharding
    precision = [replace(x, keep_fp32=tuple(filter(fits, x.keep_fp32))) for x in _precision(tx, args)]
    return chain(sharding, *precision)


def _precision(tx: Transform, args: Any) -> list[Any]:
    """The chain's own mixed precision, or else that of the arguments, if either has any."""
    dtype, own = compute_dtype(args), recipe_of(tx).get(Precision)
    if getattr(args, "cast_lm_head_to_fp32", False) and dtype and not (own.autocast or own.keep_fp32):
        raise FzeroError(
            f"hf.sharded cannot honour cast_lm_head_to_fp32=True with weights in {dtype}; put "
            f'fz.mixed_precision({dtype}, keep_fp32="*lm_head.*") in the layout'
        )
    if own.dtype is not None:
        if own.dtype != (dtype or torch.float32):
            raise FzeroError(
                f"the layout computes in {own.dtype}, but the TrainingArguments have bf16={args.bf16} and "
                f"fp16={args.fp16}; make them agree"
            )
        return [own]
    if dtype is None:
        return []
    # The scale moves as that of torch's GradScaler, which Trainer would use.
    scale = DynamicScale(window=2000, hysteresis=1, minimum=0.0) if dtype == torch.float16 else None
    return [mixed_precision(dtype, loss_scale=scale)]


def with_precision(tx: Transform, args: Any) -> Transform:
    precision = _precision(tx, args)
    return tx if Precision in recipe_of(tx).settings else chain(*precision, tx)
