"""Padding each expert's rows to the multiple that an FP8 GEMM needs, and removing that padding."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from fastimpl.arguments import MOVED_DTYPES, check_tensor, positive_int
from fastimpl.eager import eager
from fastimpl.kernels import row_map
from fastimpl.kernels.groups import MAX_ROWS, Splits
from fastimpl.kernels.pack import round_up
from fastimpl.moves import gather, scatter
from fastimpl.quant.autocast import current_recipe
from fastimpl.quant.recipe import checked, multiple_of
from fastimpl.quantized_tensor import dequantized


class _Alignment(torch.nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        """If `align_size` is None, the recipe of the first call fixes it."""
        super().__init__()
        self.num_gemms = positive_int("num_gemms", num_gemms)
        self.align_size = None if align_size is None else positive_int("align_size", align_size)
        if self.num_gemms > row_map.MAX_CHUNKS:
            raise ValueError(f"num_gemms must be at most {row_map.MAX_CHUNKS}, got {num_gemms}")

    def _plan(
        self, inp: Tensor, m_splits: Sequence[int], is_padded: bool
    ) -> tuple[Tensor | None, list[int], int]:
        """The map from padded rows to real ones, if they differ; the padded sizes; and the real rows."""
        check_tensor("inp", inp, ("rows", "features"), MOVED_DTYPES)
        try:
            sizes = [operator.index(size) for size in m_splits]
        except TypeError:
            raise TypeError(f"m_splits must be a list of integers, got {m_splits!r}") from None
        if len(sizes) != self.num_gemms:
            raise ValueError(f"m_splits must have num_gemms={self.num_gemms} entries, got {len(sizes)}")
        splits = Splits(sizes, sum(sizes) if is_padded else len(inp), inp.device)
        if self.align_size is None:
            self.align_size = multiple_of(checked(current_recipe()))
        padded = [round_up(size, self.align_size) for size in sizes]
        if is_padded and sum(padded) != len(inp):
            raise ValueError(f"m_splits is padded to {sum(padded)} rows, but the input has {len(inp)}")
        if sum(padded) > MAX_ROWS:
            raise ValueError(f"m_splits is padded to {sum(padded)} rows, and the kernels take {MAX_ROWS}")
        if padded == sizes:
            return None, padded, splits.rows
        return row_map.of_chunks(splits, sum(padded), inp.device, align=self.align_size), padded, splits.rows


class Fp8Padding(_Alignment):
    @eager
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Appends rows of zeros to each expert's, and gives the new splits. Aligned input is kept."""
        values = dequantized(inp)
        sources, padded, _ = self._plan(values, m_splits, is_padded=False)
        return inp if sources is None else gather(values, sources)[0], padded


class Fp8Unpadding(_Alignment):
    @eager
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> Tensor:
        """Drops the rows that `Fp8Padding` appended for the same `m_splits`."""
        values = dequantized(inp)
        targets, _, rows = self._plan(values, m_splits, is_padded=True)
        return inp if targets is None else scatter(values, targets, rows)[0]
