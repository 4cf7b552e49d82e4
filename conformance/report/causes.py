"""Groups failing records by cause, so that one bug is one entry."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from conformance.layers.registry import CLASSES
from conformance.report.option_words import shared_settings
from conformance.report.words import ClauseTitles
from conformance.runs.outcomes import word
from conformance.runs.records import Finding, Record
from conformance.runs.results import BAD_OUTCOMES, RAISED, Run
from conformance.text import first_line

_NUMBER = re.compile(r"0x[0-9a-f]+|-?\d+(\.\d+)?(e[-+]?\d+)?")
_BRACKETED = re.compile(r"\[[#, ]*\]|\([#, x]*\)")
_PLACE = re.compile(r" \(in \S+, \S+:\d+\)$")  # copied code raises one error from several files

Key = tuple[bool, str, str]  # known, the clause, and the kind of tensor or of exception


class Charge(NamedTuple):
    """A failing record, and those of its broken clauses that are of interest."""

    record: Record
    clauses: list[str]

    @property
    def first_finding(self) -> Finding | None:
        findings = (finding for finding in self.record.findings if finding.clause in self.clauses)
        return min(findings, key=lambda finding: finding.step, default=None)


@dataclass
class Cause:
    key: Key
    title: str
    records: list[Record]  # the smallest first
    finding: Finding | None  # what goes wrong first in the smallest
    reasons: list[str]  # from the expectations file, for a known failure

    @property
    def known(self) -> bool:
        return self.key[0]

    @property
    def clause(self) -> str:
        return self.key[1]

    @property
    def smallest(self) -> Record:
        return self.records[0]

    @cached_property
    def anchor(self) -> str:
        """The same for this cause in every run, so that a link survives a rerun."""
        return "cause-" + hashlib.sha256(ascii(self.key).encode()).hexdigest()[:8]

    @property
    def symptom(self) -> str:
        if self.finding is None or (self.clause == RAISED and self.smallest.message):
            return first_line(self.smallest.message)
        parts = self.finding.tensor, self.finding.pattern or self.finding.message
        return first_line(": ".join(filter(None, parts)))

    @property
    def layers(self) -> list[str]:
        return layers_in_order(self.records)

    @property
    def devices(self) -> list[str]:
        return sorted({record.device for record in self.records})

    @property
    def patterns(self) -> list[tuple[str, int]]:
        """What the errors look like, commonest first."""
        seen = (next((f.pattern for f in r.findings if f.clause == self.clause), "") for r in self.records)
        return Counter(filter(None, seen)).most_common(4)

    @property
    def shared_settings(self) -> list[tuple[str, str]]:
        return shared_settings(record.case for record in self.records)


def layer_of(record: Record) -> str:
    return record.layer or record.case.partition(":")[0]


def layers_in_order(records: Iterable[Record]) -> list[str]:
    """As the suite lists them, and then any that it does not know."""
    layers = set(map(layer_of, records))
    return [layer for layer in CLASSES if layer in layers] + sorted(layers.difference(CLASSES))


def group(run: Run) -> list[Cause]:
    """The causes of a run's failures. A failure is charged to the clauses that no expectation covers."""
    failures = (record for record in run.records if record.outcome in (*BAD_OUTCOMES, "known"))
    return group_charged(run, (Charge(record, record.clauses) for record in failures))


def group_charged(run: Run, charges: Iterable[Charge]) -> list[Cause]:
    """Causes by falling size, known failures last. A record counts under the first thing that went wrong."""
    groups: dict[Key, list[Charge]] = defaultdict(list)
    for record, clauses in sorted(charges, key=_simplicity):
        unexpected = [clause for clause in run.unexpected(record) if clause in clauses]
        charge = Charge(record, unexpected or clauses)
        groups[_key(charge)].append(charge)
    # Different tensors that break one clause, and look alike in doing so, are one bug too.
    alike: dict[Key, Key] = {}
    for key in sorted(groups):
        finding = groups[key][0].first_finding
        if finding and finding.pattern:
            first = alike.setdefault((*key[:2], _NUMBER.sub("#", finding.pattern)), key)
            if first != key:
                groups[first] += groups.pop(key)
    causes = [_cause(run, key, sorted(members, key=_simplicity)) for key, members in groups.items()]
    return sorted(causes, key=lambda cause: (cause.known, -len(cause.records), cause.key))


def _simplicity(charge: Charge) -> tuple[int, int, str, str]:
    return charge.record.simplicity()


def _cause(run: Run, key: Key, charges: list[Charge]) -> Cause:
    known, clause, _ = key
    records = [charge.record for charge in charges]
    excuses = (entry for record in records for entry in run.excuses(record)) if known else ()
    return Cause(
        key,
        ClauseTitles(run.header.clauses)[clause] if clause else word(records[0].outcome).capitalize(),
        records,
        charges[0].first_finding,
        list(dict.fromkeys(entry.reason for entry in excuses if entry.clause == clause)),
    )


def _key(charge: Charge) -> Key:
    record, finding = charge.record, charge.first_finding
    known = record.outcome == "known"
    clause = finding.clause if finding else next(iter(charge.clauses), "")
    if finding and not (clause == RAISED and record.message):
        return known, clause, _role(finding.tensor)
    return known, clause, f"{record.outcome} {gist_of(record)}"


def gist_of(record: Record) -> str:
    """Its message without the numbers and the place, in which cases of one fault differ."""
    return _BRACKETED.sub("#", _NUMBER.sub("#", _PLACE.sub("", first_line(record.message, 400))))[:120]


def _role(tensor: str) -> str:
    """fc1_bias.grad, bias3.grad and bias.grad are one bug, seen in three layers."""
    owner, _, attribute = tensor.rpartition(".")
    if match := re.search("(norm_)?(weight|bias)", owner):
        return f"{match[0]}.{attribute}"
    return _NUMBER.sub("", tensor)
