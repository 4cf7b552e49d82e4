"""`conformance report`."""

import sys
from pathlib import Path

import click

from conformance.cli.summary import details_flag, print_summary
from conformance.errors import UsageError
from conformance.runner import folder
from conformance.runs import results
from conformance.runs.assessment import assess

_MERGED = Path("reports/merged")


@click.command("report")
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="RUN...")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help=f"Where to write. Default: the run's own folder, or {_MERGED} for several.",
)
@details_flag
def command(runs: tuple[Path, ...], out: Path | None, details: bool) -> None:
    """Print the summary of RUN again, and write its report again. Several runs, such as shards, are merged.

    RUN is the --out folder of `conformance run`, or its results.jsonl. The exit status is the run's.
    """
    files = [path / results.FILE_NAME if path.is_dir() else path for path in runs]
    run = results.merge([results.read(file) for file in files])
    target = out or (files[0].parent if len(files) == 1 else _MERGED)
    is_input = (target / results.FILE_NAME).resolve() in [file.resolve() for file in files]
    if is_input and len(files) > 1:
        raise UsageError(f"merging into {target} would replace one of the runs; choose another --out")
    with folder.claimed(target, folder.REPORT_FILES if is_input else folder.RUN_FILES):
        if not is_input:
            if len(files) == 1 and not out and (target / results.FILE_NAME).exists():
                raise UsageError(f"{target} holds another run's report; choose a folder with --out")
            folder.begin(run, target)
        folder.write_reports(run, target)
    assessment = assess(run)
    print_summary(run, assessment, target, details)
    sys.exit(assessment.exit_status)
