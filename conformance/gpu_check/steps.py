"""Runs commands side by side, each with a log of its own, and ends them at a deadline."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_GRACE_SECONDS = 6  # in which a run that is told to end writes its report


@dataclass
class Step:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    outcome: str = "not run"  # or "passed", or what went wrong
    seconds: float = 0.0

    @property
    def log_name(self) -> str:
        return f"{self.name}.log"


def run_together(steps: Sequence[Step], folder: Path, seconds: float) -> None:
    """Sets each step's outcome. No step's failure disturbs another."""
    started, processes = time.monotonic(), []

    def watch(step: Step, process: subprocess.Popen[bytes]) -> None:
        try:
            status = process.wait(max(seconds - _GRACE_SECONDS, 0.1))
            step.outcome = "passed" if status == 0 else f"FAILED with status {status}"
        except subprocess.TimeoutExpired:
            step.outcome = "FAILED: out of time"
            _end(process)
        step.seconds = time.monotonic() - started

    with ThreadPoolExecutor(max(len(steps), 1)) as pool:
        try:
            for step in steps:
                if process := _start(step, folder):
                    processes.append(process)
                    pool.submit(watch, step, process)
            pool.shutdown()
        finally:  # after Ctrl-C
            for process in processes:
                _end(process)


def _start(step: Step, folder: Path) -> subprocess.Popen[bytes] | None:
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **step.environment}
    try:
        with (folder / step.log_name).open("wb") as log:
            return subprocess.Popen(
                step.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
    except OSError as error:
        step.outcome = f"FAILED: cannot start {step.command[0]}: {error.strerror}"
        return None


def _end(process: subprocess.Popen[bytes]) -> None:
    """With its descendants, which would otherwise keep the GPU busy during the benchmark."""
    if process.poll() is not None:
        return
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS - 1)
    process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    process.wait()
