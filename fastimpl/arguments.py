"""Checks on what callers pass. Each error names the argument."""

import math
import operator
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LARGEST_FP32 = torch.finfo(torch.float32).max
MOVED_DTYPES = (*DTYPES, torch.float64)  # Of what is copied, and never added.
INDEX_DTYPES = (torch.int32, torch.int64)


class Setting(NamedTuple):
    """What a forward call's arguments and surroundings mean for all of its stages."""

    device: torch.device
    dtype: torch.dtype  # The activation dtype.
    may_cast: bool  # Parameters of another dtype are cast, not refused.
    needs_dx: bool
    is_first_microbatch: bool | None = None
    rows: int = 0  # Of the layer's input.
    fp8: Any = None  # Inside `autocast`, the `Fp8Call`, which only the classes of `quant.gemm` read.
    fp8_grad: bool = False


def refuse_options(layer: str, options: Mapping[str, Any]) -> None:
    """Rejects leftover keywords. A communication-overlap option that is switched off asks for nothing."""
    for name, value in options.items():
        if not (name.startswith("ub_") or name == "symmetric_ar_type"):
            raise TypeError(f"{layer} got an unexpected keyword argument {name!r}")
        if value and name != "ub_name":  # That only labels the buffers that overlap would use.
            raise NotImplementedError(f"{layer} has no communication overlap, so it cannot take {name}")


def positive_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


def count(name: str, value: Any, most: int) -> int:
    """Also from a tensor of one integer, which waits for its device."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not 0 <= number <= most:
        raise ValueError(f"{name} must be between 0 and {most}, got {number}")
    return number


def epsilon(eps: float) -> float:
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be a finite number that is not negative, got {eps!r}")
    return float(eps)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (abs(float(value)) <= _LARGEST_FP32 and least <= float(value) <= most):
        raise ValueError(f"{name} must be finite in fp32, and between {least} and {most}; got {value}")
    return float(value)


def switch(name: str, value: Any) -> None:
    """Catches a recipe or a tensor that was passed by position, and would count as True."""
    if isinstance(value, Tensor) or value not in (None, False, True):
        raise TypeError(f"{name} must be a bool, got a {type(value).__name__}: pass options by keyword")


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def kernel_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    if dtype not in DTYPES:
        got = f"the string {dtype!r}" if isinstance(dtype, str) else dtype
        raise TypeError(f"{name} must be torch.float32, torch.bfloat16 or torch.float16, got {got}")
    return dtype


def parameter_dtype(name: str, dtype: torch.dtype | None) -> torch.dtype:
    return kernel_dtype(name, torch.get_default_dtype() if dtype is None else dtype)


def parameter_device(device: torch.device | str | None) -> torch.device:
    """None means torch's default device if that is not the CPU, and otherwise CUDA where there is one."""
    if device is None:
        device = torch.get_default_device()
        if device.type == "cpu" and torch.cuda.is_available():
            device = "cuda"
    return torch.device(device)


def check_has_memory(name: str, tensor: Tensor) -> None:
    """A subclass that redirects torch's operations (a DTensor, say) has no values at its own address."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} must be a plain tensor, got a {type(tensor).__name__}")


def was_freed(buffer: Tensor) -> bool:
    """Whether a contiguous tensor's storage was shrunk under it, as offloading does."""
    return buffer.storage_offset() * buffer.itemsize + buffer.nbytes > buffer.untyped_storage().nbytes()


def check_input(name: str, inp: Tensor) -> tuple[torch.device, torch.dtype | None]:
    """Returns the input's device, and the dtype that `torch.autocast` asks for there, if it is on."""
    if not isinstance(inp, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(inp).__name__}")
    if type(inp) is not Tensor:
        check_has_memory(name, inp)
    if inp.dtype not in DTYPES:
        kernel_dtype(f"the dtype of {name}", inp.dtype)
    if inp.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {inp.layout}")
    if inp.is_cuda:
        kind = "cuda"
    elif inp.is_cpu:
        kind = "cpu"
    else:
        raise ValueError(f"{name} must be on a CUDA device or the CPU, but its device is {inp.device}")
    return inp.device, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def check_beside(
    name: str, tensor: Any, device: torch.device, dtypes: Collection[torch.dtype] = DTYPES
) -> None:
    """For a tensor that a kernel reads along with an input on `device`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    check_has_memory(name, tensor)
    if tensor.dtype not in dtypes:
        raise TypeError(f"the dtype of {name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if tensor.device != device:
        raise ValueError(f"the input is on device {device}, but {name} is on {tensor.device}")


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int | str, ...],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """In `shape`, a name stands for any size. `device` is that of the input."""
    place = device or getattr(tensor, "device", torch.device("cpu"))
    check_beside(name, tensor, place, dtypes)
    if place.type not in ("cuda", "cpu"):
        raise ValueError(f"{name} must be on a CUDA device or the CPU, but its device is {place}")
    if tensor.ndim != len(shape) or any(
        type(wanted) is int and wanted != size for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
