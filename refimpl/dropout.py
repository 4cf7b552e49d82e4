"""Dropout, whose mask is drawn or given."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from .recording import Note


@dataclass(frozen=True)
class Dropout:
    """Zeroes each element with probability `rate`, and divides the others by 1 - `rate`."""

    rate: float
    generator: Callable[[], AbstractContextManager[object]] = nullcontext
    """The context in which torch's default generator is drawn on."""
    ranks: int = 1
    rank: int = 0
    """Ranks that may have one seed draw a mask for each of them, and take their own."""

    def __call__(self, x: Tensor, keep: Tensor | None, note: Note) -> Tensor:
        """`keep` is the mask, in which True keeps. None draws one."""
        if self.rate == 0:
            return x
        keep = note("keep", self.draw(x.shape, x.device) if keep is None else keep)
        return torch.where(keep, x, 0) / (1 - self.rate if self.rate < 1 else 1)

    def draw(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """In fp32 whatever the layer's dtype, so that one seed gives every dtype the same mask."""
        with self.generator():
            return (
                torch.rand((self.ranks, *shape), dtype=torch.float32, device=device)[self.rank] >= self.rate
            )
