"""The benchmark's results, as bench.json holds them and the report shows them."""

import dataclasses
import json
from pathlib import Path

from conformance.files import write_text
from conformance.report.attachments import FORMAT, Bench
from conformance.report.attachments import BenchRow as Row
from conformance.report.attachments import BenchTable as Table

__all__ = ["FILE_NAME", "Bench", "Row", "Table", "write"]

FILE_NAME = "bench.json"


def write(bench: Bench, folder: Path) -> None:
    write_text(folder / FILE_NAME, json.dumps({"format": FORMAT, **dataclasses.asdict(bench)}, indent=1))
