"""A cross-entropy that holds the logits of one tile of tokens at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fzero.errors import FzeroError
from fzero.grads.loss import Loss

Head = Callable[[Tensor], Tensor]
TILE = 1024


def tiled_cross_entropy(
    hidden: Tensor, head: Tensor | Head, labels: Tensor, *, ignore_index: int = -100, tile: int = TILE
) -> Loss:
    """The summed cross-entropy of `head(hidden)`, and the number of labels that count.

    Backward computes each tile's logits again. The softmax runs in at least fp32.

    Args:
        hidden: of shape `(..., width)`.
        head: a weight of shape `(vocabulary, width)`, or any function from `(tokens, width)` to
            `(tokens, vocabulary)`. A function can add a bias or an adapter, and scale or cap the logits.
        labels: a class for each token, of shape `(...)`. They are not shifted.
        ignore_index: the label of tokens that do not count.
        tile: the number of tokens whose logits are held at once.

    >>> hidden, weight, labels = torch.ones(2, 3, 8), torch.ones(4, 8), torch.tensor([[0, 1, -100]] * 2)
    >>> loss = fz.extras.tiled_cross_entropy(hidden, weight, labels, tile=4)
    >>> round(float(loss.total / loss.count), 3), int(loss.count)
    (1.386, 4)
    """
    _check(hidden, head, labels, tile)
    project = partial(F.linear, weight=head) if isinstance(head, Tensor) else head
    rows, classes = hidden.reshape(-1, hidden.shape[-1]), labels.to(hidden.device, torch.int64).reshape(-1)
    tile_loss = partial(_tile_loss, project, ignore_index)
    if torch.is_grad_enabled():
        tile_loss = partial(checkpoint, tile_loss, use_reentrant=False)
    totals = [tile_loss(*each) for each in zip(rows.split(tile), classes.split(tile), strict=True)]
    return Loss(torch.stack(totals).sum(), (classes != ignore_index).sum())


def _tile_loss(head: Head, ignore_index: int, rows: Tensor, classes: Tensor) -> Tensor:
    logits = head(rows)
    if not (isinstance(logits, Tensor) and logits.ndim == 2 and len(logits) == len(rows)):
        made = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise FzeroError(
            f"tiled_cross_entropy: the head made {made} of hidden states of shape {tuple(rows.shape)}; it "
            "must return a row of logits for each token"
        )
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, classes, ignore_index=ignore_index, reduction="sum")


def _check(hidden: Tensor, head: object, labels: Tensor, tile: int) -> None:
    if not (isinstance(hidden, Tensor) and isinstance(labels, Tensor) and hidden.ndim):
        raise FzeroError(
            "tiled_cross_entropy takes a tensor of hidden states, the head and a tensor of labels, not "
            f"{type(hidden).__name__}, {type(head).__name__} and {type(labels).__name__}"
        )
    if labels.shape != hidden.shape[:-1] or labels.is_floating_point():
        raise FzeroError(
            f"tiled_cross_entropy: hidden states of shape {tuple(hidden.shape)} need integer labels of shape "
            f"{tuple(hidden.shape[:-1])}, not {labels.dtype} of shape {tuple(labels.shape)}"
        )
    if isinstance(head, Tensor):
        if head.ndim != 2 or head.shape[1] != hidden.shape[-1]:
            raise FzeroError(
                f"tiled_cross_entropy: the head has shape {tuple(head.shape)}, but must be (vocabulary, "
                f"{hidden.shape[-1]}), as the weight of nn.Linear is"
            )
    elif not callable(head):
        raise FzeroError(f"tiled_cross_entropy: head must be a weight or a function, not {head!r}")
    if type(tile) is not int or tile < 1:
        raise FzeroError(f"tiled_cross_entropy: tile must be a positive number of tokens, not {tile!r}")
