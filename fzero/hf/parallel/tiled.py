"""Makes a causal language model compute its `.loss` a tile of tokens at a time.

The logits of a tile come from the model's own forward, run with that tile in place of the backbone's output.
So they are scaled and capped as the model does it, and the model adds its balancing loss by itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.loss.loss_utils import ForCausalLMLoss

from fzero.collectives import psum
from fzero.errors import FzeroError
from fzero.extras.tiled_loss import tiled_cross_entropy
from fzero.hf.parallel.forwards import (
    by_name,
    decoder_layers,
    models_around,
    outermost_model,
    path_in,
    positional_names,
    surround,
    wants_tuple,
)
from fzero.hf.parallel.meta_run import MetaRun, scratch_copy, undisturbed
from fzero.hf.parallel.sequence import TAKES_PART
from fzero.hf.parallel.tensor_plan import linear_in
from fzero.hf.parallel.ulysses import Partition

# Keywords that the model hands on to its backbone and to its loss function.
_CALL, GIVEN = "fzero_call", "fzero_given"
_keeps_logits = ContextVar("keeps_logits", default=False)


@contextmanager
def keeping_logits() -> Iterator[None]:
    """In this block no loss is tiled, for a caller who needs the logits beside it."""
    token = _keeps_logits.set(True)
    try:
        yield
    finally:
        _keeps_logits.reset(token)


class _Hidden:
    """The output of a backbone that has nothing but hidden states."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)

    def __getitem__(self, index: int) -> Any:
        return (self.last_hidden_state,)[index]


@dataclass
class _Call:
    """One forward with labels."""

    forward: Callable[..., Any]
    sequence: str | None
    hidden: Any = None

    def logits(self, rows: Tensor) -> Tensor:
        tokens = rows.new_zeros((1, len(rows)), dtype=torch.int64)  # some models read their number
        return self.forward(input_ids=tokens, return_dict=True, **{GIVEN: _Hidden(rows[None])}).logits[0]


def tile_loss(model: nn.Module, sequence: str | None) -> None:
    """Changes `model`, which must be on the meta device and have no collectives in its head yet."""
    outer = outermost_model(model)
    _check(model, outer)
    _surround_backbone(outer)
    surround(outer, partial(_model_forward, outer.config, positional_names(outer), sequence))
    outer.loss_function = _loss


def _surround_backbone(model: Any) -> None:
    # A model may skip its base model, and call the decoder within it. The first that is called serves.
    for backbone in models_around(model, decoder_layers(model)[0])[1:]:
        surround(backbone, _backbone_forward)


def _model_forward(
    config: Any,
    names: tuple[str, ...],
    sequence: str | None,
    own: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    named = by_name(names, args, kwargs)
    wanted = named.get("logits_to_keep") is not None or _keeps_logits.get()
    # A caller who names the logits to keep wants them. TRL's fused head has tiles of its own.
    if named.get("labels") is None or wanted or named.get("fused_lm_head"):
        return own(*args, **kwargs)
    if wants_tuple(config, named):
        raise FzeroError(
            "with tiled_loss=True there are no logits, so a tuple would shift; use return_dict=True"
        )
    outputs = own(**named, **{_CALL: _Call(own, sequence)})
    return type(outputs)(**{name: x for name, x in outputs.items() if name != "logits"})


def _backbone_forward(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if GIVEN in kwargs:
        return kwargs[GIVEN]
    if (call := kwargs.pop(_CALL, None)) is None:
        return own(*args, **kwargs)
    outputs = own(*args, **kwargs | ({TAKES_PART: True} if call.sequence else {}))
    call.hidden = outputs.last_hidden_state
    outputs.last_hidden_state = call.hidden[:, :1].detach()  # the model runs its head on this, to no effect
    return outputs


def _loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    if (call := kwargs.get(_CALL)) is None:
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)  # type: ignore[arg-type]
    hidden, call.hidden = call.hidden, None
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    labels = shift_labels.to(hidden.device).reshape(len(hidden), -1)
    count = (labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    if call.sequence is None:
        total = tiled_cross_entropy(hidden, call.logits, labels, ignore_index=ignore_index).total
    else:
        partition = Partition.of(call.sequence, labels.shape[1])
        hidden = partition.part(hidden, 1) if hidden.shape[1] == partition.whole else hidden
        with partition.own_randomness(hidden.device):
            own = tiled_cross_entropy(
                hidden, call.logits, partition.part(labels, 1), ignore_index=ignore_index
            )
        total = psum(own.total, call.sequence)
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


def _check(model: nn.Module, outer: Any) -> None:
    """Shows on the meta device that the hidden states reach the loss only through its function."""
    refusal = f"tiled_loss=True cannot serve {type(outer).__name__}: {{}}; leave it out"
    if outer.config.is_encoder_decoder or outer.loss_function is not ForCausalLMLoss:
        raise FzeroError(refusal.format("its loss is not that of a causal language model of transformers"))
    if outer.get_output_embeddings() is None:
        raise FzeroError(refusal.format("it has no head for the vocabulary"))
    scratch: Any = scratch_copy(model).get_submodule(path_in(model, outer))
    try:
        with undisturbed(), torch.enable_grad(), MetaRun():
            reason = _objection(scratch)
    except Exception as error:
        raise FzeroError(refusal.format(f"its head fails in a trace ({error})")) from error
    if reason:
        raise FzeroError(refusal.format(reason))


def _objection(model: Any) -> str | None:
    tokens = torch.zeros(2, 5, dtype=torch.int64, device="meta")
    width = linear_in(model.get_output_embeddings()).in_features
    hidden = torch.empty(2, 5, width, device="meta", requires_grad=True)
    seen: dict[str, Any] = {}

    def loss(logits: Tensor, labels: Tensor, vocab_size: int, **kwargs: Any) -> Tensor:
        seen.update(kwargs, logits=logits, labels=labels)
        return logits.new_empty(()).requires_grad_().clone()

    _surround_backbone(model)
    model.loss_function = loss
    outputs = model(input_ids=tokens, labels=tokens, return_dict=True, **{GIVEN: _Hidden(hidden)})
    if GIVEN not in seen:
        return "it does not hand its keywords to its loss_function"
    if seen["labels"] is not tokens or seen["logits"] is not outputs.logits:
        return "it changes the labels or the logits for its loss"
    if torch.autograd.grad(outputs.loss, hidden, allow_unused=True)[0] is not None:
        return "its loss has another term that needs the logits"
    if _Call(model.forward, None).logits(hidden[0, :3]).shape != (3, outputs.logits.shape[-1]):
        return "its head does not give a row of logits for each token"
    return None
