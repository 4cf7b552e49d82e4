"""The tests on one tensor. A score is an element's error divided by the noise there.

A fault is a few large scores (a dropped term), many middling ones (a narrow accumulator), or small ones that
lean one way (a wrong constant, truncation). Each limit comes from how the reference's noisy runs score,
and is widened where the reference itself, run in its own dtypes, scores worse.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from conformance.anylayer.noise_model import RUNS, Expectation
from conformance.virtual_gpu.operations import bypassed

FALSE_ALARM = 1e-4  # per test, were the subject as noisy as the model; few are
RMS_LIMIT = 1.7  # a subject may round about three times as often as the reference
OWN_MARGIN = 1.5  # on the reference's own score
# Leans that rounding to nearest can have, as when a small addend is lost: in unit roundoffs over a whole
# tensor and over one row or column (which may share a rounded factor), and in scores for the mean error.
TENSOR_LEAN, LINE_LEAN, MEAN_LEAN = 0.15, 2.0, 0.3


@dataclass
class Result:
    used: float  # above 1 is a failure
    message: str


def quantile(tests: int) -> float:
    """A bound on the largest of `tests` Student's t values, whose variances came from RUNS samples."""
    return math.sqrt(RUNS * ((tests / FALSE_ALARM) ** (2 / RUNS) - 1))


