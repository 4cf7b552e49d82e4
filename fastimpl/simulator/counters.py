"""What a launch did."""

from collections.abc import Callable

import numpy as np

COLUMNS = (  # mirrors `struct Counts` in engine/machine.hpp
    "instructions",
    "global_bytes_read",
    "global_bytes_written",
    "global_sectors_read",
    "global_sectors_written",
    "bank_conflicts",
)


def _total(column: str) -> property:
    return property(lambda self: int(self._counts[:, COLUMNS.index(column)].sum()))


class Counters:
    """Totals over the grid.

    An instruction is a PTX instruction of one warp. Sectors are the distinct 32-byte pieces that each warp's
    access touches, with no cache. A bank conflict is a pass over shared memory beyond the fewest possible.
    """

    instructions = _total("instructions")
    global_bytes_read = _total("global_bytes_read")
    global_bytes_written = _total("global_bytes_written")
    global_sectors_read = _total("global_sectors_read")
    global_sectors_written = _total("global_sectors_written")
    bank_conflicts = _total("bank_conflicts")

    def __init__(self, counts: np.ndarray, describe: Callable[[int], tuple[str, str]]) -> None:
        self._counts = counts
        self._describe = describe  # a row's source line and opcode

    def by_line(self) -> dict[str, "Counters"]:
        """The counters of each source line that ran, under names like "ptx.cuh:12, inlined at gemm.cu:88"."""
        return self._grouped(0)

    def by_opcode(self) -> dict[str, "Counters"]:
        """The counters of each opcode that ran, with all its modifiers."""
        return self._grouped(1)

    def _grouped(self, key: int) -> dict[str, "Counters"]:
        groups: dict[str, list[int]] = {}
        for row in np.flatnonzero(self._counts[:, 0]).tolist():
            groups.setdefault(self._describe(row)[key], []).append(row)
        return {name: self._part(rows) for name, rows in groups.items()}

    def _part(self, rows: list[int]) -> "Counters":
        return Counters(self._counts[rows], lambda row: self._describe(rows[row]))

    def __repr__(self) -> str:
        return f"Counters({', '.join(f'{name}={getattr(self, name)}' for name in COLUMNS)})"
