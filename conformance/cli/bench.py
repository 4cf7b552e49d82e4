"""`conformance bench`."""

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click
import rich.box
import rich.table
from rich.console import Console

from conformance.devices import Device, gpu_model, parse_device
from conformance.errors import UsageError
from conformance.runner import flags
from conformance.runs import results
from conformance.text import inert

if TYPE_CHECKING:
    from conformance.bench.tables import Table

_TIMED_ON_GPU = ("gemm", "steps", "bandwidth", "attention")
PARTS = (*_TIMED_ON_GPU, "compiled", "traffic", "products", "host")
_TUNE = "tune"
_VERDICTS = {True: "met", False: "MISSED", None: ""}
_PIPE_WIDTH = 170


@click.command("bench")
@click.option(
    "--only", "parts", multiple=True, type=click.Choice(PARTS), help="Only this part. Can be repeated."
)
@click.option(
    "--tune", is_flag=True, help="Find the fastest variant of each kernel on this GPU, and save that."
)
@click.option("-k", "keyword", default="", metavar="TEXT", help="Time only the rows that mention this.")
@click.option(
    "--device",
    "name",
    metavar="cuda:N",
    help="The GPU to time. Default: the first, if there is one. sim:sm_90a rehearses, and times nothing.",
)
@click.option("--no-compile", is_flag=True, help="Leave out torch.compile, which is slow to set up.")
@flags.timeout("A measurement that takes longer counts as hung. Default: 60.", default=60)
@flags.out(flags.DEFAULT_OUT)
def command(
    parts: tuple[str, ...],
    tune: bool,
    keyword: str,
    name: str | None,
    no_compile: bool,
    timeout: float,
    out: Path,
) -> None:
    """Measure fastimpl, and write bench.json, which the report in the same folder shows.

    On a GPU, kernels are timed beside torch and other libraries. Without one no kernel is timed: the figures
    are the compiler's, the simulator's counts, and the host's cost. The exit status is 1 if a kernel gives a
    wrong result, faults or hangs, or misses a figure that needs no timing. A missed timing is only shown.
    """
    from conformance.bench import tables
    from conformance.runner import folder, smoke

    device = _device(name)
    parts = (_TUNE, *parts) if tune else parts or PARTS
    if device is None and (tune or set(parts) <= set(_TIMED_ON_GPU)):
        option = "--tune" if tune else f"--only {parts[0]}"
        raise UsageError(f"{option} times kernels, which needs a GPU; --device sim:sm_90a rehearses it")
    bench = tables.Bench([], _hardware(device))
    smoke.require_kernels(device or parse_device("sim:sm_90a"))
    console = Console(
        markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH
    )
    console.print(f"Hardware: {bench.hardware}")

    failed = False
    with folder.claimed(out):
        for part in dict.fromkeys(parts):
            progress = _tables(part, device, keyword, no_compile, timeout, out)
            for _, states in itertools.groupby(progress, lambda state: state[0].title):
                earlier = bench.tables
                for table, is_failure in states:
                    bench.tables = [*earlier, table]
                    tables.write(bench, out)
                    failed |= is_failure
                _print(console, table)
        if not bench.tables:
            raise UsageError(f"no row mentions {keyword!r}")
        if (out / results.FILE_NAME).exists():
            folder.write_reports(results.read(out), out)
    console.print(f"\nWritten to {out / tables.FILE_NAME}", soft_wrap=True)
    sys.exit(int(failed))


def _device(name: str | None) -> Device | None:
    import torch

    if name == "cpu":
        raise UsageError("--device must be a GPU, or a simulated one for a rehearsal")
    return parse_device(name or "cuda:0") if name or torch.cuda.is_available() else None


def _hardware(device: Device | None) -> str:
    if device is None:
        return "no GPU: no kernel was timed"
    hardware = gpu_model(device) if device.is_gpu else f"a rehearsal on {device.name}: no kernel was timed"
    return f"{hardware}, with FASTIMPL_GEMM=mma" if os.environ.get("FASTIMPL_GEMM") == "mma" else hardware


def _tables(
    part: str, device: Device | None, keyword: str, no_compile: bool, timeout: float, out: Path
) -> Iterator[tuple["Table", bool]]:
    """Each table of a part, again whenever it has grown, and whether it fails the command."""
    from conformance.bench import attention_counts, compiled, host, measuring, peers, tile_gap, traffic, tune
    from conformance.bench.apart import Apart

    if part == "host":
        yield from ((table, False) for table in host.tables())
    elif part not in (_TUNE, *_TIMED_ON_GPU):
        counted = attention_counts if part == "products" else traffic
        for table in (*compiled.tables(), tile_gap.table()) if part == "compiled" else counted.tables():
            yield table, any(row.met is False for row in table.rows)
    elif device and part == _TUNE:
        with Apart(device, timeout, chances=1) as apart:
            yield from tune.tables(apart, keyword, out)
    elif device:
        left_out = [peers.COMPILE] if no_compile or device.simulated else []
        with Apart(device, timeout) as apart:
            yield from measuring.tables(measuring.PARTS[part], apart, keyword, left_out)


def _print(console: Console, table: "Table") -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False)
    for column in (*table.columns, ""):
        grid.add_column(column, overflow="fold")
    for row in table.rows:
        cells = ["-" if cell is None else inert(str(cell)) for cell in row.cells]
        grid.add_row(*cells, _VERDICTS[row.met], style="red" if row.met is False else None)
    console.print(f"\n{table.title}", style="bold")
    console.print(grid)
    if table.note:
        console.print(inert(table.note))
