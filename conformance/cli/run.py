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
    "--level",
    type=click.Choice(list(LEVELS)),
    default="quick",
    show_default=True,
    help="How much to check. standard adds more cases, several ranks and CUDA graphs; full adds model sizes.",
)
@flags.keyword
@click.option(
    "--case",
    "cases",
    multiple=True,
    metavar="ID",
    help="Only this case, such as Linear:fused. Can be repeated.",
)
@flags.comma_list(
    "--devices",
    "Separated by commas: cuda:N, cpu, or the simulated GPUs sim:sm_80 and sim:sm_90a. Default: every "
    "visible GPU, else the simulator or the CPU.",
)
@click.option(
    "--each", is_flag=True, help="Run every case on every device, and name a GPU whose results differ."
)
@click.option(
    "--expect",
    multiple=True,
    metavar="FILE",
    help="Accept the known failures in this file, which `conformance expect` drafts. It may also be the name "
    "of a shipped file, such as transformer_engine. Can be repeated.",
)
@flags.comma_list(
    "--require", "Fail unless these layers and clauses are supported and checked, such as RMSNorm,MG-1."
)
@flags.out(flags.DEFAULT_OUT, "The folder for index.html, junit.xml and results.jsonl.")
@click.option("--resume", is_flag=True, help="Continue the interrupted run in --out, with its options.")
@click.option(
    "--shard",
    metavar="I/N",
    callback=_shard,
    help="Only the I-th of N parts, counted from 1. `conformance report` merges them.",
)
@click.option(
    "--host",
    "hosts",
    multiple=True,
    metavar="SPEC",
    help="Run on this machine: ssh=HOST, socket=HOST:PORT or local. Can be repeated.",
)
@click.option(
    "--workers",
    type=click.IntRange(1, MAX_WORKERS),
    metavar="N",
    help="Processes per host for the CPU and the simulator. Default: one per core.",
)
@flags.timeout("The time allowed for one case. Default: 300, or 1800 at --level full.")
@details_flag
@click.pass_context
def command(ctx: click.Context, out: Path, resume: bool, details: bool, **values: Any) -> None:
    """Check SUBJECT, an implementation of the layers, against the reference, and write a report.

    \b
    SUBJECT is one of:
      my_layers.py, my.module  yours, with Transformer Engine's class names
      fastimpl (the default)   our CUDA kernels, simulated if there is no GPU
      refimpl                  the reference itself, in plain PyTorch
      transformer_engine       the installed Transformer Engine, on a GPU
      transformer_engine_cpu   its Python code on stand-in kernels
      torch_nn                 torch.nn's Linear, LayerNorm and RMSNorm
      torch_sdpa               torch's scaled_dot_product_attention
    or transformer_engine_triton, fla_attention, fsdp1 or fsdp2.

    The exit status is 0 if it conforms, and 1 if it does not, or the run is incomplete or checked nothing.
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
