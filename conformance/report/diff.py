"""What changed between two runs."""

from dataclasses import dataclass, field

from conformance.report.causes import Cause, group
from conformance.report.output import percent, render
from conformance.report.page import MAX_CAUSES, evidence_renderer
from conformance.runs.assessment import assess
from conformance.runs.records import Record
from conformance.runs.results import BAD_OUTCOMES, JUDGED, RAISED, Run
from conformance.text import first_line

LOST_MARGIN = 0.1  # the rise in the used share of a bound that is worth a line
MAX_ROWS = 500  # of each table on the page

_BROKEN = (*BAD_OUTCOMES, "known")


@dataclass
class Change:
    record: Record  # the newer one, where there is one
    detail: str


@dataclass
class Diff:
    old: Run
    new: Run
    compared: int = 0
    added: int = 0  # cases with no judged record before, that are no new failure
    new_failures: list[Change] = field(default_factory=list)
    fixes: list[Change] = field(default_factory=list)
    unchecked: list[Change] = field(default_factory=list)
    changed_bits: list[Change] = field(default_factory=list)
    lost_margin: list[Change] = field(default_factory=list)
    new_problems: list[str] = field(default_factory=list)

    @property
    def regressed(self) -> bool:
        return bool(self.new_failures or self.unchecked or self.new_problems)

    @property
    def verdict(self) -> str:
        if self.regressed:
            return "regressed"
        return "no regression" if self.added or any(self.sections.values()) else "no change"

    @property
    def sections(self) -> dict[str, list[Change]]:
        return {
            "New failures": self.new_failures,
            "No longer checked": self.unchecked,
            "Fixed": self.fixes,
            "Lost margin": self.lost_margin,
            "Changed bits": self.changed_bits,
        }

    def causes(self) -> list[Cause]:
        return group(self.new, (change.record for change in self.new_failures))

    def settings(self) -> list[tuple[str, str, str]]:
        """What was run, and with which versions: (name, old, new) wherever the two differ."""
        old, new = _settings(self.old), _settings(self.new)
        pairs = [(name, old.get(name) or "none", new.get(name) or "none") for name in old | new]
        return [pair for pair in pairs if pair[1] != pair[2]]


def _settings(run: Run) -> dict[str, str]:
    header = run.header
    devices = ", ".join(d.name + " (simulated)" * d.simulated for d in header.devices)
    named = {"subject": header.subject, "level": header.level, "selection": header.selection}
    return named | {"devices": devices} | header.versions


def compare(old: Run, new: Run) -> Diff:
    diff = Diff(old, new)
    superseded, reduced = _superseded(old, new), set(new.header.reduced)
    for before, after in _pairs(old, new):
        if before and after:
            diff.compared += 1
            _compare_records(diff, before, after)
        elif before and before.outcome in JUDGED and before.case not in superseded:
            diff.unchecked.append(Change(before, "not in the new run"))
        elif after and after.outcome == "known" and after.case in reduced:
            diff.added += 1  # one more view of a fault that is known
        elif after and after.outcome in _BROKEN:
            diff.new_failures.append(Change(after, f"not in the old run, now {_state(after)}"))
        elif after:
            diff.added += after.outcome == "pass"
    earlier = assess(old).problems
    diff.new_problems = [problem for problem in assess(new).problems if problem not in earlier]
    return diff


def _superseded(old: Run, new: Run) -> set[str]:
    """The old reduced cases whose originals now run whole, or with no more left out than before."""
    lacked = {record.case: set(record.lacks) for record in old.records}
    covered = {
        record.case
        for record in new.records
        if record.outcome in JUDGED
        or (record.reduced and set(record.lacks) <= lacked.get(record.case, set()))
    }
    originals = old.originals()
    return {case for case in old.header.reduced if covered.issuperset(originals.get(case, ()))}


def _pairs(old: Run, new: Run) -> list[tuple[Record | None, Record | None]]:
    """Pairs the records of each case: by device, then in order.

    Cases are shared out among the devices differently in each run, and one may compare a GPU with the
    simulator, so a record that finds no twin on its own device takes one from another.
    """
    cases: dict[str, tuple[dict[str, Record], dict[str, Record]]] = {}
    for side, run in enumerate((old, new)):
        for record in run.records:
            cases.setdefault(record.case, ({}, {}))[side][record.device] = record
    pairs: list[tuple[Record | None, Record | None]] = []
    for _, (before, after) in sorted(cases.items()):
        pairs += [(before.pop(device), after.pop(device)) for device in sorted(before.keys() & after.keys())]
        while before or after:
            pairs.append((before.pop(min(before, default=""), None), after.pop(min(after, default=""), None)))
    return pairs


def _state(record: Record) -> str:
    return record.outcome + (f" ({', '.join(record.clauses)})" if record.clauses else "")


def _compare_records(diff: Diff, before: Record, after: Record) -> None:
    where = f" on {before.device}" if before.device != after.device else ""
    transition = Change(after, f"was {_state(before)}{where}, now {_state(after)}")
    if after.outcome in ("unsupported", "skipped"):
        if before.outcome in JUDGED:
            diff.unchecked.append(Change(after, f"{transition.detail}: {first_line(after.message)}"))
        return
    died = after.outcome in ("error", "crash", "timeout") and before.outcome in ("fail", "known")
    newly_broken = before.outcome not in _BROKEN or set(after.clauses) - set(before.clauses)
    if after.outcome in _BROKEN and (newly_broken or (died and not after.clauses)):
        diff.new_failures.append(transition)
        return
    # An exception ends a case early, so the clauses after it are neither mended nor dropped.
    finished = after.outcome == "pass" or (after.outcome in JUDGED and RAISED not in after.clauses)
    dropped = before.checked.keys() - after.checked.keys()
    if finished and dropped:
        diff.unchecked.append(Change(after, f"no longer checks {', '.join(sorted(dropped))}"))
    mended = set(before.clauses) - set(after.clauses) - dropped
    if before.outcome in _BROKEN:
        if finished and (mended or (after.outcome == "pass" and not dropped)):
            diff.fixes.append(transition)
    elif before.outcome == "pass":
        _compare_passes(diff, before, after, where)
    else:
        diff.added += 1


def _compare_passes(diff: Diff, before: Record, after: Record, where: str) -> None:
    if before.digest and after.digest and before.digest != after.digest:
        diff.changed_bits.append(Change(after, f"was {before.digest[:8]}{where}, now {after.digest[:8]}"))
    rises = [
        (now - (before.checked[clause] or 0.0), now, clause)
        for clause, now in after.checked.items()
        if now is not None and clause in before.checked
    ]
    rise, now, clause = max(rises, default=(0.0, 0.0, ""))
    if rise > LOST_MARGIN:
        detail = f"{clause} used {percent(now - rise)} of its bound{where}, now {percent(now)}"
        diff.lost_margin.append(Change(after, detail))


def render_diff(diff: Diff) -> str:
    return render(
        "diff.html",
        diff=diff,
        max_causes=MAX_CAUSES,
        max_rows=MAX_ROWS,
        evidence=evidence_renderer(diff.new),
    )
