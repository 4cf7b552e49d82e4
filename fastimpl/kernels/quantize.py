"""FP8 quantization for every recipe, dense and grouped, in the forms that the FP8 GEMM takes.

The columnwise form is stored transposed. For a matrix that `Splits` cuts, each group begins a new block
of 128 along it (`groups.padded_start`) and is filled up with zeros; the gaps after that are never written.
"""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastimpl.kernels import elementwise, pack
from fastimpl.kernels.fp8_operand import MX, PER_LINE, PER_TILE, Block, Operand
from fastimpl.kernels.groups import PerGroup, Splits, Tables, pack_per_group
from fastimpl.kernels.pack import PACK_BYTES, ceil_div, round_up

# As in quantize.cu and scale_update.cu.
_TILE, _THREADS, _UPDATE_THREADS = 128, 256, 128
_GIVEN_SCALE, _GIVEN_AMAX = 0, 1
_SCALINGS: dict[Block, int] = {None: _GIVEN_SCALE, PER_LINE: 2, PER_TILE: 3, MX: 4}
_pack_extents = struct.Struct("qiiq").pack
_pack_form = struct.Struct("QqqQqqqii").pack
_pack_group_floats = struct.Struct("Qq").pack
_pack_rule = struct.Struct("ffii").pack
_NO_FORM = _pack_form(*[0] * 9)

_QUANTIZE = pack.kernel_per_dtype("quantize.cu", "quantize<{}>")
_DEQUANTIZE = pack.kernel_per_dtype("quantize.cu", "dequantize<{}>")
_TRANSPOSE = pack.kernel("quantize.cu", "transpose_bytes<>")
_UPDATE = pack.kernel("scale_update.cu", "update_scales<>")


class Quantized(NamedTuple):
    rowwise: Operand[Tensor] | None
    columnwise: Operand[Tensor] | None


class Quantizer(NamedTuple):
    """How to quantize. With no `block` the scale is per tensor: `scale` if given, else from the amax."""

    dtype: torch.dtype
    block: Block = None
    rowwise: bool = True
    columnwise: bool = True
    scale: Tensor | None = None  # one fp32 for each group, as is `amax`
    amax: Tensor | None = None  # max|x| is folded into it
    epsilon: float = 0.0
    power_of_2: bool = False
    reduce_amax: Callable[[Tensor], object] | None = None  # may change the measured amax before it is used


def variants() -> pack.Variants:
    return pack.portable([*_QUANTIZE.values(), *_DEQUANTIZE.values(), _TRANSPOSE, _UPDATE])


class _Matrices:
    """One matrix, a stack or list of them, or one that `splits` cuts: what a launch needs to know of it."""

    def __init__(self, x: PerGroup, splits: Splits | None) -> None:
        self.first = first = x if isinstance(x, Tensor) else x[0]
        self.rows, self.columns = first.shape[-2:]
        self.splits = splits
        self.tables = tables = Tables(first.device)
        if isinstance(x, Tensor) and x.dim() == 2:
            self.leading: tuple[int, ...] = ()
            tables.buffers.append(x)
            pointers = pack_per_group(0, x.data_ptr(), 0)
        else:
            self.leading = (len(x),)
            pointers = tables.pointers(x if isinstance(x, Tensor) else _with_one_row_stride(x))
        stride = tables.buffers[0].stride(-2)
        if splits is None:
            self.count = len(x) if self.leading else 1
            bands = self.count * max(ceil_div(self.rows, _TILE), 1)
        else:
            self.count, bands = splits.count, max(splits.tiles(_TILE), 1)
        self.grid = bands * max(ceil_div(self.columns, _TILE), 1)
        extents = _pack_extents(stride, self.columns, self.count, splits is not None)
        self.packed = pointers + tables.splits(splits, self.rows) + extents

    def new_bytes(self, dtype: torch.dtype, transposed: bool) -> Tensor:
        lines, length = self.rows, self.columns
        if transposed:
            lines, length = self.columns, self.rows if self.splits is None else self.splits.padded_rows
        padded = self.first.new_empty((*self.leading, lines, round_up(length, PACK_BYTES)), dtype=dtype)
        self.tables.buffers.append(padded)
        return padded[..., :length] if length % PACK_BYTES else padded

    def new_scales(self, data: Tensor, block: tuple[int, int], transposed: bool) -> Tensor:
        """Laid out and padded as Transformer Engine's are. Those of a cut matrix have no padding lines."""
        lines, blocks = data.shape[-2], ceil_div(data.shape[-1], block[1])
        if block == PER_TILE:
            if self.splits is None:
                lines, blocks = ceil_div(lines, _TILE), round_up(blocks, 4)
            else:
                lines = ceil_div(lines if transposed else self.splits.padded_rows, _TILE)
        elif block == MX:
            lines, blocks = round_up(lines, 1 if self.splits else _TILE), round_up(blocks, 4)
        else:
            lines = round_up(lines, 1 if self.splits else 4)
        dtype = torch.uint8 if block == MX else torch.float32
        if block == PER_LINE or (block == MX and transposed):
            return data.new_empty((*self.leading, blocks, lines), dtype=dtype).mT
        return data.new_empty((*self.leading, lines, blocks), dtype=dtype)

    def form(self, operand: Operand | None) -> bytes:
        if operand is None:
            return _NO_FORM
        data, scales, block = operand
        self.tables.buffers.append(scales)
        if block is None:
            strides, extents = [0, 0, _group_stride(scales)], (0, 0)
        else:
            strides = [*scales.stride()[-2:], scales.stride(0) if self.leading else 0]
            extents = scales.shape[-2], scales.shape[-1]
        group_stride = data.stride(0) if self.leading else 0
        return _pack_form(
            data.data_ptr(), data.stride(-2), group_stride, scales.data_ptr(), *strides, *extents
        )

    def group_floats(self, values: Tensor | None) -> bytes:
        if values is None:
            return _pack_group_floats(0, 0)
        self.tables.buffers.append(values)
        return _pack_group_floats(values.data_ptr(), _group_stride(values))

    def launch(self, job: Sequence[bytes], scaling: int) -> None:
        dtype = self.first.dtype
        args = (b"".join([self.packed, *job]), scaling)
        _QUANTIZE[dtype](self.grid, _THREADS, args, _TILE * _TILE * dtype.itemsize, self.tables.buffers)

    def record_amax(self, amax: Tensor) -> None:
        nothing = self.group_floats(None)
        job = [_NO_FORM, _NO_FORM, nothing, self.group_floats(amax), nothing, _pack_rule(0, 0, 0, 0)]
        self.launch(job, _GIVEN_SCALE)


