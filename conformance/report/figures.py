"""The geometry of the two figures: the map of wrong elements, and the use of each bound."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from conformance.runs.records import Record, WrongMap
from conformance.runs.results import Run

BINS = 40
_MAX_CELLS = 128  # along each side of a map
_WIDTH, _HEIGHT = 320, 200


@dataclass
class MapFigure:
    rows: int
    columns: int
    width: int
    height: int
    paths: dict[int, str]  # by share of wrong elements, 1 to 9, in units of one element
    marks: list[int]
    caption: str


@dataclass
class BoundUse:
    clause: str
    passes: int
    median: float
    largest: float
    case: str  # the smallest of those that used most
    device: str
    bars: list[float]  # heights from 0 to 1


def map_figure(wrong: WrongMap) -> MapFigure | None:
    if len(wrong.cell) != 2 or min(wrong.cell) < 1 or not any(wrong.cells):
        return None
    (tall, wide), cells = wrong.cell, [band[:_MAX_CELLS] for band in wrong.cells[:_MAX_CELLS]]
    rows, columns = len(cells) * tall, max(map(len, cells)) * wide
    if len(wrong.shape) == 2 and min(wrong.shape) > 0:
        rows, columns = wrong.shape
    paths: dict[int, str] = defaultdict(str)
    bad_rows: set[int] = set()
    bad_columns: set[int] = set()
    for y, band in enumerate(cells):
        x = 0
        for digit, run in itertools.groupby(band):
            length = len(list(run))
            if digit in "123456789":
                paths[int(digit)] += f"M{x * wide} {y * tall}h{length * wide}v{tall}h-{length * wide}z"
                bad_rows.add(y)
                bad_columns.update(range(x, x + length))
            x += length
    if not paths or not columns:
        return None
    scale = min(_WIDTH / columns, _HEIGHT / rows, 24)
    caption = f"{_spans('row', bad_rows, tall, rows)}, {_spans('column', bad_columns, wide, columns)}"
    marks = sorted({mark for mark in wrong.row_marks if 0 < mark < rows})[:_MAX_CELLS]
    width, height = (max(round(side * scale), 24) for side in (columns, rows))
    return MapFigure(rows, columns, width, height, dict(paths), marks, caption)


def _spans(noun: str, bands: set[int], step: int, size: int) -> str:
    starts = sorted(band * step for band in bands if band - 1 not in bands)
    ends = sorted(min((band + 1) * step, size) - 1 for band in bands if band + 1 not in bands)
    if starts == [0] and ends == [size - 1]:
        return f"every {noun}"
    if len(starts) > 3:
        return f"scattered {noun}s from {starts[0]} to {ends[-1]}"
    spans = [str(a) if a == b else f"{a} to {b}" for a, b in zip(starts, ends, strict=True)]
    return f"{noun}{'' if starts == ends[-1:] else 's'} {' and '.join(spans)}"


def bound_uses(run: Run) -> list[BoundUse]:
    """One histogram per clause that has a bound, over the passing records; the tightest first."""
    shares: dict[str, list[tuple[float, Record]]] = defaultdict(list)
    for record in sorted(run.records, key=Record.simplicity, reverse=True):
        if record.outcome == "pass":
            for clause, share in record.checked.items():
                if share is not None:
                    shares[clause].append((max(share, 0.0), record))
    uses = []
    for clause, values in shares.items():
        values.sort(key=lambda value: value[0])
        counts = [0] * BINS
        for share, _ in values:
            counts[min(int(share * BINS), BINS - 1)] += 1
        # The root keeps one case near its bound visible beside a thousand that are far from it.
        bars = [max((n / max(counts)) ** 0.5, 0.12) if n else 0.0 for n in counts]
        median, (largest, record) = values[len(values) // 2][0], values[-1]
        uses.append(BoundUse(clause, len(values), median, largest, record.case, record.device, bars))
    return sorted(uses, key=lambda use: -use.largest)
