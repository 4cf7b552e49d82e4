"""Attention that never forms the score matrix. docs/internals/attention-kernels.md describes the kernels."""

from fastimpl.kernels.attention.calls import Gradients, backward, forward, variants
from fastimpl.kernels.attention.problem import Problem, Sequences, aligned
from fastimpl.kernels.attention.statistics import largest_scores, merge, row_sums

__all__ = [
    "Gradients",
    "Problem",
    "Sequences",
    "aligned",
    "backward",
    "forward",
    "largest_scores",
    "merge",
    "row_sums",
    "variants",
]
