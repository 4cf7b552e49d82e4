"""A run's verdict and coverage. The terminal, the page, JUnit and the exit status all take them from here."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from conformance.cases.case import read_id
from conformance.errors import UsageError
from conformance.runs.feature_coverage import FeatureCoverage, by_feature
from conformance.runs.records import Record
from conformance.runs.results import (
    BAD_OUTCOMES,
    JUDGED,
    RAISED,
    REQUIRED,
    Expected,
    Header,
    Run,
    checked_something,
    local_name,
)
from conformance.text import count


@dataclass
class Coverage:
    """How many records checked one clause, and with what result."""

    passed: int = 0
    broken: int = 0
    known: int = 0
    bound_used: float | None = None  # the largest share of a bound that a pass used

    @property
    def checked(self) -> int:
        return self.passed + self.broken + self.known


@dataclass
class Disagreement:
    """A case whose bits differ between devices of one kind."""

    case: str
    odd: list[str]  # those outside the majority; all of them where there is no majority
    others: list[str]


@dataclass
class Assessment:
    outcomes: Counter[str]
    coverage: dict[str, Coverage]  # every clause, checked or not, in the contract's order
    unfinished: list[tuple[str, str]]
    disagreements: list[Disagreement]
    stale: list[Expected]
    incomplete: bool  # for unfinished cases, or shards that should be there
    checked_anything: bool  # some case got as far as values, and raised no exception
    # Sentences. `problems` are the reasons for a red verdict that no single record shows.
    problems: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # what was not checked, of any feature
    features: list[FeatureCoverage] = field(default_factory=list)

    @property
    def not_checked(self) -> list[str]:
        """The caveats, and a sentence for each feature that has a gap."""
        return self.caveats + [feature.sentence() for feature in self.features if feature.gaps]

    @property
    def failures(self) -> int:
        return sum(self.outcomes[outcome] for outcome in BAD_OUTCOMES)

    @property
    def conforms(self) -> bool:
        return not self.failures and not self.problems

    @property
    def verdict(self) -> str:
        if self.failures or self.disagreements:
            return "does not conform"
        if self.incomplete:
            return "incomplete"
        if not self.checked_anything:
            return "nothing was checked"
        if self.problems:
            return "not accepted"
        return "conforms, with known failures" if self.outcomes["known"] else "conforms"

    @property
    def exit_status(self) -> int:
        return 0 if self.conforms else 1


def assess(run: Run) -> Assessment:
    unfinished, absent = run.unfinished(), run.header.absent_shards()
    result = Assessment(
        outcomes=Counter(record.outcome for record in run.records),
        coverage=coverage_of(run, run.records),
        unfinished=unfinished,
        disagreements=_disagreements(run),
        # The cases that an entry needs may be among those that have not run.
        stale=[] if unfinished or absent else _stale(run),
        incomplete=bool(unfinished or not run.header.loaded or (absent and not run.shard_job)),
        checked_anything=any(map(checked_something, run.records)),
    )
    result.problems = _problems(run, result)
    result.caveats = _caveats(run)
    result.features = by_feature(run, {clause for clause, one in result.coverage.items() if one.checked})
    return result


def repeat_command(header: Header, record: Record) -> str:
    """The shell command that runs the case again on its device, without replacing the run's report."""
    words = _surroundings(header, record)
    if header.required and record.outcome == "fail" and RAISED in record.clauses:
        words += ["--require", ",".join(header.required)]
    start = ["conformance", "run", header.subject, "--case", record.case]
    return shlex.join([*start, *words, "--out", "reports/repeat"])


def explain_command(header: Header, record: Record) -> str:
    """The shell command that shrinks the case. Empty where only `--require` makes it a failure."""
    if record.message.startswith(REQUIRED):
        return ""
    return shlex.join(["conformance", "explain", record.case, header.subject, *_surroundings(header, record)])


def _surroundings(header: Header, record: Record) -> list[str]:
    """The flags without which the case might end in another way."""
    words, device = [], local_name(record.device)
    if not (device.startswith("cuda") and record.case in header.multi_device):
        words += ["--devices", device]
    if record.outcome == "timeout" and isinstance(seconds := header.options.get("timeout"), int | float):
        words += ["--timeout", f"{seconds:g}"]
    return words


def coverage_of(run: Run, records: Iterable[Record]) -> dict[str, Coverage]:
    """What some of a run's records say of each clause, in the contract's order."""
    coverage = defaultdict(Coverage, {clause: Coverage() for clause in run.header.clauses})
    for record in records:
        unexpected = [] if record.outcome == "known" else run.unexpected(record)
        for clause in record.clauses:
            coverage[clause].broken += clause in unexpected
            coverage[clause].known += clause not in unexpected
        if record.outcome not in JUDGED:
            continue
        for clause, used in record.checked.items():
            if clause not in record.clauses:
                entry = coverage[clause]
                entry.passed += 1
                if used is not None:
                    entry.bound_used = max(used, entry.bound_used or 0.0)
    return dict(coverage)


