"""The benchmark's results, as bench.json holds them and the report shows them."""

import dataclasses
import json
import os
from pathlib import Path

from conformance.report.attachments import FORMAT, Bench
from conformance.report.attachments import BenchRow as Row
from conformance.report.attachments import BenchTable as Table

__all__ = ["FILE_NAME", "Bench", "Row", "Table", "write"]

FILE_NAME = "bench.json"


def write(bench: Bench, folder: Path) -> None:
    """By a rename, so that a run which is cut short leaves the tables that it had finished."""
    partial = folder / f".{FILE_NAME}.{os.getpid()}"
    try:
        partial.write_text(
            json.dumps({"format": FORMAT, **dataclasses.asdict(bench)}, indent=1), encoding="utf-8"
        )
        partial.replace(folder / FILE_NAME)
    finally:
        partial.unlink(missing_ok=True)
