"""optax's vocabulary, with optax's names, arguments and maths. No rule here gathers a leaf."""

from fzero.optim.aliases import adafactor, adagrad, adam, adamw, lars, lion, rmsprop, sgd
from fzero.optim.moments import (
    scale_by_adam,
    scale_by_lion,
    scale_by_rms,
    scale_by_rss,
    scale_by_stddev,
    trace,
)
from fzero.optim.norms import (
    adaptive_grad_clip,
    clip_by_block_rms,
    clip_by_global_norm,
    scale_by_factored_rms,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)
from fzero.optim.stateless import (
    add_decayed_weights,
    add_noise,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
    set_to_zero,
)
from fzero.optim.wrappers import lookahead, masked, schedule_free, schedule_free_eval_params
from fzero.transforms.partition import partition
from fzero.transforms.recipe import chain

__all__ = [
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "chain",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "lars",
    "lion",
    "lookahead",
    "masked",
    "partition",
    "rmsprop",
    "scale",
    "scale_by_adam",
    "scale_by_factored_rms",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_param_block_rms",
    "scale_by_rms",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "schedule_free",
    "schedule_free_eval_params",
    "set_to_zero",
    "sgd",
    "trace",
]

# optax's names for what lies elsewhere in fzero.
_ELSEWHERE = {
    "MultiSteps": "fz.accumulate",
    "apply_if_finite": "fz.skip_limit, as every step with a non-finite gradient is skipped",
    "apply_updates": "fz.apply_gradients(tx, state, grads), which does `tx.update` too",
    "ema": "fz.ema, which averages the weights",
    "inject_hyperparams": "fz.Hyperparam",
    "lamb": "fz.lamb",
    "multi_transform": "fz.partition",
}


def __getattr__(name: str) -> object:
    hint = "fz.schedules" if name.endswith("_schedule") else _ELSEWHERE.get(name)
    raise AttributeError(
        f"module 'fzero.optim' has no attribute {name!r}" + (f"; use {hint}" if hint else "")
    )
