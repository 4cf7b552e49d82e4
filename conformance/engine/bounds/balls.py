"""Arithmetic on values with a bound on their error.

A `Ball` holds the exact result of a computation, and how far from it a correct implementation can be. A
`Sum` is an fp32 accumulation that is still open, so that it can be continued in any order. A radius that
is NaN or infinite means that nothing is known.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from conformance.engine.floats import SMALLEST_NORMAL, U32, Array, by_numpy, grid, library, rounded, ulp

# The relative error allowed to one fp32 operation. It is twice the unit roundoff because tensor cores
# truncate: K products cost at most 1.4 K unit roundoffs on Ampere, and fewer on Hopper.
STEP = 2 * U32
# Stands for zeros of any shape. Most fields hold it, and the arithmetic on them is skipped.
ZERO = torch.zeros((), dtype=torch.float64)
# Only a statistical verdict reads `var`. While this is off, it stays ZERO.
WITH_VARIANCE = ContextVar("with_variance", default=True)


def plus(a: Tensor, b: Tensor) -> Tensor:
    return b if a is ZERO else a if b is ZERO else a + b


def _times_square(var: Tensor, factor: Tensor) -> Tensor:
    return ZERO if var is ZERO else var * factor * factor


def _with_rounding(var: Tensor, values: Tensor, dtype: torch.dtype, count: int = 1) -> Tensor:
    return plus(var, ulp(values, dtype).square_().mul_(count / 12)) if WITH_VARIANCE.get() else var


@by_numpy
def _radius_if_rounded(mid: Array, rad: Array, dtype: torch.dtype) -> Array:
    maximum = library(mid).maximum
    return maximum(rad, maximum(rounded(mid + rad, dtype) - mid, mid - rounded(mid - rad, dtype)))


@by_numpy
def _moves_if_rounded(mid: Array, error: Array, below: Array, above: Array, dtype: torch.dtype) -> Array:
    """A sum's `below` and `above`, after one more rounding."""
    maximum, low, high = library(mid).maximum, mid - error, mid + error
    return maximum(below, low - rounded(low - below, dtype)), maximum(
        above, rounded(high + above, dtype) - high
    )


@by_numpy
def _slip(magnitude: Array, steps: Array, grid: float) -> Array:
    slip = steps * (STEP * magnitude + SMALLEST_NORMAL)
    return library(slip).where(magnitude < grid / U32, 0.0, slip) if grid >= SMALLEST_NORMAL else slip


class _Tensors:
    mid: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Moves, slices or reshapes every tensor alike."""
        values = (function(v) if isinstance(v, Tensor) and v is not ZERO else v for v in self._values())
        return type(self)(*values)

    def __getitem__(self, index: Any) -> Self:
        return self.map(lambda tensor: tensor[index])

    @classmethod
    def join(cls, function: Callable[[list[Tensor]], Tensor], parts: list[Self]) -> Self:
        def joined(column: tuple[Any, ...]) -> Any:
            if not isinstance(column[0], Tensor):
                return min(column)
            if all(tensor is ZERO for tensor in column):
                return ZERO
            pairs = zip(column, parts, strict=True)
            return function([torch.zeros_like(part.mid) if one is ZERO else one for one, part in pairs])

        return cls(*map(joined, zip(*(part._values() for part in parts), strict=True)))

    def _values(self: Any) -> list[Any]:
        return [getattr(self, name) for name in self.__dataclass_fields__]


@dataclass(frozen=True)
class Ball(_Tensors):
    mid: Tensor
    rad: Tensor  # the worst case
    var: Tensor  # the variance of the error, if every permitted 16-bit rounding is made

    @staticmethod
    def exact(values: Tensor) -> "Ball":
        return Ball(values, ZERO, ZERO)

    @cached_property
    def is_exact(self) -> bool:
        return self.rad is ZERO or not self.rad.count_nonzero()

    @cached_property
    def reach(self) -> Tensor:
        """The largest magnitude that a computed value can have."""
        return plus(self.mid.abs(), self.rad)

    @cached_property
    def grid(self) -> float:
        """The largest power of two that divides every value, or 0 if they are not known exactly."""
        return grid(self.mid) if self.is_exact else 0.0

    @cached_property
    def nonzero(self) -> Tensor:
        return self.reach.bool().double()

    @cached_property
    def transposed(self) -> "Ball":
        ball = self.map(torch.t)
        vars(ball).update(grid=self.grid, reach=self.reach.T, nonzero=self.nonzero.T)
        return ball

    def widened(self, error: Tensor) -> "Ball":
        return Ball(self.mid, plus(self.rad, error), self.var)

    def __neg__(self) -> "Ball":
        return Ball(-self.mid, self.rad, self.var)

    def __add__(self, other: "Ball") -> "Ball":
        ball = Ball(self.mid + other.mid, plus(self.rad, other.rad), plus(self.var, other.var))
        # Adding an exact zero is exact.
        return ball.widened(STEP * ball.reach * torch.minimum(self.reach, other.reach).bool())

    def __sub__(self, other: "Ball") -> "Ball":
        return self + -other

    def __mul__(self, other: "Ball") -> "Ball":
        reach = other.reach
        most = self.reach * reach
        rad = ZERO if self.rad is ZERO else self.rad * reach
        rad = rad if other.rad is ZERO else plus(rad, self.mid.abs() * other.rad)
        rad = plus(rad, STEP * most).add_(most.sign(), alpha=SMALLEST_NORMAL)
        var = plus(_times_square(self.var, other.mid), _times_square(other.var, self.mid))
        return Ball(self.mid * other.mid, rad, var)

    def maybe_rounded(self, dtype: torch.dtype) -> "Ball":
        """The value as it is, or rounded to `dtype`: either is permitted."""
        if dtype == torch.float32:
            return self
        rad = _radius_if_rounded(self.mid, self.rad, dtype)
        return Ball(self.mid, rad, _with_rounding(self.var, self.mid, dtype))

    def maybe_tf32(self) -> "Ball":
        """The value as it is, or rounded or truncated to TF32's 10 fraction bits."""
        spacing = ulp(self.reach, torch.float32) * 2**13
        fits = (self.rad == 0) & (self.mid % spacing == 0)
        return self.widened(spacing.masked_fill(fits, 0))

    def through(self, function: Callable[[Tensor], Tensor], curvature: Tensor | float = 0.0) -> "Ball":
        """A function that is monotone, or whose second derivative is at most `curvature`."""
        mid = function(self.mid)
        ends = (function(self.mid + self.rad) - mid).abs(), (function(self.mid - self.rad) - mid).abs()
        rad = torch.maximum(*ends) + curvature * self.rad**2 / 8 + 0 * self.rad
        if self.var is ZERO:
            return Ball(mid, rad, ZERO)
        return Ball(mid, rad, _times_square(self.var, rad / self.rad.clamp_min(SMALLEST_NORMAL)))

    def stepped(self, test: Callable[[Tensor], Tensor]) -> "Ball":
        """1 where a monotone test holds, else 0. Near the corner, either side may be taken."""
        ball = self.through(lambda values: test(values).double())
        return replace(ball, var=ball.rad**2) if WITH_VARIANCE.get() else ball


