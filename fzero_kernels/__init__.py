"""Fused optimizer kernels on lists of tensors: LLVM on CPUs, Triton on GPUs, plain torch elsewhere."""

from fzero_kernels.lists import TensorList
from fzero_kernels.ops import (
    adam_,
    average_,
    lamb_,
    lamb_apply_,
    lamb_moments_,
    lion_,
    norm,
    scale_into_,
    sgd_,
    sum_squares,
    trust_ratios,
)

__all__ = [
    "TensorList",
    "adam_",
    "average_",
    "lamb_",
    "lamb_apply_",
    "lamb_moments_",
    "lion_",
    "norm",
    "scale_into_",
    "sgd_",
    "sum_squares",
    "trust_ratios",
]
