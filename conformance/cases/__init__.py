"""Cases, their ids and the levels that collect them. Nothing here imports torch."""

import functools
from importlib import resources

from conformance.cases.case import Case, read_id
from conformance.cases.rules import why_invalid
from conformance.errors import UsageError
from conformance.layers.registry import CLASSES, LAYERS

__all__ = ["CLASSES", "LAYERS", "LEVELS", "Case", "parse", "plan"]

LEVELS = ("quick", "standard", "full")


def parse(case_id: str) -> Case:
    case = read_id(case_id)
    if reason := why_invalid(case):
        raise UsageError(f"bad case id {case_id!r}: {reason}")
    return case


def plan(level: str) -> list[Case]:
    """The cases of a level, which include those of the levels below it.

    The ids are stored, not generated, so that a level can only gain cases. `extend` adds to them.
    """
    if level not in LEVELS:
        raise UsageError(f"unknown level {level!r}: use {', '.join(LEVELS)}")
    names = LEVELS[: LEVELS.index(level) + 1]
    return [case for name in names for case in _read_ids(tuple(ids_added_by(name)))]


def ids_added_by(level: str) -> list[str]:
    """Those that the level below it lacks."""
    return (resources.files(__name__) / "levels" / f"{level}.txt").read_text().split()


@functools.lru_cache(maxsize=len(LEVELS))
def _read_ids(ids: tuple[str, ...]) -> tuple[Case, ...]:
    return tuple(map(read_id, ids))