@dataclass(frozen=True)
class Sum(_Tensors):
    mid: Tensor
    rad: Tensor  # what the terms' own errors add up to
    var: Tensor
    magnitude: Tensor  # the sum of the terms' magnitudes
    steps: Tensor  # how many operations may round
    below: Tensor  # how far a permitted rounding of a partial sum can lower the result,
    above: Tensor  # and raise it
    grid: float  # a power of two that divides every term, or 0

    @staticmethod
    def of(ball: Ball) -> "Sum":
        return Sum(ball.mid, ball.rad, ball.var, ball.reach, ZERO, ZERO, ZERO, ball.grid)

    @staticmethod
    def product(a: Ball, b: Ball) -> "Sum":
        """The matrix product, summed in fp32 in any order."""
        rad = var = ZERO
        if not a.is_exact:
            rad, var = a.rad @ b.reach, ZERO if a.var is ZERO else a.var @ b.mid**2
        if not b.is_exact:
            rad, var = plus(rad, a.mid.abs() @ b.rad), var if b.var is ZERO else plus(var, a.mid**2 @ b.var)
        terms = a.nonzero @ b.nonzero
        quantum = a.grid * b.grid if a.is_exact and b.is_exact else 0.0
        return Sum(a.mid @ b.mid, rad, var, a.reach @ b.reach, terms + terms.sign(), ZERO, ZERO, quantum)

    @staticmethod
    def along(ball: Ball, dim: int) -> "Sum":
        total = Sum.of(ball).map(lambda tensor: tensor.sum(dim))
        return replace(total, steps=ball.nonzero.sum(dim))

    def __add__(self, other: "Sum") -> "Sum":
        mid, rad, var, magnitude, steps, below, above = map(plus, self._values()[:-1], other._values()[:-1])
        steps = plus(steps, torch.minimum(self.magnitude, other.magnitude).bool().double())
        return Sum(mid, rad, var, magnitude, steps, below, above, min(self.grid, other.grid))

    def repeated(self, times: int) -> "Sum":
        """Every term, `times` over."""
        return self if times == 1 else self.map(lambda tensor: tensor * times)

    @cached_property
    def error(self) -> Tensor:
        """The bound on the accumulator's error. It is 0 where fp32 holds every partial sum exactly."""
        return plus(self.rad, _slip(self.magnitude, self.steps, self.grid))

    def maybe_rounded(self, dtype: torch.dtype) -> "Sum":
        """The sum so far may be rounded to `dtype` before it goes on."""
        if dtype == torch.float32:
            return self
        below, above = _moves_if_rounded(self.mid, self.error, self.below, self.above, dtype)
        var = _with_rounding(self.var, self.mid, dtype)
        total = Sum(self.mid, self.rad, var, self.magnitude, self.steps, below, above, self.grid)
        vars(total)["error"] = self.error
        return total

    def with_partial_roundings(self, count: int, dtype: torch.dtype) -> "Sum":
        """`count` partial sums, in an order that is not known, may be rounded to `dtype`."""
        if count <= 0 or dtype == torch.float32:
            return self
        info = torch.finfo(dtype)
        largest = self.magnitude * (1 + count * info.eps) + self.below + self.above
        slack = (count * ulp(largest, dtype) / 2).masked_fill(largest > info.max, math.inf)
        var = _with_rounding(self.var, self.mid, dtype, count)
        return replace(self, var=var, below=self.below + slack, above=self.above + slack)

    def closed(self) -> Ball:
        partial = ZERO if self.below is self.above is ZERO else torch.maximum(self.below, self.above)
        return Ball(self.mid, plus(self.error, partial), self.var)
