"""Differentiable collectives for use inside a loss, over all ranks or a named axis of the mesh."""

from fzero.collectives.batch_norm import SyncBatchNorm
from fzero.collectives.functions import all_gather, all_to_all, axis_index, axis_size, pmean, psum

__all__ = ["SyncBatchNorm", "all_gather", "all_to_all", "axis_index", "axis_size", "pmean", "psum"]
