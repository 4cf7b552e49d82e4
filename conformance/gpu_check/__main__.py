"""Runs the steps of `make gpu-check`, and leaves their logs, the report and a summary in one folder."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import click

from conformance.devices import Device, parse_device
from conformance.errors import UsageError
from conformance.gpu_check.steps import Step, run_together

SUMMARY = "summary.txt"
STREAM_CASES = ("--level", "standard", "-k", "stream-side or also-graphed")
# The tools' own guess at how many mbarriers to follow can fall short, and the launch then fails.
_BARRIERS = ("--num-cuda-barriers=1024",)
_SANITIZERS = {"memcheck": (), "racecheck": _BARRIERS, "synccheck": _BARRIERS}


def _suite_workers() -> int:
    """A small case spends its time on the host, in the reference, so several workers can share a GPU."""
    return min(max(len(os.sched_getaffinity(0)) // 3, 1), 4)


def phases(device: Device, out: Path) -> list[tuple[float, list[Step]]]:
    """Steps that run together, with the share of the whole time by which they must have ended."""
    python, name = sys.executable, device.name
    conformance, bits = [python, "-m", "conformance"], [python, "-m", "conformance.gpu_check.bits", name]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "compute-sanitizer")
    sanitizer = shutil.which(toolkit.name) or str(toolkit)
    # Only real allocations have edges that memcheck can see. API errors are left out: libraries probe.
    sanitize = ["--error-exitcode=1", "--report-api-errors=no", "--print-limit=20", *bits, "--launch-only"]
    sanitized = [
        Step(tool, [sanitizer, f"--tool={tool}", *own, *sanitize], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
        for tool, own in _SANITIZERS.items()
    ]
    run = [*conformance, "run", "--timeout", "60", "--devices"]
    workers = ",".join([name] * (_suite_workers() if device.is_gpu else 1))
    suites = [Step("suite", [*run, workers, "--out", str(out)])]
    if device.is_gpu:  # the quick level has none of the cases that need a GPU
        suites.append(Step("streams", [*run, name, *STREAM_CASES, "--out", str(out / "streams")]))
    bench = [*conformance, "bench", "--out", str(out), *(["--device", name] if device.is_gpu else [])]
    warm_up = [python, "-m", "conformance.gpu_check.warm_up", name]
    prepare = [Step("doctor", [*conformance, "doctor"]), Step("compile", warm_up)]
    return [
        (0.2, prepare),
        (0.55, [*suites, Step("bits", bits), *sanitized]),
        (0.97, [Step("bench", bench)]),  # alone, since it times
        (1.0, [Step("report", [*conformance, "report", str(out)])]),
    ]


def summary(device: Device, steps: list[Step], passed: bool) -> str:
    lines = [f"{step.name:<10} {step.seconds:4.0f} s  {step.outcome}  ({step.log_name})" for step in steps]
    where = (
        f"on {device.name}"
        if device.is_gpu
        else f"as a rehearsal on {device.name}, which shows nothing of a GPU"
    )
    return "\n".join([*lines, f"gpu-check {'passed' if passed else 'has NOT passed'} {where}", ""])


def check(device: Device, out: Path, seconds: float) -> bool:
    started, plan = time.monotonic(), phases(device, out)
    steps = [step for _, together in plan for step in together]
    try:
        for share, together in plan:
            (out / SUMMARY).write_text(summary(device, steps, passed=False))
            click.echo(f"{time.monotonic() - started:4.0f} s: {', '.join(step.name for step in together)}")
            run_together(together, out, started + share * seconds - time.monotonic())
    finally:
        passed = all(step.outcome == "passed" for step in steps)
        (out / SUMMARY).write_text(text := summary(device, steps, passed))
        click.echo(f"\n{text}Everything is in {out}")
    return passed


def _require(device: Device) -> None:
    if device.simulated:
        return
    try:
        import torch
    except ImportError as error:
        raise UsageError(
            f"{sys.executable} cannot import torch ({error}); choose another with PYTHON="
        ) from error
    if not device.is_gpu or int(device.name.removeprefix("cuda:")) >= torch.cuda.device_count():
        raise UsageError(f"it needs a GPU, and torch {torch.__version__} sees none named {device.name}")


@click.command()
@click.option("--out", type=click.Path(path_type=Path), default="reports/gpu-check", show_default=True)
@click.option(
    "--device", "name", default="cuda:0", show_default=True, help="A simulated one gives a rehearsal."
)
@click.option(
    "--seconds", type=click.IntRange(1, 10**6), default=455, show_default=True, help="The deadline."
)
def main(out: Path, name: str, seconds: int) -> None:
    """Runs the suite, compares bits with the simulator, runs compute-sanitizer and then the benchmark."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        out.mkdir(parents=True, exist_ok=True)
        try:
            _require(device := parse_device(name))
        except UsageError as error:
            (out / SUMMARY).write_text(f"gpu-check could not run: {error}\n")
            raise
        sys.exit(0 if check(device, out.absolute(), seconds) else 1)
    except (UsageError, OSError) as error:
        click.echo(f"gpu-check: {error}", err=True)
        sys.exit(2)


if __name__ == "__main__":
    main()
