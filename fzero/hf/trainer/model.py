"""Keeps the caller's own module usable while its weights live in a state.

Scripts, callbacks and TRL all hold on to that object, so a copy would leave them with the first weights.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import convert_to_fp32
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from fzero._torch import unsaved_buffers
from fzero.api.evaluate import evaluate_anywhere
from fzero.api.init import init
from fzero.api.rechain import rechain
from fzero.api.unshard import whole_leaf
from fzero.errors import FzeroError
from fzero.hf.parallel.tiled import keeping_logits
from fzero.hf.saving import save_pretrained
from fzero.hf.tensors import note_rounding
from fzero.hf.trainer.moved import forward_to
from fzero.hf.trainer.parallel import Parallelism
from fzero.hf.trainer.places import Attribute, places, replace_all, swapped
from fzero.hf.trainer.weights import LiveWeight
from fzero.layout.deferred import computed
from fzero.layout.formulas import dense_meta
from fzero.layout.spec import Splits
from fzero.nn.module import Apply, from_module
from fzero.nn.quantised import is_quantised
from fzero.state.train_state import TrainState, store_of
from fzero.transforms.recipe import Transform
from fzero.transforms.sharding import with_split

# These hand the weights to code that needs their memory or to another module, or change their shapes.
_NEED_WHOLE = ("merge_and_unload", "unload", "push_to_hub", "resize_token_embeddings")


class Settings(NamedTuple):
    device: torch.device
    seed: int
    autocast: torch.dtype | None
    gather_to_generate: bool
    parallelism: Parallelism
    declared: Splits  # says which ranks share a batch, also if this model is not parallel


class _Route:
    """Stands in for a method of the module, and gives `handler` that method before the arguments."""

    __slots__ = ("__signature__", "handler", "own", "was_set")

    def __init__(self, module: nn.Module, name: str, handler: Callable[..., Any]) -> None:
        self.own, self.was_set, self.handler = getattr(module, name), name in vars(module), handler
        self.__signature__ = inspect.signature(self.own)  # Trainer chooses the data's columns by it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self.own, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.own, memo)  # a copy of the module is whole


class ShardedModel:
    """A module and the state that holds its weights. Until `shard`, and after `unshard`, there is none."""

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        self.module, self.settings = module, settings
        self.is_lent = False  # a call of fzero's has put its own tensors in the module
        self._state: TrainState | None = None
        self._apply: Apply | None = None
        self._split: Splits = {}  # by which the state cuts the leaves
        self._parallel: dict[str, Any] = {}  # the methods of a parallel copy, while it is lent
        self._was_training = False  # the module's mode when `_apply` was made
        self._weights: dict[str, Tensor] = {}  # what the module holds between calls
        self._dtypes: dict[str, torch.dtype] = {}  # of the leaves, as the module had them
        self._paths = WeakIdKeyDictionary()  # of all tensors that have stood for a leaf
        self._routes: dict[str, _Route] = {}

    @property
    def is_sharded(self) -> bool:
        return self._state is not None

    @property
    def state(self) -> TrainState:
        if self._state is None:
            raise FzeroError("the model was made whole during training; do that after trainer.train()")
        return self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._state = state

    @property
    def is_intact(self) -> bool:
        """Whether the module's tensors are the state's, with none added, removed or replaced."""
        held = self._held()
        return held.keys() == self._weights.keys() and all(x is self._weights[n] for n, x in held.items())

    def path_of(self, tensor: Tensor) -> str | None:
        if tensor not in self._paths:
            self._paths.update((x, path) for path, x in self._held().items())
        return self._paths.get(tensor)

    def trained(self) -> list[str]:
        return [path for path, weight in self.module.named_parameters() if weight.requires_grad]

    def shard(self, tx: Transform, *, donate: bool = True) -> None:
        """Moves the module's weights into a new state. With `donate`, other references follow them."""
        self.unshard()
        held = self._held()
        caches = [(place, computed(place.tensor.detach())) for place in self._caches()]
        params, apply = from_module(self.module, cast_inputs=False)
        _, self._split = self.settings.parallelism.applied(apply)
        self._state = state = init(
            self.with_split(tx), params, seed=self.settings.seed, device=self.settings.device, donate=donate
        )
        for place, values in caches:
            place.table[place.name] = values.to(state.device)
        paths = {id(tensor): path for path, tensor in held.items()}

        def live(old: Tensor, suffix: str, part: Tensor) -> Tensor:
            if id(old) not in paths:
                return part
            path = paths[id(old)] + suffix
            new = LiveWeight(self, path, dense_meta(apply.metas[path]), state.device)
            return nn.Parameter(new, part.requires_grad) if isinstance(part, nn.Parameter) else new

        for old, new in replace_all(self.module, live):
            self._paths[old] = self._paths[new] = paths[id(old)]
            if donate and not is_quantised(old):  # only aliases of its parts were emptied
                forward_to(old, partial(self._present, paths[id(old)]))
        self._dtypes = {path: meta.dtype for path, meta in apply.metas.items()}
        self._weights = self._held()
        handlers: dict[str, Callable[..., Any]] = dict.fromkeys(_NEED_WHOLE, self._when_whole)
        handlers |= {"forward": self._forward, "generate": self._generate}
        if is_hugging_face(self.module):
            handlers |= {"save_pretrained": self._save_pretrained, "num_parameters": self._num_parameters}
        self._routes = {n: _Route(self.module, n, h) for n, h in handlers.items() if hasattr(self.module, n)}
        vars(self.module).update(self._routes)
        self.follow_changes()

    def with_split(self, tx: Transform) -> Transform:
        for split in filter(None, (self.settings.declared, self._split)):
            tx = with_split(tx, split)
        return tx

    def rechain(self, tx: Transform) -> None:
        trained = set(self.trained())
        self._state = rechain(self.with_split(tx), self.state, trainable=lambda path, shape: path in trained)

    @contextmanager
    def copied(self, tx: Transform) -> Iterator[None]:
        """In this block the module runs on a copy of its state, made for `tx`."""
        own = self.state
        try:
            self._state = rechain(self.with_split(tx), own)
            yield
        finally:
            self._state = own

    def unshard(self) -> None:
        """Gives the module whole weights again, and drops the state."""
        if self._state is None or self._apply is None:
            return
        note_rounding(self._state, self._apply)
        pairs = replace_all(self.module, lambda _, __, x: x.whole() if isinstance(x, LiveWeight) else x)
        self._paths.update([(new, self._paths[old]) for old, new in pairs if old in self._paths])
        self._remove_routes()
        self._state, self._apply, self._weights, self._dtypes, self._routes = None, None, {}, {}, {}

    def follow_changes(self) -> Apply:
        """Has later steps run the module with its present hooks and settings."""
        with self._without_routes():
            _, apply = from_module(self.module, cast_inputs=False)
        self._apply, _ = self.settings.parallelism.applied(apply)
        self._was_training = self.module.training
        return self._apply

    def keep_up(self) -> None:
        """Follows the changes that a callback has made, if there are any. That test is far cheaper."""
        with self._without_routes():
            outdated = self._apply is None or self._apply.is_outdated()
        if outdated:
            self.follow_changes()

    def read(self, path: str) -> Tensor:
        if path not in self._dtypes:
            raise FzeroError(f"this {path!r} belonged to a state that is gone; take it from the model again")
        return whole_leaf(self.state, path).to(self._dtypes[path])

    def write(self, path: str, whole: Tensor) -> None:
        if self.is_lent:
            raise FzeroError(f"{path!r} cannot be written to within a step; do that in a callback")
        # No other state shares these slabs, so unlike `replace` this need not copy the frozen ones.
        store = store_of(self.state)
        held = store.tensors[path, "param"]
        with store.disk_errors():
            held.write(held.start, held.pick(whole))
        store.stale = True

    @contextmanager
    def lent(self, params: Mapping[str, Tensor], *, training: bool) -> Iterator[None]:
        """In this block the module, and each of its parts, has the attributes of a copy bound to `params`.

        Backward may come later: recomputation runs the copy's own layers.
        """
        if self.module.training != self._was_training:  # transformers switches more than the flag
            self.follow_changes()
        assert self._apply is not None
        with self._without_routes():
            bound = self._apply.bind(params, training=training)
        outer, was_lent = self._parallel, self.is_lent
        names = ("forward", "generate") if self.settings.parallelism else ()
        methods = {name: getattr(bound, name, None) for name in names}
        vars(bound).update({n: x for n, x in vars(self.module).items() if n in self._routes})
        pairs = [(own, vars(own), vars(twin)) for own, twin in _pairs(self.module, bound)]
        weights = self._weights
        try:
            self.is_lent, self._weights = True, {path: params[path] for path in weights if path in params}
            self._parallel = methods
            for layer, _, attributes in pairs:
                object.__setattr__(layer, "__dict__", attributes)
            yield
        finally:
            self.is_lent, self._weights, self._parallel = was_lent, weights, outer
            for layer, attributes, _ in pairs:
                object.__setattr__(layer, "__dict__", attributes)

    def save(self, folder: Any, **options: Any) -> None:
        apply = self.follow_changes()
        with self._without_routes():
            save_pretrained(folder, self.state, apply, **options)

    def _forward(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_sharded and not self.is_lent:
            return self._evaluate(lambda: self._forward(own, *args, **kwargs), gather_once=False)
        forward = self._parallel.get("forward", own)
        if self.settings.autocast is None:
            return forward(*args, **kwargs)
        with self._autocast():
            outputs = forward(*args, **kwargs)
        return convert_to_fp32(outputs)  # as accelerate does, for losses that are computed from them

    def _generate(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Also within a step it is a call of its own. The ranks decode for different times, and that call's
        # end brings them together again before TRL gathers the results.
        def run() -> Any:
            with self._autocast():
                return self._parallel.get("generate", own)(*args, **kwargs)

        return self._evaluate(run, gather_once=self.settings.gather_to_generate)

    def _evaluate(self, run: Callable[[], Any], *, gather_once: bool) -> Any:
        """With no backward to follow, it is enough to swap the weights, and the module stays as it is now."""

        if self.settings.parallelism and not self.is_lent:
            self.keep_up()

        def with_weights(params: Mapping[str, Tensor]) -> Any:
            if self.settings.parallelism and not self.is_lent:  # only a copy has the collectives
                with self.lent(params, training=self.module.training), keeping_logits():
                    return run()
            was_lent, self.is_lent = self.is_lent, True
            try:
                with swapped(self.module, self._weights, params):
                    return run()
            finally:
                self.is_lent = was_lent

        return evaluate_anywhere(with_weights, self.state, gather_once=gather_once)

    def _save_pretrained(self, own: Callable[..., Any], /, save_directory: Any, **options: Any) -> None:
        if not self.is_intact:
            self._when_whole(own, save_directory, **options)
            return
        options = {name: x for name, x in options.items() if x is not None}
        if (given := options.get("state_dict")) is not None:
            if not any(isinstance(x, LiveWeight) for x in given.values()):
                own(save_directory, **options)  # scripts for ZeRO-3 gather these, and save them on one rank
                return
            if _leaves_in(given) == _leaves_in(self.module.state_dict()):
                del options["state_dict"]
        options.pop("is_main_process", None)  # rank 0 writes
        options.pop("save_function", None)  # transformers and peft ignore it too
        if options.get("safe_serialization"):
            del options["safe_serialization"]
        if unknown := sorted(options.keys() - {"max_shard_size"}):
            raise FzeroError(
                f"save_pretrained of a sharded model does not take {unknown[0]}=; leave it out, or call "
                "trainer.unshard_model() first"
            )
        self.save(save_directory, **options)

    def _num_parameters(
        self, own: Callable[..., int], /, only_trainable: bool = False, exclude_embeddings: bool = False
    ) -> int:
        """transformers counts two to a byte only in bitsandbytes' own class, and a stand-in has its name."""
        count = own(only_trainable, exclude_embeddings)
        if only_trainable or not getattr(self.module, "is_loaded_in_4bit", False):
            return count
        packed = [x for x in self.module.parameters() if type(x).__name__ == "Params4bit"]
        return count + sum(2 * x.nbytes - x.numel() for x in packed if isinstance(x, LiveWeight))

    def _when_whole(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.unshard()
        return own(*args, **kwargs)

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.settings.autocast is None:
            return nullcontext()
        # The cache would keep a cast of each fp32 weight, and so the whole model.
        return torch.autocast(self.settings.device.type, self.settings.autocast, cache_enabled=False)

    def _present(self, path: str) -> Tensor:
        tensors = self._weights if self.is_sharded else self._held()
        if path not in tensors:
            raise FzeroError(f"this tensor was {path!r}, which the model no longer has")
        return tensors[path]

    def _held(self) -> dict[str, Tensor]:
        caches = {id(place.tensor) for place in self._caches()}
        buffers = {path: x for path, x in self.module.named_buffers() if id(x) not in caches}
        return dict(self.module.named_parameters()) | buffers

    def _caches(self) -> Iterator[Attribute]:
        """The buffers that are not saved. They stay plain tensors, which a forward may replace."""
        return (place for place in places(self.module) if place.name in unsaved_buffers(place.layer))

    @contextmanager
    def _without_routes(self) -> Iterator[None]:
        removed = self._remove_routes()
        try:
            yield
        finally:
            vars(self.module).update(removed)

    def _remove_routes(self) -> dict[str, _Route]:
        attributes = vars(self.module)
        removed = {name: route for name, route in self._routes.items() if attributes.get(name) is route}
        for name, route in removed.items():
            if route.was_set:
                attributes[name] = route.own
            else:
                del attributes[name]
        return removed


def is_hugging_face(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel | PeftModel)


def make_whole(module: nn.Module) -> None:
    """Undoes any trainer's sharding of the module, or of a module in it or around it."""
    for weight in list(module.parameters()):
        if isinstance(weight, LiveWeight) and isinstance(weight.owner, ShardedModel):
            weight.owner.unshard()


def _leaves_in(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """What each entry is: a view of a leaf, or else some other object."""
    return {
        name: (x.owner, x.path, x.shape, x.stride()) if isinstance(x, LiveWeight) else id(x)
        for name, x in state_dict.items()
    }


def _pairs(module: nn.Module, bound: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """The parts of the module with their copies. One that was added since `from_module` has none."""
    twins = dict(bound.named_modules())
    return [(layer, twins[name]) for name, layer in module.named_modules() if name in twins]
