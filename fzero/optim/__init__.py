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
from fzero.optim.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    warmup_cosine_decay_schedule,
)
from fzero.optim.stateless import (
    add_decayed_weights,
    add_noise,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
    set_to_zero,
)
from fzero.optim.wrappers import lookahead, masked, partition, schedule_free, schedule_free_eval_params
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
    "constant_schedule",
    "cosine_decay_schedule",
    "exponential_decay",
    "join_schedules",
    "lars",
    "linear_schedule",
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
    "warmup_cosine_decay_schedule",
]

# optax's names for what lies elsewhere in fzero.
_ELSEWHERE = {
    "MultiSteps": "fz.accumulate(k), and give all k batches to one step, as fz.Microbatches([...])",
    "apply_if_finite": "fz.skip_limit, as every step with a non-finite gradient is skipped",
    "apply_updates": "fz.apply_gradients(tx, state, grads), which does `tx.update` too",
    "clip": "fz.elementwise to clip each element; fz.clip clips the norm",
    "ema": "fz.ema, which averages the weights",
    "global_norm": "metrics.grad_norm",
    "identity": "fz.chain()",
    "inject_hyperparams": "fz.Hyperparam",
    "lamb": "fz.lamb",
    "multi_transform": "fz.optim.partition",
    "muon": "fz.muon",
    "nadam": "fz.optim.adam(..., nesterov=True)",
    "nadamw": "fz.optim.adamw(..., nesterov=True)",
    "zero_nans": "fz.skip_limit, as every step with a non-finite gradient is skipped",
}


def __getattr__(name: str) -> object:
    hint = "fz.schedules, or a function of the count" if name.endswith("_schedule") else _ELSEWHERE.get(name)
    raise AttributeError(
        f"module 'fzero.optim' has no attribute {name!r}" + (f"; use {hint}" if hint else "")
    )
