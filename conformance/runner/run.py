"""One run, from its settings to its folder."""

import dataclasses
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from conformance import cases
from conformance.contract import CLAUSES
from conformance.devices import parse_device
from conformance.errors import UsageError
from conformance.plain_data import Mismatch, from_plain, to_plain
from conformance.runner import folder, planning
from conformance.runner.controller import Controller
from conformance.runner.hosts import Host, huge_pages, parse_hosts
from conformance.runner.interrupts import Interrupts
from conformance.runner.probe import Description, Probe, probing
from conformance.runner.recorder import Listener, Recorder
from conformance.runner.selection import select
from conformance.runner.settings import MAX_SECONDS, MAX_WORKERS, Settings
from conformance.runs import expectations, results
from conformance.runs.results import Header, Run
from conformance.text import count


def execute(
    settings: Settings, out: Path, listener: Listener, command: str = "", resume: bool = False
) -> Run:
    """Runs the cases and writes the three files. After Ctrl-C it returns the run as far as it got."""
    with folder.refusal_withdraws_reports(out):
        _check_required(settings.require)
        for device in settings.devices:
            parse_device(device)
        selected = select(settings.level, settings.keyword, settings.cases)
        entries = [entry for name in dict.fromkeys(settings.expect) for entry in expectations.load(name)]
        hosts = parse_hosts(settings.hosts)
    level = cases.plan(settings.level) if entries else []
    asked = _asked(settings, command)
    with folder.claimed(out), Interrupts() as interrupts, huge_pages():
        earlier = _earlier_run(out) if resume else None
        folder.withdraw_reports(out)
        if earlier is None:
            folder.announce(asked, out)
        with probing(hosts, settings) as probes:
            described = {host: probe.description for host, probe in probes.items()}
            run = Run(_header(asked, settings, selected, described), shard_job=True)
            run.header.expectations = expectations.describe(entries, selected, level)
            _warn_early(run.header, settings, bool(selected), listener)
            recorder = Recorder(run, settings, selected, entries, out, listener)
            if earlier and earlier.header.loaded:
                recorder.take_over(earlier)
            folder.begin(run, out)
            try:
                _run_cases(run, settings, probes, recorder, listener)
                interrupts.ignore()
            except KeyboardInterrupt:
                interrupts.ignore()
                again = shlex.join(["conformance", "run", "--resume", "--out", str(out)])
                listener.warn(f"interrupted; `{again}` runs the rest")
                recorder.restore()
                run.records = results.read(out).records  # it may have fallen between memory and the file
            except folder.WriteFailed as failure:
                raise folder.rescue(run, failure) from failure
        recorder.restore()
        folder.write_reports(run, out)
    return run


def _run_cases(
    run: Run, settings: Settings, probes: dict[Host, Probe], recorder: Recorder, listener: Listener
) -> None:
    """First the cases that were chosen, and then those that the unsupported ones were reduced to."""
    hosts = {host: probe.description for host, probe in probes.items()}

    def phases(reduced: bool) -> list[planning.Phase]:
        planned, added = set(run.header.planned), set(run.header.reduced)
        items = [item for item in run.unfinished() if item in planned and (item[0] in added) == reduced]
        reduces = not reduced and not settings.cases  # --case means exactly those
        return planning.phases(items, set(run.header.multi_device), hosts, settings, reduces)

    def work(phases: list[planning.Phase]) -> None:
        for phase in phases:
            Controller(phase, settings, recorder, listener.warn, probes.pop(Host(), None)).run()

    chosen = phases(reduced=False)
    listener.begin(run, max((len(phase.slots) for phase in chosen or phases(reduced=True)), default=0))
    work(chosen)
    recorder.plan_reduced(planning.name_devices(hosts))
    work(phases(reduced=True))
    if presumed := [record for record in run.records if record.presumed and record.outcome == "known"]:
        listener.warn(
            f"{count(len(presumed), 'reduced case')} counted as known only because expectations of format 1 "
            f"cover the same clause in other cases, such as {presumed[0].case} ({presumed[0].presumed[0]}); "
            "`conformance expect` drafts a file of format 2, which is exact"
        )


def saved_settings(out: Path) -> Settings | None:
    """The settings of the run that --resume would continue."""
    earlier = _earlier_run(out)
    if earlier is None:
        return None
    place = f"{out / results.FILE_NAME}, line 1"
    try:
        settings = from_plain(Settings, earlier.header.options)
    except Mismatch as error:
        raise UsageError(f"{place}: options.{error}") from error
    for name, valid in {
        "level": settings.level in cases.LEVELS,
        "shard": settings.shard is None or 1 <= settings.shard[0] <= settings.shard[1],
        "workers": settings.workers is None or 1 <= settings.workers <= MAX_WORKERS,
        "timeout": settings.timeout is None or 0 < settings.timeout <= MAX_SECONDS,
    }.items():
        if not valid:
            raise UsageError(f"{place}: options.{name} is not a value that --{name} takes")
    return settings


def _earlier_run(out: Path) -> Run | None:
    if (out / results.FILE_NAME).exists():
        return results.read(out)
    if any((out / name).exists() for name in folder.REPORT_FILES):
        raise UsageError(f"cannot resume: the {results.FILE_NAME} in {out} was deleted; run without --resume")
    return None


def _check_required(names: Sequence[str]) -> None:
    for name in names:
        if name not in CLAUSES and name not in cases.CLASSES:
            raise UsageError(
                f"--require {name!r} is neither a layer ({', '.join(cases.CLASSES)}) "
                "nor a clause; `conformance list features` gives the clauses of each feature"
            )


def _warn_early(header: Header, settings: Settings, any_selected: bool, listener: Listener) -> None:
    """Says at the start what is sure to fail the run at its end."""
    for name, flaw in {e.name: e.unmatchable for e in header.expectations if e.unmatchable}.items():
        listener.warn(f"this run will fail, because an expectation can match no case ({name}): {flaw}")
    if not any_selected and not settings.cases:
        higher = next((level for level in cases.LEVELS if select(level, settings.keyword)), None)
        advice = f"--level {higher} has some" if higher else "nor of any other"
        listener.warn(f"-k matches no case of level {settings.level}; {advice}")


def _asked(settings: Settings, command: str) -> Header:
    """What is known before the subject is imported."""
    return Header(
        subject=settings.subject,
        level=settings.level,
        selection=settings.selection,
        shards=[settings.shard] if settings.shard else [],
        each=settings.each,
        required=settings.require,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command,
        options=to_plain(settings),
        clauses={clause.id: clause.title for clause in CLAUSES.values()},
        loaded=False,
    )


def _header(
    asked: Header, settings: Settings, selected: Sequence[cases.Case], hosts: dict[Host, Description]
) -> Header:
    first = next(iter(hosts.values()))
    versions = dict(first.versions)
    for host, description in hosts.items():
        differing = {name: v for name, v in description.versions.items() if first.versions.get(name) != v}
        if "layer-conformance" in differing:
            raise UsageError(f"{host.name or 'this machine'} has another release of layer-conformance")
        versions |= {f"{name}@{host.name or 'local'}": version for name, version in differing.items()}
    devices = planning.name_devices(hosts)
    return dataclasses.replace(
        asked,
        loaded=True,
        note=first.note,
        claims=first.claims,
        devices=[device for infos in devices.values() for device in infos],
        versions=versions,
        multi_device=[case.id for case in selected if planning.needs_several_devices(case)],
        planned=planning.assign(planning.in_shard(selected, settings.shard), devices, settings),
    )
