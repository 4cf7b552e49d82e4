"""How much error the stages between a composite's children may make."""

import torch

from conformance.engine.bounds.balls import STEP, ZERO, Ball, Sum
from conformance.engine.bounds.setting import Gradients, Setting
from conformance.layers import wiring

UNKNOWN = 0.5  # in a dropout mask, where forward gives the same result either way


class Handover:
    def __init__(self, stage: wiring.Handover, setting: Setting, x: Ball) -> None:
        self.stage, self.output = stage, x

    def backward(self, dy: Ball) -> Gradients:
        return {self.stage.inputs[0]: dy}


class Heads:
    def __init__(self, stage: wiring.Heads, setting: Setting, x: Ball) -> None:
        self.stage, self.chosen = stage, list(stage.chosen)
        self.by_head = x.map(lambda tensor: tensor.unflatten(-1, (-1, stage.width)))
        self.output = self.by_head[..., self.chosen, :]

    def backward(self, dy: Ball) -> Gradients:
        def spread(part: torch.Tensor) -> torch.Tensor:
            whole = torch.zeros_like(self.by_head.mid)
            whole[..., self.chosen, :] = part
            return whole.flatten(-2)

        return {self.stage.inputs[0]: dy.map(spread)}


class L2Norm:
    """In fp32. Backward may start from the rounded result."""

    def __init__(self, stage: wiring.L2Norm, setting: Setting, x: Ball) -> None:
        self.stage, self.dtype = stage, setting.dtype
        scale = _row_sums(x * x).through(lambda total: (total.clamp_min(0) + stage.eps).rsqrt())
        self.scale = scale.widened(4 * STEP * scale.reach)
        self.output = x * self.scale

    def backward(self, dy: Ball) -> Gradients:
        y = self.output.maybe_rounded(self.dtype)
        return {self.stage.inputs[0]: (dy - y * _row_sums(dy * y)) * self.scale}


def _row_sums(ball: Ball) -> Ball:
    return Sum.along(ball, -1).closed()[..., None]


class Residual:
    """The branch may be rounded once its bias is added, and after each of its two dropouts.

    So may the factor on what is kept: torch's dropout holds it in the activation dtype.
    """

    def __init__(self, stage: wiring.Residual, setting: Setting, residual: Ball, *terms: Ball) -> None:
        self.stage, self.dtype, self.terms = stage, setting.dtype, terms
        self.branch = sum(terms[1:], terms[0]).maybe_rounded(self.dtype)
        self.keep = setting.constants.get(stage.mask)
        self.output = residual + self._dropped(self.branch)

    def _dropped(self, x: Ball) -> Ball:
        for rate in filter(None, (self.stage.rate, self.stage.path_rate)):
            gain = torch.full_like(x.mid, 1 / (1 - rate) if rate < 1 else 0.0)
            x = (x * Ball(gain, STEP * gain, ZERO).maybe_rounded(self.dtype)).maybe_rounded(self.dtype)
        if self.keep is None:
            return x
        return x * Ball(self.keep, UNKNOWN * (self.keep == UNKNOWN).double(), ZERO)

    def backward(self, dy: Ball) -> Gradients:
        found: Gradients = {self.stage.inputs[0]: dy}
        dx = self._dropped(dy)
        for name, term in zip(self.stage.inputs[1:], self.terms, strict=True):
            found[name] = Sum.along(dx.map(lambda x: x.flatten(0, -2)), 0) if term.mid.ndim == 1 else dx
        return found
