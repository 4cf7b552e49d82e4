"""The activations between an MLP's two GEMMs, and their backward pass fused with the bias gradient."""

import math
import struct
from collections.abc import Mapping
from numbers import Real

import torch
from torch import Tensor

from fastimpl.kernels import pack
from fastimpl.kernels.bias_grad import RING_BYTES, SLAB_THREADS, SUMMED_ROWS, slabs_across, sum_partials
from fastimpl.kernels.fp8_sink import NO_SINK, Fp8Sink, Sink
from fastimpl.kernels.pack import DTYPE_CODES, ceil_div
from fastimpl.kernels.quantize import Quantized, Quantizer

# As in activation.cu.
_SIGMOID, _SIGMOID_TIMES_X, _RELU, _SQUARED_RELU = range(4)
_FORWARD_ROWS = 64
_pack_activation = struct.Struct("iiffff").pack

# The kind, and the coefficients of x and x^3 inside its sigmoid. (1 + tanh(u)) / 2 is sigmoid(2 u).
_GELU = (_SIGMOID_TIMES_X, math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)
_PLAIN = {
    "gelu": _GELU,
    "qgelu": (_SIGMOID_TIMES_X, 1.702, 0.0),
    "relu": (_RELU, 0.0, 0.0),
    "srelu": (_SQUARED_RELU, 0.0, 0.0),
    "silu": (_SIGMOID_TIMES_X, 1.0, 0.0),
}
_GATED = {
    "geglu": _GELU,
    "qgeglu": _PLAIN["qgelu"],
    "reglu": _PLAIN["relu"],
    "sreglu": _PLAIN["srelu"],
    "swiglu": _PLAIN["silu"],
    "glu": (_SIGMOID, 1.0, 0.0),
}
_CLAMPED_DEFAULTS = {"limit": 7.0, "alpha": 1.702, "glu_linear_offset": 1.0}
NAMES = (*_PLAIN, *_GATED, "clamped_swiglu")

_FORWARD = pack.kernel_per_dtype("activation.cu", "activation_forward<{}>")
_BACKWARD = pack.kernel_per_dtype("activation.cu", "activation_backward<{}>")


def variants() -> pack.Variants:
    return pack.portable([*_FORWARD.values(), *_BACKWARD.values()])


class Activation:
    """An activation by name. A gated one takes rows of twice its output's width."""

    def __init__(self, name: str, params: Mapping[str, float] | None = None) -> None:
        if name not in NAMES:
            raise ValueError(f"activation must be one of {', '.join(NAMES)}, not {name!r}")
        known = _CLAMPED_DEFAULTS if name == "clamped_swiglu" else {}
        if unknown := [key for key in params or {} if key not in known]:
            raise ValueError(
                f"activation_params has {unknown[0]!r}, but {name} takes {list(known) or 'none'}"
            )
        for key, value in (params or {}).items():
            if not isinstance(value, Real) or math.isnan(value) or (key == "limit" and float(value) < 0):
                raise ValueError(f"activation_params has {key}={value!r}, which {name} cannot use")
        if known:
            limit, alpha, offset = {**known, **(params or {})}.values()
            kind, linear, cubic = _SIGMOID_TIMES_X, alpha, 0.0
        else:
            limit, offset = math.inf, -0.0
            kind, linear, cubic = _PLAIN.get(name) or _GATED[name]
        self.name = name
        self.gated = name not in _PLAIN
        self.packed = _pack_activation(
            kind, self.gated, linear / math.log(2), cubic / math.log(2), limit, offset
        )


def forward(h: Tensor, activation: Activation) -> Tensor:
    out = _forward(h, activation, NO_SINK)
    assert out is not None
    return out


def forward_quantized(
    h: Tensor, activation: Activation, quantizer: Quantizer, keep: bool = False
) -> tuple[Tensor | None, Quantized]:
    """`forward` and `quantize`. The high-precision result may be None unless it is kept."""
    width = h.shape[1] >> activation.gated
    sink = Fp8Sink(quantizer, h, (len(h), width), width, keep)
    out = _forward(h, activation, sink)
    return out, sink.finish(out)


def backward(
    dout: Tensor, h: Tensor, activation: Activation, bias_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor | None]:
    """The gradient of `h` and, given a dtype for it, the sum of that gradient's rounded rows."""
    dh, dbias = _backward(dout, h, activation, bias_dtype, NO_SINK)
    assert dh is not None
    return dh, dbias


def backward_quantized(
    dout: Tensor,
    h: Tensor,
    activation: Activation,
    quantizer: Quantizer,
    bias_dtype: torch.dtype | None = None,
    keep: bool = False,
) -> tuple[Tensor | None, Tensor | None, Quantized]:
    sink = Fp8Sink(quantizer, h, (len(h), h.shape[1]), dout.shape[1], keep)
    dh, dbias = _backward(dout, h, activation, bias_dtype, sink)
    return dh, dbias, sink.finish(dh)


def _forward(h: Tensor, activation: Activation, sink: Sink) -> Tensor | None:
    rows, width = h.shape[0], h.shape[1] >> activation.gated
    out = h.new_empty((rows, width)) if sink.needs_output else None
    grid = ceil_div(rows, _FORWARD_ROWS) * slabs_across(width, h.dtype)
    args = (h, h.stride(0), out, rows, width, activation.packed, sink.target)
    _FORWARD[h.dtype](grid, SLAB_THREADS, args, (1 + activation.gated) * RING_BYTES, sink.buffers)
    return out


def _backward(
    dout: Tensor, h: Tensor, activation: Activation, bias_dtype: torch.dtype | None, sink: Sink
) -> tuple[Tensor | None, Tensor | None]:
    rows, width = dout.shape
    bands = max(ceil_div(rows, SUMMED_ROWS), 1)
    dh = h.new_empty(h.shape) if sink.needs_output else None
    sums = dbias = None
    if bias_dtype is not None:
        dbias = h.new_empty(h.shape[1], dtype=bias_dtype)
        sums = dbias if bands == 1 else h.new_empty((bands, h.shape[1]), dtype=torch.float32)
    inputs = (dout, dout.stride(0), h, h.stride(0))
    outputs = (dh, sums, 0 if sums is None else DTYPE_CODES[sums.dtype])
    args = (*inputs, *outputs, rows, width, activation.packed, sink.target)
    grid = bands * slabs_across(width, h.dtype)
    _BACKWARD[h.dtype](grid, SLAB_THREADS, args, (2 + activation.gated) * RING_BYTES, sink.buffers)
    if dbias is not None and sums is not None and bands > 1:
        sum_partials(sums, dbias)
    return dh, dbias
