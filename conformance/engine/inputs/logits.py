"""The logits of cross-entropy's cases. Like every distribution, they never change."""

import math

import torch
from torch import Tensor

from conformance.engine.inputs.bitstream import Shape, Stream
from conformance.engine.inputs.distributions import Normal
from conformance.layers.description import Layer
from conformance.layers.kinds.cross_entropy import ParallelCrossEntropy

FAR = 200.0  # the exponential of this overflows fp32, and that of its negative is 0


class Logits(Normal):
    def operand(self, s: Stream, shape: Shape, name: str, layer: Layer) -> Tensor:
        if name != "input":
            return super().operand(s, shape, name, layer)
        assert isinstance(layer, ParallelCrossEntropy)
        kind, classes = self.case.logits, torch.arange(shape[-1])
        logits = 2 * s.normal(shape) + 1
        targets = torch.tensor(layer.targets, dtype=torch.int64).view(*shape[:-1], 1)
        if kind in ("shifted", "negative"):
            return logits + (FAR if kind == "shifted" else -FAR)
        if kind == "peaked":  # by turns sure of the target, and sure of another class
            is_odd = torch.arange(shape[1]).view(-1, 1) % 2
            return logits + FAR * (classes == (targets + is_odd) % shape[-1])
        if kind == "rising":  # the running maximum changes all along the row
            return logits + 30 * classes.double() / shape[-1]
        if kind == "blocked":
            return logits.masked_fill((classes < shape[-1] * 7 // 8) & (classes != targets), -math.inf)
        return logits.masked_fill(targets == layer.ignore_idx, math.nan) if kind == "poisoned" else logits
