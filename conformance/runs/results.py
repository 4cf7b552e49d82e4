"""results.jsonl: a header line, then one line per (case, device) as it ends."""

import contextlib
import dataclasses
import json
import os
import re
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.errors import UsageError
from conformance.files import read_text, replacing
from conformance.plain_data import Mismatch, from_plain, require_format, to_plain
from conformance.runs.records import Record

FORMAT = 1
FILE_NAME = "results.jsonl"
MAX_FILE_BYTES = 1 << 30
MAX_LINE_BYTES = 1 << 27  # the header lists every planned item

BAD_OUTCOMES = ("fail", "error", "crash", "timeout")
JUDGED = ("pass", "fail", "error", "known")  # the outcomes of a case whose clauses were looked at
RAISED = "RUN-1"  # the clause that an exception breaks
REQUIRED = "unsupported, but --require asks for"  # begins the message of a case that fails for that
# A case that breaks one of these may end at once, with no value compared.
FORM = {"API-6", "API-8", "API-17"}


@dataclass
class DeviceInfo:
    """`name` is what records call the device: "cuda:1", "sim:sm_80#2" for a repeat, "cuda:1@node7"."""

    name: str
    simulated: bool = False
    kind: str = ""  # the model; devices of one kind owe each other the same bits


@dataclass
class Expected:
    """An entry of an expectations file. A record lists the names of the entries that select it."""

    name: str  # "known.toml, line 3"
    clause: str
    reason: str
    exact: bool = False  # it names whole case ids
    unmatchable: str = ""  # why it can select no case at all, if so
    partial: bool = False  # the run's selection leaves out some of the level's cases that it selects


@dataclass
class Header:
    format: int = FORMAT
    subject: str = ""  # as the command line takes it
    note: str = ""  # what the subject says of itself; show it wherever the verdict is shown
    claims: list[str] = field(default_factory=list)
    level: str = ""
    selection: str = ""  # the options that narrowed the level, as typed; empty for all of it
    shards: list[tuple[int, int]] = field(default_factory=list)  # each (I, N) that the run holds
    each: bool = False
    required: list[str] = field(default_factory=list)  # clauses and layers
    expectations: list[Expected] = field(default_factory=list)
    devices: list[DeviceInfo] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    started: str = ""  # ISO 8601, UTC
    command: str = ""
    options: dict[str, Any] = field(default_factory=dict)  # what --resume starts from
    clauses: dict[str, str] = field(default_factory=dict)  # id -> title, as the contract then stood
    multi_device: list[str] = field(default_factory=list)  # the cases that take all of a host's GPUs
    planned: list[tuple[str, str]] = field(default_factory=list)  # (case, device)
    loaded: bool = True  # False until the subject is imported; until then nothing is planned
    reduced: list[str] = field(default_factory=list)  # the planned cases that only stand in for others

    def absent_shards(self) -> int:
        present = Counter(total for number, total in set(self.shards) if 1 <= number <= total)
        return min((total - present[total] for _, total in self.shards), default=0)


@dataclass
class Run:
    header: Header
    records: list[Record] = field(default_factory=list)
    cut_short: bool = False  # the last line was incomplete, and is left out
    shard_job: bool = False  # judged by the job that ran it, which does not answer for the other shards

    def devices_used(self) -> list[DeviceInfo]:
        """Those on which a case ran. Before any has, all that were chosen."""
        names = {record.device for record in self.records}
        return [device for device in self.header.devices if device.name in names or not names]

    def unfinished(self) -> list[tuple[str, str]]:
        """The (case, device) items that have no record: planned ones, and reduced ones yet to be planned."""
        done = {(record.case, record.device) for record in self.records}
        planned = {case for case, _ in self.header.planned}
        owed = {r.reduced: r.device for r in self.records if r.reduced and r.reduced not in planned}
        return [item for item in (*self.header.planned, *owed.items()) if item not in done]

    def originals(self) -> dict[str, list[str]]:
        """For each case that others were reduced to, those others."""
        found = defaultdict(list)
        for reduced, original in sorted({(r.reduced, r.case) for r in self.records if r.reduced}):
            found[reduced].append(original)
        return dict(found)

    def simulated_devices(self) -> set[str]:
        """Those that the header or a record marks as simulated."""
        declared = {device.name for device in self.header.devices if device.simulated}
        return declared | {record.device for record in self.records if record.simulated}

    def excuses(self, record: Record) -> list[Expected]:
        """The expectations that cover a clause which `record` breaks."""
        return [
            entry
            for entry in self.header.expectations
            if entry.name in record.expected and entry.clause in record.clauses
        ]

    def unexpected(self, record: Record) -> list[str]:
        """The clauses that `record` breaks and that no expectation covers."""
        excused = {entry.clause for entry in self.excuses(record)}
        return [clause for clause in record.clauses if clause not in excused]


