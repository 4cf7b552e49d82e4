"""The runner's only door to torch and the subject. It is imported by probes and workers alone."""

import gc
import math
import os
import platform
import re
from pathlib import Path

import psutil
import torch

from conformance import cases, devices, subjects
from conformance.engine import run_case
from conformance.errors import UsageError
from conformance.records import Record
from conformance.results import RAISED, DeviceInfo
from conformance.runner.probe import Description
from conformance.runner.smoke import require_kernels
from conformance.versions import installed

_BYTES_PER_WORKER = 1 << 30
_MAX_CPU_WORKERS = 16

# After these the process cannot be trusted with another case.
_POISON = re.compile(
    r"CUDA error|cudaError|CUDA_ERROR|CUBLAS_STATUS|out of memory|MemoryError|can't allocate"
)


def describe(name: str, device_names: list[str]) -> Description:
    subject = subjects.load(name)
    chosen = [devices.parse_device(device) for device in device_names] or devices.default_devices(subject)
    infos = [_describe_device(device) for device in chosen]
    for device in chosen:
        devices.require_match(subject, device)
    if name == "fastimpl":
        require_kernels(chosen[0])
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), **installed()}
    if any(device.is_gpu for device in chosen):
        versions["cuda"] = str(torch.version.cuda)
    if subject.version:
        versions["subject"] = subject.version
    return Description(subject.note, sorted(subject.claims), infos, versions, _cpu_workers())


def _describe_device(device: devices.Device) -> DeviceInfo:
    if device.simulated:
        return DeviceInfo(device.name, True, f"simulated {device.name.removeprefix('sim:')}")
    if not device.is_gpu:
        return DeviceInfo(device.name, False, _processor())
    index, visible = int(device.name.partition(":")[2]), torch.cuda.device_count()
    if index >= visible:
        raise UsageError(f"there is no device {device.name}: torch sees {visible or 'no'} GPUs")
    return DeviceInfo(device.name, False, torch.cuda.get_device_name(index))


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def _cpu_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container may see every core of its host, and be allowed the time of two.
    limit = Path("/sys/fs/cgroup/cpu.max")
    if limit.exists() and (quota := re.match(r"(\d+) (\d+)", limit.read_text())):
        cores = min(cores, math.ceil(int(quota[1]) / int(quota[2])))
    return max(1, min(cores, psutil.virtual_memory().available // _BYTES_PER_WORKER, _MAX_CPU_WORKERS))


class Bench:
    """A loaded subject, on which a worker runs case after case."""

    def __init__(self, subject: str, device: str, trace_clauses: bool) -> None:
        torch.set_num_threads(1)
        devices.parse_device(device).activate()
        self._subject = subjects.load(subject)
        self._trace_clauses = trace_clauses
        # The first backward imports sympy. On a case's clock that can time out one new worker after another.
        with torch.enable_grad():
            torch.zeros(1, device="cpu", requires_grad=True).backward(torch.zeros(1, device="cpu"))
        # torch's own objects never die, and would be walked by every full collection.
        gc.freeze()

    def run(self, case_id: str, device_name: str) -> tuple[Record, bool]:
        """Returns the record, and whether this process is fit for another case."""
        case, device = cases.parse(case_id), devices.parse_device(device_name)
        device.activate()
        record = run_case(case, self._subject, device)
        if record.outcome == "unsupported":
            record.checked = self._clauses_of(case, device) if self._trace_clauses else {}
        if device.is_gpu and not _synchronize(record):
            return record, False
        return record, not (RAISED in record.clauses and _POISON.search(record.message))

    def _clauses_of(self, case: cases.Case, device: devices.Device) -> dict[str, float | None]:
        """What the case checks in a subject that supports it."""
        where = device if device.is_gpu else devices.parse_device("cpu")
        return run_case(case, subjects.load("refimpl"), where).checked


def _synchronize(record: Record) -> bool:
    """Charges a fault that surfaces late to the case that caused it, and not to the next."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        if record.outcome != "error":
            record.outcome, record.message = "error", f"{type(error).__name__}: {error}"
            record.clauses = list(dict.fromkeys([*record.clauses, RAISED]))
        return False
    return True
