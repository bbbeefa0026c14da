"""Fused optimizer kernels on lists of tensors: LLVM on CPUs, Triton on GPUs, plain torch elsewhere."""

from fzero_kernels.lists import Encoded, Place, TensorList
from fzero_kernels.ops import (
    adam_,
    average_,
    lamb_,
    lamb_apply_,
    lamb_moments_,
    lion_,
    norm,
    recode_,
    scale_into_,
    sgd_,
    sum_squares,
    trust_ratios,
)

__all__ = [
    "Encoded",
    "Place",
    "TensorList",
    "adam_",
    "average_",
    "lamb_",
    "lamb_apply_",
    "lamb_moments_",
    "lion_",
    "norm",
    "recode_",
    "scale_into_",
    "sgd_",
    "sum_squares",
    "trust_ratios",
]
