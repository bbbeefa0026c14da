"""A cross-entropy that holds the logits of one tile of tokens at a time."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fzero._torch import untraced
from fzero.errors import FzeroError
from fzero.grads.loss import Loss

Head = Callable[[Tensor], Tensor]
TILE = 1024
_Grads = tuple[Tensor | None, ...]


class _Edge(NamedTuple):
    node: Node
    place: int  # among the gradients that the node returns


def tiled_cross_entropy(
    hidden: Tensor, head: Tensor | Head, labels: Tensor, *, ignore_index: int = -100, tile: int = TILE
) -> Loss:
    """The summed cross-entropy of `head(hidden)`, and the number of labels that count.

    Backward computes each tile's logits again. The softmax, and the sum of the head's gradients over the
    tiles, run in at least fp32.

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
    total = _sum_of_tiles(tile_loss, rows.split(tile), classes.split(tile))
    return Loss(total, (classes != ignore_index).sum())


@untraced  # a compiled graph would hold a copy of the head for each tile, and sum their gradients itself
def _sum_of_tiles(
    tile_loss: Callable[..., Tensor], rows: tuple[Tensor, ...], classes: tuple[Tensor, ...]
) -> Tensor:
    if torch.is_grad_enabled():
        tile_loss = partial(checkpoint, tile_loss, use_reentrant=False)
    total = torch.stack([tile_loss(*each) for each in zip(rows, classes, strict=True)]).sum()
    if total.grad_fn is not None and len(rows) > 2:  # the sum of two is rounded only once anyway
        # A function's weights show only in the graph: they are what every tile has an edge to.
        for edges in _edges_by_tensor(total.grad_fn, stop=rows[0].grad_fn):
            if len(edges) >= len(rows):
                _Fp32Sum(total.grad_fn, edges)
    return total


def _edges_by_tensor(root: Node, stop: Node | None) -> list[list[_Edge]]:
    """For each tensor in the graph between `root` and `stop`, the edges along which it gets gradients."""
    edges: dict[tuple[Node, int], list[_Edge]] = defaultdict(list)
    seen, pending = {root}, [root]
    while pending:
        node = pending.pop()
        for index, (target, output) in enumerate(node.next_functions):
            if target is None or target is stop:
                continue
            edges[target, output].append(_Edge(node, index))
            if target not in seen:
                seen.add(target)
                pending.append(target)
    return list(edges.values())


class _Fp32Sum:
    """Holds back the 16-bit gradients on the edges to one tensor, and sends their sum along the last.

    Autograd would add them in 16 bits, where a tile's share soon falls below the rounding of the sum.
    """

    def __init__(self, root: Node, edges: list[_Edge]) -> None:
        self._count, self._awaited = len(edges), 0
        self._sum: Tensor | None = None
        self._dtype = torch.float32
        root.register_prehook(self._begin)
        for node, index in edges:
            node.register_hook(partial(self._add, index))

    def _begin(self, grads: _Grads) -> None:
        self._awaited, self._sum = self._count, None

    def _add(self, index: int, grads: _Grads, output_grads: _Grads) -> _Grads | None:
        grad = grads[index]
        # With none awaited, this is the backward of another loss, which shares a part of the graph.
        if not self._awaited or (grad is not None and grad.itemsize >= 4):
            return None
        self._awaited -= 1
        if grad is not None:
            self._sum, self._dtype = grad.float() if self._sum is None else self._sum.add_(grad), grad.dtype
        sent = None
        if not self._awaited and self._sum is not None:
            sent, self._sum = self._sum.to(self._dtype), None
        return (*grads[:index], sent, *grads[index + 1 :])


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
