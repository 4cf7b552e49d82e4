"""What a stage's bound is given, and what it gives back."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from conformance.engine.bounds.balls import Ball, Sum
from conformance.engine.bounds.fp8 import Quantization

Gradients = dict[str, Ball | Sum]  # of a stage's inputs and wholes, by name


@dataclass
class Setting:
    """How one call computes."""

    dtype: torch.dtype
    wholes: dict[str, Tensor]
    splits: tuple[int, ...]
    tf32: bool = False
    narrow_affine: bool = False
    fp8: Quantization | None = None
    constants: dict[str, Tensor] = field(default_factory=dict)  # integers and masks are float64 too
    narrow_scores: bool = False
    narrow_terms: bool = False  # a norm may round the two terms of its input's gradient, and then add them

    def product(self, a: Ball, b: Ball) -> Sum:
        if self.tf32 and self.dtype == torch.float32:
            return Sum.product(a.maybe_tf32(), b.maybe_tf32())
        return Sum.product(a, b)
