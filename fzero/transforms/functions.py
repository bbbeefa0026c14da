"""Rules made of two functions on dicts by path, in the style of optax."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fzero.errors import FzeroError
from fzero.layout.nodes import leaves_of
from fzero.transforms.protocol import Rule, Scope
from fzero.transforms.recipe import Transform
from fzero.transforms.tile import Tile

Tensors = dict[str, Tensor]
Init = Callable[[Tensors], Any]
Update = Callable[..., tuple[Tensors, Any]]


@dataclass(frozen=True)
class FunctionRule(Rule):
    init_fn: Init
    update_fn: Update
    with_loss: bool
    scope: Scope
    name: str

    def __post_init__(self) -> None:
        if not (callable(self.init_fn) and callable(self.update_fn)):
            raise FzeroError("a rule takes two functions: init(params) and update(updates, state, params)")
        check_name(self.name)

    def init(self, tile: Tile) -> Any:
        state = self.init_fn(self._by_path(tile.params, tile))
        matrices = [x for x in leaves_of(state) if isinstance(x, Tensor) and x.ndim > 1]
        if matrices and self.scope == "element":
            raise FzeroError(
                f"elementwise: the state {self.name!r} of {tile.path!r} has shape "
                f"{tuple(matrices[0].shape)}, but must be a scalar or shaped like the weight that `init` "
                "was given; use fz.rule for other shapes"
            )
        return state

    def update(self, updates: Any, state: Any, tile: Tile) -> tuple[Any, Any]:
        loss = [tile.loss] if self.with_loss else []
        result = self.update_fn(self._by_path(updates, tile), state, self._by_path(tile.params, tile), *loss)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise FzeroError(
                f"the rule {self.name!r} must return (updates, state), with the updates in a dict by path"
            )
        return result if self.scope == "tree" else (result[0].get(tile.path), result[1])

    def _by_path(self, values: Any, tile: Tile) -> Tensors:
        return dict(values) if self.scope == "tree" else {tile.path: values}


def check_name(name: object) -> str:
    if not (isinstance(name, str) and name.isidentifier()):
        raise FzeroError(f"a rule's name must be an identifier such as 'lion', not {name!r}")
    return name


def rule(
    init: Init, update: Update, *, per_leaf: bool = False, name: str = "rule", with_loss: bool = False
) -> Transform:
    """A rule that sees whole tensors, in dicts by path.

    `init(params)` returns the rule's state: a pytree of tensors and numbers, whose shapes never change.
    `update(updates, state, params)` returns new updates and a new state. What leaves the last rule of a chain
    is added to the weights. The state appears in `opt_state` under `name`. With `with_loss`, `update` gets
    the step's loss as a fourth argument.

    Every rank runs the rule on all leaves. If it treats each leaf by itself, say `per_leaf=True`: it is then
    called with one leaf at a time, and its work and state are divided among the ranks.

    >>> def normalise(updates, state, params):
    ...     return {path: g / g.norm() for path, g in updates.items()}, state
    >>> tx = fz.chain(fz.rule(lambda params: (), normalise, per_leaf=True), fz.sgd(1.0))
    >>> state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(2)}), {"w": torch.tensor([0.0, 5.0])})
    >>> state.params["w"].tolist()
    [0.0, -1.0]
    """
    return FunctionRule(init, update, bool(with_loss), "leaf" if per_leaf else "tree", name)


def elementwise(init: Init, update: Update, *, name: str = "rule", with_loss: bool = False) -> Transform:
    """Like `rule`, for maths that treats each element by itself. It needs no communication.

    It is called with one tile of one leaf at a time: flat, and perhaps empty. Its state holds tensors of that
    shape, and scalars that do not depend on the elements.

    >>> def sign(updates, state, params):
    ...     return {path: -0.5 * g.sign() for path, g in updates.items()}, state
    >>> tx = fz.elementwise(lambda params: (), sign)
    >>> state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(1)}), {"w": torch.tensor([7.0])})
    >>> float(state.params["w"])
    -0.5
    """
    return FunctionRule(init, update, bool(with_loss), "element", name)
