"""Clause by layer, for each device."""

from collections import defaultdict
from dataclasses import dataclass

from conformance.assessment import Coverage
from conformance.report.causes import layer_of
from conformance.results import Run

JUDGED = ("pass", "fail", "error", "known")


@dataclass
class Matrix:
    device: str
    simulated: bool
    layers: list[str]
    rows: dict[str, list[Coverage]]  # by clause, broken ones first; one entry per layer

    @property
    def broken(self) -> int:
        return sum(any(cell.broken for cell in cells) for cells in self.rows.values())


def matrices(run: Run) -> list[Matrix]:
    cells: dict[str, dict[tuple[str, str], Coverage]] = defaultdict(lambda: defaultdict(Coverage))
    simulated = {device.name for device in run.header.devices if device.simulated}
    for record in run.records:
        table, layer = cells[record.device], layer_of(record)
        if record.simulated:
            simulated.add(record.device)
        unexpected = run.unexpected(record) if record.clauses and record.outcome != "known" else []
        for clause in record.clauses:
            table[clause, layer].broken += clause in unexpected
            table[clause, layer].known += clause not in unexpected
        for clause in record.checked if record.outcome in JUDGED else ():
            table[clause, layer].passed += clause not in record.clauses
    layers = sorted({layer_of(record) for record in run.records})
    return [
        Matrix(device, device in simulated, layers, _rows(run, table, layers))
        for device, table in sorted(cells.items())
    ]


def _rows(run: Run, table: dict[tuple[str, str], Coverage], layers: list[str]) -> dict[str, list[Coverage]]:
    reached = {clause for clause, _ in table}
    clauses = [c for c in run.header.clauses if c in reached] + sorted(reached - run.header.clauses.keys())
    rows = [(clause, [table[clause, layer] for layer in layers]) for clause in clauses]
    rows.sort(key=lambda row: (not any(c.broken for c in row[1]), not any(c.known for c in row[1])))
    return dict(rows)
