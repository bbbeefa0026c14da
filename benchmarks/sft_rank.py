"""One rank of trainers.py. It runs examples/sft.py, the file itself, until the model is saved.

A peer runs through Trainer's own `fsdp=` or `deepspeed=`, and never imports fzero.
"""

import json
import os
import runpy
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

SCRIPT = Path(__file__).parents[1] / "examples" / "sft.py"


class Library(NamedTuple):
    needs: str
    is_running: Callable  # of the trainer; a setting that was passed over would leave plain DDP
    arguments: Callable | None  # from settings to those of SFTConfig
    fast: dict
    lean: dict


def fsdp2(settings):
    # TRL recomputes each layer. FSDP can do that in its place, which transformers advises.
    recomputes = {"activation_checkpointing": not settings.get("activation_checkpointing")}
    return {"fsdp": True, "fsdp_config": {"version": 2} | settings} | recomputes


def deepspeed(settings):
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True} | settings
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = dict.fromkeys(automatic, "auto") | {"bf16": {"enabled": "auto"}, "zero_optimization": zero}
    return {"deepspeed": config}


def buckets(size):
    return {"reduce_bucket_size": size, "stage3_prefetch_bucket_size": size, "sub_group_size": size}


# The best of those tried on two CPU ranks.
LIBRARIES = {
    "fzero": Library("fzero", lambda trainer: hasattr(trainer, "train_state"), None, {}, {}),
    "fsdp2": Library("torch", lambda trainer: hasattr(trainer.model, "reshard"), fsdp2, {}, {}),
    "deepspeed": Library(
        "deepspeed",
        lambda trainer: trainer.deepspeed.zero_optimization_stage() == 3,
        deepspeed,
        buckets(5_000_000) | {"overlap_comm": False, "reduce_scatter": False},
        buckets(2_000_000) | {"overlap_comm": False, "stage3_max_reuse_distance": 0},
    ),
}


def use_peer(arguments):
    import trl
    from accelerate import DistributedType, PartialState

    # accelerate runs plain DDP on CPUs, whatever was asked for. Told that they are GPUs, it sets up the peer.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    config = trl.SFTConfig
    trl.SFTConfig = lambda *args, **kwargs: config(*args, **kwargs | arguments | {"use_cpu": False})
    plain = SimpleNamespace(sharded=lambda trainer_class, layout: trainer_class)
    sys.modules["fzero"] = SimpleNamespace(hf=plain, zero=lambda stage: None)


def report_to(file, library):
    """Has the script's trainer note the time around each step, and end the process once it has saved."""
    import torch.distributed as dist
    import trl
    from transformers import TrainerCallback

    marks = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            marks.append(time.time())

        on_step_end = on_train_begin

    class Timed(trl.SFTTrainer):
        def train(self):
            self.add_callback(Clock())
            return super().train()

        def save_model(self):
            super().save_model()
            dist.barrier()
            if not library.is_running(self):
                sys.exit("the trainer did not use the library")
            if dist.get_rank() == 0:
                losses = [line["loss"] for line in self.state.log_history if "loss" in line]
                Path(file).write_text(json.dumps({"marks": [*marks, time.time()], "losses": losses}))
            sys.exit()

    trl.SFTTrainer = Timed


if __name__ == "__main__":
    name, settings, report, *sys.argv[1:] = sys.argv[1:]
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed would pay for printing one a collective
    report_to(report, LIBRARIES[name])
    if LIBRARIES[name].arguments:
        use_peer(LIBRARIES[name].arguments(json.loads(settings)))
    runpy.run_path(str(SCRIPT), run_name="__main__")
