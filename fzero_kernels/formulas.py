"""What each kernel computes for one element. Torch runs these functions; the CPU compiler traces them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fzero_kernels.encodings import STEPS, Elements

Scalar = float | Tensor


class Hyper(NamedTuple):
    """The scalars of a call, as the caller gave them."""

    skip: Tensor | bool = False
    scale: Scalar = 1.0
    step: Scalar = 1
    lr: Scalar = 0.0
    beta1: Scalar = 0.0  # SGD's momentum
    beta2: Scalar = 0.0  # SGD's dampening
    eps: Scalar = 0.0
    weight_decay: Scalar = 0.0


class Coefficients(NamedTuple):
    """What the formulas read: derived in float64 once a call, then rounded to the type of the arithmetic."""

    scale: Any
    lr: Any
    beta1: Any
    beta2: Any
    eps: Any
    weight_decay: Any
    rest1: Any  # 1 - beta1
    rest2: Any
    unbias1: Any  # 1 / (1 - beta1 ** step)
    root2: Any  # 1 / sqrt(1 - beta2 ** step)
    shrink: Any  # 1 - lr * weight_decay
    history: Any  # zero when SGD has no past to average with
    inner_eps: Any  # eps / root2 ** 2
    step: Any  # modulo `STEPS`, for random bits


def coefficients(hyper: Any, unbias: bool) -> Coefficients:
    """Derives the coefficients from a `Hyper` of floats or of float64 tensors."""
    _, scale, step, lr, beta1, beta2, eps, decay = hyper
    unbias1, unbias2 = (1 / (1 - beta1**step), 1 / (1 - beta2**step)) if unbias else (1.0, 1.0)
    root2, shrink, history, inner_eps = unbias2**0.5, 1 - lr * decay, (step - 1) * beta1, eps / unbias2
    derived = (1 - beta1, 1 - beta2, unbias1, root2, shrink, history, inner_eps, step % STEPS)
    return Coefficients(scale, lr, beta1, beta2, eps, decay, *derived)


class Kernel(NamedTuple):
    """A formula and its compile-time choices."""

    formula: Callable[[Elements, Coefficients, bool], None]
    variant: bool = False  # the formula's last argument
    unbias: bool = False
    sums: int = 0  # how many values it passes to `sum_squares`


def squares(x: Elements, k: Coefficients, _: bool) -> None:
    x.sum_squares(x.load("grads"))


def scale_into(x: Elements, k: Coefficients, add: bool) -> None:
    term = x.if_zero(k.scale, 0.0, x.load("src") * k.scale)
    x.store("dst", x.load("dst") + term if add else term)


def recode(x: Elements, k: Coefficients, stochastic: bool) -> None:
    (x.keep if stochastic else x.store)("params", x.load("grads"))


def sgd(x: Elements, k: Coefficients, nesterov: bool) -> None:
    p = x.load("params")
    g = x.load("grads") * k.scale + p * k.weight_decay
    if x.has("momenta"):
        momentum = x.if_zero(k.history, g, x.load("momenta") * k.beta1 + g * k.rest2)
        x.keep("momenta", momentum)
        g = g + momentum * k.beta1 if nesterov else momentum
    _store_params(x, p - g * k.lr)


def adam(x: Elements, k: Coefficients, decoupled: bool) -> None:
    p, g = x.load("params"), x.load("grads") * k.scale
    if decoupled:
        p = p * k.shrink
    else:
        g = g + p * k.weight_decay
    mu, nu = _moments(x, k, g)
    x.keep("mus", mu)
    x.keep("nus", nu)
    if x.has("max_nus"):
        nu = x.maximum(x.load("max_nus"), nu)
        x.keep("max_nus", nu)
    _store_params(x, p - _direction(x, k, mu, nu, False) * k.lr)


def lion(x: Elements, k: Coefficients, _: bool) -> None:
    mu, g = x.load("mus"), x.load("grads") * k.scale
    direction = x.sign(mu * k.beta1 + g * k.rest1)
    x.keep("mus", mu * k.beta2 + g * k.rest2)
    _store_params(x, x.load("params") * k.shrink - direction * k.lr)


def average(x: Elements, k: Coefficients, _: bool) -> None:
    mean = x.load("averages")
    x.store("averages", mean + (x.load("params") - mean) * k.rest1)


def lamb_moments(x: Elements, k: Coefficients, eps_inside_sqrt: bool) -> None:
    p = x.load("params")
    mu, nu = _moments(x, k, x.load("grads") * k.scale)
    # The rounded moments, because those are what `lamb_apply` will read.
    mu, nu = x.keep("mus", mu), x.keep("nus", nu)
    x.sum_squares(p, _direction(x, k, mu, nu, eps_inside_sqrt) + p * k.weight_decay)


def lamb_apply(x: Elements, k: Coefficients, eps_inside_sqrt: bool) -> None:
    p = x.load("params")
    u = _direction(x, k, x.load("mus"), x.load("nus"), eps_inside_sqrt) + p * k.weight_decay
    _store_params(x, p - u * (x.ratio() * k.lr))


def _moments(x: Elements, k: Coefficients, g: Any) -> tuple[Any, Any]:
    return x.load("mus") * k.beta1 + g * k.rest1, x.load("nus") * k.beta2 + g * k.rest2 * g


def _direction(x: Elements, k: Coefficients, mu: Any, nu: Any, eps_inside_sqrt: bool) -> Any:
    # The corrections come after the root and the division: a corrected moment can overflow.
    root = x.sqrt(nu + k.inner_eps) * k.root2 if eps_inside_sqrt else x.sqrt(nu) * k.root2 + k.eps
    return mu / root * k.unbias1


def _store_params(x: Elements, p: Any) -> None:
    p = x.keep("params", p)
    if x.has("copies"):
        x.store("copies", p)
