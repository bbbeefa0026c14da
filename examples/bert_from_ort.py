"""Pre-trains a small BERT on masked bytes with LAMB, fp16 and stage 1, from ORTTrainer's options.

    torchrun --nproc-per-node 2 examples/bert_from_ort.py --text book.txt

Most CPUs multiply fp16 matrices slowly, so the default size is small.
"""

import argparse
import itertools

import torch
import torch.nn.functional as F
from byte_lm import rows_of

import fzero as fz

try:
    from transformers import BertConfig, BertForMaskedLM
except ModuleNotFoundError as error:
    raise SystemExit(f"{error}; run `pip install transformers`") from None

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--text", help="a text file; by default Python's help topics")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--micro-batch", type=int, default=4, help="rows in one forward pass on one rank")
parser.add_argument("--length", type=int, default=32)
parser.add_argument("--width", type=int, default=32)
args = parser.parse_args()

MASK = 256  # the token after the bytes
sizes = {"hidden_size": args.width, "intermediate_size": 4 * args.width, "num_attention_heads": 2}
model = BertForMaskedLM(
    BertConfig(vocab_size=MASK + 1, max_position_embeddings=args.length, num_hidden_layers=2, **sizes)
)
params, apply = fz.from_module(model)

options = {  # what ORTTrainerOptions took
    "batch": {"gradient_accumulation_steps": 2},
    "mixed_precision": {"enabled": True, "loss_scaler": {"loss_scale": 2**12, "up_scale_window": 2000}},
    "distributed": {
        "world_rank": fz.rank(),
        "world_size": fz.world_size(),
        "allreduce_post_accumulation": True,
        "deepspeed_zero_optimization": {"stage": 1},
    },
    "lr_scheduler": fz.schedules.linear(0.05, args.steps, warmup_steps=args.steps // 10),
}
no_decay = [name for name, weight in model.named_parameters() if weight.ndim == 1]
optimizer = {"name": "lamb", "lambda_coef": 0.01, "params": [{"params": no_decay, "lambda_coef": 0.0}]}
config = fz.from_ort(options, optimizer, micro_batch_size=args.micro_batch)


def loss_fn(params, rows):
    masked = torch.rand(rows.shape, device=rows.device) < 0.15  # seeded by the state, as dropout is
    logits = apply(params, input_ids=rows.masked_fill(masked, MASK)).logits.float()
    total = F.cross_entropy(logits.flatten(0, 1), rows.masked_fill(~masked, -100).flatten(), reduction="sum")
    return fz.Loss(total, masked.sum())


loader = config.loader(rows_of(args.text, args.length))
state, step = fz.init(config.tx, params, seed=0), fz.make_step(config.tx, loss_fn)
for batch in itertools.islice(loader.endless(), args.steps):
    state, metrics = step(state, batch)
    if fz.rank() == 0 and (state.calls % 10 == 0 or state.calls == args.steps):
        skipped = state.calls - int(state.step)
        print(f"step {state.calls}: loss {metrics.loss:.3f}, scale {metrics.loss_scale:g}, skipped {skipped}")
