"""Known failures: each entry is a clause, the cases that it concerns and a reason."""

import functools
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from conformance import cases
from conformance.cases.case import Case, spell
from conformance.cases.reduction import without
from conformance.contract import CLAUSES
from conformance.errors import UsageError
from conformance.files import read_text
from conformance.layers.options import OPTIONS
from conformance.plain_data import Mismatch, OneOrMore, from_plain, known, must, require_format, suggestion
from conformance.runs.records import Record
from conformance.runs.results import RAISED, Expected, local_name

FORMAT = 2
BEFORE_REDUCTION = 1  # the format of files whose authors had seen no reduced case
MAX_BYTES = 4 << 20
SHIPPED = Path(__file__).with_name("known")

# tomllib's time and memory grow with the square of a key's parts.
_DEEP_KEY = re.compile(r"""(\.[ \t]*([\w-]+|"([^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){32}""")


def _single_spaced(text: str) -> str:
    """A message that was copied from a page or a terminal may have other white space."""
    return re.sub(r"\s+", " ", text)


def _canonical(case_id: str) -> str:
    try:
        return cases.parse(case_id).id
    except UsageError:
        return case_id  # the run reports the entry as one that can match nothing


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?|sim(:sm_\w+)?", name):
        raise Mismatch(f"unknown device {name!r}; use cpu, cuda, sim or a device's name")
    return name


_Word = Annotated[str, str.strip]
_Text = Annotated[str, must("be a string that is not empty", str.strip)]
_Clause = Annotated[_Word, known("clause", CLAUSES)]
_Option = Annotated[str, known("option", OPTIONS)]
_Scalar = Annotated[
    Any, must("be a string, a whole number, true or false", lambda v: isinstance(v, str | int))
]


@dataclass
class Entry:
    """One [[known]] table. Every selector that is given must hold. Within one, any value will do."""

    clauses: OneOrMore[_Clause] = field(metadata={"key": "clause"})
    reason: Annotated[_Text, str.strip]
    layers: OneOrMore[_Word] = field(default_factory=list, metadata={"key": "layer"})
    options: dict[_Option, OneOrMore[Annotated[_Scalar, spell, str.strip]]] = field(default_factory=dict)
    cases: OneOrMore[Annotated[_Word, _canonical]] = field(default_factory=list)
    devices: OneOrMore[Annotated[_Word, _device]] = field(default_factory=list)
    message: Annotated[_Text, _single_spaced] = ""
    name: str = field(default="", init=False)  # "known.toml, line 3"
    format: int = field(default=FORMAT, init=False)  # of its file

    @functools.cached_property
    def _ids(self) -> frozenset[str]:
        return frozenset(self.cases)

    def selects_case(self, case: Case) -> bool:
        if (self.layers and case.layer not in self.layers) or (self.cases and case.id not in self._ids):
            return False
        return not self._other_values(case)

    def _other_values(self, case: Case) -> list[str]:
        """The options in which the case is not as the entry says."""
        options = case.options() if self.options else {}
        return [n for n, values in self.options.items() if not _words(n, options.get(n, "")) & set(values)]

    def selects_a_reduction(self, case: Case) -> bool:
        """Whether it selects what is left of the case for some subject."""
        others = self._other_values(case)
        if not self.concerns(case.layer) or any(
            spell(OPTIONS[n].default) not in self.options[n] for n in others
        ):
            return False
        rest = without(case, others)
        return rest is not None and self.selects_case(rest)

    def concerns(self, layer: str) -> bool:
        layers = self.layers or [case.partition(":")[0] for case in self.cases]
        return not layers or layer in layers

    def selects_record(self, record: Record) -> bool:
        """By its device and its messages."""
        device = local_name(record.device)
        if self.devices and not {device, device.partition(":")[0]} & set(self.devices):
            return False
        return all(self.message in text for clause in self.clauses for text in _complaints(record, clause))


def _words(axis: str, value: str) -> set[str]:
    """A sequence, such as a life, is also selected by any one of its words."""
    return {value, *(value.split("+") if OPTIONS[axis].ordered else ())}


def _complaints(record: Record, clause: str) -> list[str]:
    if clause not in record.clauses:
        return []
    found = [f"{f.tensor}: {f.message} {f.pattern}" for f in record.findings if f.clause == clause]
    return [_single_spaced(f"{text} {record.message}") for text in found or [""]]


