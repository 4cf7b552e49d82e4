"""Runs the steps of gpu-check, and leaves their logs, their results and a summary in one folder."""

import contextlib
import signal
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from conformance.bench import tables
from conformance.devices import Device, parse_device
from conformance.errors import UsageError
from conformance.files import replacing, write_text
from conformance.gpu_check import plan
from conformance.gpu_check.steps import PASSED, Step, run_together
from conformance.report import attachments
from conformance.runner import flags

SUMMARY = "summary.txt"
_WITHOUT_HOPPER = {"FASTIMPL_GEMM": "mma"}


def summary(device: Device, steps: Sequence[Step], passed: bool) -> str:
    lines = []
    for step in steps:
        fallback = ", with FASTIMPL_GEMM=mma" if step.environment == _WITHOUT_HOPPER else ""
        lines.append(f"{step.name:<26} {step.seconds:4.0f} s  {step.outcome}{fallback}")
    where = f"on {device.name}"
    if not device.is_gpu:
        where = f"as a rehearsal {where}, which shows nothing of a GPU"
    if not any(step.name == "suite" for step in steps):
        where += "; the stage `check` was not part of this run, so no case was judged"
    return "\n".join([*lines, f"gpu-check {'passed' if passed else 'has NOT passed'} {where}", ""])


def check(
    device: Device, phases: Sequence[plan.Phase], folder: Path, seconds: float, saved: Callable[[], None]
) -> bool:
    """`saved` is called after each phase, so that what is done survives the end of the machine."""
    started = time.monotonic()
    steps = [step for phase in phases for step in phase.steps]
    benchmarks = [folder / step.name / tables.FILE_NAME for step in steps if step.name.startswith("bench-")]
    for earlier in benchmarks:
        earlier.unlink(missing_ok=True)

    def save(passed: bool) -> str:
        write_text(folder / SUMMARY, text := summary(device, steps, passed))
        if benchmarks:
            _gather_benchmarks(benchmarks, folder)
        saved()
        return text

    try:
        for index, (weight, together) in enumerate(phases):
            save(passed=False)
            elapsed = time.monotonic() - started
            click.echo(f"{elapsed:4.0f} s: {', '.join(step.name for step in together)}")
            share = weight / sum(phase.weight for phase in phases[index:])
            for step in together:
                if any(other.name in step.probes and other.outcome != PASSED for other in steps):
                    step.environment = _WITHOUT_HOPPER
            run_together(together, folder, share * (seconds - elapsed))
    finally:
        passed = all(step.outcome == PASSED for step in steps)
        click.echo(f"\n{save(passed)}", nl=False)
    return passed


def _gather_benchmarks(paths: Sequence[Path], folder: Path) -> None:
    """Into the one bench.json that the report shows."""
    found = [bench for path in paths if (bench := attachments.read(tables.Bench, path))]
    hardware = " / ".join(dict.fromkeys(bench.hardware for bench in found)) or "no benchmark has run"
    tables.write(tables.Bench([table for bench in found for table in bench.tables], hardware), folder)


def _pack(folder: Path, archive: Path) -> None:
    with replacing(archive) as file, tarfile.open(fileobj=file, mode="w:gz") as tar:
        tar.add(folder, archive.name.removesuffix(".tar.gz"))
    write_text(archive.with_name(SUMMARY), (folder / SUMMARY).read_text())


def _require(device: Device) -> None:
    try:
        import torch
    except ImportError as error:
        raise UsageError(f"{sys.executable} cannot import torch ({error}); choose another Python") from error
    if device.simulated:
        return
    if not device.is_gpu or int(device.name.removeprefix("cuda:")) >= torch.cuda.device_count():
        raise UsageError(f"it needs a GPU, and torch {torch.__version__} sees none named {device.name}")


@click.command()
@flags.out(Path("reports/gpu-check"))
@click.option("--device", "name", default="cuda:0", show_default=True, help="A simulated one rehearses.")
@click.option(
    "--only",
    "stages",
    multiple=True,
    type=click.Choice(plan.STAGES),
    default=("check", "bench"),
    show_default=True,
    help="This stage; can be repeated.",
)
@click.option("--archive", is_flag=True, help="Leave only summary.txt and one archive of everything.")
@click.option(
    "--seconds", type=click.IntRange(1, 10**6), default=455, show_default=True, help="The deadline."
)
@flags.timeout("After which one item counts as hung. Default: 30, or in a rehearsal 300.")
def main(
    out: Path, name: str, stages: tuple[str, ...], archive: bool, seconds: int, timeout: float | None
) -> None:
    """Checks the kernels on a GPU, tunes them and times them. A step that fails does not stop the others."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        out.mkdir(parents=True, exist_ok=True)
        try:
            _require(device := parse_device(name))
        except UsageError as error:
            write_text(out / SUMMARY, f"gpu-check could not run: {error}\n")
            raise
        packed = out / f"gpu-{'-'.join(stage for stage in plan.STAGES if stage in stages)}.tar.gz"
        with tempfile.TemporaryDirectory() if archive else contextlib.nullcontext(out) as place:
            folder = Path(place).absolute()
            phases = plan.phases(device, folder, stages, timeout or (30 if device.is_gpu else 300))
            passed = check(
                device, phases, folder, seconds, lambda: _pack(folder, packed) if archive else None
            )
        click.echo(f"Each step's log is STEP.log, in {packed if archive else out}")
    except (UsageError, OSError) as error:
        click.echo(f"gpu-check: {error}", err=True)
        sys.exit(2)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
