"""Fine-tunes a chat model with TRL's SFTTrainer at stage 3. One line differs from a script without fzero.

    torchrun --nproc-per-node 2 examples/sft.py --data chats.jsonl

No rank ever holds the whole model: each reads its share of the files, and rank 0 saves a leaf at a time.
"""

import argparse

import torch

import fzero as fz

try:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from fzero import hf
except ImportError as error:
    raise SystemExit(f"{error}; run `pip install trl 'fzero[hf]'`") from None

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--data", help='JSON lines with "messages" or "text"; by default, a few made-up chats')
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=2, help="examples a step on each rank")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--out", default="runs/sft")
args = parser.parse_args()


def chat(a, b):
    question = {"role": "user", "content": f"What is {a} plus {b}?"}
    return {"messages": [question, {"role": "assistant", "content": f"Arr, that be {a + b}, matey!"}]}


chats = [chat(a, b) for a in range(12) for b in range(12)]
config = SFTConfig(
    args.out,
    model_init_kwargs={"dtype": torch.float32},
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    learning_rate=args.lr,
    bf16=args.bf16,
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
)
trainer = hf.sharded(SFTTrainer, fz.zero(3))(  # without fzero: SFTTrainer(
    args.model,
    config,
    train_dataset=Dataset.from_json(args.data) if args.data else Dataset.from_list(chats),
    peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM") if args.lora else None,
)
trainer.train()
trainer.save_model()

tokenizer, question = trainer.processing_class, chat(20, 3)["messages"][:1]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
answer = trainer.model.eval().generate(**prompt.to(config.device), max_new_tokens=12)  # on all ranks
if fz.rank() == 0:
    print(tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
