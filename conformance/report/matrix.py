"""Clause by layer, for each device."""

import re
from collections import defaultdict
from dataclasses import dataclass

from conformance.report.causes import layer_of, layers_in_order
from conformance.runs.assessment import Coverage, coverage_of
from conformance.runs.records import Record
from conformance.runs.results import Run

_HEADING_WIDTH = 11  # characters


@dataclass
class Matrix:
    device: str
    simulated: bool
    layers: list[str]  # those with a broken clause first
    rows: dict[str, list[Coverage]]  # by clause, broken ones first; one entry per layer
    unchecked_layers: list[str]  # they have records here, and none of them checked a clause
    died: dict[str, int]  # how many cases crashed or timed out. They break no clause, so no cell shows them

    @property
    def broken(self) -> int:
        return sum(any(cell.broken for cell in cells) for cells in self.rows.values())

    @property
    def known(self) -> int:
        return sum(any(cell.known for cell in cells) for cells in self.rows.values())

    @property
    def headings(self) -> list[list[str]]:
        """Each layer's name, in the pieces between which a narrow column may break it."""
        return [_pieces(layer) for layer in self.layers]


def _pieces(name: str) -> list[str]:
    pieces = [""]
    for word in re.split(r"(?<=_)|(?<=[a-z\d])(?=[A-Z])", name):
        if pieces[-1] and len(pieces[-1] + word) > _HEADING_WIDTH:
            pieces.append("")
        pieces[-1] += word
    return pieces


def matrices(run: Run) -> list[Matrix]:
    by_device: dict[str, list[Record]] = defaultdict(list)
    for record in run.records:
        by_device[record.device].append(record)
    simulated = run.simulated_devices()
    return [_matrix(run, name, name in simulated, records) for name, records in sorted(by_device.items())]


def _matrix(run: Run, device: str, simulated: bool, records: list[Record]) -> Matrix:
    by_layer: dict[str, list[Record]] = {layer: [] for layer in layers_in_order(records)}
    for record in records:
        by_layer[layer_of(record)].append(record)
    columns = {layer: coverage_of(run, some) for layer, some in by_layer.items()}
    layers = [layer for layer, column in columns.items() if any(cell.checked for cell in column.values())]
    layers.sort(key=lambda layer: _urgency(list(columns[layer].values())))
    unchecked = [layer for layer in columns if layer not in layers]
    died = {outcome: sum(r.outcome == outcome for r in records) for outcome in ("crash", "timeout")}
    rows = _rows([columns[layer] for layer in layers])
    return Matrix(device, simulated, layers, rows, unchecked, {name: n for name, n in died.items() if n})


def _urgency(cells: list[Coverage]) -> tuple[bool, bool]:
    """A sort key: broken first, and then known failures."""
    return not any(cell.broken for cell in cells), not any(cell.known for cell in cells)


def _rows(columns: list[dict[str, Coverage]]) -> dict[str, list[Coverage]]:
    clauses = dict.fromkeys(clause for column in columns for clause in column)
    rows = [(clause, [column.get(clause, Coverage()) for column in columns]) for clause in clauses]
    rows.sort(key=lambda row: _urgency(row[1]))
    return {clause: cells for clause, cells in rows if any(cell.checked for cell in cells)}
