"""Tools around the step: logging, data, preemption, layer drop, curvature, sparse attention, a tiled loss."""

from fzero.extras.eigenvalue import Eigenvalue
from fzero.extras.layer_drop import LayerDrop
from fzero.extras.loader import Loader
from fzero.extras.monitor import Monitor
from fzero.extras.preemption import Preemption
from fzero.extras.sparse_attention import SparseAttention
from fzero.extras.tiled_loss import tiled_cross_entropy

__all__ = [
    "Eigenvalue",
    "LayerDrop",
    "Loader",
    "Monitor",
    "Preemption",
    "SparseAttention",
    "tiled_cross_entropy",
]
