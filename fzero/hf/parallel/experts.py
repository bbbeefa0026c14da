"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to them and back.

The model's `ep_plan` names the modules. Their own forward runs on what arrives, so the router, the balancing
loss, shared experts and the choice of `experts_implementation` stay as they are.
"""

from collections.abc import Callable, Iterator
from functools import partial
from glob import escape
from typing import Any

import torch
from torch import Tensor, nn

from fzero import _peft, _transformers
from fzero._torch import WRAPPED, own_modules, untraced
from fzero.collectives.functions import all_gather, all_to_all, axis_index, axis_size, psum
from fzero.errors import FzeroError
from fzero.hf.parallel.forwards import outermost_model, path_in
from fzero.hf.parallel.styles import STYLES
from fzero.layout.spec import Split
from fzero.nn.libraries import is_pretrained
from fzero.nn.wrappers import named_tensors

_DISPATCHED, _STACKED, _WHOLE = "ep_dispatch_experts", "grouped_gemm", "replicated_with_grad_allreduce"


def split_experts(model: nn.Module, axis: str, tensor: str | None) -> dict[str, Split]:
    """Changes `model` in place. Ranks along `tensor`, if there is such an axis, hold the same tokens."""
    layers = dict(_planned_layers(model))
    if not layers:
        raise FzeroError(
            f"parallelize: this {type(outermost_model(model)).__name__} has no experts that an ep_plan sends "
            "tokens to; leave experts= out"
        )
    stacks = set()
    for outer, styles in layers.items():
        *wrappers, experts = _opened(outer)
        stacks |= set(_stacks(model, experts, styles))
        for wrapper in wrappers:
            _adapt(model, wrapper, axis)
        experts.forward = partial(_forward, experts, experts.forward, experts.num_experts, axis, tensor)
    for each in model.modules():
        if is_pretrained(each) and hasattr(each, "generate"):
            _transformers.generate_in_step(each, partial(_any_rank, axis))
    globs = [escape(name) for name, x in named_tensors(model).items() if x in stacks]
    return dict.fromkeys(globs, Split(axis, 0, same_batch=False))


def _planned_layers(model: nn.Module) -> Iterator[tuple[nn.Module, dict[str, str]]]:
    """Each module of experts, within its wrappers, and the styles of its parts by their names in it."""
    for each in reversed([each for each in model.modules() if is_pretrained(each)]):  # the outermost wins
        plan: dict[str, str] = each.ep_plan or {}  # type: ignore[assignment]
        dispatched = [key for key, style in plan.items() if style == _DISPATCHED]
        for key, style in plan.items():
            inside = any(key.startswith(f"{layer}.") for layer in dispatched)
            # Gemma 4's plan also cuts dense layers. Ranks with different batches keep those whole.
            if style not in ((_STACKED, _WHOLE) if inside else (_DISPATCHED, *STYLES)):
                raise FzeroError(
                    f"parallelize cannot follow {key!r}: {style!r} in the ep_plan of {type(each).__name__}; "
                    f"it knows {_DISPATCHED!r} on a module, and {_STACKED!r} and {_WHOLE!r} within that"
                )
        for key in dispatched:
            parts = {part[len(key) + 1 :]: x for part, x in plan.items() if part.startswith(f"{key}.")}
            for layer in _modules_at(each, key.split(".")):
                yield layer, parts


def _modules_at(module: nn.Module, steps: list[str]) -> Iterator[nn.Module]:
    """Follows a key of a plan, which knows of no wrappers."""
    if not steps:
        yield module
        return
    for name, child in _opened(module)[-1].named_children():
        if steps[0] in (name, "*"):
            yield from _modules_at(child, steps[1:])


def _opened(module: nn.Module) -> list[Any]:
    """The wrappers of torch and peft around a module, from the outside in, and then the module."""
    children = own_modules(module)
    inner = next((children[name] for name in (*WRAPPED, "base_layer") if name in children), None)
    inner = _peft.inner(module) if inner is None else inner
    return [module] if inner is None else [module, *_opened(inner)]


def _stacks(model: nn.Module, experts: Any, styles: dict[str, str]) -> Iterator[Tensor]:
    """The weights that hold a slice for each expert. The forward would index any other by a wrong number."""
    for name, weight in named_tensors(experts).items():
        style = styles.get(name, styles.get(name.rpartition(".")[0]))
        if style == _STACKED and weight.shape[:1] == (experts.num_experts,):
            yield weight
        elif style != _WHOLE:
            raise FzeroError(
                f"parallelize cannot cut {name!r} of {path_in(model, experts)!r}, of shape "
                f"{tuple(weight.shape)}: the ep_plan does not have it as a stack of {experts.num_experts} "
                "experts; if it is quantised, load the model without that"
            )


def _adapt(model: nn.Module, wrapper: nn.Module, axis: str) -> None:
    """LoRA's matrices interleave the experts, so they stay whole, and a rank uses its part of them."""
    if _peft.adapts_stack(wrapper):
        _peft.select_experts(wrapper, partial(_own_experts, axis))
    elif _peft.inner(wrapper) is not None:
        raise FzeroError(
            f"parallelize cannot cut the experts {path_in(model, wrapper)!r} inside peft's "
            f"{type(wrapper).__name__}; adapt them with LoRA's target_parameters, or leave them frozen"
        )


