"""Keeps a model of transformers from running on blocks of its weights, unless something has prepared it."""

from torch import Tensor, nn

from fzero.errors import FzeroError
from fzero.nn.libraries import is_pretrained, outermost
from fzero.nn.wrappers import named_tensors
from fzero.params.context import current_context

_LIBRARIES = ("torch", "transformers", "peft")


def needed_whole(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes of the weights in stock base models. A caller's own loss may well expect a cut head."""
    models = [model for _, model in outermost(module, is_pretrained) if all(map(_is_stock, model.modules()))]
    inner = {x for model in models for x in model.get_submodule(_base_path(model)).parameters()}
    return {name: tuple(x.shape) for name, x in named_tensors(module).items() if x in inner}


def check_whole(shapes: dict[str, tuple[int, ...]], tensors: dict[str, Tensor], bindings: object) -> None:
    """Attention counts its heads by the shapes that it gets, so it would run, and give a wrong result."""
    context = current_context()
    if context is None or not any(view.store.plan.split_axes for view in context.views):
        return
    for name, tensor in tensors.items():
        if name in shapes and tensor.shape != shapes[name]:
            raise FzeroError(
                f"the layout splits {name!r} into blocks of shape {tuple(tensor.shape)}, but this apply "
                "needs it whole; use the apply that hf.parallelize returned. If the split is meant for "
                "another model in the same tree, put that model's key before each of its globs"
            )


def _base_path(model: nn.Module) -> str:
    return next((name for name, each in model.named_children() if each is model.base_model), "")


def _is_stock(module: nn.Module) -> bool:
    """Whether all its code, that of its hooks too, is the libraries' own."""
    tables = [x for name, x in vars(module).items() if name.endswith("_hooks") and isinstance(x, dict)]
    hooks = [hook for table in tables for hook in table.values()]
    code = [type(module), module.forward, *hooks]
    return all(str(getattr(each, "__module__", "")).partition(".")[0] in _LIBRARIES for each in code)
