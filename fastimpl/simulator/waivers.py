"""Hazards that a user has judged harmless. The launch goes on, and each is logged, counted and kept.

The waivers in force live in one environment variable, so that child processes inherit them.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import re
import threading
from collections.abc import Hashable, Iterator, Sequence
from pathlib import PurePath

from fastimpl.environment import environment
from fastimpl.simulator.errors import HAZARD_KINDS

VARIABLE = "FASTIMPL_SIM_WAIVE"
_LINE = re.compile(r".+:[1-9][0-9]*|PTX line [1-9][0-9]*")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Waiver:
    reason: str
    kind: str | None = None
    line: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str) or not self.reason.strip():
            raise ValueError("a waiver needs a reason")
        if self.kind is None and self.line is None:
            raise ValueError("a waiver needs a kind of hazard, a source line, or both")
        if self.kind is not None and self.kind not in HAZARD_KINDS:
            raise ValueError(f"{self.kind!r} cannot be waived; the kinds are: {', '.join(HAZARD_KINDS)}")
        if self.line is not None and not (isinstance(self.line, str) and _LINE.fullmatch(self.line)):
            raise ValueError(f"a waiver's line looks like 'kernels.py:12', not {self.line!r}")

    def kinds_at(self, lines: Sequence[str]) -> int:
        """A bit for each kind that it waives in an instruction that comes from these source lines."""
        if self.line is not None and not any(_is_same_line(self.line, line) for line in lines):
            return 0
        return sum(1 << bit for bit, kind in enumerate(HAZARD_KINDS) if self.kind in (None, kind))


@dataclasses.dataclass(frozen=True)
class WaivedHazard:
    """One hazard of one kernel. `message` is the report of its first occurrence."""

    kernel: str
    kind: str
    message: str
    reason: str
    count: int


_waived: dict[Hashable, WaivedHazard] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def waive(*, kind: str | None = None, line: str | None = None, reason: str) -> Iterator[None]:
    """Lets launches go on past hazards of this `kind`, at this source `line`, or with both.

    `line`, such as "kernels.py:12", may be any of those that the report names. The waiver holds for the
    whole process until the block ends, and for child processes that are started within it.
    """
    waivers = (*in_force(), Waiver(kind=kind, line=line, reason=reason))
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = json.dumps([dataclasses.asdict(waiver) for waiver in waivers])
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(VARIABLE, None)
        else:
            os.environ[VARIABLE] = before


def waived_hazards() -> list[WaivedHazard]:
    """Every hazard that this process has waived, in the order in which they first occurred."""
    with _lock:
        return list(_waived.values())


def in_force() -> tuple[Waiver, ...]:
    return _parse(environment(VARIABLE) or "[]")


def record(hazard: WaivedHazard, places: Hashable) -> None:
    key = (hazard.kernel, hazard.kind, hazard.reason, places)
    with _lock:
        first = _waived.get(key)
        _waived[key] = dataclasses.replace(first, count=first.count + hazard.count) if first else hazard
    if not first:
        logging.getLogger("fastimpl.simulator").warning("waived (%s): %s", hazard.reason, hazard.message)


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> tuple[Waiver, ...]:
    try:
        return tuple(Waiver(**fields) for fields in json.loads(text))
    except (TypeError, ValueError) as error:
        example = '[{"kind": "global-memory race", "line": "kernels.py:12", "reason": "..."}]'
        raise ValueError(f"{VARIABLE} must be JSON such as {example}: {error}") from None


@functools.lru_cache(maxsize=4096)
def _is_same_line(one: str, other: str) -> bool:
    """Either path may leave out leading folders."""
    return all(a == b for a, b in zip(PurePath(one).parts[::-1], PurePath(other).parts[::-1], strict=False))
