"""`conformance expect`."""

from pathlib import Path

import click

from conformance.errors import UsageError
from conformance.files import write_text
from conformance.runs import results
from conformance.runs.draft import draft
from conformance.text import count


@click.command("expect")
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="RUN...")
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="FILE", help="A new file. Default: standard output."
)
def command(runs: tuple[Path, ...], out: Path | None) -> None:
    """Draft a file of known failures that covers those of RUN, for `conformance run --expect`.

    RUN is the --out folder of `conformance run`, or its results.jsonl. With the file, a run fails only for a
    new failure, or for a known one that has been fixed.
    """
    run = results.merge([results.read(path) for path in runs])
    try:
        text, entries = draft(run)
    except UsageError as error:  # a case id that this release cannot read
        raise UsageError(f"{', '.join(map(str, runs))}: {error}") from error
    if out is None:
        click.echo(text.encode(), nl=False)
    else:
        try:
            _create(out, text)
        except OSError as error:
            raise UsageError(f"cannot create {out}: {error.strerror}") from error
        todo = " Replace each TODO with the cause." if entries else ""
        click.echo(f"Wrote {out}, with {count(entries, 'known failure')}.{todo}", err=True)
    if fatal := sum(record.outcome in ("crash", "timeout") for record in run.records):
        click.echo(f"Left out {count(fatal, 'case')}: a crash or a timeout cannot be expected.", err=True)


def _create(path: Path, text: str) -> None:
    """Replaces no file, and leaves none if the text does not fit."""
    path.touch(exist_ok=False)
    try:
        write_text(path, text)
    except OSError:
        path.unlink()
        raise