def apply(entries: Sequence[Entry], case: Case, record: Record, reduced: bool = False) -> None:
    """Makes the record `known` if the entries cover every clause that it breaks, and not otherwise."""
    selecting = [entry for entry in entries if entry.selects_case(case) and entry.selects_record(record)]
    presumed = []
    if reduced:
        selecting = [entry for entry in selecting if _answers_for(entry, record)]
        presumed = _presumed(entries, selecting, case, record)
        selecting += presumed
    record.expected = [entry.name for entry in selecting]
    record.presumed = [entry.name for entry in presumed]
    if record.outcome in ("fail", "error", "known") and record.clauses:
        if {clause for entry in selecting for clause in entry.clauses}.issuperset(record.clauses):
            record.outcome = "known"
        elif record.outcome == "known":
            record.outcome = "error" if record.clauses == [RAISED] else "fail"


def _answers_for(entry: Entry, reduced: Record) -> bool:
    """A reduced case that passes must not make an older entry stale, unless that names it."""
    return entry.format > BEFORE_REDUCTION or bool(entry.cases or {*entry.clauses} & {*reduced.clauses})


def _presumed(entries: Sequence[Entry], selecting: list[Entry], case: Case, reduced: Record) -> list[Entry]:
    """An older entry was fitted to the cases that ran then. Its fault also shows in their new neighbours."""
    uncovered = set(reduced.clauses).difference(*(entry.clauses for entry in selecting))
    return [
        entry
        for entry in entries
        if entry.format == BEFORE_REDUCTION
        and uncovered.intersection(entry.clauses)
        and entry.concerns(case.layer)
        and entry.selects_record(reduced)
    ]


def describe(
    entries: Sequence[Entry], selected: Sequence[Case], level: Sequence[Case] = ()
) -> list[Expected]:
    """The entries as a run's header lists them. `selected` is what `-k` or `--case` made of the `level`."""
    ids = {case.id for case in selected}
    left_out = [case for case in level if case.id not in ids]
    described = []
    for entry in entries:
        flaw, exact = _why_unmatchable(entry, selected), bool(entry.cases)
        partial = not exact and any(map(entry.selects_case, left_out))
        described += [Expected(entry.name, c, entry.reason, exact, flaw, partial) for c in entry.clauses]
    return described


def _why_unmatchable(entry: Entry, selected: Sequence[Case]) -> str:
    for layer in entry.layers:
        if layer not in cases.CLASSES:
            return f"there is no layer {layer!r}{suggestion(layer, cases.CLASSES)}"
    for case_id in sorted(entry.cases):
        try:
            if not entry.selects_case(cases.parse(case_id)):
                return f"its other selectors exclude the case {case_id}"
        except UsageError as error:
            return str(error)
    if entry.cases or any(map(entry.selects_case, selected)) or any(map(entry.selects_case, _every_case())):
        return ""
    if any(map(entry.selects_a_reduction, _every_case())):
        return ""
    return "no level has a case with those options (`conformance list options` shows them)"


@functools.cache
def _every_case() -> list[Case]:
    return cases.plan(cases.LEVELS[-1])


def shipped() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def load(name: str) -> list[Entry]:
    """Reads the file at `name` or, if there is none, the shipped file of that name."""
    try:
        path = SHIPPED / f"{name}.toml" if name in shipped() and not Path(name).is_file() else Path(name)
        text = read_text(path, MAX_BYTES, name)
    except OSError as error:
        others = f" (shipped files: {', '.join(shipped())})" if shipped() else ""
        raise UsageError(f"cannot read the expectations {name}: {error.strerror}{others}") from error
    return parse(text, name)


def parse(text: str, name: str) -> list[Entry]:
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise UsageError(f"{name}, line {line}: a key with too many dots")
    try:
        document = {"format": BEFORE_REDUCTION} | tomllib.loads(text)
        require_format(document, FORMAT)
        for key in document:
            known("key", ("format", "known"))(key)
    except Mismatch as error:
        raise UsageError(f"{name}: {error}") from error
    except (ValueError, RecursionError) as error:
        hint = "; the file has no-break spaces, which TOML allows only in strings" if "\xa0" in text else ""
        raise UsageError(f"{name}: not valid TOML: {error}{hint}") from error
    tables = document.get("known", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"{name}: begin each entry with [[known]], in double brackets")
    lines = [n for n, line in enumerate(text.split("\n"), 1) if re.match(r"\s*\[\[\s*known\s*]]", line)]
    if len(lines) == len(tables):
        places = [f"{name}, line {line}" for line in lines]
    else:
        places = [f"{name}, entry {number}" for number in range(1, len(tables) + 1)]
    return [_entry(table, place, document["format"]) for table, place in zip(tables, places, strict=True)]


def _entry(table: dict[str, Any], place: str, version: int) -> Entry:
    try:
        entry = from_plain(Entry, table, strict=True)
    except Mismatch as error:
        raise UsageError(f"{place}: {error}") from error
    entry.name, entry.format = place, version
    return entry
