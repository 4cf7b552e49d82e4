"""The steps of gpu-check, and the order in which they run."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from conformance.devices import Device
from conformance.gpu_check.steps import Step, cores

STAGES = ("check", "tune", "bench")
STREAM_CASES = ("--level", "standard", "-k", "stream-side or also-graphed")

# The tools' own guess at how many mbarriers to follow can fall short, and the launch then fails.
_BARRIERS = ("--num-cuda-barriers=1024",)
_SANITIZERS = {"memcheck": (), "synccheck": _BARRIERS, "racecheck": _BARRIERS}  # the slowest last
_PROBES = ("probe", "probe-fp8")
_CONFORMANCE = (sys.executable, "-m", "conformance")
_PARTS = (sys.executable, "-m", "conformance.gpu_check.parts")


class Phase(NamedTuple):
    """Steps that run together. What time is left is shared among the remaining phases by their weights."""

    weight: float
    steps: list[Step]


def phases(device: Device, out: Path, stages: Sequence[str], timeout: float) -> list[Phase]:
    """`timeout` is for one item, such as a probe or a row of the benchmark."""
    name, limit = device.name, ("--timeout", f"{timeout:g}")

    def bench(weight: float, part: str, options: list[str], probes: Sequence[str]) -> Phase:
        """What is timed runs alone, and writes to a folder with its step's name."""
        command = [*_CONFORMANCE, "bench", *options, "--device", name, *limit]
        step = f"bench-{part}"
        return Phase(weight, [Step(step, [*command, "--out", str(out / step)], probes=probes)])

    probe = [*_PARTS, "probe", name, *limit]
    plan = [
        Phase(8, [Step("doctor", [*_CONFORMANCE, "doctor"]), Step("compile", [*_PARTS, "compile", name])]),
        Phase(4, [Step(_PROBES[0], probe), Step(_PROBES[1], [*probe, "--fp8"])]),
    ]
    if "check" in stages:
        recording = Step("recording", [*_PARTS, "recording", name, str(out), *limit])
        plan.append(Phase(12, [*_suites(device, out), *_bits(device, limit), recording]))
        # Apart from the suite, each of whose many small launches would wait for their long ones.
        plan.append(Phase(6, _sanitizers(device, 4 * timeout)))
    if "tune" in stages:  # whatever the probes found, since other variants may work
        plan.append(bench(8, "tune", ["--tune"], probes=()))
    if "bench" in stages:  # a bad FP8 kernel costs only its rows, so it is no reason to avoid the others
        plan += [
            bench(2, part, ["--only", part], _PROBES[:1])
            for part in ("gemm", "attention", "bandwidth", "steps")
        ]
    if "check" in stages:
        plan.append(Phase(1, [Step("report", [*_CONFORMANCE, "report", str(out)])]))
    return plan


def _suites(device: Device, out: Path) -> list[Step]:
    run = [*_CONFORMANCE, "run", "--timeout", "60", "--devices"]
    if not device.is_gpu:
        return [Step("suite", [*run, device.name, "--out", str(out)], probes=_PROBES)]
    # A small case spends its time on the host, in the reference, so several workers can share a GPU.
    workers = ",".join([device.name] * min(max(cores() // 2, 1), 8))
    return [
        Step("suite", [*run, workers, "--out", str(out)], probes=_PROBES),
        # The quick level has none of the cases that need a GPU.
        Step("streams", [*run, device.name, *STREAM_CASES, "--out", str(out / "streams")], probes=_PROBES),
    ]


def _families() -> list[str]:
    from conformance.gpu_check import sample  # which imports torch

    return list(dict.fromkeys(item.family for item in sample.items()))


def _bits(device: Device, limit: Sequence[str]) -> list[Step]:
    """Each Hopper family has a step of its own, since its many kernels could hang for all of the time."""
    commands: dict[str, list[str]] = {}
    for family in _families():
        name = f"bits-{family}" if "wgmma" in family else "bits"
        commands.setdefault(name, [*_PARTS, "bits", device.name, *limit]).append(f"--family={family}")
    return [Step(name, command) for name, command in commands.items()]


def _sanitizers(device: Device, most_seconds: float) -> list[Step]:
    """A process for each family of kernels: a fault ends the process, and one kernel can fill its log."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "compute-sanitizer")
    sanitizer = shutil.which(toolkit.name) or str(toolkit)
    # API errors are left out: libraries probe. Tools that run at once need a port each.
    options = ["--error-exitcode=1", "--report-api-errors=no", "--print-limit=20", "--max-connections=64"]
    launches = [*_PARTS, "bits", device.name, "--launch-only", "--family"]
    return [
        Step(
            f"{tool}-{family}",
            [sanitizer, f"--tool={tool}", *own, *options, *launches, family],
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # only real allocations have edges that memcheck sees
            most_seconds,
            must_print=f" items on {device.name}",
        )
        for tool, own in _SANITIZERS.items()
        for family in _families()
    ]
