"""DeepSpeed's `zero_optimization` and `aio` blocks, and its keys for communication, as `shard_optimizer`."""

from typing import Any

from fzero.interop.code import Call, Pending
from fzero.interop.parallel import AxisSizes
from fzero.interop.settings import Settings
from fzero.layout.spec import Disk, Host, zero
from fzero.transforms.sharding import shard_optimizer

_ZERO = "zero_optimization."


def sharding(s: Settings, dtype: Any, parallel: AxisSizes, *, train: bool) -> Call:
    stage = s[_ZERO + "stage"]
    optimizer = _memory(s, "offload_optimizer", "cpu_offload", stage, dtype) if stage >= 1 and train else None
    params = _memory(s, "offload_param", "cpu_offload_param", stage, dtype) if stage == 3 else None
    options = {
        "mesh": parallel.mesh,
        "bucket_size": s[_ZERO + "reduce_bucket_size"] or None,
        "overlap": None if s[_ZERO + "overlap_comm"] else False,
    }
    if train:
        predivide = parallel.world if s["prescale_gradients"] else s["gradient_predivide_factor"]
        options["comm_dtype"] = s["communication_data_type"]
        options["predivide"] = None if predivide == 1 else float(predivide)
        options["sparse_grads"] = s["sparse_gradients"] or None
    if stage == 3:
        caps = (s[f"{_ZERO}stage3_max_{name}"] for name in ("live_parameters", "reuse_distance"))
        largest = s[_ZERO + "stage3_param_persistence_threshold"]
        if s[_ZERO + "overlap_comm"]:
            options["prefetch_bytes"] = _bytes(s[_ZERO + "stage3_prefetch_bucket_size"], dtype)
        options["resident_bytes"] = _bytes(min((cap for cap in caps if cap is not None), default=None), dtype)
        options["replicate_below"] = None if largest is None else largest + 1
    spec = Call(zero, stage, offload_optimizer=optimizer, offload_params=params, split=parallel.split)
    return Call(shard_optimizer, spec, **options)


def _bytes(elements: int | None, dtype: Any) -> Any:
    if elements and isinstance(dtype, Pending):
        return Pending(f"{elements} * dtype.itemsize")
    return elements and elements * dtype.itemsize


def _memory(s: Settings, name: str, old_name: str, stage: int, dtype: Any) -> Call | None:
    block, old = f"{_ZERO}{name}.", s[_ZERO + old_name]
    if old is not None and s.has(block + "device") and old != (s[block + "device"] == "cpu"):
        s.fail(
            f"{_ZERO}{old_name} is {str(old).lower()}, but {block}device is {s[block + 'device']}; keep one"
        )
    device = "cpu" if old else s[block + "device"] if s.has(block[:-1]) else "none"
    if device == "nvme" and stage < 3 and not s.has(block + "nvme_path"):
        s.notes.append(
            f"{block}device is nvme with no nvme_path; below stage 3 that means cpu, as in DeepSpeed"
        )
        device = "cpu"
    if device == "cpu":
        old_pin = None if s.has(block + "pin_memory") else s[_ZERO + "cpu_offload_use_pin_memory"]
        return Call(Host, pin=s[block + "pin_memory"] if old_pin is None else old_pin)
    if device == "none":
        return None
    if not (path := s.require(block + "nvme_path", "device nvme")):
        s.fail(f"{block}nvme_path is empty; name a folder on a fast disk")
    sizes = {}
    if name == "offload_param":
        sizes["buffer_bytes"] = _bytes(s[block + "buffer_size"] or None, dtype)
        sizes["cache_bytes"] = _bytes(s[block + "max_in_cpu"], dtype)
    return Call(
        Disk,
        path,
        block_bytes=s["aio.block_size"],
        queue_depth=s["aio.queue_depth"],
        threads=s["aio.intra_op_parallelism"],
        buffer_count=s[block + "buffer_count"] or None,
        **sizes,
    )
