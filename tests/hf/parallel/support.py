"""Tiny models, and training on a mesh compared with plain PyTorch in one process on the same microbatches."""

import copy

import torch
import transformers

import fzero as fz
from fzero import hf

KINDS = ("tensor", "experts", "sequence")  # a mesh names its axes after them; any other axis is for data
TOLERANCE = 1e-5
TEXT = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "use_cache": False,
}
TOP_2 = {"num_experts_per_tok": 2}
BALANCED = TOP_2 | {"output_router_logits": True, "router_aux_loss_coef": 0.1}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
ROUTED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
MODELS = {
    "llama": ("LlamaForCausalLM", TEXT),
    "qwen3": ("Qwen3ForCausalLM", TEXT | {"head_dim": 8, "tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", TEXT | BALANCED | {"num_experts": 8, "moe_intermediate_size": 16}),
    "mixtral": ("MixtralForCausalLM", TEXT | BALANCED | {"num_local_experts": 4}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        TEXT | TOP_2 | LATENT | ROUTED | {"num_key_value_heads": 8, "moe_intermediate_size": 16},
    ),
}
DENSE, MIXTURES = ("llama", "qwen3"), ("qwen3_moe", "mixtral", "deepseek_v3")


def build(name, class_name=None, **changes):
    """The same model on every rank."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name or MODELS[name][0])
    return with_noise(model_class(model_class.config_class(**MODELS[name][1] | changes)))


def with_noise(model):
    """It makes biases and norms count, and the gradients large enough."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def microbatches(step, shard):
    """Two, for one place on the data axes. Lengths, padding and the numbers of labels all differ."""
    generator, batches = torch.Generator().manual_seed(100 * step + shard), []
    for length in (12, 9 + shard % 3):
        tokens = torch.randint(2, 47, (2, length), generator=generator)
        mask = torch.ones_like(tokens)
        mask[1, length - 2 - shard % 4 :] = 0
        labels = tokens.masked_fill(mask == 0, -100)
        labels[0, : 2 + step] = -100
        batches.append({"input_ids": tokens, "attention_mask": mask, "labels": labels})
    return batches


def token_loss(model, batch):
    count = (batch["labels"][:, 1:] != -100).sum()
    return fz.Loss(model(**batch).loss * count, count)


def axes_of(mesh):
    return {kind: kind for kind in KINDS if kind in mesh}


def chain(mesh, split, stage=3, *rules, **sharding):
    layout = fz.shard_optimizer(fz.zero(stage, split=split), mesh=mesh, **{"replicate_below": 0} | sharding)
    return fz.chain(*(rules or [fz.sgd(0.1, momentum=0.9)]), layout)


def norm_of_gradients(weights):
    """In fp32, torch's norm of a million elements is itself off by more than the tolerance."""
    return torch.nn.utils.get_total_norm([x.grad.double() for x in weights if x.grad is not None]).item()


def train_alone(model, shards, steps, batches=microbatches, loss_of=token_loss):
    """Trains `model` in place. Returns the loss and the gradient's norm for each step."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, history = torch.optim.SGD(weights, 0.1, momentum=0.9), []
    for step in range(steps):
        for weight in weights:  # an expert that gets no token has a gradient of zero, and keeps its momentum
            weight.grad = torch.zeros_like(weight)
        losses = [loss_of(model, batch) for shard in range(shards) for batch in batches(step, shard)]
        loss = sum(each.total for each in losses) / sum(each.count for each in losses)
        loss.backward()
        history.append((loss.item(), norm_of_gradients(weights)))
        optimizer.step()
    return history


def check(model, mesh, *, stage=3, steps=2, checkpointing=True, batches=microbatches, loss_of=token_loss):
    """For all ranks. `model` is a name in MODELS or a module, and `mesh` is like {"data": 2, "tensor": 2}.

    `batches(step, shard)` lists the microbatches of one place on the data axes, and `loss_of(model, batch)`
    returns an `fz.Loss`. Returns the state, the parallel apply, and the model that was trained alone.
    """
    model = (build(model) if isinstance(model, str) else model).train()
    alone = copy.deepcopy(model)
    if checkpointing:
        model.gradient_checkpointing_enable()
    params, apply = fz.from_module(model)
    apply, split = hf.parallelize(apply, **axes_of(mesh))
    tx = fz.chain(fz.accumulate(8), chain(mesh, split, stage))  # the most microbatches that a step may have
    shard, shards = fz.data_shard(tx)
    state, history = fz.init(tx, params, device="cpu"), []
    step = fz.make_step(tx, lambda p, batch: loss_of(apply.bind(p), batch))
    for number in range(steps):
        state, metrics = step(state, fz.Microbatches(batches(number, shard)))
        history.append((metrics.loss.item(), metrics.grad_norm.item()))
    whole = fz.full_params(state)
    assert_close(history, train_alone(alone, shards, steps, batches, loss_of))
    weights = {name: weight.detach() for name, weight in alone.named_parameters()}
    assert_close({name: whole[name] for name in weights}, weights)
    return state, apply, alone


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=TOLERANCE, atol=TOLERANCE)