@dataclass
class Lean:
    """Least-squares fits of scores to a direction, as sums, so that those of several trials can be added."""

    weight: Tensor
    subject: Tensor
    samples: Tensor
    jumps: Tensor  # a sum of squares
    own: Tensor
    floor: Tensor  # the variance that errors without any correlation would give

    @staticmethod
    def of(expected: Expectation, scores: Tensor, direction: Tensor, dims: tuple[int, ...]) -> "Lean":
        def fit(values: Tensor) -> Tensor:
            return (values * direction).sum(dims)

        weight = fit(direction)
        jumps = sum((fit(jump).square() for jump in expected.jumps), torch.zeros_like(weight))
        return Lean(
            weight,
            fit(scores),
            torch.stack([fit(sample) for sample in expected.samples]),
            jumps / max(len(expected.jumps), 1),
            torch.stack([fit(own) for own in expected.own]),
            weight * max(_rms(expected, expected.own[0]), 1.0) ** 2,
        )

    def __add__(self, other: "Lean") -> "Lean":
        return Lean(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def test(self, allowance: float) -> tuple[float, int, float]:
        """The largest share of the limit, the fit that used it, and that fit's slope."""
        spread = (self.samples.square().mean(0).maximum(self.floor) + self.jumps / 4).sqrt()
        limit = quantile(self.weight.numel()) * spread + allowance * self.weight
        low, high = self.own.amin(0).clamp(max=0), self.own.amax(0).clamp(min=0)
        used = ((self.subject - self.subject.clamp(low, high)).abs() / limit).nan_to_num(0.0)
        used = used.where(
            self.weight > 1e-200, 0.0
        ).flatten()  # below that, the squares in the limit underflow
        worst = int(used.argmax())
        return float(used[worst]), worst, float((self.subject / self.weight).flatten()[worst])


@bypassed()
def scale_lean(expected: Expectation, values: Tensor, dims: tuple[int, ...] = (0, 1)) -> Lean:
    return Lean.of(expected, _scores(expected, values), _signal(expected), dims)


def scale_result(lean: Lean, unit: float, where: str = "") -> Result:
    used, index, slope = lean.test((LINE_LEAN if where else TENSOR_LEAN) * unit)
    place = f" in {where} {index}" if where else ""
    size = f"{abs(slope):.2%}" if abs(slope) >= 1e-4 else f"{abs(slope) * 1e6:.3g} parts in a million"
    words = f"is too {'large' if slope > 0 else 'small'} by {size}{place}"
    return Result(used, f"{words}, {used:.3g} times what rounding explains")


@bypassed()
def judge(expected: Expectation, values: Tensor) -> Result:
    """The worst of the tests, in the words of the one that describes the error best."""
    if wrong := _special_values(expected, values):
        return Result(math.inf, wrong)
    scores = _scores(expected, values)
    if not expected.unit:
        return (
            Result(math.inf, wrong_elements(expected, values, scores != 0, scores))
            if scores.any()
            else Result(0, "")
        )
    lean = scale_lean(expected, values)
    scale = scale_result(lean, expected.unit)
    results = [_largest(expected, values, scores), scale, _overall(expected, scores), _mean(expected, scores)]
    if min(scores.shape) > 1:
        results += [
            scale_result(scale_lean(expected, values, (dim,)), expected.unit, where)
            for dim, where in ((1, "row"), (0, "column"))
        ]
    worst = max(results, key=lambda result: result.used)
    if worst.used <= 1:
        return worst
    if not torch.where(expected.judged, values, 0.0).any():
        return Result(worst.used, "is all zeros")
    residue = scores - float(lean.subject / lean.weight) * _signal(expected)
    if scale.used > 1 and _rms(expected, residue) < max(RMS_LIMIT, _rms(expected, scores) / 10):
        return Result(worst.used, scale.message)
    return Result(worst.used, (results[0] if results[0].used > 1 else worst).message)


def _signal(expected: Expectation) -> Tensor:
    return torch.where(expected.judged, expected.exact / expected.sigma, 0.0)


def _overflowed(expected: Expectation, values: Tensor) -> Tensor:
    """Where infinity is right, because the exact value does not fit the dtype."""
    beyond = expected.exact.abs() + quantile(1) * expected.sigma > expected.largest
    return beyond & (values == expected.exact.sign() * math.inf)


def _scores(expected: Expectation, values: Tensor) -> Tensor:
    return torch.where(_overflowed(expected, values), 0.0, expected.scores(values)).clamp(-1e100, 1e100)


def _rms(expected: Expectation, scores: Tensor) -> float:
    return math.sqrt(float(scores.double().square().sum()) / max(int(expected.judged.sum()), 1))


def _special_values(expected: Expectation, values: Tensor) -> str:
    same = (values == expected.exact) | (values.isnan() & expected.exact.isnan())
    wrong = expected.judged & ~values.isfinite() & ~_overflowed(expected, values)
    wrong |= expected.special & ~same
    if not wrong.any():
        return ""
    infinite = wrong & expected.judged & values.isinf()
    # Where there is one, an infinity is the element to show: the NaNs follow from it.
    words = wrong_elements(expected, values, wrong, wrong.double() + infinite)
    return f"{words}; that looks like an overflow, or a division by zero" if infinite.any() else words


def wrong_elements(expected: Expectation, values: Tensor, wrong: Tensor, scores: Tensor) -> str:
    worst = int(scores.abs().argmax())
    shape = expected.shape if math.prod(expected.shape) == values.numel() else (*expected.shape, 2)
    got, due = (float(tensor.flatten()[worst]) for tensor in (values, expected.exact))
    if wrong.numel() == 1:
        return f"is {got:.8g}, where {due:.8g} is due"
    words = f"is wrong in {int(wrong.sum()):,} of {wrong.numel():,} elements"
    for dim, noun in ((1, "row"), (0, "column")):
        lines = wrong.any(dim).nonzero().flatten().tolist()
        if lines[-1] - lines[0] < wrong.shape[1 - dim] // 2 and len(shape) > 1:
            words += (
                f", in {noun} {lines[0]}" if len(lines) == 1 else f", in {noun}s {lines[0]} to {lines[-1]}"
            )
    index = [int(i) for i in np.unravel_index(worst, shape)]
    return f"{words}: at {index} it is {got:.8g}, where {due:.8g} is due"


def _largest(expected: Expectation, values: Tensor, scores: Tensor) -> Result:
    limit = max(quantile(scores.numel()), OWN_MARGIN * float(expected.own[0].abs().max()))
    limit = max(limit, quantile(1) * _rms(expected, expected.own[0]))
    used = float(scores.abs().max()) / limit
    if used <= 1:
        return Result(used, "")
    words = wrong_elements(expected, values, scores.abs() > limit, scores)
    return Result(used, f"{words}, {used:.3g} times as far as rounding explains")


def _overall(expected: Expectation, scores: Tensor) -> Result:
    # Where many elements share a rounding, their RMS varies from run to run as if they were few.
    spread = float(np.std([_rms(expected, sample) for sample in expected.samples]))
    spread = max(spread, (2 * max(int(expected.judged.sum()), 1)) ** -0.5)
    limit = (RMS_LIMIT + quantile(1) * spread) * max(_rms(expected, expected.own[0]), 1.0)
    rms = _rms(expected, scores)
    return Result(rms / limit, f"is too noisy: its errors are {rms:.3g} times those that rounding causes")


def _mean(expected: Expectation, scores: Tensor) -> Result:
    used, _, slope = Lean.of(expected, scores, expected.judged.double(), (0, 1)).test(MEAN_LEAN)
    return Result(
        used, f"is too {'high' if slope > 0 else 'low'} on average, {used:.3g} times what rounding explains"
    )


def is_strayed_from(expected: Expectation) -> bool:
    """Whether the reference, as it runs, would fail without the margin that its own score gives."""
    own = expected.own[0]
    return own.numel() > 16 and _rms(expected, own) > 2 * RMS_LIMIT
