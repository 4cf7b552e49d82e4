"""`conformance run`."""

import dataclasses
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from conformance.cases import LEVELS
from conformance.cli.progress import Progress
from conformance.cli.summary import details_flag, print_summary
from conformance.runner import flags
from conformance.runner.settings import MAX_WORKERS, Settings
from conformance.runs.assessment import assess


def _shard(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", value)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{value!r} is not I/N with I from 1 to N")
    return int(match[1]), int(match[2])


@click.command("run")
@click.argument("subject", default="fastimpl")
@click.option(
    "--level", type=click.Choice(list(LEVELS)), default="quick", show_default=True, help="How much to check."
)
@click.option("-k", "keyword", default="", metavar="EXPR", help="Only cases whose id matches, as in pytest.")
@click.option(
    "--case", "cases", multiple=True, metavar="ID", help="This case, whether or not a level holds it."
)
@flags.comma_list(
    "--devices",
    "cuda:N, sim:sm_80, sim:sm_90a or cpu. Default: every visible GPU, else the simulator or the CPU.",
)
@click.option("--each", is_flag=True, help="Run every case on every device, and compare their bits.")
@click.option(
    "--expect", multiple=True, metavar="FILE", help="Known failures: a TOML file, or a shipped file's name."
)
@flags.comma_list("--require", "Clauses or layers that must be supported.")
@flags.out(flags.DEFAULT_OUT)
@click.option("--resume", is_flag=True, help="Continue the run in --out, with its options.")
@click.option("--shard", metavar="I/N", callback=_shard, help="Only the I-th of N parts, counted from 1.")
@click.option("--host", "hosts", multiple=True, metavar="SPEC", help="ssh=HOST, socket=HOST:PORT or local.")
@click.option(
    "--workers",
    type=click.IntRange(1, MAX_WORKERS),
    metavar="N",
    help="Processes per host for the CPU and simulated devices.",
)
@flags.timeout("Per case. Default: 300, or 1800 at full.")
@details_flag
@click.pass_context
def command(ctx: click.Context, out: Path, resume: bool, details: bool, **values: Any) -> None:
    """Check SUBJECT against the contract, and write index.html, junit.xml and results.jsonl.

    SUBJECT is fastimpl (the default), refimpl, transformer_engine, transformer_engine_cpu,
    transformer_engine_triton, torch_nn, an importable module, or a path to a .py file. --case, --expect and
    --host can be repeated.
    """
    from conformance.runner.run import execute, saved_settings  # pytest is slow to import for --help

    values |= {name: list(values[name]) for name in ("cases", "expect", "hosts")}
    settings = Settings(**values)
    if resume and (saved := saved_settings(out)):
        given = {
            n: v for n, v in values.items() if ctx.get_parameter_source(n) is not ParameterSource.DEFAULT
        }
        settings = dataclasses.replace(saved, **given)
    with Progress() as progress:
        run = execute(settings, out, progress, shlex.join(["conformance", *sys.argv[1:]]), resume)
    assessment = assess(run)
    print_summary(run, assessment, out, details, resumable=True)
    sys.exit(assessment.exit_status)
