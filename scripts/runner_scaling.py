"""Measures the runner: two workers against one, and a worker's memory over many cases.

python scripts/runner_scaling.py speed     # needs two idle cores and warm kernel caches
python scripts/runner_scaling.py memory
"""

import dataclasses
import itertools
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from conformance import cases
from conformance.runner.planning import needs_several_devices
from conformance.runner.run import execute
from conformance.runner.settings import Settings
from conformance.runs.records import Record
from conformance.runs.results import Run


class Meter:
    """Notes when each record arrives and, at ten points, the resident memory of the largest worker."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.memory: dict[int, tuple[int, int]] = {}  # records so far -> (pid, bytes)
        self.every = 1

    def begin(self, run: Run, workers: int) -> None:
        self.every = max(1, len(run.header.planned) // 10)

    def extend(self, reduced: int) -> None:
        """Cases that are named are never reduced."""

    def record(self, record: Record) -> None:
        self.times.append(time.perf_counter())
        # One short of each tenth, since the worker is gone after its last case.
        if len(self.times) % self.every == max(0, self.every - 5):
            size, pid = max((child.memory_info().rss, child.pid) for child in psutil.Process().children())
            self.memory[len(self.times)] = pid, size

    def warn(self, message: str) -> None:
        click.echo(message)


def measure(subject: str, count: int, workers: int) -> tuple[Meter, Run, float]:
    """Runs `count` cases: those of `quick`, over and over with new seeds."""
    quick = [case for case in cases.plan("quick") if not needs_several_devices(case)]
    rounds = (
        dataclasses.replace(case, seed=case.seed + 1000 * n) for n in itertools.count() for case in quick
    )
    settings = Settings(subject, cases=[case.id for case in itertools.islice(rounds, count)], workers=workers)
    meter, start = Meter(), time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        run = execute(settings, Path(out), meter)
    return meter, run, time.perf_counter() - start


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("subject", default="fastimpl")
@click.option("--cases", "count", default=2000, show_default=True)
def speed(subject: str, count: int) -> None:
    """The same cases with one worker and with two. The target is 1.7 times as fast."""
    whole, running, verdicts = [], [], []
    for workers in (1, 2):
        meter, run, seconds = measure(subject, count, workers)
        whole.append(seconds)
        running.append(meter.times[-1] - meter.times[0])
        verdicts.append(sorted((r.case, r.device, r.outcome, r.clauses, r.digest) for r in run.records))
        click.echo(f"{workers} worker(s): {seconds:.1f} s")
        if workers == 1:
            overhead = (running[0] - sum(record.seconds for record in run.records[1:])) / count
            click.echo(f"outside the engine: {overhead * 1000:.1f} ms per case")
    click.echo(
        f"speed-up: {whole[0] / whole[1]:.2f}; without start-up and report: {running[0] / running[1]:.2f}"
    )
    click.echo(f"the same verdicts and bits: {verdicts[0] == verdicts[1]}")


@main.command()
@click.argument("subject", default="fastimpl")
@click.option("--cases", "count", default=10_000, show_default=True)
def memory(subject: str, count: int) -> None:
    """One worker's resident memory. It should stop growing once every kernel is loaded."""
    meter, _, _ = measure(subject, count, workers=1)
    for done, (pid, size) in meter.memory.items():
        click.echo(f"after {done:>6,} cases: {size / 2**20:6.1f} MiB (process {pid})")


if __name__ == "__main__":
    main()
