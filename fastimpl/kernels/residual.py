"""A bias, dropout and the residual connection in one launch."""

import torch
from torch import Tensor

from fastimpl.kernels import pack
from fastimpl.kernels.dropout import Dropout
from fastimpl.kernels.pack import DTYPE_CODES, PACK_BYTES, ceil_div

_THREADS, _RUN = 256, 8  # as in residual.cu
_KERNELS = {
    packs: pack.kernel("residual.cu", f"bias_dropout_add<{str(packs).lower()}>") for packs in (False, True)
}


def variants() -> pack.Variants:
    return pack.portable(_KERNELS.values())


def bias_dropout_add(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    dropout: Dropout,
    dtype: torch.dtype,
    whole_samples: bool = False,
) -> Tensor:
    """residual + dropout(x + bias) in `dtype`, for contiguous tensors of any of the three dtypes.

    With `whole_samples`, one draw decides for each index of the first dimension.
    """
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    count, width = x.numel(), x.shape[-1]
    if count == 0:
        return out
    tensors = (out, x, bias, residual)
    in_packs = (count if bias is None else width) % _RUN == 0 and all(
        tensor is None or tensor.data_ptr() % PACK_BYTES == 0 for tensor in tensors
    )
    operands = (part for t in tensors for part in (t, 0 if t is None else DTYPE_CODES[t.dtype]))
    args = (*operands, count, width, count // len(x) if whole_samples else 0, dropout.packed)
    buffers = () if dropout.drawn is None else (dropout.drawn,)
    _KERNELS[in_packs](ceil_div(count, _THREADS * _RUN), _THREADS, args, 0, buffers)
    return out
