"""Runs the hooks of the caller's tensors, on the whole mean gradient.

That is what one process gives them. On a rank's own scaled gradient, a hook such as a clamp would be wrong.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fzero.errors import FzeroError
from fzero.grads.handle import GradHandle
from fzero.grads.norms import SumOfSquares, no_squares, rounded
from fzero.layout.tree import Leaf
from fzero.params.traits import copy_traits
from fzero.state.redistribute import SHARES, WHOLE, redistribute
from fzero.state.store import Store
from fzero.storage.device import seeded


class TensorHooks:
    """The hooks that the trained leaves of some states have at this moment."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._paths = [_hooked_paths(store) for store in stores]
        self.digest = zlib.crc32(repr(self._paths).encode())

    def run(self, handles: Sequence[GradHandle], agreed: bool) -> list[GradHandle]:
        """All ranks call it. `agreed` says whether all have the same `digest`."""
        by_rank = [self._paths] if agreed else handles[0].store.topology.control.exchange(self._paths)
        results = []
        for index, handle in enumerate(handles):
            owners: dict[str, int] = {}  # the lowest rank that has a hook on each leaf
            for rank, paths in enumerate(by_rank):
                owners = dict.fromkeys(paths[index], rank) | owners
            results.append(self._run_state(handle, owners) if owners else handle)
        return results

    def _run_state(self, handle: GradHandle, owners: dict[str, int]) -> GradHandle:
        topology = handle.store.topology
        squares = no_squares(topology)
        for path, owner in owners.items():
            self._run_leaf(handle, path, owner, squares)
        topology.world.all_reduce(squares)()
        hooked = topology.leaf_indices(owners, topology.device)
        return replace(
            handle, squares=handle.squares.index_copy(0, hooked, rounded(topology.plan, squares)[hooked])
        )

    def _run_leaf(self, handle: GradHandle, path: str, owner: int, squares: Tensor) -> None:
        store, topology = handle.store, handle.store.topology
        tensor, (unit, segment) = store.tensors[path, "param"], store.plan.locations[path]
        with store.disk_errors():
            old, master = handle.share(path), tensor.share()
        grad, weight = (redistribute(topology, {tensor: x}, SHARES, WHOLE)[tensor] for x in (old, master))
        key = (store.history.seed, store.history.calls, path)
        with (
            topology.control.together(),
            seeded(store.device, key) if store.plan.reproducible else nullcontext(),
        ):
            grad = _call_hooks(segment.leaf, weight.to(grad.dtype), grad)
            # One rank's result counts, or a hook that draws noise would drive the replicas apart.
            # The others bring -0, which changes no bit of the sum.
            flat = grad.flatten().clone() if store.plan.rank == owner else -grad.new_zeros(grad.numel())
        topology.world.all_reduce(flat)()
        with store.disk_errors():
            new, span = tensor.pick(flat), segment.within(unit.owned)
            kept = new == old
            if store.plan.precision.dtype == torch.float16:  # a hook must not hide an overflow from the scale
                kept |= ~old.isfinite()
            summed = store.grad(unit).get(span).to(store.device)
            summed = torch.where(kept | (handle.factor == 0), summed, (new / handle.factor).to(summed.dtype))
            store.grad(unit).put(span, summed)
            SumOfSquares(topology, {path: summed}).into(squares)


def _hooked_paths(store: Store) -> list[str]:
    if not any(store.derived(_tables)):
        return []
    leaves = _trained(store)
    return [x.path for x in leaves if any(c.hooks or c.post_accumulate_hooks for c in x.origin.carried)]


def _trained(store: Store) -> list[Leaf]:
    return [leaf for leaf in store.plan.tree.leaves if leaf.kind == "trained"]


def _tables(store: Store) -> list[dict[int, Any]]:
    carried = [each for leaf in _trained(store) for each in leaf.origin.carried]
    return [table for each in carried for table in (each.hooks, each.post_accumulate_hooks)]


def _call_hooks(leaf: Leaf, values: Tensor, grad: Tensor) -> Tensor:
    carried, weight = leaf.origin.carried, torch.nn.Parameter(values.clone())
    copy_traits(carried, weight)
    with torch.no_grad(), _CurrentWeight(leaf, weight):
        for hook in [hook for each in carried for hook in each.hooks.values()]:
            result = hook(grad)
            grad = grad if result is None else _checked(leaf, result, values)
        weight.grad = grad
        for after in [hook for each in carried for hook in each.post_accumulate_hooks.values()]:
            after(weight)
    if any(each.post_accumulate_hooks for each in carried) and not torch.equal(weight, values):
        raise FzeroError(
            f"a hook wrote to {leaf.path!r}; let it change .grad alone, and the chain the weight"
        )
    return _checked(leaf, weight.grad, values)


def _checked(leaf: Leaf, grad: object, like: Tensor) -> Tensor:
    if isinstance(grad, Tensor) and grad.shape == like.shape:
        return grad.to(like)
    found = f"a tensor of shape {tuple(grad.shape)}" if isinstance(grad, Tensor) else repr(grad)
    raise FzeroError(
        f"a hook made the gradient of {leaf.path!r} {found}; it must keep the shape {leaf.shape}"
    )


class _CurrentWeight(TorchFunctionMode):
    """A hook may close over the caller's tensor, which is never updated. This puts `weight` in its place."""

    def __init__(self, leaf: Leaf, weight: Tensor) -> None:
        super().__init__()
        self._carried, self._weight = leaf.origin.carried, weight

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        given: Any = (args, kwargs or {})
        args, kwargs = optree.tree_map(self._current, given)
        return func(*args, **kwargs)

    def _current(self, value: Any) -> Any:
        return self._weight if any(each.belongs_to(value) for each in self._carried) else value
