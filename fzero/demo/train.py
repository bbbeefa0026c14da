"""One rank of the demo."""

import time
from typing import Any, cast

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.panel import Panel
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text
from torch import Tensor

import fzero as fz
from fzero.demo.gpt import GPT
from fzero.demo.text import windows
from fzero.state.train_state import store_of

CONTEXT = 32
ROWS = 16  # a rank and step


def train(text: Tensor, steps: int, stage: int) -> None:
    tx = fz.chain(
        fz.mixed_precision(torch.bfloat16),
        fz.accumulate(2),
        fz.clip(1.0),
        fz.adamw(fz.schedules.cosine(1e-2, total_steps=steps, warmup_steps=steps // 20), betas=(0.9, 0.95)),
        fz.shard_optimizer(fz.zero(stage)),
    )
    torch.manual_seed(0)
    params, apply = fz.from_module(GPT(context=CONTEXT))

    def loss_fn(params: Any, rows: Tensor) -> Tensor:
        if rows.is_cpu:  # most CPUs multiply bf16 far faster by way of fp32; the layers' outputs stay bf16
            params = {path: weight.float() for path, weight in params.items()}
        return F.cross_entropy(apply(params, rows[:, :-1]).flatten(0, 1).float(), rows[:, 1:].flatten())

    state, step = fz.init(tx, params), fz.make_step(tx, loss_fn)
    console = Console(quiet=fz.rank() > 0, highlight=False)
    size = sum(weight.numel() for weight in params.values())
    console.print(
        f"Training a GPT of {size:,} parameters on {len(text):,} bytes of text: "
        f"{fz.world_size()} ranks on {state.device.type}, stage {stage}, bf16."
    )
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    started = time.perf_counter()
    with Progress(*columns, console=console) as progress:
        bar, losses = progress.add_task("loss", total=steps), []
        for index in range(steps):
            rows = windows(text, ROWS, CONTEXT + 1, seed=index * fz.world_size() + fz.rank())
            state, metrics = step(state, rows)
            losses.append(metrics.loss.item())
            progress.update(bar, advance=1, description=f"loss {losses[-1]:.3f}")
            if index == 0 or (index + 1) % max(1, steps // 8) == 0:
                recent = losses[-20:]
                console.print(f"step {index + 1:>5}   loss {sum(recent) / len(recent):.3f}")
    console.print(f"{steps} steps in {time.perf_counter() - started:.0f} s.")
    console.print(_memory(state, size))

    def continued(params: Any, prompt: Tensor) -> Tensor:
        return cast(GPT, apply.bind(params)).generate(prompt, 300)

    sample = fz.evaluate(continued, state, text[None, :8].long(), gather_once=True)
    decoded = bytes(sample[0].tolist()).decode(errors="replace")
    console.print(Panel(Text("".join(c if c.isprintable() else " " for c in decoded)), title="A sample"))


def _memory(state: fz.TrainState, size: int) -> Table:
    store = store_of(state)
    held = dict.fromkeys(("weights", "grad", "optimizer"), 0)
    for key, slab in store.plan.slabs.items():
        held[key.kind if key.kind in held else "optimizer"] += slab.nbytes
    table = Table(
        "rank", "weights", "gradients", "masters, moments", "bytes a parameter", title="Memory per rank"
    )
    for rank, parts in enumerate(store.topology.control.exchange(list(held.values()))):
        table.add_row(str(rank), *(f"{part / 1024:,.0f} KiB" for part in parts), f"{sum(parts) / size:.1f}")
    table.caption = "Unsharded, it would be 18 bytes a parameter."
    return table
