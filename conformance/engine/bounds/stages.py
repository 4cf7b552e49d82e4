"""How much error each kind of stage may make, forward and backward.

A stage gives a `Sum` while its accumulator is still open, and else a `Ball`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Protocol

import torch
from torch import Tensor

from conformance.engine.bounds import rope
from conformance.engine.bounds import wiring as joints
from conformance.engine.bounds.attention import Attention
from conformance.engine.bounds.balls import STEP, Ball, Sum, plus
from conformance.engine.bounds.experts import CrossEntropy, Move
from conformance.engine.bounds.setting import Gradients, Setting
from conformance.engine.floats import SMALLEST_NORMAL, U32
from conformance.layers import attention, experts, stages, wiring


class StageBounds(Protocol):
    @property
    def output(self) -> Ball | Sum: ...
    def backward(self, dy: Ball) -> Gradients: ...


class Norm:
    """Admits two-pass and Welford statistics in any order, but not mean(x^2) - mean(x)^2.

    Under `narrow_affine`, gamma and beta may be applied to a rounded row, with each product rounded.
    """

    def __init__(self, stage: stages.Norm, setting: Setting, source: Ball) -> None:
        assert source.is_exact, "a norm is bounded only on one of the layer's own inputs"
        x, gamma, beta = source.mid, setting.wholes["gamma"], setting.wholes.get("beta")
        eps, plus_one = stage.eps, stage.zero_centered_gamma
        self.stage, self.centred = stage, stage.centred
        self.affine = affine = setting.dtype if setting.narrow_affine else torch.float32
        self.width = width = x.shape[-1]
        self.narrow_terms = setting.dtype if setting.narrow_terms else None
        mean = mean_error = torch.zeros_like(x[:, :1])
        if self.centred:
            mean = x.mean(-1, keepdim=True)
            if width > 1:
                mean_error = (width + 2) * U32 * x.abs().mean(-1, keepdim=True) + SMALLEST_NORMAL
        deviation = Ball.exact(x) - Ball.exact(mean).widened(mean_error)
        variance = deviation.mid.square().mean(-1, keepdim=True)
        # Welford's running mean is as wrong as any other, and its error enters to first order.
        error = mean_error * (2 * variance.sqrt() + mean_error) + (width + 4) * U32 * variance
        rstd = Ball.exact(variance).widened(error).through(lambda v: (v.clamp_min(0) + eps).rsqrt())
        self.rstd = rstd.widened(4 * STEP * rstd.reach)
        self.normalized = deviation * self.rstd
        self.gamma = Ball.exact(gamma) + Ball.exact(torch.full_like(gamma, plus_one))
        self.affine_input = self.normalized.maybe_rounded(affine)
        scaled = self.affine_input * self.gamma
        self.output = scaled if beta is None else scaled.maybe_rounded(affine) + Ball.exact(beta)

    def backward(self, dy: Ball) -> Gradients:
        scaled = (dy * self.gamma).maybe_rounded(self.affine)
        along = self.normalized * self._mean(scaled * self.normalized)
        if self.centred:
            dx = (scaled - along - self._mean(scaled)) * self.rstd
        elif dtype := self.narrow_terms:
            dx = (scaled * self.rstd).maybe_rounded(dtype) - (along * self.rstd).maybe_rounded(dtype)
        else:
            dx = (scaled - along) * self.rstd
        dgamma = Sum.along((dy * self.affine_input).maybe_rounded(self.affine), 0)
        found: Gradients = {self.stage.inputs[0]: dx, "gamma": dgamma}
        return found | {"beta": Sum.along(dy, 0)} if self.centred else found

    def _mean(self, ball: Ball) -> Ball:
        total = Sum.along(ball, -1).closed()[:, None]
        return total * Ball.exact(torch.full_like(total.mid, 1 / self.width))


class Projection:
    """Under FP8, blocks run along the summed dimension, so each GEMM has its own pair of forms."""

    def __init__(self, stage: stages.Projection, setting: Setting, x: Ball) -> None:
        self.stage, self.setting = stage, setting
        self.names = [whole.name for whole in stage.wholes]
        self.splits = setting.splits if stage.groups > 1 else (len(x.mid),)
        weights = [Ball.exact(weight) for weight in setting.wholes[self.names[0]]]
        self.groups = list(zip(range(stage.groups), self._by_group(x), weights, strict=True))
        self.output = _rows_joined([self._fprop(*group) for group in self.groups])
        if stage.bias == "on":
            bias = setting.wholes[self.names[1]]
            if stage.groups > 1:
                bias = bias.repeat_interleave(torch.tensor(self.splits, device=bias.device), dim=0)
            self.output = self.output.maybe_rounded(setting.dtype) + Sum.of(Ball.exact(bias))
        if setting.fp8:
            self.output = setting.fp8.result(stage.number, "output", self.output, setting.dtype)

    def _by_group(self, ball: Ball) -> list[Ball]:
        if len(self.splits) == 1:
            return [ball]
        return [ball[start:stop] for start, stop in pairwise([0, *accumulate(self.splits)])]

    def _fprop(self, group: int, x: Ball, weight: Ball) -> Sum:
        if (fp8 := self.setting.fp8) is None:
            return self.setting.product(x, weight.transposed)
        gemm = self.stage.number + group
        a, b = fp8.operand(gemm, "input", x, False), fp8.operand(gemm, "weight", weight, False)
        return fp8.product(a, b.transposed(), is_fprop=True)

    def _dgrad(self, group: int, dy: Ball, weight: Ball) -> Sum:
        if (fp8 := self.setting.fp8) is None:
            return self.setting.product(dy, weight)
        gemm = self.stage.number + group
        if fp8.override != "off":
            return self.setting.product(dy, fp8.unquantized(gemm, "weight", weight, self.setting.dtype))
        a, b = fp8.operand(gemm, "grad_output", dy, False), fp8.operand(gemm, "weight", weight, True)
        return fp8.result(gemm, "grad_input", fp8.product(a, b, is_fprop=False), self.setting.dtype)

    def _wgrad(self, group: int, dy: Ball, x: Ball) -> Sum:
        if (fp8 := self.setting.fp8) is None:
            return self.setting.product(dy.transposed, x)
        gemm = self.stage.number + group
        if fp8.override != "off":
            return self.setting.product(dy.transposed, fp8.unquantized(gemm, "input", x, self.setting.dtype))
        a, b = fp8.operand(gemm, "grad_output", dy, True), fp8.operand(gemm, "input", x, True)
        return fp8.product(a.transposed(), b, is_fprop=False)

    def backward(self, dy: Ball) -> Gradients:
        dys = self._by_group(dy)
        dx = _rows_joined([self._dgrad(group, dys[group], weight) for group, _, weight in self.groups])
        dw = Sum.join(torch.stack, [self._wgrad(group, dys[group], x) for group, x, _ in self.groups])
        found: Gradients = {self.stage.inputs[0]: dx, self.names[0]: dw}
        if self.stage.bias == "on":
            found[self.names[1]] = Sum.join(torch.stack, [Sum.along(part, 0) for part in dys])
        return found


def _rows_joined(parts: list[Sum]) -> Sum:
    return parts[0] if len(parts) == 1 else Sum.join(torch.cat, parts)


class Matmul:
    def __init__(self, stage: stages.Matmul, setting: Setting, a: Ball, b: Ball) -> None:
        self.stage, self.product, self.a = stage, setting.product, a
        self.b = b.transposed if stage.transposed else b
        self.output = self.product(a, self.b)

    def backward(self, dy: Ball) -> Gradients:
        da, db = self.product(dy, self.b.transposed), self.product(self.a.transposed, dy)
        if self.stage.transposed:
            db = db.map(lambda tensor: tensor.T.contiguous())
        return dict(zip(self.stage.inputs, (da, db), strict=True))


Curve = Callable[[Ball], tuple[Ball, Ball]]  # gives a function's value and its derivative

# Evaluating a smooth activation in fp32 costs a few roundoffs of its argument's size: 1 + tanh(x) cancels.
EVALUATION = 32 * U32
SATURATED = 40.0  # beyond this, the sigmoid is 0 or 1 to float64's precision


def _sigmoid_weighted(linear: float, cubic: float = 0.0) -> Curve:
    """x * sigmoid(linear * x + cubic * x^3), which covers SiLU and both forms of GELU."""

    def gate(x: Tensor) -> Tensor:
        return (linear * x + cubic * x**3).sigmoid()

    def derivative(x: Tensor) -> Tensor:
        s = gate(x)
        return s + x * s * (1 - s) * (linear + 3 * cubic * x**2)

    def curve(x: Ball) -> tuple[Ball, Ball]:
        # Where they are not flat, the second and third derivatives are below `linear` and its square.
        bent = ((x.mid.abs() - x.rad) * linear < SATURATED).double()
        value = x.through(lambda v: v * gate(v), bent * linear)
        slope = x.through(derivative, bent * linear**2)
        return (
            value.widened(EVALUATION * x.reach),
            slope.widened(EVALUATION * (1 + x.reach.clamp_max(SATURATED))),
        )

    return curve


def _sigmoid(x: Ball) -> tuple[Ball, Ball]:
    error = torch.full_like(x.mid, EVALUATION)
    slope = x.through(lambda v: v.sigmoid() * (-v).sigmoid(), 1 / 8)
    return x.through(torch.sigmoid).widened(error), slope.widened(error)


def _relu(x: Ball) -> tuple[Ball, Ball]:
    return x.through(torch.relu), x.stepped(lambda v: v > 0)


def _squared_relu(x: Ball) -> tuple[Ball, Ball]:
    positive = x.through(torch.relu)
    square = positive * positive
    return replace(square, var=plus(square.var, square.var)), x.through(lambda v: 2 * v.relu())


_GELU = 2 * math.sqrt(2 / math.pi)
CURVES: dict[str, Curve] = {
    **dict.fromkeys(["gelu", "geglu"], _sigmoid_weighted(_GELU, _GELU * 0.044715)),
    **dict.fromkeys(["qgelu", "qgeglu"], _sigmoid_weighted(1.702)),
    **dict.fromkeys(["silu", "swiglu"], _sigmoid_weighted(1.0)),
    **dict.fromkeys(["relu", "reglu"], _relu),
    **dict.fromkeys(["srelu", "sreglu"], _squared_relu),
    "glu": _sigmoid,
}


class Activation:
    def __init__(self, stage: stages.Activation, setting: Setting, z: Ball) -> None:
        name, dtype = stage.function, setting.dtype
        self.stage, self.dtype = stage, dtype
        self.linear: Ball | None = None  # the half that gates
        self.linear_slope: Ball | None = None
        half = z.mid.shape[-1] // 2
        if name == "clamped_swiglu":
            self._clamped(z[:, :half], z[:, half:], **stage.params)
        elif stage.gated:
            (self.value, self.slope), self.linear = CURVES[name](z[:, :half]), z[:, half:]
        else:
            self.value, self.slope = CURVES[name](z)
        self.value = self.value if self.linear is None else self.value.maybe_rounded(dtype)
        self.output = self.value if self.linear is None else self.value * self.linear

    def _clamped(
        self, a: Ball, b: Ball, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0
    ) -> None:
        self.value, slope = _sigmoid_weighted(alpha)(a.through(lambda v: v.clamp_max(limit)))
        self.slope = slope * a.stepped(lambda v: v <= limit)
        offset = Ball.exact(torch.full_like(b.mid, glu_linear_offset))
        self.linear = (b.through(lambda v: v.clamp(-limit, limit)) + offset).maybe_rounded(self.dtype)
        self.linear_slope = b.stepped(lambda v: v <= limit) * b.stepped(lambda v: v >= -limit)

    def backward(self, dy: Ball) -> Gradients:
        return {self.stage.inputs[0]: self._grad(dy)}

    def _grad(self, dh: Ball) -> Ball:
        if self.linear is None:
            return dh * self.slope
        da = (dh * self.linear).maybe_rounded(self.dtype) * self.slope
        db = dh * self.value if self.linear_slope is None else dh * self.value * self.linear_slope
        return Ball.join(lambda halves: torch.cat(halves, -1), [da, db])


BOUNDS: dict[type[stages.Stage], Callable[..., StageBounds]] = {
    stages.Norm: Norm,
    stages.Projection: Projection,
    stages.Activation: Activation,
    stages.Matmul: Matmul,
    attention.Attention: Attention,
    attention.Rotation: rope.Rotation,
    attention.Angles: rope.Angles,
    experts.Move: Move,
    experts.CrossEntropy: CrossEntropy,
    wiring.Handover: joints.Handover,
    wiring.Heads: joints.Heads,
    wiring.L2Norm: joints.L2Norm,
    wiring.Residual: joints.Residual,
}
