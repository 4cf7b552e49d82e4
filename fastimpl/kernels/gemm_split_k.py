"""The deterministic split of K, for a weight gradient with many rows and too few tiles to fill a GPU.

The slices are the groups of an ordinary grouped GEMM into an fp32 workspace; a second kernel adds them up in
order. The number of slices depends on the shape alone, so every GPU sums in the same order.
"""

import functools
import threading
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from fastimpl.kernels.gemm_problem import TILE_M, Destination, Outer, Problem, Store, store_word
from fastimpl.kernels.groups import Tables, even_splits, ordering_stream, pack_per_group
from fastimpl.runtime import Kernel

MIN_SLICE = 1024
_TILES = 132  # One for each SM of an H100.
_TILE_N = 256
WORKSPACE_BYTES = _TILES * TILE_M * _TILE_N * 4

SUM_SLICES = Kernel(Path(__file__).with_suffix(".cu"), "sum_slices")
_THREADS = 256
# Two threads on one stream must not interleave their pairs of launches.
_workspace_lock = threading.Lock()


def slice_rows(m: int, n: int, k: int) -> int:
    """How many of the `k` rows go into each slice: all of them where splitting does not pay."""
    if k < 2 * MIN_SLICE or m * n == 0:
        return k
    most = _TILES // (-(-m // TILE_M) * -(-n // _TILE_N))
    # With room for only two or three slices, narrow tiles already fill most of the GPU, so the gain is small.
    slices = min(most, k // (MIN_SLICE if most > 3 else 4 * MIN_SLICE))
    return -(-k // (slices * 128)) * 128 if slices > 1 else k  # 128 keeps FP8's blocks whole.


def launch(
    outer: Outer, rows: int, out: Tensor, word: int, tables: Tables, multiply: Callable[[Problem], None]
) -> None:
    m, n, k = outer.m, outer.n, outer.k
    count, ld = -(-k // rows), -(-n // 4) * 4
    stream = ordering_stream(tables.device)
    # A graph gets memory from its own pool.
    allocate = _workspace.__wrapped__ if stream is None else _workspace
    with _workspace_lock:
        slices = allocate(tables.device, stream).as_strided((count, m, n), (m * ld, ld, 1))
        stores = pack_per_group(0, store_word(slices, Store.FRESH, (count, m, n), tables.device), 0)
        multiply(
            outer.cut_k(even_splits(k, rows), count, Destination(tables.pointers(slices), stores), tables)
        )
        SUM_SLICES(-(-m * n // _THREADS), _THREADS, (out, word, slices, count, m, n, ld))


@functools.lru_cache(maxsize=16)
def _workspace(device: torch.device, stream: int | None) -> Tensor:
    return torch.empty(WORKSPACE_BYTES // 4, dtype=torch.float32, device=device)
