"""Facts about floating-point formats, computed on float64 tensors."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
OPERAND_DTYPES = DTYPES | {"int32": torch.int32, "int64": torch.int64, "bool": torch.bool}
U32 = 2.0**-24  # fp32's unit roundoff
SMALLEST_NORMAL = 2.0**-126  # of fp32 and bf16; kernels may flush what lies below

_EXPONENT_BITS = 0x7FF << 52
_LEADING_ONE = 1 << 52

Array = Any  # a tensor, or inside `by_numpy` perhaps NumPy's view of one


def library(values: Array) -> Any:
    return torch if isinstance(values, Tensor) else np


def by_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `function` NumPy's views of its tensors if the first is on the CPU, and returns tensors again.

    On a case's small tensors, an operation of torch's costs three times as much. `function` may use only what
    both libraries have, and what IEEE 754 defines, so that both give the same bits.
    """
    quietly = np.errstate(all="ignore")(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        first = arguments[0]
        if type(first) is not Tensor or not (first.is_cpu and first.ndim) or first.requires_grad:
            return function(*arguments)
        result = quietly(*[one.numpy() if type(one) is Tensor else one for one in arguments])
        return tuple(map(_to_torch, result)) if type(result) is tuple else _to_torch(result)

    return call


def _to_torch(value: Any) -> Any:
    return torch.from_numpy(value) if type(value) is np.ndarray else value


@by_numpy
def ulp(values: Array, dtype: torch.dtype) -> Array:
    """The spacing of `dtype` at each value."""
    xp, info = library(values), torch.finfo(dtype)
    power = (values.view(xp.int64) & _EXPONENT_BITS).view(xp.float64).clip(info.tiny, 2.0**1000)
    power *= info.eps
    return power


@by_numpy
def rounded(values: Array, dtype: torch.dtype) -> Array:
    """Rounds once, to nearest even. torch's own cast to 16 bits goes through fp32 and rounds twice."""
    xp = library(values)
    if dtype == torch.float64:
        return values
    if dtype == torch.float32:
        return xp.asarray(xp.asarray(values, dtype=xp.float32), dtype=xp.float64)
    spacing = ulp(values, dtype)
    values = (values / spacing).round()
    values *= spacing
    headroom = 2.0 ** (1024 - math.frexp(torch.finfo(dtype).max)[1])
    values *= headroom  # what is too large for `dtype` overflows
    values *= 1 / headroom
    return values


@by_numpy
def grid(values: Array) -> float:
    """The largest power of two that divides every finite value."""
    if 0 in values.shape:
        return math.inf
    xp = library(values)
    pattern = values.view(xp.int64)
    digits = pattern | _LEADING_ONE
    lowest = (digits & -digits) * (pattern & _EXPONENT_BITS).view(xp.float64)
    return float(xp.where(values == 0, math.inf, lowest).min()) / _LEADING_ONE
