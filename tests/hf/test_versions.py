"""Names the private API of transformers and peft that a new version has changed."""

import inspect
import pkgutil
import subprocess
import sys

import peft
import pytest
import transformers

from fzero import _peft, _transformers
from fzero.hf.loading import deferred_loading
from tests.hf.models import build

# Each name that fzero/_transformers.py uses, with the parameters that it counts on, in their order.
USED = {
    "PreTrainedModel._load_pretrained_model": ["model", "state_dict", "checkpoint_files", "load_config"],
    "PreTrainedModel._adjust_missing_and_unexpected_keys": ["self", "loading_info"],
    "PreTrainedModel._get_dtype_plan": ["self", "dtype"],
    "PreTrainedModel.get_expanded_tied_weights_keys": ["self", "all_submodels"],
    "PreTrainedModel.tie_weights": ["self", "missing_keys", "recompute_mapping"],
    "PreTrainedModel.initialize_weights": ["self"],
    "PreTrainedModel.is_custom_code": [],
    "PreTrainedModel.is_remote_code": [],
    "GenerationMixin._has_unfinished_sequences": ["self", "this_peer_finished", "synced_gpus"],
    "conversion_mapping.get_model_conversion_mapping": ["model"],
    "core_model_loading.build_glob_alternation": ["globs"],
    "core_model_loading.convert_and_load_state_dict_in_model": ["model", "state_dict", "load_config"],
    "core_model_loading.revert_weight_conversion": ["model", "state_dict"],
    "dynamic_module_utils.custom_object_save": ["obj", "folder", "config"],
    "integrations.bitsandbytes.Bnb4bitDeserialize": [],
    "integrations.bitsandbytes.Bnb8bitDeserialize": [],
    "modeling_utils.load_state_dict": ["checkpoint_file"],
    "modeling_utils.remove_tied_weights_from_state_dict": ["state_dict", "model"],
    "quantizers.base.HfQuantizer.get_quantize_ops": ["self"],
    "quantizers.base.HfQuantizer.get_state_dict_and_metadata": ["self", "model"],
    "utils.logging.set_tqdm_hook": ["hook"],
}


@pytest.mark.parametrize("name", USED)
def test_transformers_still_has(name):
    parameters = inspect.signature(pkgutil.resolve_name(f"transformers.{name}")).parameters
    assert list(parameters)[: len(USED[name])] == USED[name]


def test_a_configs_attention_can_be_set_without_its_sub_configs():
    config = build("gemma3").config
    _transformers.set_attention(config, "other")
    assert (_transformers.attention_of(config), _transformers.attention_of(config.text_config)) == (
        "other",
        "sdpa",
    )


def test_models_still_have_their_private_attributes():
    model = build("llama")
    assert hasattr(model, "_keys_to_ignore_on_save") and hasattr(model, "all_tied_weights_keys")
    fields = inspect.signature(transformers.modeling_utils.LoadStateDictConfig).parameters
    assert {"weight_mapping", "device_map", "hf_quantizer"} <= fields.keys()
    model.add_adapter(peft.LoraConfig())
    assert _transformers.has_own_adapters(model), "_hf_peft_config_loaded"


def test_peft_still_keeps_its_switches_in_these_attributes():
    def changed(before):
        now = [dict(vars(each)) for each in model.modules()]
        return {
            name for old, new in zip(before, now, strict=True) for name in new if new[name] != old.get(name)
        }

    model = peft.get_peft_model(build("llama"), peft.LoraConfig(modules_to_save=["lm_head"]))
    model.add_adapter("other", peft.LoraConfig(modules_to_save=["lm_head"]))
    first = [dict(vars(each)) for each in model.modules()]
    with model.disable_adapter():
        assert changed(first) == set(_peft.DISABLED)
    model.set_adapter("other")
    assert changed(first) == set(_peft.ACTIVE)


def test_peft_still_takes_the_update_of_a_stack_from_these_methods():
    source = inspect.getsource(_peft.ParamWrapper._activate_lora)
    assert "self.get_delta_factors(" in source and "self.get_delta_weight(" in source


def test_transformers_is_left_as_it_was():
    before = dict(vars(transformers.PreTrainedModel))
    with pytest.raises(ZeroDivisionError), deferred_loading():
        raise ZeroDivisionError
    assert dict(vars(transformers.PreTrainedModel)) == before


def test_the_core_imports_none_of_them_and_the_extra_is_named():
    program = """
import sys, torch, fzero as fz
fz.init(fz.sgd(0.1), fz.from_module(torch.nn.Linear(2, 2))[0])
assert not {"transformers", "peft", "fzero.hf"} & sys.modules.keys()
sys.modules["peft"] = None
from fzero import hf
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "fzero.hf needs peft; run pip install 'fzero[hf]'" in result.stderr


def test_loggers_still_keep_their_setting_in_this_attribute():
    for kind in (transformers.integrations.WandbCallback, transformers.integrations.DVCLiveCallback):
        assert "self._log_model" in inspect.getsource(kind.on_train_end)
