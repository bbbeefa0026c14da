"""A live state as a Hugging Face model of deferred weights, and its tensors one at a time."""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from torch import Tensor, nn
from transformers import PreTrainedModel

from fzero import _transformers
from fzero.comm.calls import collective, on_all_ranks
from fzero.errors import FzeroError
from fzero.layout.deferred import Deferred
from fzero.layout.formulas import Formula
from fzero.nn.module import Apply
from fzero.nn.wrappers import named_tensors, unwrapped
from fzero.state.found import note
from fzero.state.redistribute import SHARES, WHOLE, redistribute
from fzero.state.train_state import TrainState, store_of


def whole_tensors(state: TrainState, apply: Apply, *, merge: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yields the names and tensors that `save_pretrained` would write, one at a time, on `state.device`.

    All ranks must run it to its end, before the next step. Each gets every tensor.
    """
    model = model_of(state, apply, merge=merge)
    tensors = adapter_tensors(model) if has_adapters(model) else _transformers.hub_state_dict(model).tensors
    for name, values in zip(tensors, in_turn(tensors.values()), strict=True):
        yield name, values.clone(memory_format=torch.contiguous_format)


def model_of(
    state: TrainState,
    apply: Apply,
    *,
    merge: bool = False,
    source: Callable[[str, Tensor], Tensor] | None = None,
) -> Any:
    """The model around the state's leaves, in its own dtypes. Computing a weight is a collective.

    `source(path, deferred)` may give another tensor for a leaf.
    """
    if not isinstance(apply, Apply):
        raise FzeroError(f"expected the apply of hf.from_pretrained or fz.from_module, not {apply!r}")
    apply = apply.unchanged or apply  # the tensors are whole, even if the state holds blocks of them
    store, params = store_of(state), {}
    untied = {path: named_tensors(apply.meta_copy())[path] for path in apply.untied.values()}
    for name, meta in (apply.metas | untied).items():
        held = store.tensors.get((name, "param"))
        if held is None and name in untied:
            continue
        if held is None or held.shape != meta.shape:
            raise FzeroError(
                f"the state has no leaf {name!r} of shape {tuple(meta.shape)}; pass the apply that came with "
                "its params, and give those to fz.init as they are"
            )
        layout = torch.empty(held.shape, dtype=held.dtype, device="meta")
        tensor: Tensor = Deferred.of(Formula(layout, partial(_whole, state, name)), store.device)
        if meta.dtype not in apply.kept_in_fp32.get(name, ()):
            tensor = tensor.to(meta.dtype)
        tensor = source(name, tensor) if source else tensor
        params[name] = nn.Parameter(tensor, meta.requires_grad) if isinstance(meta, nn.Parameter) else tensor
    model: Any = unwrapped(apply.bind(params))
    if not isinstance(model, PreTrainedModel | PeftModel):
        raise FzeroError(f"{type(model).__name__} is no model of transformers or peft; use fz.export for it")
    return _merged(model) if merge else model


def has_adapters(model: nn.Module) -> bool:
    return isinstance(model, PeftModel) or _transformers.has_own_adapters(model)


def adapter_tensors(model: Any, adapter: str | None = None) -> dict[str, Tensor]:
    """One adapter as peft saves it; by default the active one."""
    if isinstance(model, PeftModel):
        tensors = get_peft_model_state_dict(model, adapter_name=adapter or model.active_adapter)
    else:
        tensors = {f"base_model.model.{name}": x for name, x in model.get_adapter_state_dict(adapter).items()}
    return dict(sorted(tensors.items()))


def in_turn(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Computes each. Neighbours that are parts of one leaf, such as experts, gather it once."""
    known: Mapping[Formula, Tensor] = {}
    for tensor in tensors:
        if isinstance(tensor, Deferred):
            known = {each: known[each] for each in tensor.term.formulas() if each in known}
            yield tensor.term.evaluate(known)
        else:
            yield tensor.detach()


def _merged(model: Any) -> Any:
    if not isinstance(model, PeftModel) or model.active_peft_config.is_prompt_learning:
        raise FzeroError(
            f"merge=True needs a PeftModel whose adapter changes weights, and this {type(model).__name__} "
            "is none; leave it out, or pass the adapter to hf.from_pretrained as peft="
        )
    if getattr(model, "is_quantized", False):
        raise FzeroError(
            "merge=True would quantise the adapter's changes away; save the adapter, load it over the base "
            "with hf.from_pretrained(base, peft=adapter) and no quantization_config, and merge that"
        )
    # peft would compare the addresses of tied embeddings, and these have none.
    base: Any = model.get_base_model()
    base.config = config = copy.deepcopy(base.config)  # the caller's model has the same object
    if was_tied := getattr(config, "tie_word_embeddings", False):
        config.tie_word_embeddings = False
    with torch.no_grad():
        merged = model.merge_and_unload()
    if was_tied:
        config.tie_word_embeddings = not _has_separate_head(merged)
    return merged


def _has_separate_head(model: Any) -> bool:
    try:
        return model.get_output_embeddings().weight is not model.get_input_embeddings().weight
    except (NotImplementedError, AttributeError):
        return False


def note_rounding(state: TrainState, apply: Apply) -> None:
    """A frozen weight has no master, so mixed precision has rounded it for good."""
    held = {path: store_of(state).tensors.get((path, "param")) for path in apply.metas}
    rounded = [path for path, x in held.items() if x and x.dtype.itemsize < apply.metas[path].itemsize]
    if rounded:
        note(
            f"{len(rounded)} weights, such as {rounded[0]!r}, were held in 16 bits alone, and come back so "
            "rounded; if their files had more, use mixed_precision with autocast=True or keep_fp32="
        )


@collective("unshard")
def _whole(state: TrainState, path: str) -> Tensor:
    store = store_of(state)
    held = store.tensors[path, "param"]
    if not store.topology.control.vote(leaf=zlib.crc32(path.encode()))["leaf"].agreed:
        problem = f"the ranks asked for different whole tensors, this one for {path!r}"
        raise on_all_ranks(FzeroError(f"{problem}; all must pass the same arguments, and take every tensor"))
    with store.disk_errors():
        share = held.share()
    return redistribute(store.topology, {held: share}, SHARES, WHOLE)[held]
