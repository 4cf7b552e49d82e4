"""`conformance simulate`."""

import os
import signal
import subprocess
import sys

import click

from conformance import stand_in
from conformance.errors import UsageError
from conformance.virtual_gpu import session
from conformance.virtual_gpu.ledger import Summary
from conformance.virtual_gpu.settings import DEFAULT_ARCH, GPUS, Settings


@click.command("simulate", context_settings={"allow_interspersed_args": False})
@click.option(
    "--arch",
    default=DEFAULT_ARCH,
    show_default=True,
    metavar="|".join(GPUS),
    help="The GPU to pretend to be.",
)
@click.option(
    "--gpus",
    type=int,
    help="How many GPUs to pretend to have. Default: one, or one for each rank under torchrun.",
)
@click.option(
    "--every-config",
    is_flag=True,
    help="Run each configuration that Triton's autotuner could choose, and compare their results.",
)
@click.option(
    "--waive",
    nargs=2,
    multiple=True,
    metavar="WHAT REASON",
    help="Go on past a kind of hazard, or past the hazards at FILE:LINE. May be repeated.",
)
@click.option(
    "--expect-faults",
    is_flag=True,
    help="COMMAND provokes hazards or faults on purpose, and catches them: keep its exit status.",
)
@click.option(
    "--transformer-engine",
    type=click.Choice(stand_in.IMPLEMENTATIONS),
    help="Make `import transformer_engine` give these layers of ours.",
)
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    arch: str,
    gpus: int | None,
    every_config: bool,
    waive: tuple[tuple[str, str], ...],
    expect_faults: bool,
    transformer_engine: str | None,
    program: tuple[str, ...],
) -> None:
    """Run a program that was written for a GPU, unchanged, with its kernels in the simulator.

    Every Python process that COMMAND starts sees the pretend GPU. A summary of the kernels and their hazards
    (races, and reads of unwritten shared memory) goes to standard error. The exit status is COMMAND's, or 1
    if COMMAND succeeded though a kernel had a hazard or a fault.

    \b
        conformance simulate -- python -m pytest test/
    """
    try:
        chosen = Settings(arch, gpus, every_config)
        waivers = session.waiving(dict(waive))
    except ValueError as error:
        raise UsageError(str(error)) from error
    with waivers, session.with_ledger(chosen) as chosen:
        engine = {stand_in.VARIABLE: transformer_engine} if transformer_engine else {}
        status = _run(program, os.environ | session.environment(chosen) | engine)
        summary = Summary(arch)
        summary.read(chosen.ledger)
    if transformer_engine:
        summary.notes[f"{transformer_engine} stood in for Transformer Engine, none of whose code ran."] = 1
    click.echo(summary.text(succeeded=status == 0), err=True)
    if status == 0 and summary.faults and not expect_faults:
        click.echo("So the exit status is 1. If it provokes them on purpose, pass --expect-faults.", err=True)
        status = 1
    sys.exit(status)


def _run(program: tuple[str, ...], environment: dict[str, str]) -> int:
    """The program keeps the terminal, and decides for itself what Ctrl-C means."""
    try:
        child = subprocess.Popen(program, env=environment)
    except OSError as error:
        hint = '; put "python" before a script' if program[0].endswith(".py") else ""
        raise UsageError(f"cannot run {program[0]}: {error.strerror}{hint}") from error
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda number, _frame: child.send_signal(number)),
    }
    try:
        status = child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status  # as a shell reports a signal
