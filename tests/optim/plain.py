"""optax's rules on whole tensors in one process, from their definitions. None of it uses fzero.

A rule is a function of the updates and the weights, in dicts by path, and of the count. It keeps its own
state.
"""

import math
from collections import defaultdict

import torch


def at(value, count):
    return float(value(torch.tensor(count))) if callable(value) else value


def each(function):
    """From a function of one leaf's update, weight, state and count. State that was never set is 0."""
    states = defaultdict(lambda: defaultdict(float))

    def rule(updates, weights, count):
        if count == 0:
            states.clear()
        return {path: function(u, weights[path], states[path], count) for path, u in updates.items()}

    return rule


def chain(*rules):
    def rule(updates, weights, count):
        for inner in rules:
            updates = inner(updates, weights, count)
        return updates

    return rule


def masked(inner, mask):
    def rule(updates, weights, count):
        chosen = {path: u for path, u in updates.items() if mask in (None, True) or mask(path, u.shape)}
        return updates | inner(chosen, weights, count)

    return rule


def partition(groups, labels):
    return chain(*(masked(rule, lambda *leaf, key=key: labels(*leaf) == key) for key, rule in groups.items()))


def average(state, key, value, decay):
    state[key] = decay * state[key] + (1 - decay) * value
    return state[key]


def rms(x):
    return x.square().mean().sqrt()


def scale(factor):
    return each(lambda u, w, state, n: at(factor, n) * u)


scale_by_schedule = scale


def set_to_zero():
    return scale(0.0)


def scale_by_learning_rate(rate):
    return chain(scale(rate), scale(-1.0))


def add_decayed_weights(decay, mask=None):
    return masked(each(lambda u, w, state, n: u + at(decay, n) * w), mask)


def trace(decay, nesterov=False):
    def leaf(u, w, state, n):
        state["sum"] = u + decay * state["sum"]
        return u + decay * state["sum"] if nesterov else state["sum"]

    return each(leaf)


def scale_by_adam(b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0, nesterov=False):
    def leaf(u, w, state, n):
        mu, nu = average(state, "mu", u, b1), average(state, "nu", u * u, b2)
        mean = mu / (1 - b1 ** (n + 1))
        if nesterov:
            mean = b1 * mu / (1 - b1 ** (n + 2)) + (1 - b1) * u / (1 - b1 ** (n + 1))
        return mean / ((nu / (1 - b2 ** (n + 1)) + eps_root).sqrt() + eps)

    return each(leaf)


def scale_by_rms(
    decay=0.9, eps=1e-8, initial_scale=0.0, eps_in_sqrt=True, bias_correction=False, centered=False
):
    def leaf(u, w, state, n):
        state.setdefault("nu", initial_scale)
        bias = 1 - decay ** (n + 1) if bias_correction else 1
        variance = (
            average(state, "nu", u * u, decay) / bias
            - centered * (average(state, "mu", u, decay) / bias) ** 2
        )
        return u / ((variance + eps).sqrt() if eps_in_sqrt else variance.sqrt() + eps)

    return each(leaf)


def scale_by_stddev(**options):
    return scale_by_rms(centered=True, **options)


def scale_by_rss(initial_accumulator_value=0.1, eps=1e-7):
    def leaf(u, w, state, n):
        state["sum"] += u * u
        return u / (initial_accumulator_value + state["sum"] + eps).sqrt()

    return each(leaf)


def scale_by_lion(b1=0.9, b2=0.99, mode="hard", smooth_beta=1.0):
    def leaf(u, w, state, n):
        blend = b1 * state["mu"] + (1 - b1) * u
        average(state, "mu", u, b2)
        return {"hard": blend.sign(), "smooth": (smooth_beta * blend).tanh(), "refined": blend.clamp(-1, 1)}[
            mode
        ]

    return each(leaf)


def scale_by_trust_ratio(min_norm=0.0, trust_coefficient=1.0, eps=0.0):
    def leaf(u, w, state, n):
        top, bottom = max(w.norm(), min_norm), max(u.norm(), min_norm)
        return u * trust_coefficient * top / (bottom + eps) if top and bottom else u

    return each(leaf)


def scale_by_param_block_rms(min_scale=1e-3):
    return each(lambda u, w, state, n: u * max(rms(w), min_scale))


def clip_by_block_rms(threshold):
    return each(lambda u, w, state, n: u / max(1, rms(u) / threshold))


def clip_by_global_norm(max_norm):
    def rule(updates, weights, count):
        norm = math.sqrt(sum(u.square().sum() for u in updates.values()))
        return {path: u * min(1, max_norm / norm) for path, u in updates.items()}

    return rule


