"""Each architecture of the installed transformers at a tiny size, with an input that it accepts."""

import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

# An architecture is tried under the first of these that has it.
TASKS = {
    "multimodal": ["IMAGE_TEXT_TO_TEXT", "ZERO_SHOT_IMAGE_CLASSIFICATION"],
    "speech": ["SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION"],
    "vision": ["IMAGE_CLASSIFICATION"],
    "text": ["SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"],
}
VOCABULARY, IMAGE = 128, 32
SIZES = {
    32: """
        hidden_size d_model n_embd embed_dim emb_dim embedding_size dim hidden_dim projection_dim
        output_hidden_size out_hidden_size word_embed_proj_dim pooler_hidden_size lru_width
        attention_hidden_size image_size intermediate_size ffn_dim d_ff n_inner d_inner encoder_ffn_dim
        decoder_ffn_dim ffn_hidden_size mlp_dim intermediate_size_mlp dense_intermediate_size
        classifier_proj_size
    """,
    16: """
        head_dim d_kv d_head v_head_dim kv_channels q_lora_rank kv_lora_rank moe_intermediate_size
        patch_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        num_conv_pos_embeddings linear_key_head_dim linear_value_head_dim mamba_d_state state_size
        mamba_chunk_size chunk_size
    """,
    8: """
        qk_rope_head_dim qk_nope_head_dim rotary_dim
    """,
    4: """
        num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mm_tokens_per_image
    """,
    2: """
        num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth
        num_encoder_layers num_attention_heads num_heads n_head n_heads encoder_attention_heads
        num_key_value_heads decoder_attention_heads num_experts_per_tok moe_topk moe_k
        num_conv_pos_embedding_groups linear_num_key_heads linear_num_value_heads
    """,
    1: """
        n_group topk_group first_k_dense_replace
    """,
    VOCABULARY: """
        vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input
    """,
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
MOST_ELEMENTS = 3_000_000


def architectures():
    """The kind and the class of each, by its model type."""
    found = {}
    for kind, tasks in TASKS.items():
        for task in tasks:
            for name, classes in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
                found.setdefault(name, (kind, classes if isinstance(classes, str) else classes[0]))
    return found


def shrunk(config, **given):
    changes, ids = {}, itertools.count(VOCABULARY - 1, -1)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = shrunk(value)
        elif type(value) is int and name in SMALL:
            changes[name] = min(value, SMALL[name])
        elif value is None and name in ("num_key_value_heads", "head_dim"):
            changes[name] = SMALL[name]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")) and value >= VOCABULARY:
            changes[name] = next(ids)
        elif name in ("hidden_sizes", "conv_dim", "depths") and isinstance(value, list | tuple):
            changes[name] = [1 if name == "depths" else 32] * len(value)
        elif name == "use_cache":  # two layers of a hybrid model may have no attention to hold one
            changes[name] = False
        elif name == "num_heads" and isinstance(value, list | tuple):
            changes[name] = [2] * len(value)
    if re.search(r"(qwen2.*(vl|omni)|glm4.?v.*)_text", config.model_type):
        halves = [1, 1, 2] if "moe" in config.model_type else [2, 3, 3]
        changes["rope_parameters"] = config.rope_parameters | {"mrope_section": halves}
    if "qk_rope_head_dim" in changes:
        changes.pop("head_dim", None)
    return type(config)(**changes | given)


def tiny(model_class, most=MOST_ELEMENTS, **given):
    config = shrunk(model_class.config_class(), **given)
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > most:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        for weight in model.parameters():  # or one that was not loaded could still be right
            weight.add_(torch.randn_like(weight), alpha=0.02)
    return model


def candidate_inputs(model, kind, seed):
    """Batches to try in turn, those that use the most of the model first."""
    generator, config = torch.Generator().manual_seed(seed), model.config
    tokens = torch.randint(3, 60, (2, 8), generator=generator)
    shared = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    images = {"pixel_values": torch.randn(2, 3, IMAGE, IMAGE, generator=generator)}
    if kind == "vision":
        yield images
    if kind == "speech":
        bins = getattr(config, "num_mel_bins", 80)
        yield shared | {"input_values": torch.randn(2, 2000, generator=generator)}
        for shape in [(bins, 3000), (64, bins), (64, 160), (1024, bins)]:
            yield shared | {model.main_input_name: torch.randn(2, *shape, generator=generator)}
    if kind == "multimodal":
        if (mark := getattr(config, "image_token_id", None)) is not None:
            for count in (4, 1, 5):
                yield shared | images | {"input_ids": torch.cat([tokens, torch.full((2, count), mark)], 1)}
        yield shared | images | {"input_ids": tokens}
    yield shared | {"input_ids": tokens}


def loss_of(model, inputs):
    output = model(**inputs)
    logits = next(
        output[name] for name in ("logits", "logits_per_image", "last_hidden_state") if name in output
    )
    return (logits * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))).mean()


def working_batches(model, kind):
    """One for each of two ranks."""
    error = None
    for batches in zip(*(candidate_inputs(model, kind, seed) for seed in range(2)), strict=True):
        try:
            with torch.no_grad():
                losses = [loss_of(model, batches[0]) for _ in range(2)]
        except Exception as raised:
            error = error or raised
            continue
        if losses[0] != losses[1]:
            raise ValueError("its loss is random or not finite")
        return batches
    raise error
