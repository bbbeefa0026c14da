"""Reads DeepSpeed's ZeRO checkpoints of stages 1, 2 and 3, without DeepSpeed.

Each rank saved one flat vector for each parameter group, and moments laid out like it. At stages 1 and 2 the
ranks' vectors join into the group's leaves, end to end. At stage 3 each vector holds a slice of every leaf.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fzero.checkpoint import archives
from fzero.checkpoint.contents import Checkpoint, Stored, joined
from fzero.checkpoint.files import naming
from fzero.errors import FzeroError

_SLOTS = {"exp_avg": "mu", "exp_avg_sq": "nu", "max_exp_avg_sq": "max_nu", "momentum_buffer": "momentum"}
# The other keys of a model file are the caller's `client_state`.
_ENGINE_KEYS = re.compile(
    "module|buffer_names|optimizer|param_shapes|frozen_param_(shapes|fragments)|shared_params|lr_scheduler|"
    "data_sampler|random_ltd|sparse_tensor_module_names|(skipped|global)_steps|[dm]p_world_size|ds_.*|"
    "checkpoint_parallel_dimensions|universal_checkpoint_info"
)


def holds(folder: Path) -> bool:
    return any(folder.glob("*mp_rank_*_states.pt"))


def read(folder: Path) -> Checkpoint:
    _refuse_other_layouts(folder)
    stage3 = any(folder.glob("zero_pp_rank_*_model_states.pt"))
    prefix = "bf16_" if any(folder.glob("bf16_zero_pp_rank_*")) else ""
    model_name = "zero_pp_rank_{}_mp_rank_00_model_states.pt" if stage3 else "mp_rank_00_model_states.pt"
    shard_name = prefix + "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
    first = archives.load(folder / model_name.format(0))
    if first.get("param_shapes") is None:
        raise FzeroError(
            f"{folder} was saved without a ZeRO optimizer, and only stages 1, 2 and 3 can be read; its "
            f"weights are the state dict under 'module' in {model_name.format(0)}"
        )
    world = first["dp_world_size"]
    # The last rank's file is looked for first, so that a wild world size fails before it is counted through.
    with naming("read", last := folder / shard_name.format(world - 1)):
        last.stat()
    model_files = [folder / model_name.format(rank) for rank in range(world if stage3 else 1)]
    shard_files = [folder / shard_name.format(rank) for rank in range(world)]
    models = [first, *map(archives.load, model_files[1:])]
    shards = [archives.load(path)["optimizer_state_dict"] for path in shard_files]
    counters = _counters(first, shards[0])
    for path, shard in zip(shard_files, shards, strict=True):
        if _counters(first, shard) != counters:
            raise FzeroError(f"{path} and {shard_files[0].name} were saved at different steps")

    tensors = [*_trained(first["param_shapes"], shards, stage3)]
    trained = {tensor.path for tensor in tensors}
    tensors += _untrained(models, trained, stage3)
    name = _optimizer_name(first, shards[0])
    return Checkpoint(
        location=str(folder),
        format=f"DeepSpeed {first.get('ds_version')}, stage {shards[0].get('zero_stage', 1)}",
        world_size=world,
        counters=counters,
        tensors=_with_aliases(tensors, first.get("shared_params") or {}),
        optimizers=dict.fromkeys(trained, name) if name else {},
        extra=archives.json_part({key: first[key] for key in first if not _ENGINE_KEYS.fullmatch(str(key))}),
        archives=(*model_files, *shard_files),
    )


def _refuse_other_layouts(folder: Path) -> None:
    for pattern, feature in [
        ("*mp_rank_01_*", "tensor or pipeline parallelism"),
        ("layer_*", "pipeline or expert parallelism"),
        ("expp_rank_*", "expert parallelism"),
        ("offloaded_tensors", "NVMe offload"),
    ]:
        if found := next(folder.glob(pattern), None):
            raise FzeroError(
                f"{found} shows a run with {feature}, whose layout fzero cannot read; load it in DeepSpeed "
                "and save it again without that"
            )


def _inner(shard: dict[str, Any]) -> dict[str, Any]:
    """The state dict of the optimizer that ZeRO wraps."""
    inner = shard.get("base_optimizer_state", shard.get("optimizer_state_dict", {}))
    if isinstance(inner, list):  # An "elastic" checkpoint keeps only each group's state.
        return {"state": dict(enumerate(inner)), "param_groups": []}
    return {"state": {}, "param_groups": [], **inner}


def _vectors(shard: dict[str, Any], group: int) -> dict[str, torch.Tensor]:
    masters = shard.get("fp32_flat_groups") or shard["single_partition_of_fp32_groups"]
    state = _inner(shard)["state"].get(group, {})
    moments = {_SLOTS.get(k, k): v for k, v in state.items() if k != "step" and torch.is_tensor(v) and v.ndim}
    return {"param": masters[group], **moments}


def _trained(groups: list[dict[str, Any]], shards: list[dict[str, Any]], stage3: bool) -> Iterator[Stored]:
    paddings = shards[0].get("param_alignment_paddings")
    for group, shapes in enumerate(groups):
        vectors = [_vectors(shard, group) for shard in shards]
        offset = 0
        for index, (path, shape) in enumerate(shapes.items()):
            numel = math.prod(shape)
            size = -(-numel // len(shards)) if stage3 else numel
            for slot, vector in vectors[0].items():
                if stage3:
                    pieces = joined(enumerate(v[slot][offset : offset + size] for v in vectors), 0, numel)
                else:
                    pieces = joined(enumerate(v[slot] for v in vectors), offset, numel)
                kind = "trained" if slot == "param" else "optimizer"
                yield Stored(path, slot, kind, tuple(shape), vector.dtype, pieces)
            offset += size + (paddings[group][index] if paddings else 0)


def _untrained(models: list[dict[str, Any]], trained: set[str], stage3: bool) -> Iterator[Stored]:
    first = models[0]
    buffers = set(first["buffer_names"])
    known = trained | set(first.get("shared_params") or ())
    for path, value in first["module"].items():
        # At stage 3 the module's parameters are empty placeholders.
        if torch.is_tensor(value) and (path in buffers or not (stage3 or path in known)):
            kind, pieces = "buffer" if path in buffers else "frozen", joined([(0, value)], 0, value.numel())
            yield Stored(path, "param", kind, tuple(value.shape), value.dtype, pieces)
    if stage3:
        for path, shape in (first.get("frozen_param_shapes") or {}).items():
            parts = [model["frozen_param_fragments"][path] for model in models]
            pieces = joined(enumerate(parts), 0, math.prod(shape))
            yield Stored(path, "param", "frozen", tuple(shape), parts[0].dtype, pieces)


def _with_aliases(tensors: list[Stored], shared: dict[str, str]) -> tuple[Stored, ...]:
    return tuple(
        replace(t, aliases=tuple(a for a, owner in shared.items() if owner == t.path)) for t in tensors
    )


def _counters(model: dict[str, Any], shard: dict[str, Any]) -> dict[str, Any]:
    inner = _inner(shard)
    steps = [
        int(part["step"]) for part in (*inner["state"].values(), *inner["param_groups"]) if "step" in part
    ]
    calls = model["global_steps"]
    counters = {"step": max(steps, default=calls - model["skipped_steps"]), "calls": calls}
    scaler = vars(shard["loss_scaler"]) if "loss_scaler" in shard else {}
    if "cur_iter" in scaler:  # A dynamic scale. A static one belongs to the configuration.
        counters["loss_scale"] = float(scaler["cur_scale"])
        counters["grace"] = max(0, scaler["cur_hysteresis"])
        counters["clean"] = (scaler["cur_iter"] - scaler["last_overflow_iter"] - 1) % scaler["scale_window"]
    return counters


def _optimizer_name(model: dict[str, Any], shard: dict[str, Any]) -> str | None:
    """The family of the optimizer. An optimizer that the caller built shows only by its settings."""
    config = model.get("ds_config")
    named = str(config.get("optimizer", {}).get("type", "")).lower() if isinstance(config, dict) else ""
    settings = {key for group in _inner(shard)["param_groups"] for key in group}
    marks = {"lamb": "max_coeff", "adam": "amsgrad", "sgd": "nesterov"}
    return next((name for name, mark in marks.items() if name in named or mark in settings), None)
