"""The protocol that every rule follows, built in or not."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from torch import Tensor

from fzero.errors import FzeroError
from fzero.transforms.hyperparams import Clock, attributes
from fzero.transforms.recipe import Recipe, Transform, recipe_of
from fzero.transforms.tile import Tile

Scope = Literal["element", "leaf", "tree"]
Operands = Mapping[str, Sequence[Tensor]]  # lists of equal length: "master", "grad" and perhaps "weights"


class Rule(Transform):
    """Turns the updates that reach it, at first the mean gradient, into those for the next rule.

    Subclass it, best as a frozen dataclass, and define `update`. Its methods must depend on their arguments
    alone: they may run more than once in a step. An attribute that is a transform is a rule that it wraps.
    One named `lr` is reported as `metrics.lr`.

    Attributes:
        name: under which its state appears in `opt_state` and in checkpoints; by default its class's.
        scope: what one call sees. "element" is a flat tile of one leaf, and needs no communication. "leaf" is
            a whole leaf, on one of the ranks that share it. "tree" is all its leaves, in dicts by path.
        pools: whether `tile.totals` are summed over all the rule's leaves, and not over one.
        pure: a promise that it neither writes to its arguments nor draws random numbers, which saves copies.
        seed: changes the numbers that it draws.

    >>> from dataclasses import dataclass
    >>> @dataclass(frozen=True)
    ... class Halve(fz.Rule):
    ...     inner: fz.Transform
    ...     def update(self, updates, state, tile):
    ...         return tile.apply(self.inner, updates) / 2, state
    >>> tx = Halve(fz.sgd(1.0))
    >>> state, _ = fz.apply_gradients(tx, fz.init(tx, {"w": torch.zeros(1)}), {"w": torch.ones(1)})
    >>> float(state.params["w"])
    -0.5
    """

    name = "rule"
    scope: Scope = "element"
    pools = False
    pure = False
    seed = 0

    def __init_subclass__(cls) -> None:
        if cls.name == Rule.name:
            cls.name = cls.__name__.lower()

    def init(self, tile: Tile) -> Any:
        """The first state: a pytree of tensors and numbers, whose shapes never change.

        In the scope "element", a tensor of one dimension has a value for each element of the tile. Any other
        belongs to the whole leaf, and all its tiles must give it the same value.
        """
        return {}

    def measure(self, updates: Tensor, state: Any, tile: Tile) -> Sequence[Tensor]:
        """If defined, it runs on all tiles before `update` does. Its sums arrive there as `tile.totals`."""
        return ()

    def update(self, updates: Any, state: Any, tile: Tile) -> tuple[Any, Any]:
        """The new updates and the new state. What leaves the last rule of a chain is added to the weights."""
        raise FzeroError(f"the rule {type(self).__name__} must define update(self, updates, state, tile)")

    def __call__(self, recipe: Recipe) -> Recipe:
        return replace(recipe, rules=(*recipe.rules, self))


class NormRule(Rule):
    """Multiplies by a function of the norm. At the head of a chain, that takes no pass of its own."""

    pools = pure = True

    def gain(self, norm: Tensor, clock: Clock) -> Tensor:
        raise NotImplementedError


class FusedRule(Rule):
    """A rule that also has a kernel, which works in place on many leaves at once.

    The kernels' `state` is like the rule's, with a list in the place of each tensor.
    """

    pure = True
    watches = False  # it reads the new weights, and so must come last
    layerwise = False  # `moments` is a first pass, whose sums over the ranks `apply` gets

    def keywords(self, clock: Clock, count: Tensor, grad_scale: Tensor | float) -> dict[str, Any]:
        """For the kernels of the update that follows `count` others."""
        raise NotImplementedError

    def moments(self, on: Operands, state: Any, **keywords: Any) -> Tensor:
        raise NotImplementedError

    def apply(self, on: Operands, state: Any, squares: Tensor | None, **keywords: Any) -> None:
        raise NotImplementedError


def measures(rule: Rule) -> bool:
    return type(rule).measure is not Rule.measure


def wrapped_by(rule: Rule) -> list[Transform]:
    return list({id(part): part for part in attributes(rule) if isinstance(part, Transform)}.values())


def rules_of(owner: str, tx: object) -> tuple[Rule, ...]:
    """The rules of a transform that stands inside another, where a setting would mean nothing."""
    recipe = recipe_of(tx)
    if setting := next(iter(recipe.settings.values()), None):
        raise FzeroError(f"{owner}: {setting.name} serves all leaves; move it out to the chain")
    return recipe.rules
