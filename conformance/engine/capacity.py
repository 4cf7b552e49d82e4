"""Decides where the reference runs, and whether a case fits this machine."""

import psutil
import torch

from conformance.cases.case import Case
from conformance.devices import Device
from conformance.engine.memory import VAST
from conformance.engine.signals import Skipped

# Multiply-adds beyond which the reference moves to the subject's GPU. Below, it stays on the CPU, which is
# quicker and does not share a faulty GPU's mistakes.
LARGE = 2**28
MOST_SIMULATED = 2**36  # multiply-adds; the simulator takes minutes for this many
SLACK = 2**28


def _multiply_adds(case: Case) -> int:
    per_row = sum(out * width for out, width in case.projections) or case.width
    return sum(case.m_splits) * per_row


def reference_device(case: Case, device: Device) -> str:
    return device.torch_device if _multiply_adds(case) > LARGE else "cpu"


def require_room(case: Case, device: Device) -> None:
    if not device.is_gpu and _multiply_adds(case) * case.repeat > MOST_SIMULATED:
        raise Skipped("needs a GPU: it has more than 2^36 multiply-adds")
    element = 4 if case.dtype == "fp32" or case.autocast != "off" else 2
    # Each tensor between two stages exists with its gradient. The bounds keep about 60 float64 copies.
    widths = case.width * (1 + bool(case.normalization)) + sum(out for out, _ in case.projections)
    activations = sum(case.m_splits) * (widths + sum(width for _, width in case.projections[1:]))
    weights = len(case.m_splits) * sum(out * width for out, width in case.projections)
    calls = case.micro * (1 + (case.graph != "single"))
    needed = 2 * element * activations * case.repeat * calls + 60 * 8 * (activations + weights) * calls
    if device.is_gpu:
        needed += element * VAST * [case.x, case.dy].count("vast")
    if needed > SLACK:
        if device.is_gpu:
            torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device.name)[0] if device.is_gpu else psutil.virtual_memory().available
        if needed > free:
            raise Skipped(f"needs about {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} are free")
