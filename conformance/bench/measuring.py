"""Fills the timed tables. Each row runs in a child process, so a fault or a hang costs only that row.

On a simulated device this is a rehearsal: small shapes are checked, the peers run once, and nothing is timed.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from conformance.bench import attention_suites, bandwidth_suites, gemm_suites, step_suites, timing
from conformance.bench.apart import Apart, Lost
from conformance.bench.inputs import shrunk
from conformance.bench.tables import Row, Table
from conformance.bench.timing import OURS, Suite, Timing, Work
from conformance.devices import Device

PARTS = {
    "gemm": gemm_suites.suites,
    "steps": step_suites.suites,
    "bandwidth": bandwidth_suites.suites,
    "attention": attention_suites.suites,
}

Part = Callable[[torch.device], Iterable[Suite]]


class Place(NamedTuple):
    """What a child process needs to build a row's work."""

    device: Device
    part: Part
    title: str
    name: str


def tables(part: Part, apart: Apart, keyword: str, left_out: Sequence[str]) -> Iterator[tuple[Table, bool]]:
    """Each table again after each of its rows, and whether that row failed. `left_out` names peers."""
    for suite in suites(part, apart.device, keyword):
        peers = [peer for peer in suite.peers if peer not in left_out]
        clock = "Wall" if suite.by_wall_time else "Device"
        columns = [f"{clock} us", suite.rate, "Host us", *(f"x {peer}" for peer in peers), "Target"]
        note = f"Each x is our speed over that peer's, by {clock.lower()} time. The targets are for an H100."
        table = empty_table(suite, apart.device, columns, note)
        yield table, False
        for index, entry in enumerate(suite.entries):
            place, kernels = Place(apart.device, part, suite.title, entry.name), (suite.title, entry.kind)
            try:
                if not (problem := apart.call(kernels, _check, place)):
                    # Compiling a peer takes far longer than any kernel.
                    table.rows[index], unavailable = apart.call(kernels, _measure, place, peers, patience=4)
                    add_to_note(table, unavailable)
            except Lost as lost:
                problem = str(lost)
            if problem:
                table.rows[index] = Row([*table.rows[index].cells[:-1], f"NOT TIMED: {problem}"], met=False)
            yield table, bool(problem)


def suites(part: Part, device: Device, keyword: str = "") -> Iterator[Suite]:
    """With the shapes that this device runs, and only the rows whose title or name has the keyword."""
    for suite in part(torch.device(device.torch_device)):
        sized = (
            entry if device.is_gpu else entry._replace(shape=shrunk(entry.shape)) for entry in suite.entries
        )
        if chosen := {entry.name: entry for entry in sized if keyword in f"{suite.title} {entry.name}"}:
            yield suite._replace(entries=list(chosen.values()))


def empty_table(suite: Suite, device: Device, columns: Sequence[str], note: str) -> Table:
    """A rehearsal's has no place for a figure."""
    title = suite.title
    if not device.is_gpu:
        title, columns, note = f"Rehearsal: {title}", ["Result"], "Nothing was timed."
    rows = [Row([entry.name, *[None] * (len(columns) - 1), "not run"]) for entry in suite.entries]
    return Table(title, ["Work", *columns], rows, note)


def add_to_note(table: Table, unavailable: dict[str, str]) -> None:
    for peer, reason in unavailable.items():
        if f" {peer} did not run" not in table.note:
            table.note += f" {peer} did not run: {reason.rstrip('.')}."


@functools.lru_cache(maxsize=1)
def built(place: Place) -> tuple[Suite, Work]:
    suite = next(suite for suite in suites(place.part, place.device) if suite.title == place.title)
    entry = next(entry for entry in suite.entries if entry.name == place.name)
    return suite, entry.build(*entry.shape)


def _check(place: Place) -> str | None:
    work = built(place)[1]
    return timing.check(work.results(), work.precision)


def _measure(place: Place, peers: Sequence[str]) -> tuple[Row, dict[str, str]]:
    suite, work = built(place)
    runs, unavailable = timing.start_peers(work, peers)
    if not place.device.is_gpu:
        return Row([place.name, f"right; ran beside {', '.join(runs) or 'no peer'}"]), unavailable
    timer = timing.wall_times if suite.by_wall_time else timing.device_times
    return _row(place.name, work, peers, timer({OURS: work.ours, **runs})), unavailable


def _row(name: str, work: Work, peers: Sequence[str], timings: dict[str, Timing]) -> Row:
    ours = timings.pop(OURS)
    speeds = {peer: theirs.seconds / ours.seconds for peer, theirs in timings.items()}
    figures = (
        round(ours.seconds * 1e6, 1),
        round(work.amount / ours.seconds / 1e12, 2),
        round(ours.host * 1e6),
    )
    ratios = [round(speeds[peer], 3) if peer in speeds else None for peer in peers]
    targets = {peer: least for peer, least in work.targets.items() if peer in peers}
    reached = [speeds[peer] >= least for peer, least in targets.items() if peer in speeds]
    undecided = not reached or (all(reached) and len(reached) < len(targets))
    target = ", ".join(f">= {least} x {peer}" for peer, least in targets.items())
    return Row([name, *figures, *ratios, target or None], None if undecided else all(reached))
