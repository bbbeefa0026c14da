"""The sharpest curvature of the loss in each block of a model."""

from dataclasses import KW_ONLY, dataclass

from fzero.errors import FzeroError, check_count, check_number


@dataclass(frozen=True)
class Eigenvalue:
    """Power iteration on the Hessian of each of the first `layer_num` blocks under `layer_name`."""

    layer_name: str
    layer_num: int | None = None
    _: KW_ONLY
    max_iter: int = 100
    tol: float = 0.01
    stability: float = 1e-6
    every: int = 1
    verbose: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.layer_name, str):
            raise FzeroError(
                f'Eigenvalue: layer_name is a path such as "model.layers", not {self.layer_name!r}'
            )
        for name, low in (("layer_num", 1), ("max_iter", 1), ("every", 1), ("seed", 0)):
            if name != "layer_num" or self.layer_num is not None:
                object.__setattr__(self, name, check_count("Eigenvalue", name, getattr(self, name), low=low))
        check_number("Eigenvalue", "tol", self.tol)
        check_number("Eigenvalue", "stability", self.stability)
