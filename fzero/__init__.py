"""ZeRO as pure functions on PyTorch: compose transforms, make a state, and step it."""

import importlib
from typing import Any

from fzero.comm.groups import rank, world_size
from fzero.errors import FzeroError, RankError
from fzero.executor.batch import Microbatches, in_step
from fzero.executor.evaluate import evaluate
from fzero.executor.init import init
from fzero.executor.lazy import materialize
from fzero.executor.loss import Loss
from fzero.executor.module import from_module
from fzero.executor.state import TrainState
from fzero.executor.step import apply_gradients, make_step, value_and_grad
from fzero.executor.unshard import full_params, unshard
from fzero.executor.update import Metrics
from fzero.layout.spec import Disk, Host, Replicated, Sharded, ShardSpec, zero
from fzero.layout.tree import Buffer, Frozen
from fzero.transforms import schedules
from fzero.transforms.optimizers import adam, adamw, lamb, sgd
from fzero.transforms.precision import DynamicScale, mixed_precision
from fzero.transforms.recipe import accumulate, capture_update, chain, clip, partition, skip_limit
from fzero.transforms.rules import elementwise, ema, muon, rule
from fzero.transforms.sharding import shard_optimizer

__all__ = [
    "Buffer",
    "Disk",
    "DynamicScale",
    "Frozen",
    "FzeroError",
    "Host",
    "Loss",
    "Metrics",
    "Microbatches",
    "RankError",
    "Replicated",
    "ShardSpec",
    "Sharded",
    "TrainState",
    "accumulate",
    "adam",
    "adamw",
    "apply_gradients",
    "capture_update",
    "chain",
    "clip",
    "elementwise",
    "ema",
    "evaluate",
    "from_module",
    "full_params",
    "in_step",
    "init",
    "lamb",
    "make_step",
    "materialize",
    "mixed_precision",
    "muon",
    "partition",
    "rank",
    "rule",
    "schedules",
    "sgd",
    "shard_optimizer",
    "skip_limit",
    "unshard",
    "value_and_grad",
    "world_size",
    "zero",
]

# Names whose modules load on first use, to keep `import fzero` quick.
_LAZY: dict[str, str] = {}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fzero' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
