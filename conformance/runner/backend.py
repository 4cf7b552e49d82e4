"""The part of the runner that imports torch and the subject. The controlling process never loads it."""

import math
import os
import platform
import re
from pathlib import Path

import psutil
import torch

from conformance import cases, devices, subjects
from conformance.cases.case import read_id
from conformance.engine import run_case
from conformance.runner.declarations import cure
from conformance.runner.probe import Description
from conformance.runner.smoke import require_kernels
from conformance.runs.records import Record
from conformance.runs.results import RAISED, DeviceInfo
from conformance.versions import installed

_CURE_SECONDS = 2.0  # a slower case is not run again with a declaration, which counts towards its timeout
_BYTES_PER_WORKER = 1 << 30
_MAX_CPU_WORKERS = 16

# After these the process cannot be trusted with another case.
_POISON = re.compile(
    r"CUDA error|cudaError|CUDA_ERROR|CUBLAS_STATUS|out of memory|MemoryError|can't allocate"
)


def describe(name: str, device_names: list[str]) -> Description:
    named = [devices.parse_device(device) for device in device_names]
    if named:
        named[0].activate()
    subject = subjects.load(name)
    chosen = devices.choose_devices(subject, named)
    infos = [_describe_device(device) for device in chosen]
    if name == "fastimpl":
        require_kernels(chosen[0])
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), **installed()}
    if any(device.is_gpu for device in chosen):
        versions["cuda"] = str(torch.version.cuda)
    if subject.version:
        versions["subject"] = subject.version
    return Description(
        subject.note, sorted(subject.claims), infos, versions, _cpu_workers(), torch.cuda.device_count()
    )


def _describe_device(device: devices.Device) -> DeviceInfo:
    if device.simulated:
        return DeviceInfo(device.name, True, f"simulated {device.name.removeprefix('sim:')}")
    return DeviceInfo(device.name, False, devices.gpu_model(device) if device.is_gpu else _processor())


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


class LoadedSubject:
    """What a worker runs case after case on."""

    def __init__(self, subject: str, device: str, trace_clauses: bool) -> None:
        torch.set_num_threads(1)
        devices.parse_device(device).activate()
        self._subject = subjects.load(subject)
        self._trace_clauses = trace_clauses
        # The first backward imports sympy. On a case's clock that can time out one new worker after another.
        with torch.enable_grad():
            torch.zeros(1, device="cpu", requires_grad=True).backward(torch.zeros(1, device="cpu"))

    def run(self, case_id: str, device_name: str) -> tuple[Record, bool]:
        """Returns the record, and whether this process is fit for another case."""
        case, device = read_id(case_id), devices.parse_device(device_name)
        record = run_case(case, self._subject, device)
        if record.seconds <= _CURE_SECONDS:
            record.cured_by = cure(case, record, self._subject, device)
        if record.outcome == "unsupported":
            record.checked = self._clauses_of(case, device) if self._trace_clauses else {}
        return record, is_fit_after(record, device)

    def attempt(self, case_id: str, device_name: str) -> tuple[Record, bool]:
        """As `run`, for a trial, of which only the outcome matters."""
        device = devices.parse_device(device_name)
        record = run_case(read_id(case_id), self._subject, device)
        return record, is_fit_after(record, device)

    def _clauses_of(self, case: cases.Case, device: devices.Device) -> dict[str, float | None]:
        """What the case checks in a subject that supports it."""
        where = device if device.is_gpu else devices.parse_device("cpu")
        return run_case(case, subjects.load("refimpl"), where).checked


def is_fit_after(record: Record, device: devices.Device) -> bool:
    """Whether this process can run another case. A GPU's fault that surfaces only now is put in `record`."""
    try:
        if device.is_gpu:
            torch.cuda.synchronize(device.torch_device)
    except RuntimeError as error:
        if record.outcome != "error":
            record.outcome, record.message = "error", f"{type(error).__name__}: {error}"
            record.clauses = list(dict.fromkeys([*record.clauses, RAISED]))
        return False
    return not (RAISED in record.clauses and _POISON.search(record.message))
