"""The end of a sublayer: its bias, dropout and the residual connection."""

from torch import Tensor

from .dropout import Dropout
from .precision import operand, result, widen
from .recording import Note


def bias_dropout_add(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    dropout: Dropout,
    drop_path: Dropout,
    keep: Tensor | None,
    note: Note,
) -> Tensor:
    """residual + drop_path(dropout(x + bias)), rounded once. `keep` is dropout's mask, or None to draw it.

    `drop_path` drops whole slices along the first dimension.
    """
    branch = widen(x) if bias is None else widen(x) + operand(bias, x.dtype)
    branch = dropout(branch, keep, note)
    if drop_path.rate:
        slices = drop_path.mask((len(x), *[1] * (x.ndim - 1)), x.device)
        branch = drop_path(branch, slices, note.within("drop_path"))
    return note("output", result(widen(residual) + branch, x.dtype))
