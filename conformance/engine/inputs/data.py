"""Every value that a case feeds in, as float64 tensors that its dtype can hold exactly."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.program import Call
from conformance.engine.floats import DTYPES, OPERAND_DTYPES, SMALLEST_NORMAL, Array, by_numpy, rounded, ulp
from conformance.engine.inputs.bitstream import Shape, Stream
from conformance.engine.inputs.operands import source_of, stated
from conformance.layers.description import Layer, Parameter

Draw = Callable[[Stream, Shape], Tensor]
SWING = (0, -3, 2, -5, 1)  # exponents: a delayed scale is by turns too large and too small


@by_numpy
def _flushed(values: Array, dtype: torch.dtype) -> Array:
    values = rounded(values, dtype)
    values[abs(values) < SMALLEST_NORMAL] = 0
    return values


def _extreme(values: Tensor, drift: str, is_gradient: bool) -> Tensor:
    if drift in ("inf", "nan"):
        values[-1:, -1] = -math.inf if drift == "inf" else math.nan
        return values
    if drift == "zero":
        return values * 0
    return values if is_gradient else values * (2.0**100 if drift == "huge" else 2.0**-123)


class Data:
    """The subject and the reference get copies of these, never the tensors themselves."""

    def __init__(self, case: Case, device: str = "cpu") -> None:
        self.case, self.layer = case, case.description
        self.device = device
        self.dtype = DTYPES[case.dtype]
        self._source = source_of(case)
        self._layers = functools.cache(self.layer.for_call)
        self._shapes = functools.cache(lambda index, rows: self._layers(index).shapes(rows))
        self._made: dict[str, Any] = {}

    def parameters(self, module: int, iteration: int) -> dict[str, Tensor]:
        """The whole tensors of one module. They are new in each optimizer step."""
        key = f"parameters/{0 if self.case.graph == 'tied' else module}/{iteration}"
        if key not in self._made:
            wholes = {
                name: getattr(self._source, whole.role)(self._stream(f"{key}/{name}"), whole.shape)
                for name, whole in self.layer.wholes.items()
            }
            self._source.finish(wholes)
            if self.case.fp8:
                self._drift_parameters(wholes, iteration)
            for name, initial in self.layer.initial_values().items() if self.case.zero_centered else ():
                if self.layer.wholes[name].role == "gamma" and not initial:
                    wholes[name] -= 1
            self._made[key] = {name: self._representable(values) for name, values in wholes.items()}
        return self._made[key]

    def parameter(self, parameter: Parameter, module: int, iteration: int) -> Tensor:
        return self.parameters(module, iteration)[parameter.whole][parameter.index]

    def returned_bias(self, call: Call) -> Tensor:
        """A row for each group."""
        parts = [p for p in self.layer.parameters.values() if p.whole == self.layer.returned_bias]
        values = [self.parameter(part, call.module, call.iteration).flatten() for part in parts]
        return torch.cat(values).view(self.layer.groups, -1)

    def parameter_shapes(self) -> dict[str, Shape]:
        return {name: parameter.shape for name, parameter in self.layer.parameters.items()}

    def layer_of(self, call: Call) -> Layer:
        return self._layers(call.index)

    def shape(self, call: Call, name: str) -> Shape:
        """Of an input or an output. A layer with rows has matrices."""
        return self._shapes(0 if self.layer.has_rows else call.index, sum(call.splits))[name]

    def dtype_of(self, name: str) -> torch.dtype:
        """Of an operand or an output."""
        return OPERAND_DTYPES.get(self.layer.dtypes.get(name, ""), self.dtype)

    def constants(self, call: Call) -> dict[str, Tensor]:
        return {
            name: self._draw(f"{name}/{call.index}", self._operand(call, name), operand.shape, name)
            if operand.values is None
            else stated(operand, dtype=torch.float64, device=self.device)
            for name, operand in self.layer_of(call).constants.items()
        }

    def _operand(self, call: Call, name: str) -> Draw:
        return lambda stream, shape: self._source.operand(stream, shape, name, self.layer_of(call))

    def input(self, call: Call, name: str) -> Tensor:
        values = self._drifting(f"{name}/{call.index}", self._operand(call, name), call, name, 0)
        return values[-1:].expand_as(values) if self.case.x == "broadcast" else values

    def grad_outputs(self, call: Call) -> dict[str, Tensor]:
        """The gradient of each result that is used, but for a returned bias."""
        values = self._drifting(
            f"grad_output/{call.index}", self._operand(call, "grad_output"), call, "output", 2
        )
        if self.case.dy == "pooled":
            values = values[-1:].expand_as(values)
        elif self.case.dy == "broadcast":
            values = torch.full_like(values, -1.5)
        others = () if self.case.unused else self.layer.outputs[1:]
        return {"output": values} | {n: self.grad(f"{n}/{call.index}", self.shape(call, n)) for n in others}

    def grad_returned_bias(self, call: Call) -> Tensor:
        return self.grad(f"bias/{call.index}", (len(call.splits), self.shape(call, "output")[-1]))

    def grad_residual(self, call: Call) -> Tensor:
        """Of a branch from the first input. Where the shapes allow, it is the very gradient of the output."""
        shape = self.shape(call, next(iter(self.layer.inputs)))
        if shape == self.shape(call, "output"):
            return self.grad_outputs(call)["output"]
        return self.grad(f"residual/{call.index}", shape)

    def main_grad(self, label: str, iteration: int, shape: Shape) -> Tensor:
        """What the buffer holds at first."""
        return self.grad(f"main/{label}/{iteration}", shape)

    def grad_embedding(self, call: Call, shape: Shape) -> Tensor:
        return self.grad(f"embedding/{call.index}", shape)

    def grad(self, key: str, shape: Shape) -> Tensor:
        return self._draw(f"grad/{key}", self._source.grad, shape)

    def before_autocast(self, values: Tensor) -> Tensor:
        """fp32 values that round to `values` but do not truncate to them."""
        nudge = self._stream("autocast").integers(tuple(values.shape), -3, 3).to(values.device) / 16
        return torch.where(values == 0, values, values + nudge * ulp(values.contiguous(), self.dtype))

    def _drifting(self, key: str, draw: Draw, call: Call, name: str, phase: int) -> Tensor:
        def drifting(stream: Stream, shape: Shape) -> Tensor:
            values = draw(stream, shape)
            if not self.case.fp8:
                return values
            if self.case.drift != "swing" and call.iteration == 1:
                return _extreme(values, self.case.drift, is_gradient=bool(phase))
            return values * 2.0 ** SWING[(call.index + phase) % len(SWING)]

        return self._draw(key, drifting, self.shape(call, name), name)

    def _drift_parameters(self, wholes: dict[str, Tensor], iteration: int) -> None:
        for name, values in wholes.items():
            role = self.layer.wholes[name].role
            if role == "bias":  # beside FP8 operands, a bias may be added as bf16
                wholes[name] = rounded(values, torch.bfloat16)
            else:
                values *= 2.0 ** (0, -2, 1)[(iteration + (role == "weight")) % 3]

    def _draw(self, key: str, draw: Draw, shape: Shape, name: str = "") -> Tensor:
        if key not in self._made:
            self._made[key] = self._representable(draw(self._stream(key), shape), name)
        return self._made[key]

    def _stream(self, key: str) -> Stream:
        return Stream(f"{self.case.seed}/{key}")

    def _representable(self, values: Tensor, name: str = "") -> Tensor:
        dtype = self.dtype_of(name)
        values = _flushed(values, dtype) if dtype.is_floating_point else values.to(dtype).double()
        return values.to(self.device)