def adaptive_grad_clip(clipping, eps=1e-3, axis=None):
    def leaf(u, w, state, n):
        default = None if u.squeeze().ndim <= 1 else 0 if u.ndim <= 3 else tuple(range(u.ndim - 1))
        own, weight = (
            torch.linalg.vector_norm(x, dim=default if axis is None else axis, keepdim=True) for x in (u, w)
        )
        limit = clipping * weight.clamp(min=eps)
        return torch.where(own < limit, u, u * limit / own.clamp(min=1e-6))

    return each(leaf)


def scale_by_factored_rms(min_dim_size_to_factor=128):
    def leaf(u, w, state, n):
        decay, squares = 1 - (n + 1) ** -0.8, u * u + 1e-30
        if u.ndim < 2 or sorted(u.shape)[-2] < min_dim_size_to_factor:
            return u / average(state, "v", squares, decay).sqrt()
        second, first = torch.tensor(u.shape).argsort(stable=True)[-2:].tolist()
        row, column = (average(state, dim, squares.mean(dim, keepdim=True), decay) for dim in (first, second))
        return u / (row * column / row.mean(second, keepdim=True)).sqrt()

    return each(leaf)


def sgd(rate, momentum=0.0, nesterov=False):
    return chain(trace(momentum, nesterov), scale_by_learning_rate(rate))


def adamw(rate, weight_decay=1e-4, mask=None, **options):
    return chain(
        scale_by_adam(**options), add_decayed_weights(weight_decay, mask), scale_by_learning_rate(rate)
    )


def adam(rate, **options):
    return adamw(rate, 0.0, **options)


def lion(rate, weight_decay=1e-3, mask=None):
    return chain(scale_by_lion(), add_decayed_weights(weight_decay, mask), scale_by_learning_rate(rate))


def adagrad(rate):
    return chain(scale_by_rss(), scale_by_learning_rate(rate))


def rmsprop(rate, momentum=0.0, nesterov=False, **options):
    return chain(scale_by_rms(**options), scale_by_learning_rate(rate), trace(momentum, nesterov))


def lars(rate, weight_decay=0.0, trust_ratio_mask=True):
    trust = masked(scale_by_trust_ratio(trust_coefficient=1e-3), trust_ratio_mask)
    return chain(add_decayed_weights(weight_decay), trust, scale_by_learning_rate(rate), trace(0.9))


def adafactor(rate, min_dim_size_to_factor=128, momentum=0.0, weight_decay_rate=0.0, dtype_momentum=None):
    return chain(
        scale_by_factored_rms(min_dim_size_to_factor),
        clip_by_block_rms(1.0),
        scale(rate),
        scale_by_param_block_rms(),
        each(lambda u, w, state, n: average(state, "mean", u, momentum)),
        add_decayed_weights(weight_decay_rate),
        scale(-1.0),
    )


def lookahead(fast, period, slow_step_size, reset_state=False):
    def leaf(u, w, state, n):
        slow = state.setdefault("slow", w)
        if (n + 1) % period:
            return u
        state["slow"] = slow + slow_step_size * (w + u - slow)
        return state["slow"] - w

    return chain(lambda u, w, n: fast(u, w, n % period if reset_state else n), each(leaf))


def schedule_free(base, rate, b1=0.9):
    def leaf(u, w, state, n):
        state["max_lr"] = max(state["max_lr"], at(rate, n + 1))
        state["weights"] += state["max_lr"] ** 2
        state["z"] = state.get("z", w) + u
        state["x"] = state.get("x", w).lerp(state["z"], state["max_lr"] ** 2 / state["weights"])
        return b1 * state["x"] + (1 - b1) * state["z"] - w

    return chain(base, each(leaf))


def of_torch(make):
    """`make(weights)` is a torch optimizer."""
    kept = {}

    def rule(updates, weights, count):
        if count == 0:
            kept["weights"] = {path: weights[path].clone() for path in updates}
            kept["optimizer"] = make(list(kept["weights"].values()))
        for path, weight in kept["weights"].items():
            weight.copy_(weights[path]).grad = updates[path]
        kept["optimizer"].step()
        return {path: weight - weights[path] for path, weight in kept["weights"].items()}

    return rule


def train(rule, weights, gradients):
    for count, grads in enumerate(gradients):
        updates = rule(dict(grads), weights, count)
        weights = {path: weight + updates[path] for path, weight in weights.items()}
    return weights
