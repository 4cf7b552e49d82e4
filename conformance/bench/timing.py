"""Times our kernels beside their peers, in one process and on the same data, and reports the ratios."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from conformance.bench.tables import Row, Table

Run = Callable[[], object]
OURS = "fastimpl"

_ROUNDS = 15
_FLUSHED_BYTES = 256 << 20  # several times any L2
_FASTEST_CLOCK = 3e9  # Hz; above any GPU's, so that a wait in cycles is never too short


@dataclass
class Work:
    """One row of a table. Peers are built only in their turn, since any of them may be unavailable."""

    name: str
    ours: Run
    results: Callable[[], Iterable[tuple[Tensor, Tensor]]]  # ours, each with what it should be
    peers: Mapping[str, Callable[[], Run]]
    amount: float  # of operations or bytes
    targets: Mapping[str, float] = field(default_factory=dict)  # least speed over that of a peer
    precision: torch.dtype = torch.bfloat16


class Suite(NamedTuple):
    title: str
    rate: str  # the unit of 1e12 of a work's amount in a second
    peers: Sequence[str]
    works: Iterable[Work]


class Timing(NamedTuple):
    device: float  # seconds
    host: float


Timer = Callable[[Mapping[str, Run]], dict[str, Timing]]


def time_on_gpu(runs: Mapping[str, Run]) -> dict[str, Timing]:
    """Medians over rounds in which the runs take turns, so that a drifting clock treats them alike."""
    host = {name: min(_host_seconds(run) for _ in range(3)) for name, run in runs.items()}
    flushed = torch.empty(_FLUSHED_BYTES, dtype=torch.uint8, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            # The GPU waits until the host has queued the whole run, so no host time falls between the events.
            torch.cuda._sleep(int(host[name] * _FASTEST_CLOCK))
            flushed.zero_()
            start.record()
            run()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: Timing(statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3, host[name])
        for name, pairs in events.items()
    }


def _host_seconds(run: Run) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class Measurement:
    """A suite's table. `wrong` says whether a kernel of ours failed its check, and so was not timed."""

    def __init__(self, suite: Suite, timer: Timer) -> None:
        self._suite, self._timer = suite, timer
        self._unavailable: dict[str, str] = {}
        self.wrong = False
        rows = [self._row(work) for work in suite.works]
        columns = [
            "Work",
            "Device us",
            suite.rate,
            "Host us",
            *(f"x {peer}" for peer in suite.peers),
            "Target",
        ]
        notes = ["Each x is our speed over that peer's, by device time. The targets are for an H100."]
        notes += [f"{peer} did not run: {reason}." for peer, reason in self._unavailable.items()]
        self.table = Table(suite.title, columns, rows, " ".join(notes))

    def _row(self, work: Work) -> Row:
        if problem := _check(work):
            self.wrong = True
            return Row(
                [work.name, *[None] * (3 + len(self._suite.peers)), f"NOT TIMED: {problem}"], met=False
            )
        timings = self._timer({OURS: work.ours, **self._peers(work)})
        ours = timings.pop(OURS)
        speeds = {peer: timing.device / ours.device for peer, timing in timings.items()}
        cells = [
            work.name,
            round(ours.device * 1e6, 1),
            round(work.amount / ours.device / 1e12, 2),
            round(ours.host * 1e6),
        ]
        ratios = [round(speeds[peer], 3) if peer in speeds else None for peer in self._suite.peers]
        target = ", ".join(f">= {least} x {peer}" for peer, least in work.targets.items())
        reached = [speeds[peer] >= least for peer, least in work.targets.items() if peer in speeds]
        undecided = not reached or (all(reached) and len(reached) < len(work.targets))
        return Row([*cells, *ratios, target or None], None if undecided else all(reached))

    def _peers(self, work: Work) -> dict[str, Run]:
        runs = {}
        for peer, build in work.peers.items():
            if peer in self._suite.peers:
                try:
                    run = build()
                    run()
                except Exception as error:  # another library's failure costs its column, not the benchmark
                    self._unavailable[peer] = _one_line(error)
                else:
                    runs[peer] = run
        return runs


def _check(work: Work) -> str | None:
    """A guard against timing garbage, not a verdict: two right results can differ by one ulp."""
    try:
        for ours, expected in work.results():
            error = float(
                (ours.detach().float() - expected.detach().float()).norm() / expected.detach().float().norm()
            )
            if not error <= torch.finfo(work.precision).eps:
                return f"its result is off by {error:.2g} of the norm"
    except Exception as error:
        return _one_line(error)
    return None


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
