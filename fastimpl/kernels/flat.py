"""Write-back, zeroing, casting and adding for any number of parameters, in one launch."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from fastimpl.kernels import pack
from fastimpl.kernels.groups import Tables
from fastimpl.kernels.pack import DTYPE_CODES, ceil_div

_THREADS, _CHUNK_SIZE, _WORDS = 256, 8192, 6  # as in flat.cu
_UPDATE = pack.kernel("flat.cu", "update_segments<>")


class Segment(NamedTuple):
    """`dst = held + added / divisor`, over contiguous tensors of as many elements. `held` may be `dst`."""

    dst: Tensor
    held: Tensor | None = None
    added: Tensor | None = None


def variants() -> pack.Variants:
    return pack.portable([_UPDATE])


def update(segments: Iterable[Segment], divisor: int = 1) -> None:
    """No segment may write what another reads or writes."""
    words: list[int] = []
    buffers: list[Tensor] = []
    blocks = 0
    for segment in segments:
        count = segment.dst.numel()
        if not count:
            continue
        dtypes = 0
        for place, tensor in enumerate(segment):
            words.append(0 if tensor is None else tensor.data_ptr())
            if tensor is not None:
                if tensor.numel() != count or not tensor.is_contiguous():
                    raise ValueError(f"{Segment._fields[place]} must be {count} contiguous elements")
                dtypes |= DTYPE_CODES[tensor.dtype] << 2 * place
                buffers.append(tensor)
        words += dtypes, count, blocks
        blocks += ceil_div(count, _CHUNK_SIZE)
    if blocks:
        tables = Tables(buffers[0].device)
        arguments = tables.values(words), len(words) // _WORDS, float(divisor)
        _UPDATE(blocks, _THREADS, arguments, buffers=buffers + tables.buffers)
