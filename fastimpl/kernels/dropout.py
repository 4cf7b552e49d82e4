"""The host's side of dropout.cuh: the key that one call draws from torch's default generator."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

_STRUCT = struct.Struct("QQIf")
_WORD = 2**64 - 1


class Dropout(NamedTuple):
    """Kernels that are given the same one drop the same elements."""

    probability: float = 0.0
    key: int = 0
    drawn: Tensor | None = None  # under CUDA graph capture, a word on the device that each replay renews

    @staticmethod
    def draw(probability: float, device: torch.device) -> "Dropout":
        """Advances the device's default generator, unless nothing is to be dropped."""
        if probability == 0:
            return Dropout()
        if device.type != "cuda":
            return Dropout(probability, int(torch.empty((), dtype=torch.int64, device=device).random_()))
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return Dropout(probability, 0, torch.empty(1, dtype=torch.int64, device=device).random_())
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
        offset = generator.get_offset()
        generator.set_offset(offset + 4)  # the smallest step that torch allows
        return Dropout(probability, generator.initial_seed()).stream(offset)

    def stream(self, index: int) -> "Dropout":
        """An independent mask for each index, as the parts of one attention need."""
        return self._replace(key=_scrambled(_scrambled(self.key) + index & _WORD))

    @property
    def packed(self) -> bytes:
        threshold = min(max(round(self.probability * 2**32), self.probability > 0), 2**32 - 1)
        scale = 1 / (1 - self.probability) if self.probability < 1 else 0.0
        return _STRUCT.pack(self.key, 0 if self.drawn is None else self.drawn.data_ptr(), threshold, scale)


def _scrambled(word: int) -> int:
    """SplitMix64's permutation of 64-bit words."""
    word = word + 0x9E3779B97F4A7C15 & _WORD
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return word ^ word >> 31
