"""Weights that are stored in FP8. Their bytes are decoded here, and not by the layer that is being judged.

An observation holds such a weight as its values in fp32, with each element's inverse scale beside it. MXFP8
quantizes the columnwise form on its own, so that has its values and scales too.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from conformance.live.observation import UnsupportedLayer
from refimpl.quant import scaling
from refimpl.quantized_tensor import Form, Quantized

SCALES, COLUMNWISE = ".scale_inv", ".columnwise"
SUFFIXES = (SCALES, COLUMNWISE, COLUMNWISE + SCALES)  # after the weight's name
TILE, RUN = 128, 32


def is_stored(weight: Tensor) -> bool:
    return "QuantizedTensor" in [cls.__name__ for cls in type(weight).__mro__]


def suffixes_of(name: str, given: Container[str]) -> tuple[str, ...]:
    """Those that must be there, since one of them is."""
    if name + COLUMNWISE in given or name + COLUMNWISE + SCALES in given:
        return SUFFIXES
    return (SCALES,) if name + SCALES in given else ()


def decoded(name: str, weight: Any) -> dict[str, Tensor]:
    """Reads Transformer Engine's attributes. Raises `UnsupportedLayer`."""
    data = getattr(weight, "_rowwise_data", getattr(weight, "_data", None))
    scales = getattr(weight, "_rowwise_scale_inv", getattr(weight, "_scale_inv", None))
    if (
        data is None
        or scales is None
        or data.numel() != weight.numel()
        or "e4m3" not in str(getattr(weight, "_fp8_dtype", "")).lower()
        or getattr(weight, "_with_gemm_swizzled_scales", False)
        or not getattr(weight, "_is_2D_scaled", True)
    ):
        raise UnsupportedLayer(f"its {name} is stored in a form that the reference lacks")
    if scales.dtype != torch.uint8:
        return _form(name, data.view(weight.shape), scales, (TILE, TILE))
    found = _form(name, data.view(weight.shape), scaling.e8m0_value(scales), (1, RUN))
    if (data := weight._columnwise_data) is not None:
        scales = scaling.e8m0_value(weight._columnwise_scale_inv)
        found |= _form(name + COLUMNWISE, data.reshape(weight.shape), scales, (RUN, 1))
    return found


def _form(name: str, data: Tensor, scales: Tensor, block: tuple[int, int]) -> dict[str, Tensor]:
    """`data` is a matrix, or a stack of them."""
    stack, shape = data.shape[:-2], data.shape[-2:]
    if scales.numel() == stack.numel():
        scales = scales.reshape(*stack, 1, 1).clone().expand(data.shape)
    else:
        if any(
            count * size < length for count, size, length in zip(scales.shape[-2:], block, shape, strict=True)
        ):
            raise UnsupportedLayer(f"its {name} has blocks of another size")
        matrices = scales.reshape(-1, *scales.shape[-2:])
        scales = torch.stack([scaling.spread(one, block, shape) for one in matrices]).view(data.shape)
    return {name: scaling.uncast(data, scales, scaling.E4M3, torch.float32), name + SCALES: scales}


@dataclass
class AsStored:
    """A quantizer for the reference, whose result is one stored matrix. `forms` are by suffix."""

    forms: dict[str, Tensor]

    fp8_dtype = scaling.E4M3

    def quantize(self, x: Tensor, dtype: torch.dtype, rowwise: bool, columnwise: bool) -> Quantized:
        other = self._encoded(COLUMNWISE if COLUMNWISE in self.forms else "", x.device)
        transposed = Form(other.data.T, other.scale_inv.T)
        return Quantized(self, x.shape, dtype, self._encoded("", x.device), transposed)  # type: ignore[arg-type]

    def _encoded(self, suffix: str, device: torch.device) -> Form:
        values, scales = (self.forms[key].to(device) for key in (suffix, suffix + SCALES))
        return Form((values / scales).to(self.fp8_dtype).view(torch.uint8), scales)

    def decode(self, form: Form, dtype: torch.dtype) -> Tensor:
        return scaling.uncast(form.data, form.scale_inv, self.fp8_dtype, dtype)

    def frozen(self) -> Self:
        return self
