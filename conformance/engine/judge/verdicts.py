"""Compares one tensor with what the contract allows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from conformance.engine.bounds.balls import ZERO, Sum
from conformance.engine.floats import Array, by_numpy, library, rounded, ulp
from conformance.runs.records import Kind

# Correct layers that make every permitted rounding have an RMS of about 1, in units of the modelled noise.
RMS_LIMIT = 2.0
# A scale error counts if it exceeds this share of the dtype's unit roundoff plus this many standard errors.
SCALE_LIMIT, SCALE_ERRORS = 0.2, 8.0
FEWEST_SAMPLES = 1024
# The reference and the bounds each compute the exact result in float64, and so differ by about 2^-29 of an
# fp32 bound. That would exclude a result that a permitted rounding has made exactly zero.
FLOAT64_NOISE = 2.0**-20


@by_numpy
def _interval(exact: Array, error: Array, below: Array, above: Array, dtype: torch.dtype) -> Array:
    """Its two ends, and where they bound anything. That is None if they do everywhere."""
    xp, reach = library(exact), error * (1 + FLOAT64_NOISE)
    low, high = exact - (reach + below), exact + (reach + above)
    bounded = None
    if not math.isfinite((high - low).sum()):
        # A permitted rounding that overflows opens one side. The other still excludes a saturated result.
        bounded = (xp.isfinite(low) | xp.isfinite(high)) & (low <= high)
    return xp.minimum(low, rounded(low, dtype)), xp.maximum(high, rounded(high, dtype)), bounded


@by_numpy
def _inside(observed: Array, low: Array, high: Array) -> bool:
    return bool(((observed >= low) & (observed <= high)).all())


@by_numpy
def _share_used(
    observed: Array, exact: Array, error: Array, dtype: torch.dtype, *moves: Array
) -> float | None:
    """`moves` are `above` and `below`, if there are any."""
    if not error.any():
        return None
    xp, offset = library(observed), observed - exact
    beyond = abs(offset) - xp.where(offset > 0, *moves) if moves else abs(offset)
    share = (beyond - ulp(observed, dtype) * 0.5) / error
    return max(0.0, float(xp.where(xp.isfinite(share), share, 0.0).max()))


class Allowed:
    """The results between round(exact - bound) and round(exact + bound).

    Where the exact result is not finite, so must the observed one be, unless `nan_may_vanish`.
    """

    def __init__(self, exact: Tensor, total: Sum, dtype: torch.dtype, nan_may_vanish: bool = False) -> None:
        self.exact, self.total, self.dtype = exact, total, dtype
        self.error, self.nan_may_vanish = total.error, nan_may_vanish
        self.low, self.high, self._bounded = _interval(exact, self.error, total.below, total.above, dtype)
        self.everywhere = self._bounded is None

    @cached_property
    def bounded(self) -> Tensor:
        return torch.ones_like(self.low, dtype=torch.bool) if self.everywhere else self._bounded

    @cached_property
    def nonfinite(self) -> Tensor:
        return ~self.exact.isfinite() & (not self.nan_may_vanish)

    @property
    def kind(self) -> Kind:
        return "bounded" if self.error[self.bounded].any() else "bitwise"

    def wrong(self, observed: Tensor) -> Tensor:
        """Which elements break the bound. NaN is inside no interval."""
        inside = (observed >= self.low) & (observed <= self.high)
        if self.everywhere:
            return ~inside
        return (self.bounded & ~inside) | (self.nonfinite & observed.isfinite())

    def admits(self, observed: Tensor) -> bool:
        if self.everywhere:
            return _inside(observed, self.low, self.high)
        return not self.wrong(observed).any()

    def informative(self, previous: Tensor | None) -> bool:
        """Whether an unwritten buffer, zeros and the previous answer would each have failed.

        An answer that really is zero, or really is the previous one, cannot be told from itself.
        """
        if not (self.exact.numel() and (self.everywhere or self.bounded.any())):
            return not self.exact.numel() or bool(self.nonfinite.any())
        lazy = [torch.zeros_like(self.exact)]
        if previous is not None and previous.shape == self.exact.shape:
            lazy.append(previous)
        return all(
            not self.admits(answer) or torch.equal(answer[self.bounded], self.exact[self.bounded])
            for answer in lazy
        )

    def used(self, observed: Tensor) -> float | None:
        """The largest share of the bound that is needed beside the permitted roundings."""
        below, above = self.total.below, self.total.above
        moves = () if below is above is ZERO else (above, below)
        return _share_used(observed, self.exact, self.error, self.dtype, *moves)


@dataclass(frozen=True)
class Noise:
    """An error, measured against the noise that the permitted roundings cause."""

    rms: float
    scale: float  # the best-fit relative error of the whole tensor
    scale_limit: float
    rms_limit: float = RMS_LIMIT

    @property
    def used(self) -> float:
        return max(self.rms / self.rms_limit, abs(self.scale) / self.scale_limit)


def noise(
    observed: Tensor,
    allowed: Allowed,
    activation_dtype: torch.dtype,
    rounded_reference: Callable[[], Tensor] | None = None,
) -> Noise | None:
    """None if there are too few elements to say.

    With `rounded_reference`, rows or columns may repeat, as live ones do. Their errors are then alike, and
    add up. The roundings of a correct result show how much.
    """
    if observed.numel() < FEWEST_SAMPLES:
        return None
    variance = allowed.total.var + ulp(allowed.exact, allowed.dtype) ** 2 / 12
    usable = allowed.bounded & (allowed.total.var > 0) & observed.isfinite()
    if int(usable.sum()) < FEWEST_SAMPLES:
        return None
    sigma = variance[usable].sqrt()
    error, signal = (observed - allowed.exact)[usable] / sigma, allowed.total.mid[usable] / sigma
    power = float(signal.square().sum())
    if not power:
        return None
    standard_error = 1 / math.sqrt(power)
    if rounded_reference:
        weights = (allowed.total.mid / variance.sqrt()).abs().where(usable, 0).flatten(0, -2)
        standard_error = max(float(weights.sum(dim).norm()) for dim in (0, 1)) / power
    limit = SCALE_LIMIT * torch.finfo(activation_dtype).eps / 2 + SCALE_ERRORS * standard_error
    measured = Noise(float(error.square().mean().sqrt()), float((error * signal).sum()) / power, limit)
    if (
        measured.used > 1
        and rounded_reference
        and (own := noise(rounded_reference(), allowed, activation_dtype))
    ):
        return replace(
            measured, scale_limit=limit + 2 * abs(own.scale), rms_limit=RMS_LIMIT * max(1.0, own.rms)
        )
    return measured
