"""Runs one tiny kernel, so that a missing compiler is one message and not a thousand failed cases."""

from pathlib import Path

import torch

from conformance.devices import Device
from conformance.errors import UsageError

_THREADS = 32


def require_kernels(device: Device) -> None:
    try:
        from fastimpl.runtime import Kernel

        device.activate()
        out = torch.zeros(_THREADS, dtype=torch.int32, device=device.torch_device)
        Kernel(Path(__file__).with_suffix(".cu"), "count_up")((1,), (_THREADS,), (out,))
        result = out.tolist()
    except Exception as error:
        raise UsageError(f"kernels cannot run on {device.name}: {error}") from error
    if result != list(range(_THREADS)):
        raise UsageError(f"a trivial kernel gives a wrong result on {device.name}")
