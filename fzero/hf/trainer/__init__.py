"""Runs transformers' `Trainer`, and the trainers built on it, on a sharded state."""

from typing import Any, TypeVar

T = TypeVar("T", bound=type)


def sharded(trainer_class: T, layout: Any) -> T:
    """A subclass of `trainer_class`, with the same constructor, that trains under `layout`.

    Args:
        trainer_class: `transformers.Trainer` or a subclass, such as `Seq2SeqTrainer` or TRL's `SFTTrainer`.
        layout: a spec such as `fz.zero(3)`, a `fz.shard_optimizer(...)`, or a DeepSpeed config as a dict or
            a file, whose "auto" values come from the `TrainingArguments`.

    >>> import transformers
    >>> from fzero import hf
    >>> issubclass(hf.sharded(transformers.Trainer, fz.zero(3)), transformers.Trainer)
    True
    """
    # Importing Trainer takes seconds, which a program with its own loop should not pay.
    from fzero.hf.trainer.subclass import subclass

    return subclass(trainer_class, layout)
