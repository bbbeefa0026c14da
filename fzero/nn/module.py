"""Turns an `nn.Module` into a dict of tensors and a pure function."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fzero import _torch
from fzero._torch import own_buffers, own_parameters
from fzero.errors import FzeroError
from fzero.layout.carried import Carried
from fzero.layout.overlaps import overlaps
from fzero.layout.tree import Buffer, Frozen, Origin, as_patterns, module_key, no_match
from fzero.nn.casts import LayerCasts, cast, is_mixed
from fzero.nn.changes import Watch
from fzero.nn.constructors import may_initialize
from fzero.nn.initializers import initialize
from fzero.nn.libraries import has_adapters, is_pretrained, kept_in_fp32
from fzero.nn.quantised import Packed, taken_apart
from fzero.nn.skeleton import Skeleton, is_compiled
from fzero.nn.unsupported import NewState, check_module
from fzero.nn.whole_weights import check_whole, needed_whole
from fzero.nn.wrappers import named_tensors, put
from fzero.params.context import current_context
from fzero.params.lazy import Lazy, materialized
from fzero.params.traits import copy_traits
from fzero.params.views import Bindings, Bound, BufferSlot, ParamView

Check = Callable[[dict[str, Tensor], Bindings | None], None]


def from_module(
    module: nn.Module,
    *,
    training: bool | None = None,
    materialize: str | Iterable[str] = (),
    cast_inputs: bool = True,
) -> tuple[dict[str, Any], "Apply"]:
    """Returns `(params, apply)`. The module is left untouched, and `apply` holds none of its weights.

    `params` has torch's dotted names, a tied weight once. Parameters that need no gradient are `Frozen`, and
    buffers are `Buffer`s. The module may be on the meta device: `init` then makes or loads the values.

    `apply` runs in training mode in a step, and in eval mode in `evaluate` and on read-only states, unless
    `training` fixes the mode. Submodules that match `materialize`, compiled ones and RNNs get weights with
    real memory while they run.

    In a 16-bit run, `apply` rounds its float inputs. With `cast_inputs=False` they stay exact, as a diffusion
    timestep must, until they reach one of torch's layers with 16-bit weights.

    Hooks and attributes of parameters are kept. Later changes to the module are not, and give a warning.

    >>> params, apply = fz.from_module(torch.nn.Linear(3, 2))
    >>> list(params), apply(params, torch.ones(5, 3)).shape
    (['weight', 'bias'], torch.Size([5, 2]))
    """
    if not isinstance(module, nn.Module):
        raise FzeroError(
            f"from_module takes an nn.Module, not a {type(module).__name__}; give a pytree to fz.init"
        )
    check_module(module)
    original, (module, packed) = module, taken_apart(module)
    exact = {name for weight in packed for name in weight.names}
    names: dict[Tensor, list[str]] = defaultdict(list)
    for prefix, layer in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (own_parameters(layer) | own_buffers(layer)).items():
            name = f"{prefix}.{attribute}".lstrip(".")
            if nn.parameter.is_lazy(tensor):
                raise FzeroError(f"{name!r} has no shape yet; run the module once before from_module")
            if tensor is not None:
                names[tensor].append(name)
    tensors = {first: tensor for tensor, (first, *_) in names.items()}
    apply = Apply(module, tensors, training, materialize, cast_inputs, original, packed)
    shared = overlaps(tensors)
    scratch = cache(lambda: apply._skeleton.copy(list(apply.metas.values()))[0])
    params: dict[str, Any] = {}
    of_libraries = has_adapters(module) or any(map(is_pretrained, module.modules()))
    for tensor, (name, *aliases) in names.items():
        *steps, attribute = name.split(".")
        path = list(accumulate(steps, nn.Module.get_submodule, initial=module))
        layer, writes = (
            path[-1],
            _torch.times_written(tensor) if tensor.is_meta and not tensor.is_inference() else 0,
        )
        prefixes = accumulate(steps, lambda head, tail: f"{head}.{tail}")
        origin = Origin(
            name,
            tuple(aliases),
            embedding=isinstance(layer, nn.Embedding | nn.EmbeddingBag),
            block=next((prefix for prefix in prefixes if prefix in apply.block_names), ""),
            fp32=is_mixed(layer),
            exact=name in exact,
            fp32_under=apply.kept_in_fp32.get(name, ()),
            apply=apply if of_libraries else None,
            initialize=partial(initialize, scratch, name),
            overlaps=tuple(shared.get(name, ())),
            meta_writes=writes,
            set_in_constructor=tensor.is_meta and may_initialize(path, attribute, writes > 0),
            carried=(Carried.of(tensor),),
        )
        if attribute in own_buffers(layer):
            params[module_key(tensor, origin)] = Buffer(
                tensor, attribute not in _torch.unsaved_buffers(layer)
            )
        else:
            params[module_key(tensor, origin)] = tensor if tensor.requires_grad else Frozen(tensor)
    return params, apply


class Apply:
    """`apply(params, *args, **kwargs)` is the module's forward. `apply.bind(params)` is a module."""

    def __init__(
        self,
        module: nn.Module,
        tensors: dict[str, Tensor],
        training: bool | None,
        materialize: str | Iterable[str],
        cast_inputs: bool,
        original: nn.Module,
        packed: list[Packed],
    ) -> None:
        """`module` is the caller's `original`, or a copy in which the `packed` weights are taken apart."""
        # On the meta device, a weight that binding has missed fails loudly.
        self.metas = {name: _meta(tensor) for name, tensor in tensors.items()}
        bare = Skeleton(module, list(tensors.values())).copy(list(self.metas.values()))[0]
        self._training, self._cast_inputs = training, cast_inputs
        self._materialize = as_patterns("from_module(materialize=...)", materialize)
        self._adopt(bare, packed)
        # Names that are tied in the module, but that `init` found apart in its files, with their leaves.
        self.untied: dict[str, str] = {}
        self._switches = None
        if has_adapters(module):
            from fzero.nn.switches import Switches

            self._switches = Switches(original, bare)
        self._watch = Watch(original, ignored=self._switches.names if self._switches else ())
        self.unchanged: Apply | None = None  # if `changed` made this, the apply of the module as it was
        self._check: Check | None = None
        self._needed_whole = needed_whole(bare)  # one dict for this and its `changed` copies

    def _adopt(self, bare: nn.Module, packed: list[Packed]) -> None:
        """Sets all that depends on the module, which holds `self.metas`."""
        metas, modules = list(self.metas.values()), dict(bare.named_modules())
        self._skeleton, self._modules = Skeleton(bare, metas), [*modules.values()]
        # A part in eval mode within a training model, such as a frozen norm, stays in it by default.
        self._follow_mode = [each for each in self._modules if each.training or not bare.training]
        # The submodules that need real memory behind their weights.
        self._blocks = [each for each in self._modules if is_compiled(each) or isinstance(each, nn.RNNBase)]
        for pattern in self._materialize:
            if not (matched := [each for name, each in modules.items() if fnmatchcase(name, pattern)]):
                raise no_match("from_module(materialize=...)", pattern, list(modules))
            self._blocks += [each for each in matched if each not in self._blocks]
        self.block_names = {name for name, each in modules.items() if each in self._blocks}
        self.kept_in_fp32 = kept_in_fp32(bare)
        kept = {
            id(self.metas[name]): dtypes for name, dtypes in self.kept_in_fp32.items() if name in self.metas
        }
        self._casts = LayerCasts(self._modules, self._cast_inputs, kept)
        self._packed = [(modules[weight.layer], weight) for weight in packed]
        self._with_buffers = [each for each in self._modules if own_buffers(each)]
        # A copy that outlives its last reference is a cycle, which only the garbage collector frees.
        trial = [weakref.ref(each) for each in self._skeleton.copy(metas)[0].modules()]
        self._cyclic = bool(self._blocks) or any(each() is not None for each in trial)

    def __call__(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        module, dtype = self._binding(params)
        if dtype is not None and self._cast_inputs:
            args, kwargs = cast((args, kwargs), dtype)
        return module(*args, **kwargs)

    def bind(self, params: Mapping[str, Any], *, training: bool | None = None) -> nn.Module:
        """A module that holds these tensors, for methods other than the forward, such as `.generate()`."""
        moved = self._check_changes()
        tensors = self._tensors(params)
        return self._bind(tensors, _bindings(tensors), training, moved)

    def is_outdated(self) -> bool:
        """Whether the caller's module has changed in a way that this does not follow."""
        return self._watch.has_changes()

    def meta_copy(self, at_least: torch.dtype | None = None) -> nn.Module:
        """The module as `from_module` took it, on the meta device, for the caller to change."""
        return self._skeleton.copy([_meta(each, at_least) for each in self.metas.values()])[0]

    def changed(self, module: nn.Module, check: Check | None) -> "Apply":
        """The same apply around a `meta_copy` with other hooks, forwards or settings, but the same tensors.

        `check` gets the tensors by name, and the bindings of their state, before they are bound. It
        stands for a module that expects blocks, so from then on this apply refuses any.
        """
        new, tensors = copy.copy(self), named_tensors(module)  # both have the one `untied` that `init` fills
        new.metas = {name: tensors[name] for name in self.metas}
        new.unchanged, new._check = self, check
        if check:
            self._needed_whole.update({name: tuple(x.shape) for name, x in tensors.items()})
        new._adopt(module, [weight for _, weight in self._packed])
        if self._switches:
            places = self._skeleton.module.named_modules()
            new._switches = self._switches.for_copy({old: module.get_submodule(at) for at, old in places})
        return new

    @_torch.untraced
    def _check_changes(self) -> tuple[Any, ...]:
        """Returns the switches of adapters that the caller has moved. Those also change other settings."""
        moved = self._switches.moved() if self._switches else ()
        if not moved:
            self._watch.check()
        return moved

    @_torch.untraced  # or a compiled loss would be compiled again for each step's new tensors
    def _binding(self, params: Mapping[str, Any]) -> tuple[nn.Module, torch.dtype | None]:
        """The bound module and the dtype of its inputs. A call binds once."""
        moved = self._check_changes()
        tensors = self._tensors(params)
        if (bindings := _bindings(tensors)) is None:
            return self._bind(tensors, None, None, moved), None
        key = (self, repr([(id(x.module), x.name, x.value) for x in moved])) if moved else self
        ids, bound = tuple(map(id, tensors)), bindings.modules.get(key)
        if bound is None or bound.tensor_ids != ids:
            bindings.modules[key] = bound = Bound(self._bind(tensors, bindings, None, moved), ids)
        return bound.module, bindings.input_dtype

    def _tensors(self, params: Mapping[str, Any]) -> list[Tensor]:
        if not isinstance(params, Mapping):
            raise FzeroError(
                f"apply takes the params first, not a {type(params).__name__}: apply(params, *inputs)"
            )
        try:
            values = [params[name] for name in self.metas]
        except KeyError as error:
            raise FzeroError(
                f"params lacks {error.args[0]!r}; pass the dict that belongs to this module"
            ) from None
        values += [params.get(leaf) for leaf in self.untied.values()]
        return [value.value if type(value) in (Frozen, Buffer) else value for value in values]

    def _bind(
        self, tensors: list[Tensor], bindings: Bindings | None, training: bool | None, moved: tuple[Any, ...]
    ) -> nn.Module:
        if self._check or self._needed_whole:
            check = self._check or partial(check_whole, self._needed_whole)
            named = zip((*self.metas, *self.untied), tensors, strict=True)
            check({name: tensor for name, tensor in named if tensor is not None}, bindings)
        bound, copies = self._skeleton.copy(tensors[: len(self.metas)])
        for name, tensor in zip(self.untied, tensors[len(self.metas) :], strict=True):
            if tensor is not None:  # the params may be those from before `init`, with the tie
                put(bound, name, tensor)
        for layer, weight in self._packed:
            weight.assemble(copies[id(layer)])
        for switch in moved:
            object.__setattr__(copies[id(switch.module)], switch.name, switch.value)
        if self._switches and bindings:
            self._switches.protect(copies, self._modules)
        forced = self._training if training is None else training
        mode = bindings.training if bindings and forced is None else forced
        if mode is not None:
            switched = self._follow_mode if mode and forced is None else self._modules
            for each in switched:
                if each.training != mode:
                    object.__setattr__(copies[id(each)], "training", mode)
        if bindings and bindings.input_dtype and bindings.input_dtype != torch.float32:
            self._casts.install(copies, bindings.input_dtype)
        for block in (copies[id(each)] for each in self._blocks):
            if isinstance(block, nn.RNNBase):  # on a GPU this method would move the weights out of the state
                vars(block)["flatten_parameters"] = _do_nothing
            if any(isinstance(weight, Lazy) for weight in block.parameters()):
                _torch.wrap_call(block, _with_memory)
        if bindings:
            if self._cyclic:
                bindings.in_cycles += tensors
            for table in (own_buffers(copies[id(each)]) for each in self._with_buffers):
                bindings.buffer_slots += [BufferSlot(table, n, x) for n, x in table.items() if x is not None]
            if bindings.training:
                bindings.checks.pop(self, _do_nothing)()
                modules = [copies[id(each)] for each in self._modules]
                bindings.checks[self] = NewState(bound, modules, tensors).check
        return bound


def _do_nothing() -> None:
    pass


def _meta(tensor: Tensor, at_least: torch.dtype | None = None) -> Tensor:
    widens = at_least is not None and tensor.is_floating_point() and tensor.itemsize < at_least.itemsize
    meta = torch.empty(tensor.shape, dtype=at_least if widens else tensor.dtype, device="meta")
    return nn.Parameter(meta, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else meta


def _bindings(tensors: list[Tensor]) -> Bindings | None:
    """Those of the state that lent the tensors. For tensors derived from them, those of the running call."""
    lent = next((x.bindings for x in tensors if isinstance(x, ParamView) and x.bindings), None)
    call = current_context()
    return lent or (call.views[0].bindings if call else None)


def _with_memory(block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a block with real tensors in the place of its lazy weights."""
    modules = list(block.modules())
    tables = map(own_parameters, modules)
    places = [(table, name, x) for table in tables for name, x in table.items() if isinstance(x, Lazy)]
    lazies = {id(lazy): lazy for _, _, lazy in places}
    with materialized(list(lazies.values())) as weights:
        real = dict(zip(lazies, weights, strict=True))
        try:
            for table, name, lazy in places:
                table[name] = real[id(lazy)]
                copy_traits(lazy.carried, table[name])
            return call(*args, **kwargs)
        finally:
            for table, name, lazy in places:
                table[name] = lazy
            for each in modules:
                if isinstance(each, nn.RNNBase):
                    _torch.refresh_rnn(each)
