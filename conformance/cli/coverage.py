"""What a run checked and what it did not, as lines for the terminal."""

import re
import textwrap
from collections import Counter, defaultdict

from conformance.cli.terminal import listed, wrapped
from conformance.runs.assessment import Assessment
from conformance.runs.feature_coverage import FeatureCoverage
from conformance.runs.outcomes import counted
from conformance.runs.results import Run
from conformance.text import count, inert

Sections = dict[str, list[str]]  # the lines under each heading

_KNOWN_SHOWN = 3
# For these, the reason's own text says what to do, and its kind does not.
_SAID_IN_FULL = ("level", "gpus", "memory", "size", "machine")
_OF_THE_SUBJECT = ("lacks", "blocked")


def in_brief(run: Run, assessment: Assessment) -> Sections:
    """Features that were left out for one reason share a line."""
    checked = [feature.title for feature in assessment.features if feature.status == "checked"]
    partly: dict[str, list[str]] = defaultdict(list)
    absent: dict[str, list[str]] = defaultdict(list)
    for feature in assessment.features:
        if feature.status == "partly checked":
            partly[_first_gap(feature)].append(feature.title)
        elif feature.status == "not checked":
            absent[_why_absent(feature, run, assessment)].append(feature.title)
    caveats = assessment.caveats
    if absent.pop("", None):  # they would bury what the selection did check
        outside = f"Cases outside {run.header.selection}"
        caveats = [f"{outside}, and so every other feature." if c == f"{outside}." else c for c in caveats]
    return {
        "Checked" + ", within the selection" * bool(run.header.selection): (
            [wrapped(listed(checked), 2, hang=0)] if checked else []
        ),
        "Partly checked": _lines(
            [*(f"{listed(names)}: {gap}" for gap, names in partly.items()), *_reduced(run)]
        ),
        "Not checked": _lines([*(f"{why}: {listed(names)}" for why, names in absent.items()), *caveats]),
        "Known failures": _lines(_known_in_brief(run)),
    }


def in_detail(run: Run, assessment: Assessment) -> Sections:
    """Every feature with its clauses, every reason, and every known failure."""
    table = []
    for feature in assessment.features:
        cases = f", in {count(feature.cases, 'case')}" if feature.cases else ""
        table.append(f"  {feature.title}: {feature.status}{cases}")
        table += [wrapped(f"- {gap}", 4) for gap in feature.gaps]
        for clause, title in feature.clauses.items():
            entry = assessment.coverage[clause]
            notes = [
                counted(outcome, n) for outcome, n in (("fail", entry.broken), ("known", entry.known)) if n
            ]
            words = f"{title} ({', '.join(notes)})" if notes else title
            table.append(inert(f"    {clause:<7}{entry.checked:>7,}  {words}"))
    known = [f"{_clauses(clauses)}: {reason}" for reason, clauses in _known(run)]
    return {
        "Features, and the cases that checked each clause": table + _lines(_reduced(run)),
        "Also not checked": _lines(assessment.caveats),
        "Known failures": _lines(known),
    }


def _lines(sentences: list[str]) -> list[str]:
    return [wrapped(sentence, 2) for sentence in sentences]


def _first_gap(feature: FeatureCoverage) -> str:
    first, *others = feature.gaps
    if first.reason.kind == "selection":
        return "some clauses are outside the selection"
    if not first.cases and len(feature.unreached) == 1:
        return f'all but "{feature.clauses[feature.unreached[0]]}"'
    return first.reason.text + (f", and {count(len(others), 'more reason')}" if others else "")


def _why_absent(feature: FeatureCoverage, run: Run, assessment: Assessment) -> str:
    """Empty if a selection left out all its cases."""
    reason = feature.main_reason
    if run.header.selection and (reason.kind == "selection" or not feature.planned):
        return ""
    # Where nothing was checked, the next question is why.
    in_full = reason.kind in _SAID_IN_FULL or (
        not assessment.checked_anything and reason.kind in _OF_THE_SUBJECT
    )
    if reason.kind == "lacks" and not in_full and reason.text.startswith("the subject refuses"):
        return "The subject refuses its cases"  # for this feature, or for anything else in them
    words = reason.text if in_full else reason.brief.removesuffix(" it")
    return words[0].upper() + words[1:] if re.match("[a-z]+ ", words) else words


def _reduced(run: Run) -> list[str]:
    if not (number := sum(bool(record.reduced) for record in run.records)):
        return []
    return [
        f"{count(number, 'unsupported case')} also ran reduced, without the options that the subject lacks."
    ]


def _known(run: Run) -> list[tuple[str, Counter[str]]]:
    """Each reason, with the cases that it excuses under each clause. The most common comes first."""
    clauses: dict[str, Counter[str]] = defaultdict(Counter)
    for record in run.records:
        for reason, clause in {(entry.reason, entry.clause) for entry in run.excuses(record)}:
            clauses[reason][clause] += 1
    return sorted(clauses.items(), key=lambda entry: (-entry[1].total(), entry[0]))


def _clauses(cases: Counter[str]) -> str:
    return ", ".join(f"{clause} in {count(n, 'case')}" for clause, n in sorted(cases.items()))


def _known_in_brief(run: Run) -> list[str]:
    known = _known(run)
    lines = [
        textwrap.shorten(f"{_clauses(clauses)}: {reason}", 150, placeholder=" ...")
        for reason, clauses in known[:_KNOWN_SHOWN]
    ]
    if rest := known[_KNOWN_SHOWN:]:
        names = sorted({clause for _, clauses in rest for clause in clauses})
        lines.append(f"And {len(rest):,} more, of {', '.join(names)}.")
    return lines
