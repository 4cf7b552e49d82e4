"""Decides where the reference runs, and whether a case fits this machine."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import torch
from filelock import FileLock

from conformance.cases.case import Case
from conformance.devices import Device
from conformance.engine.memory import VAST
from conformance.engine.signals import Skipped

# Multiply-adds beyond which the reference moves to the subject's GPU. Below, it stays on the CPU, which is
# quicker and does not share a faulty GPU's mistakes.
LARGE = 2**28
MOST_SIMULATED = 2**36  # multiply-adds; the simulator takes minutes for this many
SMALL = 2**30  # bytes that any machine is taken to have free


def _multiply_adds(case: Case) -> int:
    per_row = sum(out * width for out, width in case.projections) or case.width
    return sum(case.m_splits) * per_row


def reference_device(case: Case, device: Device) -> str:
    return device.torch_device if _multiply_adds(case) > LARGE else "cpu"


def _bytes_needed(case: Case, device: Device) -> int:
    element = 4 if case.dtype == "fp32" or case.autocast != "off" else 2
    # Each tensor between two stages exists with its gradient. The judge peaks below 40 float64 copies.
    widths = case.width * (1 + bool(case.normalization)) + sum(out for out, _ in case.projections)
    activations = sum(case.m_splits) * (widths + sum(width for _, width in case.projections[1:]))
    weights = len(case.m_splits) * sum(out * width for out, width in case.projections)
    calls = case.micro * (1 + (case.graph != "single"))
    needed = 2 * element * activations * case.repeat * calls + 40 * 8 * (activations + weights) * calls
    return needed + device.is_gpu * element * VAST * [case.x, case.dy].count("vast")


@contextmanager
def room(case: Case, device: Device) -> Iterator[None]:
    """Skips a case that does not fit. Large cases take turns, or two workers would claim the same memory."""
    if not device.is_gpu and _multiply_adds(case) * case.repeat > MOST_SIMULATED:
        raise Skipped("needs a GPU: it has more than 2^36 multiply-adds")
    needed = _bytes_needed(case, device)
    with ExitStack() as turn:
        if needed > SMALL:
            if device.is_gpu:
                torch.cuda.empty_cache()
                free = torch.cuda.mem_get_info(device.name)[0]
            else:
                turn.enter_context(
                    FileLock(Path(tempfile.gettempdir(), f"layer-conformance-{os.getuid()}.lock"))
                )
                free = psutil.virtual_memory().available
            if needed > free:
                raise Skipped(
                    f"needs about {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} are free"
                )
        yield
