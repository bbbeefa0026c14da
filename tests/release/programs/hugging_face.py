"""A model of transformers: loaded, cut across the ranks, trained and saved, by a loop and by Trainer."""

import copy

import torch
import transformers
from torch.testing import assert_close

import fzero as fz
from fzero import hf

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=16, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
model, tokens = transformers.LlamaForCausalLM(config), torch.randint(16, (4, 6))
reference = copy.deepcopy(model)
reference(input_ids=tokens, labels=tokens).loss.backward()
torch.optim.SGD(reference.parameters(), 0.1).step()

params, apply = fz.from_module(model)
hf.save_pretrained("base", fz.init(fz.shard_optimizer(fz.zero(3)), params), apply)

params, apply = hf.from_pretrained("base")
apply, split = hf.parallelize(apply, tensor="tensor", tiled_loss=True)
mesh = {"data": 1, "tensor": fz.world_size()}
tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(3, split=split), mesh=mesh))
state, _ = fz.make_step(tx, lambda p, x: apply(p, input_ids=x, labels=x).loss)(fz.init(tx, params), tokens)
assert_close(dict(hf.whole_tensors(state, apply)), reference.state_dict())
hf.save_pretrained("tuned", state, apply)
assert_close(transformers.LlamaForCausalLM.from_pretrained("tuned").state_dict(), reference.state_dict())

args = transformers.TrainingArguments(
    "run",
    optim="sgd",
    learning_rate=0.1,
    max_grad_norm=0,
    max_steps=1,
    per_device_train_batch_size=4 // fz.world_size(),
    use_cpu=True,
    disable_tqdm=True,
)
data = [{"input_ids": row, "labels": row} for row in tokens]
trainer = hf.sharded(transformers.Trainer, fz.zero(3))(model, args, train_dataset=data)
trainer.train()
assert trainer.train_state.step == 1
assert_close(trainer.unshard_model().state_dict(), reference.state_dict())
