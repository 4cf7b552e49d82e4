"""Reads the catalogue and the variants from `conformance/faults/`. Nothing here imports torch."""

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from conformance.errors import UsageError
from conformance.plain_data import Mismatch, from_plain, suggestion
from conformance.subjects.edits import Edit

FOLDER = Path(__file__).parents[1] / "faults"

T = TypeVar("T")


@dataclass(frozen=True)
class Fault:
    id: str
    title: str
    edits: tuple[Edit, ...]  # all of refimpl's .py files, or all of fastimpl's CUDA
    # Where it must show, as the first finding of some case. The search for a catch does not read these.
    clause: str
    tensor: str  # a pattern, as for file names
    step: str  # a step's action, "construction", or "check" for what a case's `also` names
    case: str = ""  # a case in which it shows there; this only spares the tests a search
    source: str = ""  # the public report that it retells
    layer: str = "Linear"
    level: str = "quick"
    cases: Literal["plain", "fp8", "ranks"] = "plain"  # those that reach the edited code
    gpus: int = 0
    arch: str = "sm_80"  # for an edit of CUDA source: the architecture that uses that kernel
    hazard: str = ""  # for a race or a stray access: the simulator's name for it

    @property
    def in_cuda(self) -> bool:
        return self.edits[0].in_cuda


@dataclass(frozen=True)
class Variant:
    id: str
    title: str
    edits: tuple[Edit, ...] = ()
    module: str = ""  # a subject of its own, in place of edits
    layers: tuple[str, ...] = ()  # those that it changes; by default, all whose input is a matrix


@dataclass(frozen=True)
class Omission:
    """A public report that has no fault here."""

    id: str
    title: str
    source: str
    reason: str


@functools.cache
def faults() -> dict[str, Fault]:
    return _read(Fault, *sorted(FOLDER.glob("catalogue/*.toml")))


@functools.cache
def variants() -> dict[str, Variant]:
    return _read(Variant, FOLDER / "variants.toml")


@functools.cache
def omissions() -> dict[str, Omission]:
    return _read(Omission, FOLDER / "omissions.toml")


def find(what: str, name: str, entries: Mapping[str, T]) -> T:
    if name not in entries:
        advice = suggestion(name, entries) or "; see `conformance faults --list`"
        raise UsageError(f"there is no {what} {name!r}{advice}")
    return entries[name]


def _read(kind: type[T], *paths: Path) -> dict[str, T]:
    entries: dict[str, T] = {}
    for path in paths:
        tables: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8"))
        for name, table in tables.items():
            if name in entries:
                raise UsageError(f"{path.name}: {name} is defined twice")
            try:
                entries[name] = from_plain(kind, table | {"id": name}, strict=True)
            except Mismatch as error:
                raise UsageError(f"{path.name}: {name}: {error}") from error
    return entries
