"""L2 normalisation of short rows, and its gradient."""

from torch import Tensor

from fastimpl.kernels import pack

_ROWS_PER_BLOCK = 8  # as in l2norm.cu
_NORMALIZE = pack.kernel_per_dtype("l2norm.cu", "l2_normalize<{}>")


def variants() -> pack.Variants:
    return pack.portable(_NORMALIZE.values())


def forward(x: Tensor, eps: float) -> Tensor:
    """`x` is a contiguous matrix."""
    return _launch(x, None, eps)


def backward(dy: Tensor, x: Tensor, eps: float) -> Tensor:
    """`dy` has the shape, dtype and layout of `x`."""
    return _launch(x, dy, eps)


def _launch(x: Tensor, dy: Tensor | None, eps: float) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(x.shape)
    _NORMALIZE[x.dtype](
        pack.ceil_div(rows, _ROWS_PER_BLOCK), 32 * _ROWS_PER_BLOCK, (x, dy, out, rows, width, eps)
    )
    return out
