"""What a launcher may know of the device that it launches on."""

import functools
import re
from dataclasses import dataclass

import torch

from fastimpl.environment import environment

ARCHS = ("sm_80", "sm_90a", "sm_100", "sm_120")
"""The architectures for which every portable kernel must compile without spills."""

# The most shared memory that one block can ask for. Every other GPU from Ampere on offers 99 KB or more.
_SHARED_KB = {"sm_80": 163, "sm_87": 163, "sm_90a": 227, "sm_100": 227, "sm_103": 227}
_SIMULATED_ARCHS = ("sm_80", "sm_89", "sm_90a")
_SIMULATED_SMS = 4  # few, so that persistent loops wrap on small shapes


@dataclass(frozen=True)
class Target:
    arch: str
    sms: int
    simulated: bool

    @property
    def max_shared(self) -> int:
        """Bytes of shared memory that one block can have."""
        return _SHARED_KB.get(self.arch, 99) * 1024


_SIMULATED = {arch: Target(arch, _SIMULATED_SMS, simulated=True) for arch in _SIMULATED_ARCHS}


def target(device: torch.device | str) -> Target:
    """The GPU behind a CUDA device; for the CPU, the simulated GPU that FASTIMPL_SIM_ARCH names."""
    if isinstance(device, str):
        device = torch.device(device)
    kind = device.type
    if kind == "cuda":
        index: int | None = device.index
        return gpu_target(torch.cuda.current_device() if index is None else index)
    if kind == "cpu":
        return simulated_target()
    raise ValueError(f"kernels run on CUDA tensors, or on CPU tensors in the simulator, not on {device}")


def simulated_target() -> Target:
    arch = environment("FASTIMPL_SIM_ARCH") or "sm_80"
    if arch not in _SIMULATED:
        why = ": the simulator leaves out Blackwell" if re.fullmatch(r"sm_1[012]\d[af]?", arch) else ""
        raise ValueError(f"FASTIMPL_SIM_ARCH must be one of {', '.join(_SIMULATED)}, not {arch!r}{why}")
    return _SIMULATED[arch]


@functools.cache
def gpu_target(index: int) -> Target:
    properties = torch.cuda.get_device_properties(index)
    if properties.major < 8:
        raise RuntimeError(
            f"cuda:{index} ({properties.name}) has compute capability {properties.major}.{properties.minor}; "
            "the kernels need 8.0 or later"
        )
    arch = f"sm_{properties.major}{properties.minor}"
    return Target("sm_90a" if arch == "sm_90" else arch, properties.multi_processor_count, simulated=False)
