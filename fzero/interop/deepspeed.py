"""`from_deepspeed`: the chain of a DeepSpeed config, and the objects that lie outside it."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from fzero.extras import Eigenvalue, LayerDrop, Monitor, SparseAttention
from fzero.interop import batch, optimizer
from fzero.interop.code import Call
from fzero.interop.config import Config, Draft, deterministic, find_world, loader
from fzero.interop.deepspeed_keys import DEEPSPEED
from fzero.interop.parallel import parallel
from fzero.interop.precision import precision
from fzero.interop.reading import Source, read
from fzero.interop.settings import Settings
from fzero.interop.zero import sharding
from fzero.storage.device import can_capture_graphs
from fzero.transforms.recipe import Transform, accumulate, capture_update, chain

_GLOBAL_RANGES = "global_block_indices global_block_end_indices"
_LAYOUT_KEYS = {
    "dense": "",
    "fixed": "num_local_blocks num_global_blocks num_different_global_patterns horizontal_global_attention",
    "variable": f"local_window_blocks {_GLOBAL_RANGES} num_random_blocks horizontal_global_attention",
    "bigbird": "num_sliding_window_blocks num_global_blocks num_random_blocks",
    "bslongformer": f"num_sliding_window_blocks {_GLOBAL_RANGES}",
}
_WIRING = {
    "axes": "until you call hf.parallelize(apply, **config.axes) and config.with_split(split), the model "
    "stays whole: it trains the same, but the parallel sizes save neither time nor memory",
    "monitor": "the logging keys take effect once you wrap the step: step = config.monitor.watch(step)",
    "save_options": "the checkpoint keys take effect in fz.save(dir, state, **config.save_options)",
    "layer_drop": "progressive_layer_drop takes effect once the model calls config.layer_drop.gate",
    "eigenvalue": "eigenvalue takes effect once you call config.eigenvalue(loss_fn, state, batch)",
    "sparse_attention": "sparse_attention takes effect once the model calls config.sparse_attention(q, k, v)",
}


def from_deepspeed(
    path_or_dict: Source,
    *,
    auto: Mapping[str, Any] | None = None,
    optimizer: Transform | Callable[[Any], Transform] | None = None,
    world_size: int | None = None,
    inference: bool = False,
) -> Config:
    """Turns a DeepSpeed config into a chain, `.tx`, and ready objects for what lies outside it.

    Each key is honoured, or gets a line in `.notes` that says why it has no effect, or is refused.

    Args:
        path_or_dict: a JSON or Hjson file, or its contents as a dict.
        auto: the values of keys that say "auto": lr, betas, eps, weight_decay, micro_batch_size,
            accumulation_steps, max_grad_norm, dtype, warmup_steps and total_steps.
        optimizer: serves a config that names none: a rule, or a function from a learning rate to one.
        world_size: the number of ranks; by default that of this run.
        inference: gives a chain for a frozen model, which needs no optimizer or batch values.

    >>> config = fz.from_deepspeed(
    ...     {"train_batch_size": 32, "gradient_accumulation_steps": 4, "gradient_clipping": 1.0,
    ...      "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "zero_optimization": {"stage": 2}},
    ...     auto={"lr": 3e-4},
    ... )
    >>> config.micro_batch_size, config.values["optimizer.params.lr"].source
    (8, 'auto["lr"]')
    >>> state = fz.init(config.tx, {"w": torch.ones(3)})
    """
    return draft(path_or_dict, auto, optimizer, world_size, not inference).build()


def draft(source: Source, auto: Any, given: Any, world_size: int | None, train: bool) -> Draft:
    config, label = read(source, "from_deepspeed")
    s = Settings(DEEPSPEED, config, label, auto)
    world, origin = find_world(world_size, "from_deepspeed")
    groups = parallel(s, world, origin)
    if groups.same_batch:
        origin = f"{world} ranks in groups of {world // groups.data_ranks} that share a batch; {origin}"
    total, micro, steps = batch.solve(s, groups.data_ranks, origin, train=train)
    mixed, dtype = precision(s, train=train)
    transforms: list[Any] = [mixed]
    sharded = sharding(s, dtype, groups, train=train)
    if train:
        rules = optimizer.clipping(s), optimizer.optimizer(s, given)
        transforms += [Call(accumulate, steps) if steps != 1 else None, *rules, _capture(s, sharded)]
    layout = sharded if groups.same_batch else None
    parts = {
        "tx": Call(chain, *filter(None, transforms), sharded),
        "make_loader": total and loader(total, steps, drop_last=_drop_last(s), layout=layout),
        "axes": groups.axes or None,
        "save_options": _save_options(s),
        "layer_drop": _layer_drop(s),
        "eigenvalue": _eigenvalue(s),
        "sparse_attention": _sparse_attention(s),
        "deterministic": deterministic(s, "deterministic_mode"),
        "monitor": _monitor(s, total),
    }
    s.notes += [note for name, note in _WIRING.items() if parts[name]]
    s.close(train=train)
    return Draft(s, parts, micro, steps, world)


def _capture(s: Settings, sharded: Call) -> Call | None:
    if not s["graph_harvesting"]:
        return None
    if not can_capture_graphs():
        s.notes.append("graph_harvesting has no effect here: it captures a CUDA graph, and there is no GPU")
    elif sharded.args[0].kwargs.keys() & {"offload_optimizer", "offload_params"}:
        s.notes.append("graph_harvesting has no effect here: an update with offload cannot be captured")
    return Call(capture_update)


def _drop_last(s: Settings) -> bool | None:
    if s["dataloader_drop_last"]:
        s.notes.append("dataloader_drop_last takes effect in config.loader(dataset)")
        return True
    return None


def _monitor(s: Settings, total: Any) -> Call | None:
    names = ("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state")
    options = {name: s[name] for name in names if s[name]}
    for name, block in (("tensorboard", "tensorboard"), ("csv", "csv_monitor")):
        if s.is_on(block):
            options[name] = os.path.join(s[f"{block}.output_path"], s[f"{block}.job_name"]) or "."
    if s["dump_state"]:
        options["config"] = {path: resolved.value for path, resolved in s.values.items()}
    return Call(Monitor, **options, batch_size=total) if options else None


def _save_options(s: Settings) -> dict[str, Any] | None:
    validation = s["checkpoint.tag_validation"]
    return {"tag_check": validation.lower()} if validation else None


def _layer_drop(s: Settings) -> Call | None:
    if not s.is_on("progressive_layer_drop"):
        return None
    return Call(LayerDrop, theta=s["progressive_layer_drop.theta"], gamma=s["progressive_layer_drop.gamma"])


def _eigenvalue(s: Settings) -> Call | None:
    if not s.is_on("eigenvalue"):
        return None
    blocks = s["eigenvalue.layer_name"], s["eigenvalue.layer_num"] or None
    options = {name: s[f"eigenvalue.{name}"] for name in ("max_iter", "tol", "stability", "verbose")}
    return Call(Eigenvalue, *blocks, **options, every=s["eigenvalue.gas_boundary_resolution"])


def _sparse_attention(s: Settings) -> Call | None:
    if not s.is_on("sparse_attention"):
        return None
    mode = s["sparse_attention.mode"]
    names = ("block", "different_layout_per_head", "attention", *_LAYOUT_KEYS[mode].split())
    return Call(SparseAttention, mode, **{name: s[f"sparse_attention.{name}"] for name in names})
