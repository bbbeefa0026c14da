"""ZeRO as pure functions on PyTorch: compose transforms, make a state, and step it."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

# Defining this many classes would set off a collection of all torch's objects, which doubles the time.
_collecting = gc.isenabled()
gc.disable()
try:
    from fzero.api.evaluate import evaluate, mean_loss
    from fzero.api.init import init
    from fzero.api.lockstep import lockstep
    from fzero.api.rechain import rechain
    from fzero.api.step import apply_gradients, make_step, value_and_grad
    from fzero.api.unshard import full_params, unshard
    from fzero.comm.job import rank, world_size
    from fzero.errors import FzeroError, RankError
    from fzero.grads.batch import Microbatches
    from fzero.grads.loss import Loss
    from fzero.grads.merges import Aux
    from fzero.layout.spec import Disk, Host, Replicated, Sharded, ShardSpec, Split, zero
    from fzero.layout.tree import Buffer, Frozen
    from fzero.nn.module import from_module
    from fzero.params.lazy import materialize
    from fzero.state.train_state import TrainState
    from fzero.transforms import schedules
    from fzero.transforms.functions import elementwise, rule
    from fzero.transforms.hyperparams import Hyperparam
    from fzero.transforms.optimizers import adam, adamw, lamb, sgd
    from fzero.transforms.partition import partition
    from fzero.transforms.precision import DynamicScale, mixed_precision
    from fzero.transforms.protocol import Rule
    from fzero.transforms.recipe import (
        Transform,
        accumulate,
        capture_update,
        chain,
        merge_buffers,
        reproducible,
        skip_limit,
    )
    from fzero.transforms.rules import clip, ema, muon
    from fzero.transforms.sharding import data_shard, shard_optimizer
    from fzero.transforms.tile import Tile
    from fzero.update.commit import Metrics
finally:
    if _collecting:
        gc.enable()

__version__ = "0.2.0"
__all__ = [
    "Aux",
    "Buffer",
    "Disk",
    "DynamicScale",
    "Frozen",
    "FzeroError",
    "Host",
    "Hyperparam",
    "Loss",
    "Metrics",
    "Microbatches",
    "RankError",
    "Replicated",
    "Rule",
    "ShardSpec",
    "Sharded",
    "Split",
    "Tile",
    "TrainState",
    "Transform",
    "accumulate",
    "adam",
    "adamw",
    "aggregate",
    "apply_gradients",
    "capture_update",
    "chain",
    "check_replicas",
    "clip",
    "collectives",
    "data_shard",
    "digest",
    "elementwise",
    "ema",
    "evaluate",
    "export",
    "extras",
    "from_deepspeed",
    "from_module",
    "from_ort",
    "from_torch",
    "full_params",
    "init",
    "lamb",
    "load",
    "lockstep",
    "make_step",
    "materialize",
    "mean_loss",
    "merge_buffers",
    "mixed_precision",
    "muon",
    "optim",
    "partition",
    "plan",
    "rank",
    "rechain",
    "reproducible",
    "resume",
    "rule",
    "save",
    "schedules",
    "sgd",
    "shard_optimizer",
    "skip_limit",
    "unshard",
    "value_and_grad",
    "world_size",
    "zero",
]

# These load on first use: the core never imports them, and `import fzero` stays quick.
_LAZY = {
    "aggregate": "fzero.checkpoint",
    "check_replicas": "fzero.checkpoint.digests",
    "collectives": "fzero.collectives",
    "digest": "fzero.checkpoint.digests",
    "export": "fzero.checkpoint.export",
    "extras": "fzero.extras",
    "from_deepspeed": "fzero.interop",
    "from_ort": "fzero.interop",
    "from_torch": "fzero.optim.torch_rule",
    "load": "fzero.checkpoint",
    "optim": "fzero.optim",
    "plan": "fzero.planner",
    "resume": "fzero.checkpoint",
    "save": "fzero.checkpoint",
}

if TYPE_CHECKING:
    from fzero import collectives, extras, optim
    from fzero.checkpoint import aggregate, load, resume, save
    from fzero.checkpoint.digests import check_replicas, digest
    from fzero.checkpoint.export import export
    from fzero.interop import from_deepspeed, from_ort
    from fzero.optim.torch_rule import from_torch
    from fzero.planner import plan
else:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'fzero' has no attribute {name!r}")
        module = importlib.import_module(_LAZY[name])
        return module if module.__name__ == f"fzero.{name}" else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
