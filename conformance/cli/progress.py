"""Progress of a run: a bar on a terminal, and a line now and then in a log."""

import time

from rich import progress

from conformance.cli.terminal import console
from conformance.runs.outcomes import word
from conformance.runs.records import Record
from conformance.runs.results import BAD_OUTCOMES, Run
from conformance.text import count, inert

_SECONDS_BETWEEN_LINES = 15


class Progress:
    def __init__(self) -> None:
        self._console = console()
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("")
        self._done = self._total = self._bad = 0
        self._announced: set[str] = set()
        self._last_line = time.monotonic()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def begin(self, run: Run, workers: int) -> None:
        header = run.header
        self._total, self._done = len(header.planned), len(run.records)
        self._bad = sum(record.outcome in BAD_OUTCOMES for record in run.records)
        devices = ", ".join(device.name for device in header.devices)
        earlier = f" ({self._done:,} done earlier)" if self._done else ""
        self._console.print(
            inert(f"Checking {header.subject}: {count(self._total, 'case')}{earlier} on {devices}")
            + f", with {count(workers, 'worker')}"
        )
        self._bar.update(self._task, total=self._total, completed=self._done)
        if self._console.is_interactive:
            self._bar.start()

    def extend(self, reduced: int) -> None:
        self._total += reduced
        self._bar.update(self._task, total=self._total)
        self._console.print(f"  and {count(reduced, 'reduced case')}, without the options that it lacks")

    def record(self, record: Record) -> None:
        self._done += 1
        if record.outcome in BAD_OUTCOMES:
            self._bad += 1
            # One bug breaks hundreds of cases, so only the first sign of each gets a line.
            if new := set(record.clauses or [record.outcome]) - self._announced:
                self._announced |= new
                clauses = f" {', '.join(sorted(new))}" if record.clauses else ""
                line = f"  {word(record.outcome)}{clauses}: {record.case} on {record.device}"
                self._console.print(inert(line), style="red")
        failing = f"{self._bad:,} failing" if self._bad else ""
        self._bar.update(self._task, completed=self._done, description=failing)
        if not self._console.is_interactive and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._console.print(f"  {self._done:,}/{self._total:,} {failing}".rstrip())

    def warn(self, message: str) -> None:
        self._console.print(inert(message), style="yellow")
