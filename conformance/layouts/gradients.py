"""Whether one parameter has the same gradient in two records, and if not, what the error looks like."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.layouts.joining import Whole
from conformance.layouts.sketches import norm
from conformance.plain_data import HUGE

MARGIN = 1.5
"""A trial's noise is a few times a real rounding's. The limit is this many times its largest effect."""
LOOSE = 0.5
"""With such a limit, a gradient that is half as large would pass."""

_MOST = math.sqrt(0.5)  # Two causes add in squares, so one with this share is the larger.

_SMALL = 0.25  # of the bands' root mean square
_FEWEST_BANDS, _FEWEST_NUMBERS = 4, 32  # Fewer give no steady measure of the noise.
_PART_MARGIN = 2
_GROSS = 0.125  # of a part's norm. One token that takes another branch, as in a ReLU, can make less.

_FACTORS = {0.5: "half", 0.25: "a quarter", 0.125: "an eighth", 2: "twice"}


@dataclass(frozen=True)
class Row:
    """Sizes are shares of the first record's norm."""

    module: str
    tensor: str
    difference: float
    limit: float
    look: str  # empty within the limit
    is_parameter: bool = False

    @property
    def place(self) -> str:
        return f"{self.module or 'the model itself'}: {self.tensor}"


def judge(name: str, first: Whole, second: Whole) -> Row | None:
    """None if neither record has anything to judge."""
    tensor = f"gradient of {name.rpartition('.')[2] if '*' not in first.entry.module else name}"

    def row(difference: float, limit: float, look: str) -> Row:
        return Row(first.entry.module, tensor, difference, limit, look, is_parameter=True)

    expected = first.gradients[0]
    size = norm(expected) or max(map(norm, (*first.gradients, *second.gradients)))
    if size == 0:  # An optimizer skips a parameter without a gradient, and decays one with zeros.
        nones = ("first", "second") if second.has_gradient else ("second", "first")
        look = "is None in the {} record and zero in the {}".format(*nones)
        return row(0, 0, look) if first.has_gradient != second.has_gradient else None
    resolution = max(first.entry.resolution, second.entry.resolution)
    limit = MARGIN * max(first.noise, second.noise) + resolution * size
    furthest = max(norm(each - expected) for each in (*first.gradients, *second.gradients))
    if not (math.isfinite(furthest) and furthest <= limit):
        return row(furthest / size, limit / size, next(_looks(first, second, limit)))
    for which, whole, other in (("first", first, second), ("second", second, first)):
        if look := _unrepeatable(whole, other, size):
            steady = MARGIN * min(first.noise, second.noise) / size + resolution
            return row(furthest / size, steady, f"is not repeatable in the {which} record: {look}")
    return row(furthest / size, limit / size, next(_looks_of_small_parts(first, second, limit / size), ""))


def _unrepeatable(whole: Whole, other: Whole, size: float) -> str:
    """A gradient that changes from call to call would widen its own limit until it passed."""
    if whole.noise >= HUGE:
        return "it was not finite when the step ran again"
    if whole.drift > _MOST * whole.noise or MARGIN * other.noise < min(whole.drift, LOOSE * size):
        return f"the same step again moved it by {whole.drift / size:.2g} of its norm"
    return ""


def _looks_of_small_parts(first: Whole, second: Whole, share: float) -> Iterator[str]:
    """Small rows, such as a fused projection's queries and keys, could be all wrong within the whole's limit.

    `share` is that limit over the whole's norm.
    """
    noise = first.band_noise.maximum(second.band_noise)
    replicas = torch.stack([*first.bands, *second.bands])
    for dim, word in enumerate(("rows", "columns") if len(first.entry.shape) > 1 else ("", "elements")):
        sizes = replicas.norm(dim=2 - dim)
        is_small = (sizes[0] < _SMALL * sizes[0].square().mean().sqrt()) & sizes.any(0)
        chosen = is_small.nonzero().flatten()
        parts = replicas.index_select(1 + dim, chosen)
        if len(chosen) < _FEWEST_BANDS or parts[0].numel() < _FEWEST_NUMBERS:
            continue
        size = max(map(norm, parts))
        limit = max(_PART_MARGIN * norm(noise.index_select(dim, chosen)), max(share, _GROSS) * size)
        if (furthest := max(norm(part - parts[0]) for part in parts)) > limit:
            yield f"differs in its small {word}, by {furthest / (norm(parts[0]) or size):.2g} of their norm"


def _looks(first: Whole, second: Whole, limit: float) -> Iterator[str]:
    """The most telling comes first."""
    expected, found = first.gradients[0], second.gradients[0]
    for which, whole in (("first", first), ("second", second)):
        if not all(gradient.isfinite().all() for gradient in whole.gradients):
            yield f"is not finite in the {which} record"
        if not whole.has_gradient:
            yield f"is None in the {which} record"
        for (one, a), (other, b) in itertools.combinations(zip(whole.ranks, whole.gradients, strict=True), 2):
            if norm(a - b) > limit:
                ranks = f"differs between replicas in the {which} record (ranks {one[0]} and {other[0]})"
                total = torch.stack(second.gradients).sum(0)
                for word, reduced in (("sum", total), ("mean", total / len(second.gradients))):
                    if whole is second and norm(reduced - expected) <= limit:
                        yield f"{ranks}; their {word} is right, so a reduction is missing"
                yield ranks
        if not whole.gradients[0].any():
            yield f"is zero in the {which} record"
    yield _scaled(expected, found, limit)


def _scaled(expected: Tensor, found: Tensor, limit: float) -> str:
    factor = float((expected * found).sum() / (expected * expected).sum())
    if norm(found - factor * expected) > limit * abs(factor):
        return f"differs by {norm(found - expected) / norm(expected):.2g} of its norm"
    return times(factor, limit / norm(expected))


def times(factor: float, share: float) -> str:
    if factor < 0:
        return f"has the opposite sign, and {-factor:.3g} times the size"
    named = next((word for value, word in _FACTORS.items() if abs(factor / value - 1) <= share), None)
    digits = (
        3 if abs(factor - 1) > 0.05 or factor == 1 else 1 - math.floor(math.log10(abs(factor - 1)) + 0.01)
    )
    return f"is {named or f'{factor:.{digits}g} times'} as large"
