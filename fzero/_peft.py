"""Every use of peft's private API. It is imported only once a model with adapters is at hand.

When a new version changes one, tests/hf/test_versions.py names it.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import peft
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn

# The attributes that `disable_adapter` and `set_adapter` set, on layers and on the models around them.
DISABLED = ("_disable_adapters", "_adapters_disabled")
ACTIVE = ("_active_adapter", "active_adapter")
LAYERS = (BaseTunerLayer, AuxiliaryTrainingWrapper)


def inner(module: Any) -> nn.Module | None:
    """What a wrapper of peft holds."""
    if isinstance(module, peft.PeftModel):
        return module.get_base_model()
    if isinstance(module, BaseTunerLayer):
        return module.get_base_layer()
    return module.original_module if isinstance(module, AuxiliaryTrainingWrapper) else None


def has_configs(module: nn.Module) -> bool:
    """Whether adapters were added to it, be it by `get_peft_model` or in place."""
    return isinstance(module, peft.PeftModel) or isinstance(vars(module).get("peft_config"), dict)


def switches_layers(module: Any) -> bool:
    """False for the methods that are disabled by swapping methods or submodules."""
    config = module.active_peft_config if isinstance(module, peft.PeftModel) else None
    return config is None or not (config.is_prompt_learning or config.is_adaption_prompt)


def active_adapter(model: Any) -> str:
    return model.active_adapter if isinstance(model, peft.PeftModel) else next(iter(model.peft_config))


def adapt_like(model: Any, configs: dict[str, Any], base: Any) -> nn.Module:
    """Gives `base` new adapters, in the way that `model` got them."""
    vars(base).pop("peft_config", None)
    wraps = isinstance(model, peft.PeftModel)
    for name, config in copy.deepcopy(configs).items():
        if not wraps:
            peft.inject_adapter_in_model(config, base, name)
        elif isinstance(base, peft.PeftModel):
            base.add_adapter(name, config)
        else:
            config.base_model_name_or_path = None  # or peft warns that the name has changed
            base = peft.get_peft_model(base, config, name)
    return base


def load_adapter(model: nn.Module, tensors: dict[str, Any], name: str) -> list[str]:
    """Writes a saved adapter into the model. Returns the names that it has no use for."""
    if not isinstance(model, peft.PeftModel):
        tensors = {key.removeprefix("base_model.model."): x for key, x in tensors.items()}
    result: Any = peft.set_peft_model_state_dict(model, tensors, name)
    return list(result.unexpected_keys)


def adapts_stack(module: nn.Module) -> bool:
    """Whether it is LoRA on a weight that holds a matrix for each expert."""
    return isinstance(module, ParamWrapper) and module.num_experts > 1


def select_experts(wrapper: Any, select: Callable[[Tensor], Tensor]) -> None:
    """Has such a wrapper adapt a weight that holds only the experts which `select` takes from a stack."""
    wrapper.get_delta_factors = partial(_selected_factors, wrapper.get_delta_factors, select)
    wrapper.get_delta_weight = partial(_product, wrapper.get_delta_factors)


def _selected_factors(
    factors: Callable[[str], Any], select: Callable[[Tensor], Tensor], adapter: str
) -> tuple[Tensor, Tensor, float]:
    left, right, scaling = factors(adapter)
    return select(left), select(right), scaling


def _product(factors: Callable[[str], Any], adapter: str) -> Tensor:
    left, right, scaling = factors(adapter)
    return left @ right * scaling


def copies(module: Any) -> dict[str, nn.Module]:
    """What a wrapper of `modules_to_save` runs in the place of a module, by the paths within it."""
    if not isinstance(module, ModulesToSaveWrapper):
        return {}
    saved = {f"modules_to_save.{name}": each for name, each in module.modules_to_save.items()}
    return {"original_module": module.original_module, **saved}
