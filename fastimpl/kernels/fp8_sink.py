"""The host's side of `Fp8Sink` in fp8.cuh: as much of a quantization as the producing kernel can do itself.

With delayed scaling the producer writes the FP8 bytes and the amax, and no high-precision output unless it is
kept. With current scaling it measures the amax. Block recipes quantize rows and columns separately from the
high-precision values, so they follow as a launch of their own.
"""

import struct

import torch
from torch import Tensor

from fastimpl.kernels import quantize
from fastimpl.kernels.pack import PACK_BYTES
from fastimpl.kernels.quantize import Operand, Quantized, Quantizer

_pack_target = struct.Struct("QQQQq").pack


class Sink:
    """A sink that asks for nothing. `target` is the kernel's argument, and `buffers` what that points to."""

    target = _pack_target(0, 0, 0, 0, 0)
    buffers: tuple[Tensor, ...] = ()
    needs_output = True


NO_SINK = Sink()


class Fp8Sink(Sink):
    """For an output of `shape` that its kernel writes in pieces of `width` columns."""

    def __init__(
        self, quantizer: Quantizer, like: Tensor, shape: tuple[int, int], width: int, keep: bool
    ) -> None:
        self._quantizer = quantizer
        self._amax: Tensor | None = None
        self._rowwise: Operand | None = None
        if quantizer.block is not None or width % PACK_BYTES or 0 in shape:
            return
        if quantizer.scale is None:
            self._amax = quantize.new_amax(like)
            self.buffers = (self._amax,)
            self.target = _pack_target(0, 0, 0, self._amax.data_ptr(), 0)
        elif quantizer.amax is not None:
            data = like.new_empty(shape, dtype=quantizer.dtype)
            scale_inv = like.new_empty(1, dtype=torch.float32)
            self._rowwise = Operand(data, scale_inv, None)
            self.buffers = (data, quantizer.scale, scale_inv, quantizer.amax)
            pointers = [tensor.data_ptr() for tensor in self.buffers]
            self.target = _pack_target(*pointers, quantizer.dtype == torch.float8_e5m2)
            self.needs_output = keep

    def finish(self, output: Tensor | None) -> Quantized:
        """Does what the kernel left undone."""
        quantizer, rowwise = self._quantizer, self._rowwise
        if rowwise is None:
            assert output is not None
            return quantize.quantize(output, quantizer, measured_amax=self._amax)
        columnwise = quantize.transposed(rowwise) if quantizer.columnwise else None
        return Quantized(rowwise if quantizer.rowwise else None, columnwise)
