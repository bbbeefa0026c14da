"""The collectives. The backward of each is its true transpose, which is a collective again.

All are hidden from torch.compile, which would replay what it saw of one meeting in the place of another.
"""

import math
import numbers
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fzero._torch import untraced
from fzero.comm import job
from fzero.comm.calls import Call
from fzero.comm.meetings import Label, Result, Wish
from fzero.errors import FzeroError, check_count
from fzero.params.context import CallContext, current_context
from fzero.storage.device import upload


class _Collective(NamedTuple):
    wish: Wish
    axis: str | None
    label: Label
    mean: bool = False
    transposes: int = 0  # in backward: the meeting of the forward collective, so that two cannot be mixed up
    sizes: tuple[int, ...] = ()  # if it is ragged: the rows for each rank


class _Run(torch.autograd.Function):
    """A collective along the leading axis of `x`.

    `anchor` needs a gradient, so that a rank whose own `x` needs none still takes part in backward.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, what: _Collective, differentiable: bool) -> Tensor:
        uneven = what.wish in (Wish.ALL_GATHER, Wish.RAGGED)
        agreed = (tuple(x.shape[1:] if uneven else x.shape), what.label.name, what.transposes)
        signature = zlib.crc32(repr(agreed).encode())
        # The copy also gathers a lazy tensor, which could not be done in the middle of a meeting.
        matrix = x.clone(memory_format=torch.contiguous_format).view(len(x), math.prod(x.shape[1:]))
        meetings = _context().meetings()
        if meetings.filler:
            _check_filler(what)
        result: Result = meetings.join(
            what.wish, matrix, what.axis, signature, differentiable, what.label, what.sizes
        )
        y = result.values.view(len(result.values), *x.shape[1:]).detach()
        ctx.what = what._replace(
            label=what.label._replace(backward=True), transposes=result.meeting, sizes=result.sizes
        )
        ctx.start, ctx.rows = result.start, len(x)
        # A checkpoint recomputes up to its last saved tensor. With this, it gets this far on every rank.
        ctx.save_for_backward(anchor)
        y = y / result.ranks if what.mean else y
        if not result.differentiable:
            ctx.mark_non_differentiable(y)
        return y

    @staticmethod
    @untraced  # a compiled loss may call autograd.grad
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        _ = ctx.saved_tensors
        if ctx.what.wish != Wish.ALL_GATHER:
            return _run(grad, ctx.what), None, None, None
        return _run(grad, ctx.what._replace(wish=Wish.SUM)).narrow(0, ctx.start, ctx.rows), None, None, None


def _run(x: Tensor, what: _Collective) -> Tensor:
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return _Run.apply(x, anchor, what, x.requires_grad and torch.is_grad_enabled())


def _check_filler(what: _Collective) -> None:
    """A filler's rows must reach no other rank's result. In an all-to-all they stay rows of their own."""
    shared = what.axis in _context().views[0].store.plan.shared_axes
    if not (shared or what.wish in (Wish.ALL_TO_ALL, Wish.RAGGED)):
        raise FzeroError(
            f"this rank is out of microbatches, but holds blocks that others need, so it reruns one; "
            f"{what.label.name} would mix that into their results. Give all ranks equally many microbatches, "
            "as Loader(drop_last=True) does"
        )


def _context() -> CallContext:
    if (context := current_context()) is None:
        raise FzeroError(
            "fz.collectives work only inside a loss, mean_loss or evaluate, on the thread of that call; "
            "elsewhere use torch.distributed"
        )
    return context


def _position(axis: str | None) -> tuple[int, int]:
    if axis is None and current_context() is None:
        return job.rank(), job.world_size()
    plan = _context().views[0].store.plan
    if plan.reproducible and Call.current().name in ("step", "value_and_grad", "mean_loss"):
        raise FzeroError(
            "fz.reproducible() cannot serve a loss that uses fz.collectives or SyncBatchNorm, as its result "
            "depends on the ranks; drop one or the other"
        )
    if axis is not None and axis not in plan.mesh.names:
        raise FzeroError(
            f"the mesh has no axis {axis!r}, only {list(plan.mesh.names)}; name its axes with "
            "fz.shard_optimizer(mesh=...), or leave the axis out for all ranks"
        )
    return plan.mesh.position(plan.rank, axis)


def _tensor(owner: str, x: object, *dims: int) -> Tensor:
    """`x` as a tensor on the device of the call."""
    if not isinstance(x, Tensor | numbers.Number) or (isinstance(x, Tensor) and x.layout != torch.strided):
        raise FzeroError(f"{owner} takes a dense tensor or a number, not a {type(x).__name__}")
    tensor, context = torch.as_tensor(x), current_context()
    for dim in dims:
        if not (isinstance(dim, int) and -tensor.ndim <= dim < tensor.ndim):
            raise FzeroError(f"{owner}: a tensor of shape {tuple(tensor.shape)} has no dimension {dim!r}")
    return upload(tensor, context.views[0].store.device) if context else tensor


def _check_axis(owner: str, axis: object, keyword: str) -> None:
    if isinstance(axis, int):
        raise FzeroError(
            f"{owner}: axis names an axis of the mesh, and cannot be {axis}; for a dimension of the tensor, "
            f"write {owner}(x, {keyword}={axis})"
        )


def _sum(owner: str, x: object, axis: str | None, mean: bool) -> Tensor:
    tensor = _tensor(owner, x)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        tensor = tensor.to(torch.get_default_dtype() if mean else torch.int64)
    if axis_size(axis) == 1:
        return tensor
    return _run(tensor[None], _Collective(Wish.SUM, axis, Label.of(owner, tensor), mean))[0]


def gather_rows(x: Tensor, axis: str | None, label: Label) -> Tensor:
    """`all_gather` along the leading dimension, for a caller that errors should name as `label`."""
    return _run(x, _Collective(Wish.ALL_GATHER, axis, label))


@untraced
def axis_index(axis: str | None = None) -> int:
    """This rank's place along an axis of the mesh, or among all ranks.

    >>> fz.collectives.axis_index()
    0
    """
    return _position(axis)[0]


@untraced
def axis_size(axis: str | None = None) -> int:
    """The number of ranks along an axis of the mesh, or of all ranks.

    >>> fz.collectives.axis_size()
    1
    """
    return _position(axis)[1]


@untraced
def psum(x: Tensor | float, axis: str | None = None) -> Tensor:
    """The sum of `x` over the ranks. One that has no microbatch adds nothing. Integers sum as int64.

    >>> fz.collectives.psum(torch.ones(2))
    tensor([1., 1.])
    """
    return _sum("psum", x, axis, mean=False)


@untraced
def pmean(x: Tensor | float, axis: str | None = None) -> Tensor:
    """The mean of `x` over the ranks that have a microbatch.

    >>> fz.collectives.pmean(torch.tensor(3))
    tensor(3.)
    """
    return _sum("pmean", x, axis, mean=True)


@untraced
def all_gather(x: Tensor, axis: str | None = None, dim: int = 0) -> Tensor:
    """Every rank's `x`, concatenated along `dim` in the order of the ranks. Their lengths there may differ.

    >>> fz.collectives.all_gather(torch.arange(3))
    tensor([0, 1, 2])
    """
    _check_axis("all_gather", axis, "dim")
    x = _tensor("all_gather", x, dim)
    if axis_size(axis) == 1:
        return x
    return gather_rows(x.movedim(dim, 0), axis, Label.of("all_gather", x)).movedim(0, dim)


@untraced
def all_to_all(
    x: Tensor,
    axis: str | None = None,
    split_dim: int = 0,
    concat_dim: int = 0,
    *,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """Cuts `x` evenly along `split_dim`, sends part i to rank i, and joins what comes on `concat_dim`.

    All ranks bring the same shape, and each needs a microbatch. With `sizes`, part i has the length
    `sizes[i]` instead, which may differ among ranks; both dimensions must then be the same.

    >>> fz.collectives.all_to_all(torch.arange(4))
    tensor([0, 1, 2, 3])
    """
    _check_axis("all_to_all", axis, "split_dim")
    x, size = _tensor("all_to_all", x, split_dim, concat_dim), axis_size(axis)
    if sizes is not None:
        if split_dim % x.ndim != concat_dim % x.ndim:
            raise FzeroError(f"all_to_all with sizes joins along split_dim; pass concat_dim={split_dim}")
        return _ragged(x, axis, split_dim, sizes)
    if x.shape[split_dim] % size:
        raise FzeroError(
            f"all_to_all cannot cut dimension {split_dim} of {tuple(x.shape)} into {size} equal parts"
        )
    if size == 1:
        return x
    split_dim, concat_dim = split_dim % x.ndim, concat_dim % x.ndim
    parts = x.unflatten(split_dim, (size, x.shape[split_dim] // size)).movedim(split_dim, 0)
    return (
        _run(parts, _Collective(Wish.ALL_TO_ALL, axis, Label.of("all_to_all", x)))
        .movedim(0, concat_dim)
        .flatten(concat_dim, concat_dim + 1)
    )


def _ragged(x: Tensor, axis: str | None, dim: int, sizes: Sequence[int]) -> Tensor:
    listed = sizes.tolist() if isinstance(sizes, Tensor) else sizes
    rows = tuple(check_count("all_to_all", "each of sizes", each, low=0) for each in listed)
    if len(rows) != axis_size(axis) or sum(rows) != x.shape[dim]:
        raise FzeroError(
            f"all_to_all: sizes must have a number for each of {axis_size(axis)} ranks, and add up to "
            f"{x.shape[dim]}, not {list(rows)}"
        )
    if len(rows) == 1:
        return x
    what = _Collective(Wish.RAGGED, axis, Label.of("all_to_all", x), sizes=rows)
    return _run(x.movedim(dim, 0), what).movedim(0, dim)
