"""What `torch.cuda` and `torch.accelerator` say about the pretend GPUs and their memory.

Where it can, this answers in `torch._C`, so that torch's own Python still checks the arguments.
"""

import types
import uuid
from typing import Any

import torch

from conformance.virtual_gpu import ledger, placement, settings
from conformance.virtual_gpu.patches import Patches, nothing

_CUDA_VERSION = "13.0"  # for a CPU build of torch, which has none


class Properties(types.SimpleNamespace):
    __hash__ = object.__hash__  # type: ignore[assignment]


def properties(gpu: int) -> Any:
    arch, model = settings.current().arch, settings.current().gpu
    return Properties(
        name=f"NVIDIA {model.model} (simulated {arch})",
        gcnArchName=f"NVIDIA {model.model}",
        major=model.capability[0],
        minor=model.capability[1],
        multi_processor_count=model.sms,
        max_threads_per_multi_processor=model.threads_per_sm,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=model.max_shared,
        shared_memory_per_multiprocessor=model.shared_kb * 1024,
        L2_cache_size=model.l2_mb * 2**20,
        total_memory=model.memory_gb * 2**30,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        uuid=uuid.UUID(int=gpu),
        pci_domain_id=0,
        pci_bus_id=gpu,
        pci_device_id=0,
        # A speed would only be used to estimate a time.
        clock_rate=float("nan"),
        memory_clock_rate=float("nan"),
        memory_bus_width=float("nan"),
    )


def _select(gpu: int) -> int:
    """Returns the device that was current. A negative number selects nothing."""
    if gpu < 0:
        return -1
    before, placement.thread.device = placement.thread.device, placement.checked(gpu)
    return before


def _memory_stats(gpu: int) -> dict[str, Any]:
    """The bytes of the tensors that are alive. There is no cache, so as much is reserved as is allocated."""
    usage = {"all": {"current": placement.allocated[gpu], "peak": placement.peak[gpu]}}
    stats = dict.fromkeys(("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"), usage)
    return {**stats, "num_alloc_retries": 0, "num_ooms": 0}


def _reset_peak(gpu: int) -> None:
    placement.peak[gpu] = placement.allocated[gpu]


def _free_and_total(gpu: int) -> tuple[int, int]:
    total = properties(gpu).total_memory
    return total - placement.allocated[gpu], total


def _no_extensions(original: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
    files = [sources] if isinstance(sources, str) else sources
    if kwargs.get("with_cuda") or any(str(file).endswith((".cu", ".cuh")) for file in files):
        raise ledger.cannot_simulate(f"{name} is a compiled CUDA extension, and has no PTX to run")
    return original(name, sources, *args, **kwargs)


def install(patches: Patches) -> None:
    cuda = torch.cuda
    patches.set(torch.version, "cuda", torch.version.cuda or _CUDA_VERSION)
    patches.replace(
        cuda,
        is_available=lambda: True,
        device_count=lambda: settings.current().device_count(),
        get_arch_list=lambda: [settings.current().arch.removesuffix("a")],
        can_device_access_peer=lambda device, peer_device: True,
        cudart=lambda: types.SimpleNamespace(
            cudaMemGetInfo=_free_and_total, cudaProfilerStart=lambda: 0, cudaProfilerStop=lambda: 0
        ),
        check_error=nothing,
        memory_summary=lambda device=None, abbreviated=False: (
            f"{cuda.memory_allocated(device)} bytes of tensors are on a simulated GPU."
        ),
        _get_device_properties=properties,
        _exchange_device=_select,
        _maybe_exchange_device=_select,
    )
    patches.replace(torch.backends.cudnn, is_acceptable=lambda _tensor: False)  # recurrent layers ask
    patches.set(cuda, "_initialized", True)  # so that torch never starts the driver
    patches.set(cuda, "_is_in_bad_fork", lambda: False)
    patches.replace(
        torch._C,
        _cuda_getDevice=lambda: placement.thread.device,
        _cuda_setDevice=_select,
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=_reset_peak,
        _cuda_resetAccumulatedMemoryStats=nothing,
        _cuda_emptyCache=nothing,
        _cuda_ipc_collect=nothing,
        _cuda_setMemoryFraction=nothing,
        _cuda_set_sync_debug_mode=nothing,
        _cuda_get_sync_debug_mode=lambda: 0,
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_clearCublasWorkspaces=nothing,
        _get_accelerator=lambda check=False: torch.device("cuda"),
        _accelerator_getAccelerator=lambda: torch.device("cuda"),
        _accelerator_getDeviceIndex=lambda: placement.thread.device,
        _accelerator_setDeviceIndex=_select,
        _accelerator_exchangeDevice=_select,
        _accelerator_maybeExchangeDevice=_select,
        _accelerator_isAllocatorInitialized=lambda: True,
        _accelerator_getDeviceStats=_memory_stats,
        _accelerator_getMemoryInfo=_free_and_total,
        _accelerator_resetPeakStats=_reset_peak,
        _accelerator_resetAccumulatedStats=nothing,
        _accelerator_emptyCache=nothing,
    )
    patches.replace(cuda.nvtx, range_push=nothing, range_pop=nothing, mark=nothing)
    patches.replace(cuda.nvtx, range_start=nothing, range_end=nothing)
    patches.after_import(
        "torch.utils.cpp_extension",
        lambda patches, module: patches.wrap(module, "_jit_compile", _no_extensions),
    )
    patches.callback(setattr, placement.thread, "device", 0)
