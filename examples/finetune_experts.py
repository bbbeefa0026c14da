"""Fine-tunes a mixture of experts on the lines of a text file, with each expert on its own ranks.

    torchrun --nproc-per-node 2 examples/finetune_experts.py poems.txt

A rank reads only its own experts from the files, and never gathers the others: the tokens travel to them.
"""

import argparse
from pathlib import Path

import torch

import fzero as fz

try:
    from transformers import AutoTokenizer
except ModuleNotFoundError as error:
    raise SystemExit(f"{error}; run `pip install transformers peft accelerate`") from None

from peft import LoraConfig

from fzero import hf

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a text file with one example a line")
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="or a directory")
parser.add_argument("--experts", type=int, help="ranks among which the experts are divided; by default all")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch", type=int, default=8, help="lines a step, over all ranks")
parser.add_argument("--length", type=int, default=128, help="longer lines are cut to this many tokens")
parser.add_argument("--lr", type=float, default=2e-5)
parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters on attention and the experts")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--out", type=Path, default=Path("runs/finetune_experts"))
args = parser.parse_args()
if not args.text.is_file() or not (text := args.text.read_text(encoding="utf-8").strip()):
    parser.error(f"{args.text} is missing or empty")
degree = fz.world_size() if args.experts is None else args.experts
if degree < 1 or fz.world_size() % degree:
    parser.error(f"--experts must divide the number of ranks, {fz.world_size()}")
lines = [line for line in text.splitlines() if line.strip()]

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
adapter = None
if args.lora:
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapter = LoraConfig(r=args.lora, target_modules=["q_proj", "v_proj"], target_parameters=stacks)
params, apply = hf.from_pretrained(args.model, dtype=torch.float32, peft=adapter)
apply, split = hf.parallelize(apply, experts="experts")


def collate(lines):
    ended = [line + tokenizer.eos_token for line in lines]
    return dict(tokenizer(ended, padding=True, truncation=True, max_length=args.length, return_tensors="pt"))


def loss_fn(params, batch):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    # With the router's logits, the model adds its balancing loss.
    loss = apply(params, **batch, labels=labels, output_router_logits=True, use_cache=False).loss
    count = batch["attention_mask"][:, 1:].sum()
    return fz.Loss(loss * count, count)


def sample(params, prompt):
    tokens = apply.bind(params).generate(prompt, max_new_tokens=20, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


mesh = {"data": fz.world_size() // degree, "experts": degree}
tx = fz.chain(
    fz.mixed_precision(torch.bfloat16 if args.bf16 else torch.float32),
    fz.clip(1.0),
    fz.adamw(args.lr),
    fz.shard_optimizer(fz.zero(3, split=split), mesh=mesh),
)
state, step = fz.init(tx, params), fz.make_step(tx, loss_fn)
loader = fz.extras.Loader(lines, args.batch, layout=tx, collate_fn=collate)
for _ in range(args.epochs):
    for batch in loader:  # a rank that gets none of the last lines still serves its experts
        state, metrics = step(state, batch)
        if fz.rank() == 0:
            print(f"step {state.calls}: loss {metrics.loss:.3f}", flush=True)
hf.save_pretrained(args.out, state, apply, tokenizer=tokenizer)
continued = fz.evaluate(sample, state, collate(lines[:1])["input_ids"][:, :3])
if fz.rank() == 0:
    print(continued)
