"""Every rule of `fz.optim`, as a function of the library that builds it: fzero's, optax or `plain`."""

import torch

SHAPES = {
    "matrix": (9, 14),
    "conv": (5, 2, 3, 7),
    "cube": (6, 3, 8),
    "bias": (11,),
    "zeros": (4, 5),
    "gain": (),
}
STEPS = 6


def random(seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return {path: torch.randn(shape, generator=generator).to(dtype) for path, shape in SHAPES.items()}


def weights(dtype=torch.float64):
    return random(0, dtype) | {"zeros": torch.zeros(SHAPES["zeros"], dtype=dtype)}


def gradients(dtype=torch.float64):
    return [random(1 + step, dtype) for step in range(STEPS)]


def wide(path, shape):
    return len(shape) > 1


def falling(count):
    return 2.0**-4 - count * 2.0**-7  # exact in float32


def descend(o, *rules):
    return o.chain(*rules, o.scale(-0.05))


OPTAX = {
    "scale_by_schedule": lambda o: o.chain(o.scale_by_schedule(falling), o.scale_by_learning_rate(0.5)),
    "add_decayed_weights": lambda o: descend(o, o.add_decayed_weights(falling, wide)),
    "trace": lambda o: descend(o, o.trace(0.9), o.trace(0.5, nesterov=True)),
    "scale_by_adam": lambda o: descend(o, o.scale_by_adam(0.8, 0.9, 1e-3, 1e-2)),
    "scale_by_rms": lambda o: descend(
        o, o.scale_by_rms(initial_scale=0.3, eps_in_sqrt=False, bias_correction=True)
    ),
    # The first variance is g² - g². With a small eps, fp32's rounding of that would decide the update.
    "scale_by_stddev": lambda o: descend(o, o.scale_by_stddev(eps=0.25, bias_correction=True)),
    "scale_by_rss": lambda o: descend(o, o.scale_by_rss(0.5, 1e-2)),
    "scale_by_lion": lambda o: descend(
        o, o.scale_by_lion(), o.scale_by_lion(0.5, mode="smooth", smooth_beta=3.0)
    ),
    "scale_by_lion refined": lambda o: descend(o, o.scale_by_lion(0.2, mode="refined")),
    "scale_by_trust_ratio": lambda o: descend(o, o.scale_by_adam(), o.scale_by_trust_ratio(0.0, 0.5, 1e-2)),
    "scale_by_trust_ratio floor": lambda o: descend(o, o.scale_by_trust_ratio(4.0)),
    "scale_by_factored_rms": lambda o: descend(o, o.scale_by_factored_rms(min_dim_size_to_factor=5)),
    "scale_by_param_block_rms": lambda o: descend(
        o, o.clip_by_block_rms(0.9), o.scale_by_param_block_rms(0.1)
    ),
    "clip_by_global_norm": lambda o: o.chain(
        o.clip_by_global_norm(9.0), o.adam(0.1), o.clip_by_global_norm(1.0)
    ),
    "adaptive_grad_clip": lambda o: descend(o, o.adaptive_grad_clip(0.9)),
    "adaptive_grad_clip axis": lambda o: descend(o, o.masked(o.adaptive_grad_clip(0.9, axis=1), wide)),
    "sgd": lambda o: o.sgd(falling, 0.9, nesterov=True),
    "adamw": lambda o: o.adamw(falling, weight_decay=0.1, mask=wide),
    "adamw nesterov": lambda o: o.adamw(0.05, weight_decay=0.1, nesterov=True),
    "lion": lambda o: o.lion(falling, weight_decay=0.1, mask=wide),
    "adagrad": lambda o: o.adagrad(0.1),
    "rmsprop": lambda o: o.rmsprop(falling, centered=True, momentum=0.5, nesterov=True),
    "lars": lambda o: o.lars(0.1, weight_decay=0.1, trust_ratio_mask=wide),
    "adafactor": lambda o: o.adafactor(0.1, 5, momentum=0.5, weight_decay_rate=0.01, dtype_momentum=None),
    "partition": lambda o: o.partition({True: o.adagrad(0.1), False: o.set_to_zero()}, wide),
    "lookahead": lambda o: o.lookahead(o.adafactor(0.1, 5), 2, 0.5),
    "lookahead reset": lambda o: o.lookahead(o.adam(falling), 4, 0.3, reset_state=True),
    "schedule_free": lambda o: o.schedule_free(o.rmsprop(falling, bias_correction=True), falling),
}
