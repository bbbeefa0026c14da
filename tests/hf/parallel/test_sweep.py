"""With each keyword of `parallelize`, each architecture with a plan matches one process or is refused."""

import collections
import contextlib
import copy
import functools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

import fzero as fz
from fzero import hf
from fzero.extras import tiled_cross_entropy
from fzero.hf.parallel import tiled
from fzero.hf.parallel.forwards import decoder_layers
from fzero.hf.parallel.locality import tensors_in
from tests.hf.architectures import architectures, loss_of, tiny, working_batches
from tests.hf.parallel.support import KINDS, TEXT, assert_close, chain, norm_of_gradients

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
ALL = architectures()


def sectioned_rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
LINEAR = {"linear_head_dim": 8, "linear_num_heads": 2}
# What these need, beyond smaller sizes, to run in transformers at all.
SETTINGS = {
    "deepseek_v2": ROUTED,
    "dots1": ROUTED,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"head_dim": 24, "num_attention_heads": 4},
    "gemma3n_text": {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.5, 0.0]},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "paligemma": {"text_config": TEXT | {"model_type": "gemma", "vocab_size": 128, "head_dim": 4}},
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "flint": {"mlp_only_layers": [0]},
    "deepseek_ocr2_text": ROUTED | {"mlp_layer_types": ["dense", "sparse"]},
    **{name: sectioned_rope(2, 3, 3) for name in ("cosmos3_edge_text", "glm_image_text", "glm_ocr_text")},
    "ernie4_5_vl_moe_text": sectioned_rope(3, 3, 2),
    "hy_v4_vl_text": sectioned_rope(2, 1, 1),
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [0]},
    "kimi_linear": LINEAR | {"num_experts_per_tok": 2},
    "glm5_next_text": LINEAR,
    "glm5_next": {"most": 0},  # its linear attention would take minutes, and glm5_next_text stands for it
    "hunyuan_v1_moe": {"num_experts": 4},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
    "step3p5": {"sliding_window": 4},
    "paddleocr_vl_text": sectioned_rope(2, 3, 3),
    "hunyuan_vl_text": sectioned_rope(2, 2, 2, 2),
}


@functools.cache
def with_plans():
    """The modality and the class of each, by model type.

    They are the architectures whose folder states a plan, the multimodal ones that may wrap such a model, and
    the text models of multimodal ones by themselves, as many of those do not run at a tiny size.
    """
    found, folders = {}, Path(transformers.__file__).parent / "models"
    for name, config_name in CONFIG_MAPPING_NAMES.items():
        files = (folders / model_type_to_module_name(name)).glob("configuration_*.py")
        text = "".join(file.read_text() for file in files)
        has_plan = re.search(r"base_model_[te]p_plan = \{", text)
        modality, class_name = ALL.get(name, (None, config_name.removesuffix("Config") + "Model"))
        if (modality and has_plan) or (modality == "multimodal" and "AutoConfig" in text):
            found[name] = modality, class_name
        elif has_plan and config_name.endswith("TextConfig") and class_name in dir(transformers):
            found[name] = "text", class_name
    return found


def own_loss(model, batch):
    return model(**batch, labels=batch["input_ids"]).loss


def step_alone(model, batches, loss_of=loss_of):
    """The step has a length of 1, so that the weights show any error of the gradient."""
    model = copy.deepcopy(model)
    loss = sum(loss_of(model, batch) for batch in batches) / len(batches)
    loss.backward()
    norm = norm_of_gradients(model.parameters())
    weights = {
        name: (x if x.grad is None else x - x.grad / norm).detach() for name, x in model.named_parameters()
    }
    return loss.detach(), norm, weights


