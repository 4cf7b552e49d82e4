"""Whether two records have the same gradients, and where they first part.

The verdict rests on the parameters' gradients. Activations only say where a difference begins, since their
layouts are inferred.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from conformance.errors import UsageError
from conformance.layouts import sketches
from conformance.layouts.gradients import LOOSE, MARGIN, Row, judge, times
from conformance.layouts.joining import Step
from conformance.layouts.probes import INPUT_GRADIENT, OUTPUT
from conformance.layouts.sketches import norm
from conformance.text import count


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
        """Most gradients must have been judged."""
        return not self.differing and 2 * len(self.loose) < len(self.gradients)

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
        judged = len(self.gradients) - len(self.loose)
        if not judged:
            return "No gradient could be judged"
        if not self.agrees:
            return f"Only {judged:,} of {len(self.gradients):,} gradients could be judged"
        agreeing = f"{count(judged, 'gradient')} {'agrees' if judged == 1 else 'agree'} to within rounding"
        return f"{agreeing}, and {len(self.loose):,} could not be judged" if self.loose else agreeing

    @property
    def not_checked(self) -> dict[str, list[str]]:
        lists = {
            "Rounding alone moves these gradients so far that one of half the size would pass": [
                row.place for row in self.loose
            ],
            "These parameters have no gradient, or one of zeros, in both records": self.untrained,
            "These activations differ, though no gradient shows it": [
                row.place for row in self.rows if row.look and not self.differing
            ],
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
            if row := judge(name, first.parameters[name], second.parameters[name]):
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
        look = times(factor, limit) if is_scaled else f"differs by {difference:.2g} of its norm or more"
    return Row(module, kind, difference, limit, look)


def _mean_square(rows: Tensor) -> Tensor:
    return rows[rows.any(1)].square().mean()
