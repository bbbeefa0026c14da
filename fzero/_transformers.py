"""Every use of the private API of transformers and peft. It is imported only once their models are at hand.

When a new version changes one, tests/hf/test_versions.py names it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, core_model_loading, modeling_utils
from transformers.dynamic_module_utils import custom_object_save

StateDict = dict[str, Tensor]
_open_files: ContextVar[Callable[[Sequence[str]], StateDict] | None] = ContextVar("open_files", default=None)
_patching = threading.RLock()


@contextmanager
def opening_files(open_files: Callable[[Sequence[str]], StateDict]) -> Iterator[None]:
    """Has this thread's `from_pretrained` get the tensors of a model's files from `open_files`.

    Its `state_dict=` would need no patch, but then it resolves neither names nor configs nor remote code.
    """

    def load(model: Any, state_dict: Any, files: Any, *args: Any, **kwargs: Any) -> Any:
        if state_dict is None and files and (opener := _open_files.get()):
            state_dict = opener(files)
        return original(model, state_dict, files, *args, **kwargs)

    with _patching:
        original, token = vars(PreTrainedModel)["_load_pretrained_model"], _open_files.set(open_files)
        try:
            PreTrainedModel._load_pretrained_model = staticmethod(load)  # type: ignore[assignment]
            yield
        finally:
            PreTrainedModel._load_pretrained_model = original  # type: ignore[method-assign]
            _open_files.reset(token)


def map_pickled(file: str) -> StateDict:
    """The tensors of a .bin file, which stay on the disk until they are read."""
    return modeling_utils.load_state_dict(file)


def hub_state_dict(model: Any) -> StateDict:
    """What `save_pretrained` would write: a tie once, and under the names and in the shapes of the hub."""
    ignored = model._keys_to_ignore_on_save or ()
    tensors = {name: x for name, x in model.state_dict().items() if name not in ignored}
    metas = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in tensors.items()}
    kept = modeling_utils.remove_tied_weights_from_state_dict(metas, model)
    return core_model_loading.revert_weight_conversion(model, {name: tensors[name] for name in kept})


def save_code(model: Any, folder: str) -> None:
    if model.is_remote_code():
        custom_object_save(model, folder, config=model.config)


def has_own_adapters(model: Any) -> bool:
    """Whether transformers itself holds peft's adapters, as after `add_adapter`."""
    return isinstance(model, PreTrainedModel) and getattr(model, "_hf_peft_config_loaded", False)
