"""A quantized matrix: its rowwise and columnwise forms (FP-12, FP-13)."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .precision import round_to, wide_dtype

if TYPE_CHECKING:
    from .quantizer import Quantizer


class Form(NamedTuple):
    """A matrix's bytes with the inverse scales that decode them. The two never travel apart."""

    data: Tensor
    scale_inv: Tensor


@dataclass
class Quantized:
    """A tensor of `shape` and `dtype`, seen as the matrix X of its last dimension.

    Blocks run along the rows of a form, so `rowwise` is the form of X and `columnwise` the form of Xᵀ.
    """

    quantizer: "Quantizer"
    shape: torch.Size
    dtype: torch.dtype
    rowwise: Form | None
    columnwise: Form | None

    @property
    def device(self) -> torch.device:
        return self.form(self.rowwise is None).data.device

    def form(self, columnwise: bool) -> Form:
        form = self.columnwise if columnwise else self.rowwise
        if form is None:
            raise RuntimeError(f"this tensor has no {'columnwise' if columnwise else 'rowwise'} form")
        return form

    def matrix(self, columnwise: bool, dtype: torch.dtype) -> Tensor:
        """X as that form has it, in a wide dtype."""
        values = self.quantizer.decode(self.form(columnwise), dtype)
        return values.T.contiguous() if columnwise else values

    def values(self, dtype: torch.dtype | None = None, columnwise: bool | None = None) -> Tensor:
        dtype = dtype or self.dtype
        columnwise = self.rowwise is None if columnwise is None else columnwise
        return round_to(self.matrix(columnwise, wide_dtype(dtype)), dtype).reshape(self.shape)

    def update_usage(self, rowwise: bool | None, columnwise: bool | None) -> None:
        """FP-13: None keeps a form, False frees it and True requires it."""
        rowwise = self.rowwise is not None if rowwise is None else rowwise
        columnwise = self.columnwise is not None if columnwise is None else columnwise
        if not rowwise and not columnwise:
            raise RuntimeError("update_usage cannot free both forms")
        kept = self.form(False) if rowwise else None
        if columnwise and self.columnwise is None:
            self.columnwise = self.quantizer.transpose(self.form(False))
        self.rowwise, self.columnwise = kept, self.columnwise if columnwise else None

    def build_columnwise(self) -> None:
        """FP-14: for a stored weight. Where no transpose will do, its FP8 values are all that there is."""
        if self.columnwise is None and not self.quantizer.transposable:
            self.columnwise = self.quantizer.quantize(self.values(), self.dtype, False, True).columnwise
        self.update_usage(None, True)

    def assign(self, x: Tensor) -> None:
        """Quantize new values into the forms that there are."""
        new = self.quantizer.quantize(x, self.dtype, self.rowwise is not None, self.columnwise is not None)
        self.rowwise, self.columnwise = new.rowwise, new.columnwise

    def copy(self, device: torch.device) -> "Quantized":
        def copied(form: Form | None) -> Form | None:
            return form and Form(*(tensor.to(device, copy=True) for tensor in form))

        forms = {"rowwise": copied(self.rowwise), "columnwise": copied(self.columnwise)}
        return replace(self, quantizer=self.quantizer.frozen(), **forms)  # type: ignore[arg-type]