def checked_something(record: Record) -> bool:
    """Whether the case got as far as values, and raised no exception."""
    stopped = FORM & {*record.clauses} and record.checked.keys() <= {*FORM, RAISED, "API-11", "MEM-1"}
    return record.outcome in JUDGED and RAISED not in record.clauses and not stopped


def local_name(device: str) -> str:
    """The name that `--devices` takes."""
    return device.partition("@")[0].partition("#")[0]


def error_record(case: str, device: str, error: BaseException) -> Record:
    """For an exception outside the subject's own calls, which is where a GPU reports a kernel's fault."""
    stack = "".join(traceback.format_exception(error, limit=-8))
    return Record(case, device, "error", [RAISED], message=f"{type(error).__name__}: {error}\n{stack}")


def read(path: str | Path) -> Run:
    """Reads a results file, or the one in a folder.

    A file that is cut short gives what it has. Any other damage is a UsageError that names the line.
    """
    path = Path(path)
    try:
        if path.is_dir():
            path /= FILE_NAME
        return _parse(read_text(path, MAX_FILE_BYTES), path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def _parse(text: str, path: Path) -> Run:
    run = None
    first_lines: dict[tuple[str, str], int] = {}
    for number, line in _lines(text, path):
        place = f"{path}, line {number}"
        try:
            data = json.loads(line)
        except (ValueError, RecursionError) as error:
            if run and not line.endswith("\n"):
                run.cut_short = True
                break
            reason = getattr(error, "msg", "unreadable text")
            what = "damaged" if run else "not the header of a results file"
            raise UsageError(f"{place}: {what} ({reason})") from error
        try:
            if run:
                run.records.append(record := _record(data, run))
                if (first := first_lines.setdefault((record.case, record.device), number)) != number:
                    raise Mismatch(f"the record repeats the case and device of line {first}")
            else:
                run = Run(_header(data))
        except Mismatch as error:
            raise UsageError(f"{place}: {error}") from error
    if run is None:
        raise UsageError(f"{path}, line 1: the file is empty")
    return run


def _lines(text: str, path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate((match[0] for match in re.finditer(r".*\n?", text)), 1):
        if len(line) > MAX_LINE_BYTES:
            raise UsageError(f"{path}, line {number}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        if line.strip():
            yield number, line


def _header(data: object) -> Header:
    if not isinstance(data, dict) or "format" not in data:
        raise Mismatch("not the header of a results file: it has no format version")
    require_format(data, FORMAT)
    return from_plain(Header, data)


def _record(data: object, run: Run) -> Record:
    if isinstance(data, dict) and "format" in data and "case" not in data:
        raise Mismatch("a second header; to merge runs, give each of their files to `conformance report`")
    record = from_plain(Record, data)
    if isinstance(data, dict) and "clauses" not in data:
        raise Mismatch("'clauses' is missing")
    if contradiction := _contradiction(record, run):
        raise Mismatch(f"the record contradicts itself: its outcome is {record.outcome}, but {contradiction}")
    return record


def _contradiction(record: Record, run: Run) -> str:
    if any(finding.clause not in record.clauses for finding in record.findings):
        return "it has a finding under a clause that it does not list as broken"
    if record.outcome in ("pass", "unsupported", "skipped"):
        return "it lists something as broken" if record.clauses or not all(s.ok for s in record.steps) else ""
    if record.outcome in ("fail", "known") and not record.clauses:
        return "it breaks no clause"
    if record.outcome == "known" and run.unexpected(record):
        return "no expectation covers a clause that it breaks"
    return ""


def merge(runs: Sequence[Run]) -> Run:
    """Joins runs of one subject, such as shards. Where two hold the same item, the worse record stays."""
    first = runs[0].header
    headers = [run.header for run in runs]
    for header in headers:
        if header.subject != first.subject:
            raise UsageError(
                f"cannot merge runs of different subjects ({first.subject!r} and {header.subject!r}); "
                "`conformance diff` compares them"
            )
    if len(runs) == 1:
        return runs[0]
    records: dict[tuple[str, str], Record] = {}
    for run in runs:
        for record in run.records:
            key = record.case, record.device
            if key not in records or _severity(record) >= _severity(records[key]):
                records[key] = record
    return Run(_merged_header(headers), list(records.values()), any(run.cut_short for run in runs))


def _severity(record: Record) -> int:
    return 3 if record.outcome in BAD_OUTCOMES else {"known": 2, "pass": 1}.get(record.outcome, 0)


def _merged_header(headers: list[Header]) -> Header:
    def joined(values: Iterable[str]) -> str:
        return " / ".join(dict.fromkeys(value for value in values if value))

    names = dict.fromkeys(name for header in headers for name in header.versions)
    chosen = set().union(*({case for case, _ in h.planned}.difference(h.reduced) for h in headers))
    return dataclasses.replace(
        headers[0],
        level=joined(h.level for h in headers),
        selection=joined(h.selection for h in headers) if all(h.selection for h in headers) else "",
        shards=_merged_shards(headers),
        loaded=all(h.loaded for h in headers),
        each=any(h.each for h in headers),
        required=list(dict.fromkeys(name for h in headers for name in h.required)),
        expectations=list({(e.name, e.clause): e for h in headers for e in h.expectations}.values()),
        devices=list({device.name: device for h in headers for device in h.devices}.values()),
        versions={name: joined(h.versions.get(name, "") for h in headers) for name in names},
        started=min(h.started for h in headers),
        clauses={clause: title for h in headers for clause, title in h.clauses.items()},
        multi_device=sorted({case for h in headers for case in h.multi_device}),
        planned=list(dict.fromkeys(item for h in headers for item in h.planned)),
        reduced=sorted({case for h in headers for case in h.reduced} - chosen),
    )


def _merged_shards(headers: list[Header]) -> list[tuple[int, int]]:
    """Only shards of the same cases complete one another. If some lack others, those are the answer."""
    whole = {(h.level, h.selection) for h in headers if not h.shards}
    groups: dict[tuple[str, str], set[tuple[int, int]]] = defaultdict(set)
    for header in headers:
        if not whole & {(header.level, header.selection), (header.level, "")}:
            groups[header.level, header.selection].update(header.shards)
    for shards in map(sorted, groups.values()):
        if Header(shards=shards).absent_shards():
            return shards
    return [] if whole else sorted(set().union(*groups.values()))


def encode(entry: Header | Record) -> bytes:
    return json.dumps(to_plain(entry), separators=(",", ":")).encode() + b"\n"


def write(run: Run, path: Path) -> None:
    """Writes a whole run. What was at `path` stays there until the new file is complete."""
    with replacing(path) as file:
        file.write(encode(run.header))
        file.writelines(map(encode, run.records))


def append(record: Record, path: Path) -> None:
    """Adds one line, unbuffered, so that a kill loses nothing. A line that does not fit is taken back."""
    with path.open("r+b", buffering=0) as file:  # which never makes a file without a header
        end = file.seek(0, os.SEEK_END)
        rest = memoryview(encode(record))
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                file.truncate(end)
            raise
