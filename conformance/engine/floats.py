"""Facts about floating-point formats, computed on float64 tensors."""

import math

import torch
from torch import Tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
OPERAND_DTYPES = DTYPES | {"int32": torch.int32, "int64": torch.int64, "bool": torch.bool}
U32 = 2.0**-24  # fp32's unit roundoff
SMALLEST_NORMAL = 2.0**-126  # of fp32 and bf16; kernels may flush what lies below

_EXPONENT_BITS = 0x7FF << 52
_LEADING_ONE = 1 << 52


def ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype` at each value."""
    info = torch.finfo(dtype)
    power = (values.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return power.clamp_(info.tiny, 2.0**1000).mul_(info.eps)


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds once, to nearest even. torch's own cast to 16 bits goes through fp32 and rounds twice."""
    if dtype == torch.float64:
        return values
    if dtype != torch.float32:
        spacing = ulp(values, dtype)
        values = (values / spacing).round_().mul_(spacing)
    return values.to(dtype).double()


def grid(values: Tensor) -> float:
    """The largest power of two that divides every finite value."""
    if not values.numel():
        return math.inf
    pattern = values.view(torch.int64)
    digits = pattern | _LEADING_ONE
    lowest = (digits & -digits) * (pattern & _EXPONENT_BITS).view(torch.float64)
    return float(lowest.masked_fill_(values == 0, math.inf).min()) / _LEADING_ONE
