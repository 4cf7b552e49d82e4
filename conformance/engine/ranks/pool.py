"""The processes that multi-rank cases run on.

Importing torch takes seconds, so the processes outlive a case, and their process group is kept for as long
as the world size stays the same. They are this process's children, talk to it over socket pairs and to each
other on loopback, and exit when it does.
"""

import atexit
import contextlib
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from conformance.engine.ranks import worker
from conformance.errors import UsageError
from conformance.process.child import Child, ChildDied, ChildRaised, import_path
from conformance.runs.records import Outcome

TIMEOUT_VARIABLE, DEFAULT_TIMEOUT = "CONFORMANCE_RANK_TIMEOUT", 240.0
START_TIMEOUT = 600.0
# Once a rank has raised, its peers either follow or wait in a collective for ever. This tells which.
GRACE = 5.0


class RankFailure(Exception):
    """A rank raised ("error", "unsupported" or "skipped"), died ("crash") or hung ("timeout")."""

    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome


class Pool:
    def __init__(self) -> None:
        self._ranks: list[Child] = []
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._group: tuple[int, str] | None = None  # the world size and the backend
        self.groups_made = 0

    @property
    def pids(self) -> list[int]:
        return [rank.supervisor.pid for rank in self._ranks]

    def run(
        self, size: int, function: Callable[..., Any], *args: Any, gpu: bool = False, timeout: float = 0.0
    ) -> list[Any]:
        """`function(*args)` on `size` ranks, which form the default process group. Raises `RankFailure`.

        With `gpu`, the backend is NCCL and the current device of rank r is GPU r.
        """
        timeout = timeout or _configured_timeout()
        try:
            self._form_group(size, "nccl" if gpu else "gloo")
            return self._call(size, function, args, timeout)
        except RankFailure as failure:
            if failure.outcome in ("error", "skipped"):
                # The ranks may have made different collectives, and a CUDA error outlasts its case.
                self._group = None
                if gpu:
                    self.close()
            raise
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Ends the processes. The next `run` starts new ones."""
        while self._ranks:
            self._ranks.pop().close()
        if self._folder is not None:
            self._folder.cleanup()
        self._folder = self._group = None

    def _form_group(self, size: int, backend: str) -> None:
        if not all(rank.alive for rank in self._ranks):  # not the coming case's fault
            self.close()
        if self._group == (size, backend):
            return
        self._group = None
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="conformance-ranks-")
        while len(self._ranks) < size:
            self._ranks.append(Child(f"rank {len(self._ranks)}", _environment()))
        self._call(len(self._ranks), worker.leave, (), START_TIMEOUT)
        self.groups_made += 1
        store = str(Path(self._folder.name, f"store{self.groups_made}"))
        self._call(size, worker.join, (size, backend, store), START_TIMEOUT)
        self._group = size, backend

    def _call(
        self, size: int, function: Callable[..., Any], args: tuple[Any, ...], timeout: float
    ) -> list[Any]:
        # A rank outlives changes to our surroundings, so they travel with each job.
        job = os.getcwd(), import_path(), _environment(), pickle.dumps((function, args))
        waiting = dict(enumerate(self._ranks[:size]))
        for number, rank in waiting.items():
            rank.send(worker.run_job, number, *job)
        results: dict[int, Any] = {}
        failures: dict[int, tuple[Outcome, str]] = {}
        deadline = time.monotonic() + timeout
        while waiting and (
            ready := wait([r.connection for r in waiting.values()], deadline - time.monotonic())
        ):
            for number in [number for number, rank in waiting.items() if rank.connection in ready]:
                try:
                    outcome, results[number] = waiting.pop(number).receive(0)
                except ChildDied as death:
                    raise self._abandon(death.outcome, str(death)) from None
                except ChildRaised as error:
                    outcome, results[number] = "error", str(error)
                if outcome != "pass":
                    failures[number] = outcome, f"rank {number}: {results[number]}"
                    deadline = min(deadline, time.monotonic() + GRACE)
        if failures:
            # One rank's skip must not hide what went wrong on another.
            first = failures[min(failures, key=lambda number: (failures[number][0] == "skipped", number))]
            raise self._abandon(*first) if waiting else RankFailure(*first)
        if waiting:
            for rank in waiting.values():
                rank.supervisor.dump_stack()  # of all, before the end of one wakes its peers
            stacks = [rank.supervisor.end().exit_report(f"{rank.name} was at") for rank in waiting.values()]
            raise self._abandon("timeout", "\n".join([f"the ranks did not finish in {timeout:g} s", *stacks]))
        return [results[number] for number in range(size)]

    def _abandon(self, outcome: Outcome, message: str) -> RankFailure:
        self.close()
        return RankFailure(outcome, message)


def _environment() -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ours = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return {"OMP_NUM_THREADS": "1", **os.environ, **ours, "PYTHONPATH": os.pathsep.join(import_path())}


def _configured_timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, str(DEFAULT_TIMEOUT))
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1e6:
            return float(text)
    raise UsageError(f"{TIMEOUT_VARIABLE} must be a number of seconds, above 0 and at most 1e6, not {text!r}")


POOL = Pool()
atexit.register(POOL.close)
