"""Holds the state that a parallel model runs on to the `split` that came with the model."""

from collections import defaultdict
from fnmatch import filter as matching

from torch import Tensor, nn

from fzero.errors import FzeroError
from fzero.layout.spec import Splits
from fzero.nn.wrappers import named_tensors
from fzero.params.context import current_context
from fzero.params.views import Bindings

_FIX = "pass the split that hf.parallelize returned to the layout, as in fz.zero(3, split=split)"


class LayoutCheck:
    """On whole weights, a layer that sums over its ranks would run, and give a wrong result."""

    def __init__(self, model: nn.Module, axes: dict[str, str], split: Splits) -> None:
        """`axes` has the name of the axis for each kind of parallelism."""
        tensors = named_tensors(model)
        dims: dict[Tensor, dict[str, int | None]] = defaultdict(dict)
        for glob, splits in split.items():
            for name in matching(tensors, glob):
                for each in splits if isinstance(splits, tuple) else [splits]:
                    dims[tensors[name]].setdefault(each.axis, each.dim)
        self._axes = axes
        self._leaves = {name: (tuple(x.shape), dims[x]) for name, x in tensors.items()}

    def __call__(self, tensors: dict[str, Tensor], bindings: Bindings | None) -> None:
        if (context := current_context()) is None:
            raise FzeroError(
                "the apply of hf.parallelize runs only inside a loss, mean_loss or evaluate; for whole "
                "weights in one process, use the apply that was passed to it"
            )
        lead = context.views[0]
        plan = next((view for view in context.views if view.bindings is bindings), lead).store.plan
        for kind, axis in self._axes.items():
            if axis not in plan.mesh.names:
                raise FzeroError(
                    f"hf.parallelize got {kind}={axis!r}, but the mesh has only {list(plan.mesh.names)}; add "
                    f"the axis to fz.shard_optimizer(mesh=...), and {_FIX}"
                )
            declared = plan.split_axes if kind == "experts" else plan.shared_axes
            if plan.mesh.position(plan.rank, axis)[1] > 1 and axis not in declared:
                raise FzeroError(f"hf.parallelize got {kind}={axis!r}, but nothing is split along it; {_FIX}")
        sizes = {axis: plan.mesh.position(plan.rank, axis)[1] for axis in self._axes.values()}
        for name, tensor in tensors.items():
            whole, dims = self._leaves[name]
            block = list(whole)
            for axis, dim in dims.items():
                if dim is not None:
                    block[dim] //= sizes[axis]
            if list(tensor.shape) != block:
                raise FzeroError(
                    f"{name!r} has shape {tuple(tensor.shape)} on this rank, but the parallel model needs "
                    f"{tuple(block)} of its {whole}; {_FIX}"
                )