def _group_stride(values: Tensor) -> int:
    return values.stride(0) if values.numel() > 1 else 0


def _with_one_row_stride(matrices: Sequence[Tensor]) -> Sequence[Tensor]:
    if len({matrix.stride(0) for matrix in matrices}) == 1:
        return matrices
    return [m if m.stride(0) == m.shape[1] else elementwise.converted(m) for m in matrices]


def new_amax(like: Tensor, count: int = 1) -> Tensor:
    amax = like.new_empty(count, dtype=torch.float32)
    elementwise.fill(amax)
    return amax


def quantize(
    x: PerGroup, quantizer: Quantizer, splits: Splits | None = None, measured_amax: Tensor | None = None
) -> Quantized:
    """One launch; current scaling adds two for the amax, unless the kernel that wrote `x` measured it."""
    matrices, block = _Matrices(x, splits), quantizer.block
    scaling, given, scale_inv = _SCALINGS[block], quantizer.scale, None
    if block is None:
        scale_inv = matrices.first.new_empty(matrices.count, dtype=torch.float32)
        if given is None:
            scaling, given = _GIVEN_AMAX, measured_amax
            if given is None:
                matrices.record_amax(given := new_amax(scale_inv, matrices.count))
            if quantizer.reduce_amax is not None:
                quantizer.reduce_amax(given)

    def new_form(transposed: bool) -> Operand:
        data = matrices.new_bytes(quantizer.dtype, transposed)
        scales = scale_inv if block is None else matrices.new_scales(data, block, transposed)
        assert scales is not None
        return Operand(data, scales, block)

    result = Quantized(
        new_form(False) if quantizer.rowwise else None, new_form(True) if quantizer.columnwise else None
    )
    largest = torch.finfo(torch.float32 if block is None else matrices.first.dtype).max
    rule = _pack_rule(quantizer.epsilon, largest, quantizer.power_of_2, quantizer.dtype == torch.float8_e5m2)
    floats = map(matrices.group_floats, (given, quantizer.amax, scale_inv))
    matrices.launch([*map(matrices.form, result), *floats, rule], scaling)
    return result


def record_amax(x: PerGroup, amax: Tensor, splits: Splits | None = None) -> None:
    """Folds each group's max|x| into `amax`."""
    _Matrices(x, splits).record_amax(amax)


def transposed(rowwise: Operand, splits: Splits | None = None) -> Operand:
    """The columnwise form of a per-tensor or 128 x 128 operand."""
    data, scales, block = rowwise
    if block not in (None, PER_TILE):
        raise ValueError(f"blocks of {block} cannot be transposed: quantize the original values columnwise")
    matrices = _Matrices(data, splits)
    result = Operand(matrices.new_bytes(data.dtype, transposed=True), scales, block)
    if block is not None:
        result = result._replace(scale_inv=matrices.new_scales(result.data, block, transposed=True))
        tiles = scales[..., : ceil_div(matrices.columns, _TILE)].mT
        elementwise.fill(result.scale_inv[..., tiles.shape[-1] :])
        elementwise.copy(result.scale_inv[..., : tiles.shape[-1]], tiles)
    args = (matrices.packed, matrices.form(result))
    _TRANSPOSE(matrices.grid, _THREADS, args, _TILE * _TILE, matrices.tables.buffers)
    return result


def dequantize(operand: Operand, dtype: torch.dtype, splits: Splits | None = None) -> Tensor:
    """`data * scale_inv`, rounded once, in `data`'s shape. With `splits`, the operand is a rowwise one."""
    data = operand.data
    matrices = _Matrices(data, splits)
    out = data.new_empty(data.shape, dtype=dtype)
    args = (
        matrices.packed,
        matrices.form(operand),
        _SCALINGS[operand.block],
        data.dtype == torch.float8_e5m2,
        out,
    )
    _DEQUANTIZE[dtype](matrices.grid, _THREADS, args, 0, matrices.tables.buffers)
    return out


def update_scales(history: Tensor, scale: Tensor, fp8_max: float, margin: float, most_recent: bool) -> None:
    """Delayed scaling's step, in place, for `history` [length, slots] and `scale` [slots]."""
    length, slots = history.shape
    args = (history, *history.stride(), length, scale, scale.stride(0), fp8_max * 2.0**-margin, most_recent)
    _UPDATE(slots, _UPDATE_THREADS, args)
