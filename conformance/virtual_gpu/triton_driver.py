"""A Triton driver for the pretend GPU.

Triton's own `jit`, its cache, and whatever decorators are round it all run as they would on a GPU. Only the
loading and the launch of the compiled kernel are ours.
"""

import collections
import functools
import math
import re
import struct
from pathlib import Path
from typing import Any

import torch
import triton
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import _allocation
from triton.runtime.cache import get_cache_manager

from conformance.virtual_gpu import launches, ledger, placement, settings, streams
from conformance.virtual_gpu.patches import Patches, never_compiled, plain_cpu

_REGISTERS = 65536  # of one SM
_REGISTER_COUNT, _FRAME_SIZE = b"\x2f", b"\x11"  # attributes in a cubin's .nv.info


class _Utils:
    def get_device_properties(self, _device: int) -> dict[str, Any]:
        gpu = settings.current().gpu
        return {
            "max_shared_mem": gpu.max_shared,
            "max_num_regs": _REGISTERS,
            "multiprocessor_count": gpu.sms,
            "warpSize": 32,
            **dict.fromkeys(("sm_clock_rate", "mem_clock_rate", "mem_bus_width"), math.nan),
        }

    def load_binary(self, name: str, cubin: bytes, _shared: int, _device: int) -> tuple[Any, ...]:
        """The module, the function, its registers, its spills and the most threads that it can have.

        With no module, Triton never asks a driver to unload it; by then the driver may be a real one.
        """
        registers = _attribute(cubin, _REGISTER_COUNT) or 1
        threads = min(1024, _REGISTERS // (-(-registers // 8) * 8) // 32 * 32)
        return None, name, registers, _attribute(cubin, _FRAME_SIZE) // 4, threads

    def set_printf_fifo_size(self, _size: int) -> None:
        pass


def _attribute(cubin: bytes, code: bytes) -> int:
    """ptxas's figure. Each is a record of its form, its code, its length, a symbol's index and its value."""
    values = re.findall(b"\x04" + re.escape(code) + b"\x08\x00..\x00\x00(..\x00\x00)", cubin, re.DOTALL)
    return max((struct.unpack("<I", value)[0] for value in values), default=0)


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._source, self._metadata = source, metadata

    @functools.cached_property
    def _compiled(self) -> Any:
        from fastimpl.runtime.triton_kernel import CompiledTriton

        metadata, arch = self._metadata, settings.current().arch
        group = get_cache_manager(metadata.hash).get_group(f"{self._source.name[:150]}.json") or {}
        ptx = next((path for name, path in group.items() if name.endswith(".ptx")), None)
        if ptx is None:
            raise ledger.cannot_simulate(f"{metadata.name} is only a cubin, and has no PTX to run")
        kinds = tuple(self._source.signature.values())
        return CompiledTriton(metadata.name, arch, Path(ptx).read_text(), metadata, kinds)

    @never_compiled
    def __call__(self, x: int, y: int, z: int, stream: int, _function: Any, _packed: Any, *rest: Any) -> None:
        __tracebackhide__ = True
        launch_metadata, enter_hook, exit_hook, *args = rest
        grid = tuple(map(int, (x, y, z)))
        if enter_hook is not None:
            enter_hook(launch_metadata)
        if min(grid) > 0:
            self._launch(grid, stream, args)
        if exit_hook is not None:
            exit_hook(launch_metadata)

    def _launch(self, grid: tuple[int, ...], stream: int, args: list[Any]) -> None:
        __tracebackhide__ = True
        from fastimpl.simulator import CannotSimulate

        try:
            values = self._compiled.lower(args)
        except CannotSimulate as error:
            raise ledger.cannot_simulate(str(error)) from None
        for position, value in enumerate(values):
            self._check_reachable(position, getattr(value, "tensor", value))
        if size := self._metadata.global_scratch_size * math.prod(grid):
            # A program that has set no allocator fails here. What it gives is aligned only as on a CPU.
            _allocation._allocator.get()(size, self._metadata.global_scratch_align, stream)
        with plain_cpu():
            buffers = launches.pointed_to(values) + launches.behind_views(self._metadata.name, values)
            self._compiled.launch(grid, values, buffers)

    def _check_reachable(self, position: int, value: Any) -> None:
        """The first error is Triton's own. On a GPU the second would be an illegal address."""
        if not isinstance(value, torch.Tensor) or not value.data_ptr() or value.is_pinned():
            return
        if not value.is_cuda:
            problem = f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
            ledger.record("refused", f"{self._metadata.name}: {problem}")
            raise ValueError(problem)
        if value.get_device() != placement.thread.device:
            problem = (
                f"Pointer argument (at {position}) is on {value.device}, "
                f"and the kernel is launched on cuda:{placement.thread.device}"
            )
            ledger.record("faults", self._metadata.name, f"{self._metadata.name}: {problem}")
            raise ValueError(problem)


class _Driver(CudaDriver):
    def __init__(self) -> None:
        GPUDriver.__init__(self)
        self.utils, self.launcher_cls = _Utils(), _Launcher

    def get_current_target(self) -> GPUTarget:
        major, minor = settings.current().gpu.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(0, device="cuda")


def _run_untimed(function: Any, *args: Any, quantiles: Any = None, return_mode: str = "", **_: Any) -> Any:
    function()
    if quantiles is not None and len(quantiles) > 1:
        return [streams.no_time() for _ in quantiles]
    return [streams.no_time()] if return_mode == "all" else streams.no_time()


def kept_apart(name: str, fresh: Any) -> property:
    """An attribute that holds what Triton learnt about a device. Each architecture gets a `fresh(owner)` one.

    So neither a real GPU nor another simulation is ever given this one's kernels or choices.
    """

    def get(owner: Any) -> Any:
        chosen = settings.current()
        kept, key = vars(owner).setdefault(f"_simulated_{name}", {}), (chosen.arch, chosen.every_config)
        if key not in kept:
            kept[key] = fresh(owner)
        return kept[key]

    def set_(owner: Any, value: Any) -> None:
        vars(owner).pop(f"_simulated_{name}", None)
        vars(owner)[name] = value

    return property(get, set_)


def install(patches: Patches) -> None:
    driver = _Driver()
    patches.set(triton.runtime.driver, "_default", driver)
    patches.set(triton.runtime.driver, "_active", driver)
    caches = kept_apart("device_caches", lambda function: collections.defaultdict(function.create_binder))
    patches.set(triton.JITFunction, "device_caches", caches)
    patches.replace(triton.testing, do_bench=_run_untimed, do_bench_cudagraph=_run_untimed)
