"""What a run checked and what it did not, feature by feature."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from conformance.cases import LEVELS
from conformance.runs.features import FEATURE_OF, FEATURES, Feature, features_of
from conformance.runs.reasons import Reason, counts_against, plain, reason_of, unclaimed
from conformance.runs.results import Run, checked_something
from conformance.text import count

Status = Literal["checked", "partly checked", "not checked"]

# The clauses of a results file that a later version wrote.
_OTHERS = Feature("other clauses", (), lambda case: False)


@dataclass(frozen=True)
class Gap:
    """Something of a feature that was not checked."""

    reason: Reason
    cases: int = 0  # 0 where the run has no such case

    def __str__(self) -> str:
        return self.reason.text + (f" ({count(self.cases, 'case')})" if self.cases else "")


@dataclass
class FeatureCoverage:
    title: str
    status: Status
    cases: int  # that use the feature and got as far as values, whether they passed or failed
    planned: int  # all of the run's cases that use it
    clauses: dict[str, str]  # id -> title
    unreached: list[str]  # those of `clauses` that no case checked
    gaps: list[Gap]  # the largest first; empty exactly if the status is "checked"

    @property
    def main_reason(self) -> Reason:
        """Of a feature with gaps: the first reason of the kind that accounts for most cases."""
        if not self.gaps[0].cases:
            return self.gaps[0].reason
        kinds: Counter[str] = Counter()
        for gap in self.gaps:
            kinds[gap.reason.kind] += gap.cases
        return next(gap.reason for gap in self.gaps if gap.reason.kind == kinds.most_common(1)[0][0])

    def sentence(self) -> str:
        """All that there is to say of a feature with gaps."""
        text = f"{self.title}, {self.status}: {'; '.join(map(str, self.gaps))}."
        if self.unreached:
            text += f" No case checked {', '.join(f'{c} ({self.clauses[c]})' for c in self.unreached)}."
        return text


@dataclass
class _Cases:
    """What became of the cases that use one feature."""

    planned: int = 0
    judged: int = 0
    stopped: int = 0  # by an exception, a crash or a timeout
    unfinished: int = 0
    own: Counter[Reason] = field(default_factory=Counter)  # left out because of this feature
    others: Counter[Reason] = field(default_factory=Counter)  # left out because of another


def by_feature(run: Run, reached: Collection[str]) -> list[FeatureCoverage]:
    """Every feature, in the table's order. `reached` are the clauses that some case checked."""
    cases = _sort_cases(run)
    titles: dict[Feature, dict[str, str]] = defaultdict(dict)
    for clause, title in run.header.clauses.items():
        titles[FEATURE_OF.get(clause, _OTHERS)][clause] = title
    if others := titles.get(_OTHERS):
        cases[_OTHERS].judged = sum(not others.keys().isdisjoint(r.checked) for r in run.records)
    return [
        _coverage(run, feature, cases[feature], titles[feature], reached)
        for feature in (*FEATURES, *([_OTHERS] if others else []))
    ]


def _sort_cases(run: Run) -> dict[Feature, _Cases]:
    cases: dict[Feature, _Cases] = defaultdict(_Cases)
    for record in run.records:
        used, judged = features_of(record.case), checked_something(record)
        reason = reason_of(record)
        blamed = counts_against(record) if reason else ()
        for feature in {*used, *blamed}:
            found = cases[feature]
            found.planned += 1
            found.judged += judged
            if reason:
                (found.own if feature in blamed else found.others)[reason] += 1
            elif not judged:
                found.stopped += 1
    for case, _ in run.unfinished():
        for feature in features_of(case):
            cases[feature].planned += 1
            cases[feature].unfinished += 1
    return cases


def _coverage(
    run: Run, feature: Feature, cases: _Cases, clauses: dict[str, str], reached: Collection[str]
) -> FeatureCoverage:
    unreached = [clause for clause in clauses if clause not in reached]
    is_unclaimed = bool(feature.claim) and feature.claim not in run.header.claims
    # Cases of a claim also run, and pass, where its clauses do not apply.
    in_vain = is_unclaimed or (bool(feature.claim) and len(unreached) == len(clauses))
    judged = 0 if in_vain else cases.judged

    reasons = cases.own if judged else cases.own or cases.others
    gaps = [Gap(reason, number) for reason, number in reasons.most_common()]
    if not cases.own:
        gaps = [Gap(_at_second_hand(gap.reason), gap.cases) for gap in gaps]
    if is_unclaimed:
        missing = unclaimed(feature.claim)
        gaps = [Gap(missing, cases.own[missing])]
        gaps += [Gap(reason, number) for reason, number in cases.own.most_common() if reason != missing]
    elif feature.clauses and not clauses:
        gaps, judged = [Gap(plain("newer")), *gaps], 0
    else:
        if cases.unfinished:
            gaps.append(Gap(plain("unfinished"), cases.unfinished))
        if cases.stopped and (not judged or (unreached and not run.header.selection)):
            gaps.append(Gap(plain("stopped"), cases.stopped))
        if not gaps and (unreached or not judged):
            gaps = [Gap(_why_no_case(run, feature, cases))]
    status: Status = "not checked" if not judged else "partly checked" if gaps else "checked"
    return FeatureCoverage(feature.title, status, judged, cases.planned, clauses, unreached, gaps)


def _at_second_hand(reason: Reason) -> Reason:
    """A subject may well have a feature whose cases all need some option that it lacks."""
    is_option = reason.kind == "lacks" and not reason.text.startswith("the subject has no ")
    return Reason("blocked", reason.text) if is_option else reason


def _why_no_case(run: Run, feature: Feature, cases: _Cases) -> Reason:
    header = run.header
    if not header.loaded:
        return plain("unfinished")
    if feature.needs_gpu and not any(device.name.startswith("cuda") for device in header.devices):
        return plain("gpu")
    if header.selection:
        return plain("selection")
    if not set(header.level.split(" / ")) & set(LEVELS[LEVELS.index(feature.level) :]):
        return Reason("level", f"needs --level {feature.level}")
    if header.absent_shards():
        return plain("shard")
    if cases.others:
        kind = cases.others.most_common(1)[0][0].kind
        return Reason(kind, "its other clauses need cases that could not run")
    return plain("unreached")
