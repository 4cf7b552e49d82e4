"""Follows one call through its stages, and bounds the error of everything that it produces.

Each `maybe_rounded` here is a rounding that the contract permits. There are no others.
"""

from functools import cached_property

import torch
from torch import Tensor

from conformance.cases.case import MLP
from conformance.cases.parameters import TUNED_ACTIVATION
from conformance.cases.program import Call
from conformance.engine.balls import Ball, Sum
from conformance.engine.data import Data
from conformance.engine.stages import Activation, Norm


class Projection:
    """y = x W^T + b, for each group of rows."""

    def __init__(self, x: Ball, weight: Tensor, splits: tuple[int, ...], tf32: bool) -> None:
        self.tf32 = tf32
        self.x, self.weight = self._operand(x), self._operand(Ball.exact(weight))
        self.splits = splits
        starts = [sum(splits[:group]) for group in range(len(splits))]
        self.groups = [slice(start, start + rows) for start, rows in zip(starts, splits, strict=True)]

    def _operand(self, ball: Ball) -> Ball:
        return ball.maybe_tf32() if self.tf32 else ball

    def forward(self, bias: Tensor | None, dtype: torch.dtype) -> Sum:
        transposed = self.weight.map(lambda tensor: tensor.mT)
        parts = [Sum.product(self.x[rows], transposed[group]) for group, rows in enumerate(self.groups)]
        product = Sum.join(torch.cat, parts)
        if bias is None:
            return product
        per_row = bias.repeat_interleave(torch.tensor(self.splits, device=bias.device), dim=0)
        return product.maybe_rounded(dtype) + Sum.of(Ball.exact(per_row))

    def backward(self, dy: Ball) -> tuple[Sum, Sum, Sum]:
        """The gradients of the input, the weight and the bias."""
        operand = self._operand(dy)
        dx = [Sum.product(operand[rows], self.weight[group]) for group, rows in enumerate(self.groups)]
        dw = [Sum.product(operand[rows].map(torch.t), self.x[rows]) for rows in self.groups]
        db = [Sum.along(dy[rows], 0) for rows in self.groups]
        return Sum.join(torch.cat, dx), Sum.join(torch.stack, dw), Sum.join(torch.stack, db)


class CallBounds:
    """`outputs` is keyed like a call's results, and `gradients` by "input" and the whole parameters."""

    def __init__(self, data: Data, call: Call, epoch: int, tf32: bool) -> None:
        self.data, self.call = data, call
        case, dtype = data.case, data.dtype
        wholes = data.parameters(call.module, epoch)
        self.outputs: dict[str, Sum] = {}
        self.projections: list[Projection] = []
        flowing = Ball.exact(data.input(call))
        if case.normalization:
            eps = float(case.eps)
            self.norm = Norm(flowing.mid, wholes["gamma"], wholes.get("beta"), eps, case.zero_centered)
            self.outputs["ln_out"] = self.outputs["output"] = Sum.of(self.norm.output)
            flowing = self.norm.output.maybe_rounded(dtype) if case.projections else flowing
        for gemm in range(len(case.projections)):
            if gemm:
                z = self.outputs["output"].closed().maybe_rounded(dtype)
                params = TUNED_ACTIVATION if case.tuned else {}
                self.activation = Activation(z, case.activation, case.gated, params, dtype)
                flowing = self.activation.output.maybe_rounded(dtype)
            returned = case.bias == "returned" and gemm == len(case.projections) - 1
            bias = None if returned else wholes.get(f"bias{gemm}")
            self.projections.append(
                Projection(flowing, wholes[f"weight{gemm}"], call.splits, tf32 and dtype == torch.float32)
            )
            self.outputs["output"] = self.projections[-1].forward(bias, dtype)

    @cached_property
    def gradients(self) -> dict[str, Sum]:
        data, call, case, dtype = self.data, self.call, self.data.case, self.data.dtype
        found: dict[str, Sum] = {}
        flowing = Ball.exact(data.grad_output(call))
        for gemm, projection in reversed(list(enumerate(self.projections))):
            dx, found[f"weight{gemm}"], found[f"bias{gemm}"] = projection.backward(flowing)
            if gemm:
                flowing = self.activation.backward(dx.closed().maybe_rounded(dtype)).maybe_rounded(dtype)
            elif case.normalization:
                if case.ln_out != "off":
                    dx = dx.maybe_rounded(dtype) + Sum.of(Ball.exact(data.grad_ln_out(call)))
                flowing = dx.closed().maybe_rounded(dtype)
        if case.normalization:
            through_norm, found["gamma"], found["beta"] = self.norm.backward(flowing)
            dx = Sum.of(through_norm)
        if case.bias == "returned":
            found["bias1" if case.layer in MLP else "bias0"] = Sum.of(
                Ball.exact(data.grad_returned_bias(call))
            )
        return {name: total.repeated(case.repeat) for name, total in found.items()} | {"input": dx}