def _own_experts(axis: str, stack: Tensor) -> Tensor:
    return stack.chunk(axis_size(axis))[axis_index(axis)]


def _any_rank(axis: str, flag: bool) -> bool:
    return bool(psum(int(flag), axis))


@untraced  # its shapes follow the data
def _forward(
    experts: Any,
    own_forward: Callable[..., Tensor],
    count: int,
    axis: str,
    tensor: str | None,
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
) -> Tensor:
    """`tokens` is [n, width]. `choices` and `weights` are [n, k], and choose among all `count` experts."""
    experts.num_experts = count // axis_size(axis)
    if axis_size(axis) == 1 and tensor is None:
        return own_forward(tokens, choices, weights)
    if tensor is not None:  # each of its ranks takes a part, so no token is sent or computed twice
        parts, own = axis_size(tensor), axis_index(tensor)
        tokens, choices, weights = (x.tensor_split(parts)[own] for x in (tokens, choices, weights))
    results = _round_trip(own_forward, count, axis, tokens, choices)
    mixed = (results * weights[..., None]).sum(1).to(tokens.dtype)
    return mixed if tensor is None else all_gather(mixed, tensor)


def _round_trip(
    own_forward: Callable[..., Tensor], count: int, axis: str, tokens: Tensor, choices: Tensor
) -> Tensor:
    """The result of each chosen expert for each token, as [n, k, width]."""
    ranks, chosen = axis_size(axis), choices.flatten()
    # A rank holds a range of the experts, so rows in the order of their experts are in that of their ranks.
    order = chosen.argsort(stable=True)
    sent = chosen.new_zeros(count).index_add_(0, chosen, torch.ones_like(chosen))
    received = all_to_all(sent, axis)  # for each rank, how many rows it has for each expert here
    if tokens.is_meta:  # the planner has no values, and takes the load to be even
        sent_sizes = received_sizes = [(len(chosen) + rank) // ranks for rank in range(ranks)]
    else:
        sent_sizes, received_sizes = torch.stack([sent, received]).view(2, ranks, -1).sum(2).tolist()
    rows = all_to_all(tokens.index_select(0, order // choices.shape[1]), axis, sizes=sent_sizes)
    if len(rows):  # without any, the empty rows go back as they are, which keeps this rank in the backward
        local = torch.arange(count, device=chosen.device) % (count // ranks)
        local = local.repeat_interleave(received, output_size=len(rows))[:, None]
        rows = own_forward(rows, local, torch.ones_like(local, dtype=rows.dtype)).to(rows.dtype)
    rows = all_to_all(rows, axis, sizes=received_sizes)
    return torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, choices.shape)
