"""What happened in a simulation. Every process appends to one file at once, so a crash loses nothing."""

import collections
import contextlib
import contextvars
import functools
import json
import os
import unittest
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from conformance.virtual_gpu import settings

UNCHECKED = "FASTIMPL_SIM_CHECK=0 turned the hazard checks off."
ONE_CONFIGURATION = "Autotuned kernels ran with one configuration each; --every-config runs them all."
_MOST_SHOWN = 20  # of each kind of entry but launches
_circumstance = contextvars.ContextVar("circumstance", default="")


@dataclass
class Summary:
    """Counts over every process of a simulation."""

    arch: str
    launches: collections.Counter[str] = field(default_factory=collections.Counter)  # by kernel
    faults: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    waived: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    refused: collections.Counter[str] = field(default_factory=collections.Counter)
    not_simulated: collections.Counter[str] = field(default_factory=collections.Counter)
    notes: collections.Counter[str] = field(default_factory=collections.Counter)

    def read(self, ledger: str) -> None:
        with Path(ledger).open() as lines:
            for line, count in collections.Counter(lines).items():
                heading, *entry = json.loads(line)
                getattr(self, heading)[entry[0] if len(entry) == 1 else tuple(entry)] += count

    def text(self, succeeded: bool) -> str:
        """`succeeded` is whether the program ended as if all were well."""
        lines = [f"conformance simulate: this was a simulation of {self.arch} on the CPU. No GPU was used."]
        lines += self._kernels()
        lines += _section("Hazards and faults", {text: n for (_, text), n in self.faults.items()})
        lines += _section("Waived", {text: n for (_, text), n in self.waived.items()})
        lines += _section("Refused, as on a GPU", self.refused)
        lines += _section("Could not be simulated, and so was not checked", self.not_simulated)
        lines += self.notes
        if self.faults and succeeded:
            lines.append("The program ended well only because it caught the hazards and faults above.")
        elif self.launches and not self.faults and UNCHECKED not in self.notes:
            lines.append("No other hazard was found." if self.waived else "No hazard was found.")
        return "\n".join(lines)

    def _kernels(self) -> list[str]:
        faults: collections.Counter[str] = collections.Counter()
        for (kernel, _), count in self.faults.items():
            faults[kernel] += count
        if not self.launches:
            return ["No kernel ran in the simulator, so no kernel was checked."]
        rows = [f"{n:>10} {faults[kernel]:>8}  {kernel}" for kernel, n in sorted(self.launches.items())]
        return [f"{'launches':>10} {'hazards':>8}  kernel", *rows]


def _section(title: str, counts: dict[str, int]) -> list[str]:
    lines = [f"  {text}" + (f" ({count} times)" if count > 1 else "") for text, count in counts.items()]
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"  and {len(lines) - _MOST_SHOWN} more"]
    return [f"{title}:", *lines] if lines else []


def record(heading: str, *entry: str) -> None:
    """`heading` names a field of `Summary`. An enclosing simulation hears of it too."""
    line = (json.dumps([heading, *entry]) + "\n").encode()
    for simulation in settings.in_force:
        try:
            file = os.open(simulation.ledger, os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError:
            continue  # this process has outlived the one that wrote the summary
        os.write(file, line)
        os.close(file)


@contextlib.contextmanager
def about(circumstance: str) -> Iterator[None]:
    """Words to add to any fault inside the block."""
    token = _circumstance.set(f", {circumstance}")
    try:
        yield
    finally:
        _circumstance.reset(token)


def record_fault(kernel: str, fault: Exception) -> Exception:
    fault.args = (f"{fault}{_circumstance.get()}",)
    record("faults", kernel, str(fault))
    return fault


def note(sentence: str) -> None:
    record("notes", sentence)


def cannot_simulate(reason: str) -> Exception:
    """The error to raise. pytest and unittest both show it as a skip, with no plugin."""
    record("not_simulated", reason)
    return _skipping_error()(f"cannot simulate: {reason}")


@functools.cache
def _skipping_error() -> type[Exception]:
    from fastimpl import simulator

    return type("CannotSimulate", (simulator.CannotSimulate, unittest.SkipTest), {"__module__": __name__})
