"""Whether two records have the same gradients, and where they first part.

The verdict rests on the parameters' gradients. Activations only say where a difference begins, since their
layouts are inferred.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from conformance.errors import UsageError
from conformance.layouts import sketches
from conformance.layouts.joining import Step, Whole
from conformance.layouts.probes import INPUT_GRADIENT, OUTPUT
from conformance.layouts.sketches import norm
from conformance.text import count

MARGIN = 1.5
"""A trial's noise is a few times a real rounding's. The limit is this many times its largest effect."""
LOOSE = 0.5
"""With such a limit, a gradient that is half as large would pass."""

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


@dataclass
class Comparison:
    first: Step
    second: Step
    rows: list[Row] = field(default_factory=list)  # forward, and then backward
    unjoined: list[str] = field(default_factory=list)
    untrained: list[str] = field(default_factory=list)

    @property
    def gradients(self) -> list[Row]:
        return [row for row in self.rows if row.is_parameter]

    @property
    def differing(self) -> list[Row]:
        return [row for row in self.gradients if row.look]

    @property
    def loose(self) -> list[Row]:
        return [row for row in self.gradients if not row.look and row.limit >= LOOSE]

    @property
    def agrees(self) -> bool:
        return not self.differing and len(self.loose) < len(self.gradients)

    @property
    def culprit(self) -> Row | None:
        """An input's gradient is to blame only if the next parameters' gradients show it."""
        for index, row in enumerate(self.rows if self.differing else ()):
            following = (each for each in self.rows[index:] if each.is_parameter and each.limit < LOOSE)
            if row.look and (row.tensor == OUTPUT or row.is_parameter or next(following, row).look):
                return row
        return None

    @property
    def verdict(self) -> str:
        if self.differing:
            return f"{len(self.differing):,} of {count(len(self.gradients), 'gradient')} differ"
        if not self.agrees:
            return "No gradient could be judged"
        return f"{count(len(self.gradients) - len(self.loose), 'gradient')} agree to within rounding"

    @property
    def not_checked(self) -> dict[str, list[str]]:
        lists = {
            "Rounding alone moves these gradients so far that one of half the size would pass": [
                row.place for row in self.loose
            ],
            "These parameters have no gradient, or one of zeros, in both records": self.untrained,
            "These activations are in one record only, or could not be put together": self.unjoined,
        }
        return {title: names for title, names in lists.items() if names}


def compare(first_folder: Path, second_folder: Path) -> Comparison:
    """Raises UsageError unless the two are of the same model, weights and data."""
    first, second = Step(first_folder), Step(second_folder)
    _require_alike(first, second)
    result = Comparison(first, second)
    # Ranks that each take the mean loss of fewer tokens have larger gradients, until those are averaged.
    loss_scale = float((first.means("loss_scale")[1] / second.means("loss_scale")[1]).sqrt().nan_to_num(1, 1))

    def add_activation(key: str, scale: float) -> None:
        if row := _activation(key, first, second, scale):
            result.rows.append(row)
        elif key in first.header.activations or key in first.header.left_out:
            result.unjoined.append(key.replace("/", " of ", 1).removesuffix(" of "))

    for key in (*first.header.activations, *first.header.left_out):
        if key.startswith(OUTPUT):
            add_activation(key, 1)
    owners = [whole.entry.module for whole in first.parameters.values()]
    uncalled = [module for module in owners if module not in first.header.modules]
    for module in dict.fromkeys([*reversed(first.header.modules), *uncalled]):
        for name in (name for name, owner in zip(first.parameters, owners, strict=True) if owner == module):
            if row := _gradient(name, first.parameters[name], second.parameters[name]):
                result.rows.append(row)
            else:
                result.untrained.append(name)
        add_activation(f"{INPUT_GRADIENT}/{module}", loss_scale)
    return result


def _require_alike(first: Step, second: Step) -> None:
    def refuse(reason: str) -> UsageError:
        return UsageError(f"{first.folder} and {second.folder} cannot be compared: {reason}")

    if first.header.run == second.header.run:
        raise refuse("they are the same recording")
    if odd := sorted(first.parameters.keys() ^ second.parameters.keys()):
        raise refuse(f"only one has the parameter {odd[0]}")
    for name, ours in first.parameters.items():
        theirs = second.parameters[name]
        if ours.entry.shape != theirs.entry.shape:
            shapes = f"{ours.entry.shape} and {theirs.entry.shape}"
            raise refuse(f"{name}, put together by its marks, has the shapes {shapes}")
        slack = (ours.entry.shards + theirs.entry.shards) * sketches.RESOLUTION * norm(ours.weights[0])
        if not all(norm(weight - ours.weights[0]) <= slack for weight in (*ours.weights, *theirs.weights)):
            raise refuse(
                f"{name} does not have the same values in both and on all replicas; "
                "load one checkpoint in both, and see that its marks say how it is sharded"
            )
    if not torch.allclose(first.means("data"), second.means("data"), rtol=sketches.RESOLUTION, atol=1e-12):
        raise refuse("the model's first argument had other values; give both the same global batch")
    if (first.header.draws or second.header.draws) and first.header.layout != second.header.layout:
        raise refuse("the model draws random numbers, which depend on the layout; set dropout to 0")


def _gradient(name: str, first: Whole, second: Whole) -> Row | None:
    expected = first.gradients[0]
    size = norm(expected) or max(map(norm, (*first.gradients, *second.gradients)))
    if size == 0:
        return None
    resolution = max(first.entry.resolution, second.entry.resolution)
    limit = MARGIN * max(first.noise, second.noise) + resolution * size
    furthest = max(norm(each - expected) for each in (*first.gradients, *second.gradients))
    look = ""
    if not (math.isfinite(furthest) and furthest <= limit):
        look = next(_looks(first, second, limit))
    tensor = f"gradient of {name.rpartition('.')[2] if '*' not in first.entry.module else name}"
    return Row(first.entry.module, tensor, furthest / size, limit / size, look, is_parameter=True)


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
    return _times(factor, limit / norm(expected))


def _times(factor: float, share: float) -> str:
    if factor < 0:
        return f"has the opposite sign, and {-factor:.3g} times the size"
    named = next((word for value, word in _FACTORS.items() if abs(factor / value - 1) <= share), None)
    digits = (
        3 if abs(factor - 1) > 0.05 or factor == 1 else 1 - math.floor(math.log10(abs(factor - 1)) + 0.01)
    )
    return f"is {named or f'{factor:.{digits}g} times'} as large"


def _activation(key: str, first: Step, second: Step, scale: float) -> Row | None:
    if key not in first.header.activations or key not in second.header.activations:
        return None
    entries = first.header.activations[key], second.header.activations[key]
    kind, _, module = key.partition("/")
    if entries[0].width == entries[1].width:
        parts = [len(entry.group) if entry.partial else 1 for entry in entries]
    else:
        parts = [len(entry.group) for entry in entries]
        joinable = module and all(entry.width % sketches.FOLDS == 0 for entry in entries)
        if not joinable or entries[0].width * parts[0] != entries[1].width * parts[1]:
            return None
    expected, found = first.rows(key, parts[0]), second.rows(key, parts[1])
    if expected is None or found is None:
        return None
    found, limit = found * scale, MARGIN * max(first.noise(key), second.noise(key))
    difference, look = sketches.distance(expected, found), ""
    if difference > limit:
        factor = float((_mean_square(found) / _mean_square(expected)).sqrt())
        is_scaled = 0 < factor < math.inf and sketches.distance(expected, found / factor) <= limit
        look = _times(factor, limit) if is_scaled else f"differs by {difference:.2g} of its norm or more"
    return Row(module, kind, difference, limit, look)


def _mean_square(rows: Tensor) -> Tensor:
    return rows[rows.any(1)].square().mean()