def _disagreements(run: Run) -> list[Disagreement]:
    if not run.header.each or "deterministic" not in run.header.claims:
        return []
    kinds = {device.name: device.kind for device in run.header.devices}
    groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for record in run.records:
        if record.digest and record.outcome in ("pass", "fail", "known") and kinds.get(record.device):
            groups[record.case, kinds[record.device]][record.device] = record.digest
    found = []
    for (case, _), digests in sorted(groups.items()):
        (usual, votes), *rest = Counter(digests.values()).most_common()
        if rest:
            others = sorted(d for d in digests if digests[d] == usual) if votes > rest[0][1] else []
            found.append(Disagreement(case, sorted(digests.keys() - others), others))
    return found


def _stale(run: Run) -> list[Expected]:
    selected: dict[str, list[Record]] = defaultdict(list)
    for record in run.records:
        for name in set(record.expected).difference(record.presumed):
            selected[name].append(record)

    def is_stale(entry: Expected) -> bool:
        records = selected[entry.name]
        # An exception or a crash may have ended a case before it reached the clause.
        if any(entry.clause in r.clauses or r.outcome in ("error", "crash", "timeout") for r in records):
            return False
        return any(
            entry.clause in r.checked or (r.outcome == "pass" and (entry.exact or entry.clause == RAISED))
            for r in records
            if r.outcome in JUDGED
        )

    return [entry for entry in run.header.expectations if not entry.partial and is_stale(entry)]


def _problems(run: Run, result: Assessment) -> list[str]:
    header, problems = run.header, []
    if not header.loaded:
        problems.append("The run ended before it had imported the subject.")
    if result.unfinished:
        problems.append(f"No record for {count(len(result.unfinished), 'planned case')}.")
    elif run.cut_short:
        problems.append("The results file is cut short.")
    if not result.failures and not result.checked_anything and header.loaded:
        problems.append("Nothing was checked.")
        if result.outcomes["known"]:
            problems[-1] += (
                " Every case that ran raised an exception, or ended at a parameter or a result of the wrong"
                " form; expecting that does not check the subject."
            )
        elif header.selection and not header.planned:
            problems[-1] += f" No case matches {header.selection}; `conformance list` shows the ids."
        elif header.level == "quick" and run.records and not header.selection:
            problems[-1] += (
                " The subject has none of the layers that quick checks; wrappers need --level standard."
            )
    if not (absent := header.absent_shards()):
        problems += _unmet_requirements(run, result)
    elif not run.shard_job:
        present = ", ".join(f"{number}/{total}" for number, total in header.shards)
        problems.append(f"The report lacks {count(absent, 'shard')}: it has only {present}.")
    problems += _disagreement_sentences(result.disagreements)
    problems += [
        f"Stale expectation ({entry.name}): {entry.clause} holds in every case that it selects."
        for entry in result.stale
    ]
    flaws = {entry.name: entry.unmatchable for entry in header.expectations if entry.unmatchable}
    problems += [f"Expectation that can match no case ({name}): {flaw}." for name, flaw in flaws.items()]
    return problems


def _unmet_requirements(run: Run, result: Assessment) -> list[str]:
    reached = {clause for clause, coverage in result.coverage.items() if coverage.checked}
    reached |= {record.layer for record in run.records if record.outcome in JUDGED}
    met = {clause for clause, coverage in result.coverage.items() if coverage.passed}
    met |= {record.layer for record in run.records if record.outcome == "pass"}
    return [
        f"{name} is required, but " + ("it passes in no case." if name in reached else "no case checked it.")
        for name in run.header.required
        if name not in met
    ]


def _disagreement_sentences(disagreements: list[Disagreement]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for found in disagreements:
        groups[", ".join(found.odd), ", ".join(found.others)].append(found.case)
    return [
        (f"The bits of {odd} differ from those of {others}" if others else f"The bits differ between {odd}")
        + f" in {count(len(cases), 'case')}, such as {cases[0]}."
        for (odd, others), cases in groups.items()
    ]


def _dtypes_refused(run: Run) -> list[str]:
    """A dtype is no feature, so a layer that takes only fp32 would otherwise look nearly checked."""
    refusing = {record.layer for record in run.records if record.outcome == "unsupported"}
    refusing &= {record.layer for record in run.records if checked_something(record)}
    outcomes: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for record in run.records:
        if record.layer in refusing:
            with suppress(UsageError):  # an id that a later version wrote
                outcomes[record.layer][read_id(record.case).dtype].add(record.outcome)
    layers: dict[str, list[str]] = defaultdict(list)
    for layer, by_dtype in sorted(outcomes.items()):
        if dtypes := sorted(dtype for dtype, seen in by_dtype.items() if seen == {"unsupported"}):
            layers[" and ".join(dtypes)].append(layer)
    return [
        f"{', '.join(names)} in {dtypes}: every such case is unsupported." for dtypes, names in layers.items()
    ]


def _caveats(run: Run) -> list[str]:
    header, sentences = run.header, _dtypes_refused(run)
    used = run.devices_used()
    if names := ", ".join(device.name for device in used if device.simulated):
        sentences.append(f"Real GPU behaviour on {names}: those results come from the simulator.")
    if names := ", ".join(device.name for device in header.devices if device not in used):
        sentences.append(f"Anything on {names}: no case ran there.")
    if header.selection:
        sentences.append(f"Cases outside {header.selection}.")
    if absent := header.absent_shards():
        sentences.append(f"The cases of {count(absent, 'other shard')}.")
    if header.each and "deterministic" not in header.claims:
        sentences.append("Equal bits between devices: the subject does not claim determinism.")
    return sentences
