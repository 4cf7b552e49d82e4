"""The output folder. Only the files of a run are ever replaced, and only if a run wrote them."""

import contextlib
import fcntl
import itertools
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from conformance.errors import UsageError
from conformance.files import open_regular
from conformance.runs import results
from conformance.runs.records import Record
from conformance.runs.results import Header, Run

REPORT_FILES = ("index.html", "junit.xml")
PREVIOUS = "results.previous.jsonl"  # the last run's, until a new one has imported its subject
RUN_FILES = (results.FILE_NAME, PREVIOUS, *REPORT_FILES)


@contextlib.contextmanager
def claimed(folder: Path, replaces: Sequence[str] = RUN_FILES) -> Iterator[None]:
    """Makes the folder and keeps other runs out of it. The lock is on the folder, and leaves no file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}; choose another --out") from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another run is writing to {folder}; choose another --out") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        for name in replaces:
            if not _replaceable(folder / name):
                raise UsageError(f"{folder / name} is not from a run; move it, or choose another --out")
        yield
    finally:
        os.close(descriptor)


def _replaceable(path: Path) -> bool:
    try:
        with open_regular(path) as file:
            start = file.read(4096)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    if path.suffix == ".jsonl":
        return not start or bool(re.match(rb'{"format":\d', start))
    return not start or b"layer-conformance" in start


@contextlib.contextmanager
def _writing(folder: Path, failure: type[UsageError] = UsageError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(f"cannot write to {folder}: {error.strerror}") from error


def withdraw_reports(folder: Path) -> None:
    """They go before anything else can fail: a run that dies must not leave an older, green page."""
    with _writing(folder):
        for name in REPORT_FILES:
            (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def refusal_withdraws_reports(folder: Path) -> Iterator[None]:
    """For what can refuse a run before it claims its folder. The earlier run's records stay as they are."""
    try:
        yield
    except UsageError as refusal:
        if not any((folder / name).exists() for name in REPORT_FILES):
            raise
        try:
            with claimed(folder):
                withdraw_reports(folder)
        except UsageError:
            raise refusal from None  # they are another's
        raise UsageError(f"{refusal}; the earlier run's reports were removed from {folder}") from refusal


def announce(header: Header, folder: Path) -> None:
    """Makes the folder a new run's, so that neither `report` nor --resume takes the old records for its."""
    path = folder / results.FILE_NAME
    with _writing(folder):
        if path.exists():
            with path.open("rb") as file:
                if sum(1 for _ in itertools.islice(file, 2)) == 2:  # it has records
                    path.replace(folder / PREVIOUS)
        results.write(Run(header), path)


def begin(run: Run, folder: Path) -> None:
    """Writes what there is so far."""
    withdraw_reports(folder)
    with _writing(folder):
        results.write(run, folder / results.FILE_NAME)
        (folder / PREVIOUS).unlink(missing_ok=True)


def restore(run: Run, folder: Path) -> bool:
    """Writes the results again if someone has deleted or emptied them, and says whether that was needed."""
    path = folder / results.FILE_NAME
    with _writing(folder, WriteFailed):
        if path.exists() and path.stat().st_size:
            return False
    rewrite(run, folder)
    return True


def rewrite(run: Run, folder: Path) -> None:
    with _writing(folder, WriteFailed):
        folder.mkdir(parents=True, exist_ok=True)
        results.write(run, folder / results.FILE_NAME)


def add(record: Record, folder: Path) -> None:
    with _writing(folder, WriteFailed):
        results.append(record, folder / results.FILE_NAME)


class WriteFailed(UsageError):
    """A record did not fit. The file holds the earlier ones, whole."""


def rescue(run: Run, failure: WriteFailed) -> UsageError:
    """Tries to save the records that did not fit, and says where everything is."""
    try:
        spare = Path(tempfile.mkdtemp(prefix="conformance-run-"))
        try:
            results.write(run, spare / results.FILE_NAME)
        except OSError:
            spare.rmdir()
            raise
    except OSError:
        return UsageError(f"{failure}; the records written so far are intact: make room, then use --resume")
    advice = f"continue with --resume --out {shlex.quote(str(spare))}"
    return UsageError(f"{failure}; every finished record is in {spare}: {advice}")


def write_reports(run: Run, folder: Path) -> None:
    from conformance.report import write_reports

    try:
        write_reports(run, folder)
    except OSError as error:
        raise UsageError(
            f"cannot write the report to {folder}: {error.strerror}; `conformance report` makes it again"
        ) from error
