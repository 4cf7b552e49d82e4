"""Random numbers that have the same bits on every machine.

They come from SHAKE-128 through integer arithmetic and one IEEE multiplication. A seeded `torch.randn`
does not serve: its bits depend on the processor.
"""

import functools
import hashlib
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Shape = tuple[int, ...]
MOST_REMEMBERED = 2**15  # elements


def _words(key: str, shape: Shape) -> np.ndarray:
    digest = hashlib.shake_128(key.encode()).digest(4 * math.prod(shape))
    return np.frombuffer(digest, dtype="<u4").reshape(shape)


def _integers(key: str, shape: Shape, low: int, high: int) -> np.ndarray:
    return (_words(key, shape).astype(np.int64) % (high - low + 1) + low).astype(np.float64)


def _normal(key: str, shape: Shape) -> np.ndarray:
    total = _words(key, (4, *shape)).sum(axis=0, dtype=np.int64) - 2**33
    return total.astype(np.float64) * (math.sqrt(3) / 2**32)


@functools.lru_cache(maxsize=256)  # most cases have the same seed and sizes
def _remembered(draw: Callable[..., np.ndarray], *arguments: object) -> np.ndarray:
    return draw(*arguments)


class Stream:
    def __init__(self, key: str) -> None:
        self._key = key
        self._draws = 0

    def _next(self, draw: Callable[..., np.ndarray], shape: Shape, *more: int) -> np.ndarray:
        self._draws += 1
        arguments = f"{self._key}/{self._draws}", tuple(shape), *more
        return (
            _remembered(draw, *arguments).copy() if math.prod(shape) <= MOST_REMEMBERED else draw(*arguments)
        )

    def integers(self, shape: Shape, low: int, high: int) -> Tensor:
        """Whole numbers from `low` to `high`, both included, as float64."""
        return torch.from_numpy(self._next(_integers, shape, low, high))

    def normal(self, shape: Shape) -> Tensor:
        """Close to a standard normal: the sum of four uniform values."""
        return torch.from_numpy(self._next(_normal, shape))

    def signs(self, shape: Shape) -> Tensor:
        return self.integers(shape, 0, 1) * 2 - 1

    def powers(self, shape: Shape, low: int, high: int) -> Tensor:
        """Powers of two with exponents from `low` to `high`."""
        return ((self.integers(shape, low, high).long() + 1023) << 52).view(torch.float64)

    def permutations(self, count: int, length: int) -> Tensor:
        return torch.from_numpy(np.argsort(self._next(_words, (count, length)), axis=1, kind="stable"))
