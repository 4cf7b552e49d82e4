"""Padding each expert's rows to the multiple that an FP8 GEMM needs, and removing that padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .arguments import check_floats, check_size
from .eager import eager
from .grouped_linear import read_sizes, read_splits
from .quant.autocast import current_recipe
from .quant.recipe import Recipe


class _Alignment(torch.nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        """Without `align_size`, the first call takes it from the recipe: 32 for MXFP8, otherwise 16."""
        super().__init__()
        self.num_gemms = check_size("num_gemms", num_gemms)
        self.align_size = None if align_size is None else check_size("align_size", align_size)

    def _padded(self, sizes: list[int]) -> list[int]:
        """An empty expert stays empty."""
        if self.align_size is None:
            self.align_size = (current_recipe() or Recipe).multiple
        return [size + -size % self.align_size for size in sizes]


class Fp8Padding(_Alignment):
    @eager
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> tuple[Tensor, list[int]]:
        """`inp` with rows of zeros after each expert's, and the new splits. Aligned, `inp` itself."""
        check_floats("inp", inp, ("rows", "features"))
        sizes = read_splits(m_splits, self.num_gemms, len(inp))
        padded = self._padded(sizes)
        if padded == sizes:
            return inp, padded
        pieces = []
        for rows, size in zip(inp.split(sizes), padded, strict=True):
            pieces += [rows, rows.new_zeros(size - len(rows), inp.shape[1])]
        return torch.cat(pieces), padded


class Fp8Unpadding(_Alignment):
    @eager
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> Tensor:
        """Undoes `Fp8Padding`. `m_splits` are the sizes before padding."""
        check_floats("inp", inp, ("rows", "features"))
        sizes = read_sizes(m_splits, self.num_gemms)
        padded = self._padded(sizes)
        if sum(padded) != len(inp):
            raise ValueError(f"m_splits adds up to {sum(padded)} when padded, but inp has {len(inp)} rows")
        if padded == sizes:
            return inp
        return torch.cat([rows[:size] for rows, size in zip(inp.split(padded), sizes, strict=True)])
