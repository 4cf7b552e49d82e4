"""`torch.compile`. Dynamo and Inductor work as for a GPU, and Inductor's Triton kernels are simulated."""

import functools
import inspect
import operator
import sys
from typing import Any

import torch
from torch.utils.weak import TensorWeakRef

from conformance.virtual_gpu import devices, ledger, operations, placement, settings, streams, tensors
from conformance.virtual_gpu.patches import Patches

_IN_THIS_PROCESS = {
    "compile_threads": 1,
    "use_static_cuda_launcher": False,  # it loads cubins without asking Triton's driver
    # The caches on disk are shared with real GPUs, and must not get a choice that was never timed.
    "autotune_local_cache": False,
    "fx_graph_cache": False,
    "shape_padding": False,  # it is decided by timing
}
_NEED_A_REAL_GPU = (
    "triton.cudagraphs",
    "max_autotune",
    "max_autotune_gemm",
    "max_autotune_pointwise",
    "coordinate_descent_tuning",
    "benchmark_fusion",
    "cpp_wrapper",
)
# What torch remembers about "cuda:0", as (module, function).
_CACHES = (
    ("torch.utils._triton", "has_triton"),
    ("torch.utils._triton", "triton_backend"),
    ("torch.utils._triton", "triton_hash_with_backend"),
    ("torch._inductor.runtime.hints", "DeviceProperties.create"),
    ("torch._inductor.codecache", "CacheBase.get_system"),
)


def install(patches: Patches) -> None:
    patches.replace(torch._C._dynamo.guards, _empty_strided_cuda=_empty_strided)
    patches.after_import("torch._dynamo", _install_dynamo)
    patches.after_import("torch._inductor.compile_fx", _install_inductor)


def forget_devices() -> None:
    """Drops all compiled code, since "cuda:0" is about to mean another GPU."""
    for module, function in _CACHES:
        if module in sys.modules:
            operator.attrgetter(function)(sys.modules[module]).cache_clear()
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()
        dynamo.trace_rules.clear_lru_cache()
        dynamo.device_interface.caching_worker_device_properties.clear()
    if inductor := sys.modules.get("torch._inductor.utils"):
        inductor.clear_caches()


def _install_dynamo(patches: Patches, dynamo: Any) -> None:
    patches.wrap(dynamo.guards.GuardBuilder, "TENSOR_MATCH", _guard_the_place_too)
    state = dynamo.variables.torch_function.SymbolicTorchFunctionState
    patches.replace(state, in_torch_function_mode=_in_a_mode_of_the_programs)
    # Dynamo takes every mode away while it compiles.
    patches.wrap(dynamo.utils, "run_node", _reading_device_arguments)
    patches.wrap(dynamo.output_graph.OutputGraph, "call_user_compiler", _reading_device_arguments)
    patches.wrap(dynamo.variables.optimizer.OptimizerVariable, "call_method", _on_the_pretend_gpu)
    patches.wrap(dynamo.variables.nn_module, "initialize_lazy_module", _on_the_pretend_gpu)
    _update_tables(patches, dynamo)


def _update_tables(patches: Patches, dynamo: Any) -> None:
    """Dynamo knows torch's functions by their identity, and may have met them outside this simulation."""
    cuda, interface = torch.cuda, dynamo.device_interface.CudaInterface
    copies: dict[str, Any] = {
        "Stream": cuda.Stream,
        "Event": cuda.Event,
        "device_count": cuda.device_count,
        "exchange_device": cuda._exchange_device,
        "maybe_exchange_device": cuda._maybe_exchange_device,
        "get_raw_stream": streams.current_id,
    }
    for name, function in copies.items():
        patches.set(interface, name, staticmethod(function))
    for function in (cuda.is_available, inspect.unwrap(cuda.is_available)):
        dynamo.variables.torch.constant_fold_functions[function] = None
    dynamo.utils.common_constant_types.add(devices.Properties)
    methods = dynamo.trace_rules.get_tensor_method
    names = [name for name, method in vars(torch.Tensor).items() if hasattr(method, "__wrapped__")]
    covered = {
        inspect.unwrap(getattr(torch.Tensor, name)) for name in names if name in vars(torch._C.TensorBase)
    }
    patches.set(dynamo.trace_rules, "get_tensor_method", functools.cache(lambda: methods() | covered))


def _install_inductor(patches: Patches, compile_fx: Any) -> None:
    from torch._inductor.constant_folding import ConstantFolder
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    patches.wrap(compile_fx, "compile_fx", _compile_for_the_simulator)
    patches.wrap(ConstantFolder, "run", _on_the_pretend_gpu)
    patches.wrap(CachingAutotuner, "bench", _trial)
    patches.replace(benchmarker, benchmark_gpu=_run_untimed)


def _compile_for_the_simulator(original: Any, *args: Any, config_patches: Any = None, **kwargs: Any) -> Any:
    """Inductor applies `config_patches` by calling itself, and keeps them for compiling backward."""
    changes = dict(config_patches or {})
    for name, wanted in (_IN_THIS_PROCESS | dict.fromkeys(_NEED_A_REAL_GPU, False)).items():
        if changes.get(name, getattr(torch._inductor.config, name)) != wanted:
            changes[name] = wanted
            if name in _NEED_A_REAL_GPU:
                ledger.note(f"torch.compile went without its option {name}, which needs a real GPU.")
    return original(*args, config_patches=changes, **kwargs)


def _trial(original: Any, *args: Any, **kwargs: Any) -> float:
    """Every configuration takes no time, so the first that fits is the best."""
    if not settings.current().every_config:
        ledger.note(ledger.ONE_CONFIGURATION)
        return 0.0
    ledger.note("Under torch.compile each configuration ran, but their results were not compared.")
    return original(*args, **kwargs)


def _run_untimed(function: Any, *_args: Any, **_kwargs: Any) -> float:
    function()
    return 0.0


def _empty_strided(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


def _guard_the_place_too(original: Any, builder: Any, guard: Any, value: Any = None) -> None:
    """Dynamo's own guard sees only the CPU."""
    original(builder, guard, value)
    traced = builder.get(guard) if value is None else value
    gpu = placement.gpu_of(traced() if isinstance(traced, TensorWeakRef) else traced)
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda tensor: placement.gpu_of(tensor) == gpu,
        [f"{guard.name}.device == {placement.device_of(gpu)}"],
        guard.user_stack,
    )


def _in_a_mode_of_the_programs(state: Any) -> bool:
    """Dynamo would trace through ours, and break graphs where a GPU's are whole."""
    return any(not isinstance(mode.value, tensors.DeviceArguments) for mode in state.mode_stack)


def _reading_device_arguments(original: Any, *args: Any, **kwargs: Any) -> Any:
    with tensors.reading_device_arguments():
        return original(*args, **kwargs)


def _on_the_pretend_gpu(original: Any, *args: Any, **kwargs: Any) -> Any:
    with operations.modes():
        return original(*args, **kwargs)
