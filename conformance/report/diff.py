"""What changed between two runs."""

from collections import defaultdict
from dataclasses import dataclass, field

from conformance.report.causes import Cause, Charge, gist_of, group_charged
from conformance.report.evidence import render_evidence
from conformance.report.output import render
from conformance.report.page import MAX_CAUSES
from conformance.report.words import ClauseTitles, percent
from conformance.runs.assessment import assess
from conformance.runs.features import FEATURE_OF
from conformance.runs.outcomes import word
from conformance.runs.reasons import feature_of, reason_of
from conformance.runs.records import Record
from conformance.runs.results import BAD_OUTCOMES, JUDGED, RAISED, REQUIRED, Run
from conformance.text import first_line

LOST_MARGIN = 0.1  # the rise in the used share of a bound that is worth a line
MAX_ROWS = 500  # of each table on the page

_BROKEN = (*BAD_OUTCOMES, "known")
_SCOPE = ("level", "selection", "shards")  # the settings that choose a run's cases


@dataclass
class Change:
    record: Record  # the newer one, where there is one
    detail: str
    broken_before: list[str] = field(default_factory=list)  # the clauses that it broke before as well
    reason: str = ""  # why it is no longer checked, if the new run has a record of it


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

    @property
    def titles(self) -> ClauseTitles:
        return ClauseTitles(self.old.header.clauses | self.new.header.clauses)

    def causes(self) -> list[Cause]:
        """Of the new failures, each under a clause that newly broke."""
        charges = (
            Charge(change.record, [c for c in change.record.clauses if c not in change.broken_before])
            for change in self.new_failures
        )
        return group_charged(self.new, charges)

    def unchecked_by_reason(self) -> list[tuple[str, list[Change]]]:
        """The commonest reason first."""
        unfinished = {case for case, _ in self.new.unfinished()}
        recorded = {record.case for record in self.new.records}
        groups: dict[str, list[Change]] = defaultdict(list)
        for change in sorted(self.unchecked, key=lambda change: change.record.simplicity()):
            if change.reason:
                reason = change.reason
            elif change.record.case in unfinished or not self.new.header.loaded:
                reason = "the new run ended first"
            elif change.record.case in recorded:
                reason = f"no longer run on {change.record.device}"
            else:
                reason = self._why_absent()
            groups[reason].append(change)
        return sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))

    def _why_absent(self) -> str:
        old, new = _settings(self.old), _settings(self.new)
        narrowed = [f"{name} {new[name]}" for name in _SCOPE if new[name] and new[name] != old[name]]
        return "not in the new run" + (f", which has {' and '.join(narrowed)}" if narrowed else "")

    def settings(self) -> list[tuple[str, str, str]]:
        """What was run, and with which versions: (name, old, new) wherever the two differ."""
        old, new = _settings(self.old), _settings(self.new)
        pairs = [(name, old.get(name) or "none", new.get(name) or "none") for name in old | new]
        return [pair for pair in pairs if pair[1] != pair[2]]


def _settings(run: Run) -> dict[str, str]:
    header = run.header
    versions = dict(header.versions)
    return {
        "subject": header.subject,
        "subject's version": versions.pop("subject", ""),
        "level": header.level,
        "selection": header.selection,
        "shards": ", ".join(f"{number}/{total}" for number, total in header.shards),
        "devices": ", ".join(device.name + " (simulated)" * device.simulated for device in header.devices),
    } | versions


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
    return word(record.outcome) + (f", breaking {' and '.join(record.clauses)}" if record.clauses else "")


def _raises_anew(before: Record, after: Record) -> bool:
    """All exceptions break one clause, so an old one would hide any that takes its place."""
    raised = all(
        RAISED in record.clauses and not record.message.startswith(REQUIRED) for record in (before, after)
    )
    return raised and gist_of(before) != gist_of(after)


def _compare_records(diff: Diff, before: Record, after: Record) -> None:
    where = f" on {before.device}" if before.device != after.device else ""
    transition = Change(after, f"before{where}: {_state(before)}; now: {_state(after)}", before.clauses)
    if after.outcome in ("unsupported", "skipped"):
        if before.outcome in JUDGED and (reason := reason_of(after)):
            transition.reason = f"{feature_of(after).title}: {reason.text}"
            diff.unchecked.append(transition)
        return
    if _raises_anew(before, after):
        detail = f"before{where}: raised {first_line(before.message)}; now: raises another exception"
        diff.new_failures.append(Change(after, detail, [c for c in before.clauses if c != RAISED]))
        return
    died = after.outcome in ("error", "crash", "timeout") and before.outcome in ("fail", "known", "error")
    newly_broken = before.outcome not in _BROKEN or set(after.clauses) - set(before.clauses)
    if after.outcome in _BROKEN and (newly_broken or (died and not after.clauses)):
        diff.new_failures.append(transition)
        return
    # An exception ends a case early, so the clauses after it are neither mended nor dropped.
    finished = after.outcome == "pass" or (after.outcome in JUDGED and RAISED not in after.clauses)
    dropped = before.checked.keys() - after.checked.keys()
    if finished and dropped:
        detail = f"no longer checks {', '.join(sorted(dropped))}"
        diff.unchecked.append(Change(after, detail, reason=_why_fewer(dropped)))
    mended = set(before.clauses) - set(after.clauses) - dropped
    if before.outcome in _BROKEN:
        if finished and (mended or (after.outcome == "pass" and not dropped)):
            diff.fixes.append(transition)
    elif before.outcome == "pass":
        _compare_passes(diff, before, after, where)
    else:
        diff.added += 1


def _why_fewer(dropped: set[str]) -> str:
    features = sorted({FEATURE_OF[clause].title if clause in FEATURE_OF else clause for clause in dropped})
    return f"{', '.join(features)}: the case still runs, and checks fewer clauses"


def _compare_passes(diff: Diff, before: Record, after: Record, where: str) -> None:
    if before.digest and after.digest and before.digest != after.digest:
        diff.changed_bits.append(Change(after, f"hash {before.digest[:8]}{where}, now {after.digest[:8]}"))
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
        header=diff.new.header,
        titles=diff.titles,
        simulated=diff.new.simulated_devices(),
        evidence=render_evidence,
    )
