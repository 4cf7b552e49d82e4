"""Checks of the arguments that several layers take. Each error names its argument."""

import math
import operator
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import torch

from .precision import DTYPES

Device = torch.device | str | int | None
Shape = tuple[int | str, ...]
"""A name stands for any size."""


def check_size(name: str, size: Any) -> int:
    if isinstance(size, bool) or not isinstance(size, Integral):
        raise TypeError(f"{name} must be an integer, not {size!r}")
    if int(size) < 1:
        raise ValueError(f"{name} must be at least 1, not {size}")
    return int(size)


def check_eps(eps: Any) -> float:
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be a finite number that is not negative, not {eps!r}")
    return float(eps)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_switch(name: str, value: Any) -> None:
    """A recipe or a tensor that lands here by position must not pass for True."""
    if isinstance(value, torch.Tensor) or value not in (None, False, True):
        raise TypeError(f"{name} must be a bool, not a {type(value).__name__}; pass options by keyword")


def check_dtype(name: str, dtype: Any) -> None:
    if dtype not in DTYPES:
        given = f"the string {dtype!r}" if isinstance(dtype, str) else dtype
        raise TypeError(
            f"{name} must be torch.float16, torch.bfloat16, torch.float32 or torch.float64, not {given}"
        )


def check_input(name: str, inp: Any, trailing: tuple[int, ...], source: str) -> None:
    """`inp` is a floating-point tensor whose shape ends in `trailing`, which the option `source` set."""
    if not isinstance(inp, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(inp).__name__}")
    check_dtype(f"the dtype of {name}", inp.dtype)
    if inp.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {inp.layout}")
    if tuple(inp.shape[-len(trailing) :]) != trailing:
        raise ValueError(f"{name} has shape {list(inp.shape)}, which must end in {source}, {list(trailing)}")


def check_count(name: str, count: Any) -> int:
    """An integer that is not negative. A tensor that holds one will do."""
    try:
        number = operator.index(count)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {count!r}") from None
    if number < 0:
        raise ValueError(f"{name} must not be negative, but is {number}")
    return number


def check_floats(name: str, tensor: Any, shape: Shape, device: torch.device | None = None) -> None:
    _check_tensor(name, tensor, shape, device, DTYPES)


def check_integers(
    name: str,
    tensor: Any,
    shape: Shape,
    device: torch.device | None = None,
    dtypes: Collection[torch.dtype] = (torch.int32, torch.int64),
) -> None:
    _check_tensor(name, tensor, shape, device, dtypes)


def _check_tensor(
    name: str, tensor: Any, shape: Shape, device: torch.device | None, dtypes: Collection[torch.dtype]
) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor, not {getattr(tensor, 'layout', type(tensor).__name__)}"
        )
    if tensor.dtype not in dtypes:
        raise TypeError(
            f"the dtype of {name} must be one of {', '.join(map(str, dtypes))}, not {tensor.dtype}"
        )
    if tensor.ndim != len(shape) or any(
        isinstance(wanted, int) and size != wanted for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, not [{', '.join(map(str, shape))}]")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but inp is on {device}")


def refuse_overlap(layer: str, options: Mapping[str, Any]) -> None:
    """Communication overlap can be left off, and nothing more. `ub_name` is then only a label."""
    for name, value in options.items():
        if not name.startswith("ub_") and name != "symmetric_ar_type":
            raise TypeError(f"{layer}() got an unexpected keyword argument {name!r}")
        if value and name != "ub_name":
            raise NotImplementedError(f"{name}={value!r}: communication overlap is not supported")


def choose_device(device: Device) -> torch.device:
    """None is torch's default device, except that CUDA, where there is one, replaces the CPU."""
    if device is not None:
        return torch.device(device)
    default = torch.get_default_device()
    return torch.device("cuda") if default.type == "cpu" and torch.cuda.is_available() else default
