"""Says what a wrong tensor looks like, and where it is wrong."""

import math
from collections.abc import Iterable
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.engine.bounds.balls import Sum
from conformance.engine.floats import rounded, ulp
from conformance.engine.judge.verdicts import Allowed
from conformance.runs.records import WrongMap

UNWRITTEN = (
    "NaN where a number is due: unwritten memory, old values that were read, or inf / inf and the like"
)
FP16_OVERFLOW = "an fp16 overflow: some value on the way was beyond 65,504"
OVERFLOW = "an infinity where a number is due: an overflow, or a division by zero"
SATURATED = "an fp16 overflow was stored as 65,504, and not as an infinity"
OLD_NAN = "NaN in the old values survived the overwrite"
HIDDEN_NAN = "a NaN or an infinity was hidden"
UNCHANGED = "unchanged: the gradient never arrived"
ZERO = "all zeros"
OVERWRITTEN = "overwritten instead of added"
ADDED = "added instead of overwritten"
TWICE = "counted twice"
USE_LOST = "one use of the weight is missing"
STALE = "a stale value from an earlier step"
ROUNDED_EARLY = "rounded early"
ZERO_BY_OVERFLOW = "all zeros, as after an fp16 overflow in a sum of squares"
BOOKKEEPING = (OVERWRITTEN, ADDED, UNCHANGED, TWICE, USE_LOST, STALE, OLD_NAN)

FP16_MAX = torch.finfo(torch.float16).max
# The NaN with which torch fills new memory, as float64. Arithmetic on x86 and on a GPU makes other ones.
FILL_BITS = 0x7FF8 << 48
ONE_EXPERT, LAST_ROWS, LAST_COLUMNS = "one expert only", "the last rows only", "the last columns only"
MAP_CELLS = 48
FEWEST_FOR_A_FACTOR = 4  # elements; any error in a single one is a factor


def describe(
    observed: Tensor,
    allowed: Allowed,
    activation_dtype: torch.dtype,
    before: Tensor | None = None,
    parts: list[Sum] | None = None,
    previous: Tensor | None = None,
    splits: tuple[int, ...] = (),
    inputs: Iterable[Tensor] = (),
    earlier: Iterable[str] = (),
) -> str:
    """`before` is what an accumulator held, and `parts` are the gradients that were due to it.

    `earlier` are the patterns of what has already gone wrong in the case.
    """
    wrong, exact = allowed.wrong(observed), allowed.exact
    sound = allowed.bounded if before is None else allowed.bounded & before.isfinite()
    if before is not None and not wrong[before.isfinite()].any():
        return OLD_NAN
    if not allowed.bounded[wrong].any():
        return HIDDEN_NAN
    in_fp16 = torch.float16 in (activation_dtype, allowed.dtype)
    if in_fp16 and (observed[wrong].abs() == FP16_MAX).all():
        return SATURATED
    largest_input = max(map(_largest, inputs), default=0.0)

    def resembles(guess: Tensor) -> bool:
        miss = (observed - guess)[sound].norm()
        return bool(miss.isfinite() and miss <= 0.05 * (observed - exact)[sound].norm())

    start = torch.zeros_like(exact) if before is None else before
    guesses = [(ZERO, torch.zeros_like(exact))]
    if before is not None:
        guesses = [(UNCHANGED, before), (OVERWRITTEN, exact - before), (ADDED, exact + before), *guesses]
    guesses.append((TWICE, 2 * exact - start))
    if parts and len(parts) > 1:
        guesses += [(USE_LOST, exact - part.mid) for part in parts]
    if previous is not None and previous.shape == exact.shape:
        guesses.append((STALE, previous))
    for name, guess in guesses:
        if wrong[sound].any() and resembles(guess):
            return ZERO_BY_OVERFLOW if name == ZERO and in_fp16 and largest_input**2 > FP16_MAX else name

    place = place_of(as_matrix(wrong).any(1), as_matrix(wrong).any(0), splits)
    if not observed[wrong].isfinite().all():
        # A sum of a few such results, or of a few products of such inputs, does not fit.
        near_the_top = max(_largest(exact), largest_input**2) > FP16_MAX / 4
        near_the_top |= any(pattern.startswith(FP16_OVERFLOW) for pattern in earlier)
        return "; ".join(filter(None, [_why_not_finite(observed[wrong], in_fp16, near_the_top), place]))
    if _within_a_rounding(observed, allowed, parts or [], activation_dtype, wrong):
        return ROUNDED_EARLY
    gained, due = (observed - start)[sound], (exact - start)[sound]
    factor = float(gained @ due / (due @ due))
    if (
        math.isfinite(factor)
        and due.count_nonzero() >= FEWEST_FOR_A_FACTOR
        and resembles(start + factor * (exact - start))
    ):
        return f"off by a constant factor of {factor:.4g}"
    return place


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


def _why_not_finite(values: Tensor, in_fp16: bool, near_the_top: bool) -> str:
    """Unwritten memory shows as NaN. An overflow shows as an infinity, or as NaN once two have met."""
    nans = values[values.isnan()]
    if values.isinf().sum() >= len(nans):
        return FP16_OVERFLOW if in_fp16 else OVERFLOW
    is_fill = (nans.double().view(torch.int64) == FILL_BITS).any()
    return FP16_OVERFLOW if in_fp16 and near_the_top and not is_fill else UNWRITTEN


def _within_a_rounding(
    observed: Tensor, allowed: Allowed, parts: list[Sum], dtype: torch.dtype, wrong: Tensor
) -> bool:
    """Whether rounding the parts, or the whole, to the activation dtype would explain the error."""
    if not parts or dtype == torch.float32:
        return False
    slack = allowed.error + ulp(observed, allowed.dtype) / 2
    parts_rounded = sum(ulp(part.mid.abs() + part.error, dtype) / 2 for part in parts)
    whole_rounded = (rounded(observed, dtype) == observed) * ulp(observed, dtype) / 2
    return bool(((observed - allowed.exact).abs() <= slack + parts_rounded + whole_rounded)[wrong].all())


def without_place(pattern: str) -> str:
    return "; ".join(
        part for part in pattern.split("; ") if part not in (ONE_EXPERT, LAST_ROWS, LAST_COLUMNS)
    )


def place_of(rows: Tensor, columns: Tensor, splits: tuple[int, ...]) -> str:
    """`rows` and `columns` say which have a wrong element."""
    if len(splits) > 1 and sum(splits) == len(rows) and sum(map(bool, splits)) > 1:
        experts = [expert for expert, own in enumerate(rows.split(list(splits))) if own.any()]
        if len(experts) == 1:
            return ONE_EXPERT
    for name, lines in ((LAST_ROWS, rows), (LAST_COLUMNS, columns)):
        hit = lines.nonzero().flatten()
        if 2 * int(hit[0]) >= len(lines) and int(hit[-1]) == len(lines) - 1:
            return name
    return ""


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def wrong_map(wrong: Tensor, splits: tuple[int, ...] = ()) -> WrongMap:
    matrix = as_matrix(wrong).float()
    # Cells are powers of two, so that the edges of a kernel's tiles fall between them.
    cell = [1 << max(0, math.ceil(math.log2(size / MAP_CELLS))) for size in matrix.shape]
    shares = F.avg_pool2d(matrix[None], cell, ceil_mode=True)[0]
    cells = ["".join(map(str, row)) for row in (shares * 9).ceil().int().tolist()]
    marks = list(accumulate(splits))[:-1] if sum(splits) == len(matrix) else []
    return WrongMap(list(matrix.shape), cell, cells, marks)
