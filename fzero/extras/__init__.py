"""Tools around the step: logging, data loading, preemption, layer drop, curvature and sparse attention."""

from fzero.extras.eigenvalue import Eigenvalue
from fzero.extras.layer_drop import LayerDrop
from fzero.extras.loader import Loader
from fzero.extras.monitor import Monitor
from fzero.extras.preemption import Preemption
from fzero.extras.sparse_attention import SparseAttention

__all__ = ["Eigenvalue", "LayerDrop", "Loader", "Monitor", "Preemption", "SparseAttention"]
