"""bench.json and faults.json: results that the page shows when they lie beside it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from conformance.errors import UsageError
from conformance.files import read_text
from conformance.plain_data import Mismatch, from_plain, require_format

FORMAT = 1
MAX_BYTES = 8 << 20

T = TypeVar("T")


@dataclass
class BenchRow:
    cells: list[Any]
    met: bool | None = None


@dataclass
class BenchTable:
    title: str
    columns: list[str]
    rows: list[BenchRow]
    note: str = ""


@dataclass
class Bench:
    tables: list[BenchTable]
    hardware: str = ""


@dataclass
class Fault:
    id: str
    title: str
    outcome: Literal["caught", "missed", "not run"]
    layer: str = ""
    clauses: list[str] = field(default_factory=list)
    case: str = ""
    allclose: bool | None = None
    note: str = ""


@dataclass
class Faults:
    faults: list[Fault]
    level: str = ""


def read(shape: type[T], path: Path) -> T | None:
    """None where there is no such file, and a UsageError that names the place where it is damaged."""
    try:
        data = json.loads(read_text(path, MAX_BYTES, path.name))
        require_format(data, FORMAT)
        return from_plain(shape, data)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError, Mismatch) as error:
        raise UsageError(f"{path.name}: {error}") from error
