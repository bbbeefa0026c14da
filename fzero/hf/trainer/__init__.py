"""Runs transformers' `Trainer`, and the trainers built on it, on a sharded state."""

from typing import Any, TypeVar

T = TypeVar("T", bound=type)


def sharded(
    trainer_class: T,
    layout: Any,
    *,
    tensor: str | None = None,
    experts: str | None = None,
    sequence: str | None = None,
    tiled_loss: bool = False,
) -> T:
    """A subclass of `trainer_class`, with the same constructor, that trains under `layout`.

    Args:
        trainer_class: `transformers.Trainer` or a subclass, such as `Seq2SeqTrainer` or TRL's `SFTTrainer`.
        layout: a spec such as `fz.zero(3)`, a `fz.shard_optimizer(...)`, or a DeepSpeed config as a dict or
            a file, whose "auto" values come from the `TrainingArguments`.
        tensor, experts, sequence: axes of the layout's mesh, as for `parallelize`. A DeepSpeed config has its
            own. The batch size of the arguments is then that of each group of ranks that share a batch.
        tiled_loss: as for `parallelize`, wherever the trainer does not need the logits.

    >>> import transformers
    >>> from fzero import hf
    >>> issubclass(hf.sharded(transformers.Trainer, fz.zero(3)), transformers.Trainer)
    True
    """
    # Importing Trainer takes seconds, which a program with its own loop should not pay.
    from fzero.hf.trainer.subclass import subclass

    axes = {"tensor": tensor, "experts": experts, "sequence": sequence}
    return subclass(
        trainer_class, layout, {k: axis for k, axis in axes.items() if axis is not None}, tiled_loss
    )
