"""Every record, packed for the page's script: equal values stored once, then gzip, then base64."""

import base64
import gzip
import json
import shlex
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from conformance.report import option_words
from conformance.report.causes import Cause, layer_of, layers_in_order
from conformance.report.evidence import render_evidence
from conformance.report.words import SIGNS, ClauseTitles, percent, sentence
from conformance.runs.assessment import explain_command, repeat_command
from conformance.runs.features import FEATURES, features_of
from conformance.runs.outcomes import OUTCOMES
from conformance.runs.reasons import counts_against, reason_of
from conformance.runs.records import Record
from conformance.runs.results import BAD_OUTCOMES, JUDGED, Run
from conformance.text import excerpt, inert

# Characters, before compression. With them the page's size has a limit whatever the subject prints.
_MESSAGE_BUDGET = 2_500_000
_EVIDENCE_BUDGET = 2_000_000
# Where a list mixes outcomes, they come in this order.
_RANKS = (BAD_OUTCOMES, ("unfinished",), ("known",), ("pass",), ("unsupported", "skipped"))


def pack(run: Run, causes: list[Cause], titles: ClauseTitles) -> str:
    """The smallest case comes first. scripts/records.js reads the result."""
    items: list[tuple[Record, str]] = [(record, record.outcome) for record in run.records]
    items += [(Record(case, device, "skipped"), "unfinished") for case, device in run.unfinished()]
    items.sort(key=lambda item: item[0].simplicity())
    rows = _Rows(run, causes, titles)
    columns: dict[str, list[Hashable]] = defaultdict(list)
    for item in items:
        for name, value in rows.fields(*item).items():
            columns[name].append(value)
    data = {"length": len(items), "columns": [(name, *_pooled(values)) for name, values in columns.items()]}
    data |= _vocabulary(run, [record for record, _ in items], causes, titles)
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _pooled(values: list[Hashable]) -> tuple[list[Hashable], list[int]]:
    """Each distinct value once, and for each record the index of its own."""
    pool: dict[Hashable, int] = {}
    indices = [pool.setdefault(value, len(pool)) for value in values]
    return list(pool), indices


def _vocabulary(run: Run, records: list[Record], causes: list[Cause], titles: ClauseTitles) -> dict[str, Any]:
    """The words for the values that the rows hold."""
    seen = sorted({clause for record in records for clause in (*record.checked, *record.clauses)})
    simulated = run.simulated_devices()
    devices = dict.fromkeys([*(d.name for d in run.header.devices), *sorted({r.device for r in records})])
    layers = map(excerpt, layers_in_order(records))
    return {
        "outcomes": [(name, _outcome(name)) for name in OUTCOMES],
        "clauses": [(inert(c), excerpt(titles[c])) for c in dict.fromkeys([*run.header.clauses, *seen])],
        "devices": [(inert(name), excerpt(name) + " (simulated)" * (name in simulated)) for name in devices],
        "causes": [(cause.anchor, excerpt(titles.within(cause.symptom) or cause.title)) for cause in causes],
        "features": [(feature.title, sentence(feature.title)) for feature in FEATURES],
        **option_words.describe(layers, {record.case for record in records}),
    }


def _outcome(name: str) -> dict[str, Any]:
    words = OUTCOMES[name]
    return {
        "word": words.word,
        "meaning": words.meaning,
        "tone": words.tone,
        "sign": SIGNS[words.tone],
        "failure": name in BAD_OUTCOMES,
        "rank": next(rank for rank, names in enumerate(_RANKS) if name in names),
    }


class _Rows:
    def __init__(self, run: Run, causes: list[Cause], titles: ClauseTitles) -> None:
        self._run, self._titles = run, titles
        self._cause_of = {id(record): cause for cause in causes for record in cause.records}
        self._blamed = {one for record in run.records if reason_of(record) for one in counts_against(record)}
        self._evidence = _evidence(causes, titles)
        messages = {_message(record, "") for record in run.records}
        self._longest_message = min(max(_MESSAGE_BUDGET // max(len(messages), 1), 40), 1000)

    def fields(self, record: Record, outcome: str) -> dict[str, Hashable]:
        """What the script knows of a record, under the names that it uses."""
        run, cause = self._run, self._cause_of.get(id(record))
        checked = sorted(record.checked.items()) if outcome in JUDGED else []
        broken = [] if outcome == "known" else run.unexpected(record)
        reason = None if outcome == "unfinished" else reason_of(record)
        message = _message(record, cause.clause if cause else "")
        quoted = shlex.quote(record.case)

        def around_id(command: str) -> tuple[str, ...]:
            return tuple(map(inert, command.split(quoted))) if command else ()

        return {
            "id": inert(record.case),
            "device": inert(record.device),
            "outcome": outcome,
            "layer": excerpt(layer_of(record)),
            "features": tuple(feature.title for feature in features_of(record.case)),
            "checked": tuple(inert(clause) for clause, _ in checked),
            "shares": tuple("" if share is None else percent(max(share, 0.0)) for _, share in checked),
            "broken": tuple(map(inert, broken)),
            "excused": tuple(inert(clause) for clause in record.clauses if clause not in broken),
            "cause": cause.anchor if cause else "",
            "gaps": self._gaps(record) if reason else (),
            "reason": inert(reason.text) if reason else "",
            "lacks": tuple(map(inert, record.lacks)),
            "reduced": inert(record.reduced),
            "message": self._titles.within(excerpt(message, self._longest_message)),
            "evidence": self._evidence.get(id(record), ""),
            # Commands differ only in their ids, and so are stored without them.
            "quoted": "" if quoted == record.case else inert(quoted),
            "repeat": around_id(repeat_command(run.header, record)),
            "explain": around_id(explain_command(run.header, record) if cause else ""),
        }

    def _gaps(self, record: Record) -> tuple[str, ...]:
        """The features that list the record as left out: those to blame, and any with no other reason."""
        others = (feature for feature in features_of(record.case) if feature not in self._blamed)
        return tuple(feature.title for feature in (*counts_against(record), *others))


def _message(record: Record, clause: str) -> str:
    if not record.findings:
        return record.message
    first = min(record.findings, key=lambda finding: finding.clause != clause)
    place = [f"Step {first.step}" if first.step else "Construction", first.tensor]
    return f"{', '.join(filter(None, place))}: {first.message}"


def _evidence(causes: list[Cause], titles: ClauseTitles) -> dict[int, str]:
    """Takes the causes in turn, smallest cases first, until the budget is spent."""
    ranked = [(rank, record, cause.clause) for cause in causes for rank, record in enumerate(cause.records)]
    evidence: dict[int, str] = {}
    spent = 0
    for _, record, clause in sorted(ranked, key=lambda item: item[0]):
        if spent > _EVIDENCE_BUDGET:
            break
        evidence[id(record)] = render_evidence(record, clause, titles)
        spent += len(evidence[id(record)].encode())
    return evidence