def try_sequence(model, batches, expected):
    """It would also match if each rank ran all tokens, as it does where a model makes a cache by default."""
    model, sizes = copy.deepcopy(model), []
    with contextlib.suppress(fz.FzeroError):  # `parallelize` says so too
        first = decoder_layers(model)[0]
        first.register_forward_hook(lambda _, __, output: sizes.append(tensors_in(output)[0].numel()))
    with torch.no_grad():
        loss_of(model, batches[0])
    for each in model.modules():
        if isinstance(each, transformers.PreTrainedModel) and hasattr(each.config, "use_cache"):
            each.config.use_cache = True
    outcome = try_kind(model, "sequence", batches, expected)
    return "idle: its layers got all tokens" if outcome == "matches" and sizes[-1] >= sizes[0] else outcome


def try_tiled_loss(model, batches):
    try:
        expected = step_alone(model, batches, own_loss)
    except Exception as error:
        return f"no loss: {error!r:.200}"
    with mock.patch.object(tiled, "tiled_cross_entropy") as spy:
        spy.side_effect = functools.partial(tiled_cross_entropy, tile=5)
        outcome = try_kind(model, "tiled_loss", batches, expected, own_loss)
    return "idle: its loss was not tiled" if outcome == "matches" and not spy.called else outcome


def try_kind(model, kind, batches, expected, loss_of=loss_of):
    (params, apply), (loss, norm, weights) = fz.from_module(model, training=False), expected
    try:
        apply, split = hf.parallelize(apply, **{kind: kind if kind in KINDS else True})
        tx = chain({kind: 2}, split, 1, fz.sgd(1 / norm))
        state = fz.init(tx, params, device="cpu")
    except fz.FzeroError as error:
        return f"refused: {error}"
    try:
        step = fz.make_step(tx, lambda p, batch: loss_of(apply.bind(p), batch))
        state, metrics = step(state, batches[fz.data_shard(tx)[0]])
    except Exception as error:
        return f"fails: {error!r:.300}"
    whole = fz.full_params(state)
    try:
        assert_close([metrics.loss.float(), metrics.grad_norm.float() / norm], [loss, torch.tensor(1.0)])
        assert_close({name: whole[name] for name in weights}, weights)
    except AssertionError as error:
        return f"wrong: {error}"
    return "matches"


def try_architecture(name):
    """The outcome of each kind, or why transformers itself does not run it at this size."""
    transformers.logging.set_verbosity_error()
    modality, class_name = with_plans()[name]
    try:
        model = tiny(getattr(transformers, class_name), **{"most": 10_000_000} | SETTINGS.get(name, {}))
        if not (model.tp_plan or model.ep_plan):
            return "it has no plan"
        batches = working_batches(model, modality)
        shared, own = step_alone(model, batches[:1]), step_alone(model, batches)
    except Exception as error:
        return f"{error!r:.200}"
    outcomes = {
        "sequence": try_sequence(model, batches, shared),
        "tiled_loss": try_tiled_loss(model, batches),
    }
    if model.tp_plan:
        outcomes["tensor"] = try_kind(model, "tensor", batches, shared)
    if model.ep_plan:
        outcomes["experts"] = try_kind(model, "experts", batches, own)
    return outcomes


@pytest.fixture(scope="module")
def counts():
    return collections.Counter()


@pytest.mark.parametrize("name", sorted(with_plans()))
def test_an_architecture_matches_one_process_or_is_refused(ranks, name, counts, record_property):
    counts["tried"] += 1
    outcomes = ranks(2, try_architecture, name)[0]
    if isinstance(outcomes, str):
        pytest.skip(outcomes)
    for kind, outcome in outcomes.items():
        record_property(kind, outcome)
        counts[kind, outcome.partition(":")[0]] += 1
    assert all(outcome.startswith(("matches", "refused", "no loss")) for outcome in outcomes.values()), (
        outcomes
    )


def test_the_manual_claims_no_more_than_the_sweep_finds(counts):
    if counts["tried"] < len(with_plans()):
        pytest.skip("only a part of the sweep has run")
    page = (ROOT / "docs" / "parallel-models.md").read_text()
    for kind in KINDS:
        claimed = re.search(rf"^\| `{kind}=` \| (\d+) \|", page, re.MULTILINE)
        assert counts[kind, "matches"] >= int(claimed[1]), counts
