"""Dropout, whose mask follows from a seed or is given."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .recording import Note


@dataclass(frozen=True)
class Dropout:
    """Zeroes each element with probability `rate`, and divides the others by 1 - `rate`."""

    rate: float = 0.0
    seed: int = 0

    @classmethod
    def draw(cls, rate: float, device: torch.device) -> "Dropout":
        """Takes a seed from the device's default generator, unless nothing is to be dropped."""
        return cls(rate, int(torch.randint(2**62, (), device=device))) if rate else cls()

    def stream(self, index: int) -> "Dropout":
        """An independent mask for each index."""
        return replace(self, seed=self.seed + index)

    def mask(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """True keeps. It is the same for every dtype of the layer."""
        generator = torch.Generator(device).manual_seed(self.seed)
        return torch.rand(shape, generator=generator, dtype=torch.float32, device=device) >= self.rate

    def __call__(self, x: Tensor, keep: Tensor | None, note: Note) -> Tensor:
        """`keep` takes the place of the seed's mask."""
        if self.rate == 0:
            return x
        keep = note("keep", self.mask(x.shape, x.device) if keep is None else keep)
        return torch.where(keep, x, 0) / (1 - self.rate if self.rate < 1 else 1)
