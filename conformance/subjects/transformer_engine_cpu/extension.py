"""What Transformer Engine's Python code finds in place of its compiled extension, a GPU and a compiler."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from . import attention_kernels, kernels

# A Hopper with this cuBLAS is the least that opens GroupedLinear's grouped-tensor path.
PROPERTIES = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
CUBLAS_VERSION = 130400


class _Opaque(type):
    """A class or enumeration of the extension that the layers only name, in annotations and tables."""

    def __getattr__(cls, name: str) -> str:
        if name.startswith("__"):
            raise AttributeError(name)
        return f"{cls.__name__}.{name}"


class _Extension(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"there is no stand-in for Transformer Engine's kernel {name}")

        setattr(self, name, _Opaque(name, (), {}) if name[0].isupper() else missing)
        return getattr(self, name)


extension = _Extension("transformer_engine_torch")
vars(extension).update(
    kernels.KERNELS,
    DType=kernels.numbered("DType", list(kernels.DTYPES)),
    FP8FwdTensors=kernels.numbered(
        "Fwd", [f"GEMM{g}_{t}" for g in "123" for t in ("INPUT", "WEIGHT", "OUTPUT")]
    ),
    FP8BwdTensors=kernels.numbered("Bwd", [f"GRAD_{t}{g}" for g in "123" for t in ("OUTPUT", "INPUT")]),
    NVTE_QKV_Format=attention_kernels.Format,
    NVTE_Fused_Attn_Backend=kernels.numbered(
        "Backend", ["NVTE_No_Backend", "NVTE_F16_arbitrary_seqlen", "NVTE_FP8"]
    ),
    get_cublasLt_version=lambda: CUBLAS_VERSION,
    get_cudnn_version=lambda: 91000,
    get_num_cublas_streams=lambda: 1,
    get_grouped_gemm_setup_workspace_size=lambda experts: 1,
)


class _Cuda:
    """`torch.cuda`, as far as the layers ask it anything. Other names are torch's own."""

    nvtx = SimpleNamespace(range=contextlib.nullcontext, range_push=lambda name: None, range_pop=lambda: None)
    is_available = staticmethod(lambda: True)
    current_device = staticmethod(lambda: "cpu")
    is_current_stream_capturing = staticmethod(lambda: False)
    get_device_properties = staticmethod(lambda device=None: PROPERTIES)
    get_device_capability = staticmethod(lambda device=None: (PROPERTIES.major, PROPERTIES.minor))

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)


cuda = _Cuda()


def get_rng_state(**_graph_options: bool) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, **_graph_options: bool) -> None:
    torch.set_rng_state(state)


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` for its formulas, such as GELU: fp32 inside and one rounding, as a fused kernel has."""
    if function.__name__.startswith("l2normalization"):  # These widen and round for themselves.
        return function

    @functools.wraps(function)
    def fused(first: torch.Tensor, *rest: Any) -> Any:
        results = function(*(a.float() if isinstance(a, torch.Tensor) else a for a in (first, *rest)))
        if isinstance(results, tuple):
            return tuple(result.to(first.dtype) for result in results)
        return results.to(first.dtype)

    return fused
