"""Runs the command in a process of its own, as a user would."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from conformance.runs import results

ROOT = Path(__file__).parents[3]
PATIENCE = 240  # seconds; reached only when something is broken


def ids(count):
    return [f"Linear:seed-{seed}" for seed in range(1, count + 1)]


def case_options(cases):
    return [word for case in cases for word in ("--case", case)]


def environment(**extra):
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("CUDA_VISIBLE_DEVICES", "COLUMNS")
    }
    return inherited | {"PYTHONPATH": str(ROOT)} | extra


def start(module, folder, *arguments, env=None, **options):
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=folder,
        env=environment(**env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


@dataclass
class Ended:
    status: int
    out: str
    err: str
    folder: Path

    @property
    def run(self):
        return results.read(self.folder)

    @property
    def outcomes(self):
        records = self.run.records
        outcomes = {(record.case, record.device): record.outcome for record in records}
        assert len(outcomes) == len(records), "an item ran twice"
        return outcomes


def finish(process, folder, patience=PATIENCE):
    try:
        out, err = process.communicate(timeout=patience)
    finally:
        process.kill()
    return Ended(process.returncode, out, err, folder)


class Scripted:
    """A subject of the stand-in backend, in a folder of its own."""

    def __init__(self, folder, **script):
        self.folder, self.out = folder, folder / "out"
        self.rewrite(**script)

    def rewrite(self, **script):
        (self.folder / "subject.json").write_text(json.dumps(script))

    def start(self, *arguments, **options):
        arguments = ("run", "subject.json", "--out", self.out, *arguments)
        return start("tests.conformance.runner.stand_in", self.folder, *arguments, **options)

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options), self.out)

    def diary(self, key="case"):
        path = self.folder / "subject.diary"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if key in entry]

    def survivors(self):
        pids = {entry["pid"] for entry in self.diary()} | {entry["child"] for entry in self.diary("child")}
        return [pid for pid in pids if is_alive(pid)]


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, process=None):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.1)
