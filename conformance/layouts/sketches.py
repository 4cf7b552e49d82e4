"""Small linear images of large tensors, which do not depend on how the tensors are sharded.

Every element goes into a sketch, so no error is missed for lying outside a sample.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

SIDE = 64
"""A parameter's sketch has at most SIDE x SIDE numbers."""
FOLDS = 8
"""Of an activation's row. Shards of a row are taken to be multiples of this."""
RESOLUTION = torch.finfo(torch.float32).eps

_ROW_BANDS, _BANDED_NUMBERS = 128, 2048
_CHUNK = 1 << 22  # elements that are widened at once
_QUERIES, _QUERIES_AT_ONCE = 4096, 256


def bins(shape: Sequence[int]) -> tuple[int, int]:
    """The shape of the sketch. A tensor counts as a matrix of its last dimension."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    down = min(rows, max(SIDE, SIDE**2 // max(columns, 1)))
    return max(down, 1), max(min(columns, SIDE**2 // max(down, 1)), 1)


def bands(shape: Sequence[int]) -> tuple[int, int]:
    """The shape of the banded sketch."""
    down = max(min(math.prod(shape[:-1]), _ROW_BANDS), 1)
    return down, max(min(math.prod(shape[-1:]), _BANDED_NUMBERS // down), 1)


def of_parameter(shard: Tensor, places: Sequence[np.ndarray], shape: Sequence[int], banded: bool) -> Tensor:
    """Rows, and columns, are added into bins with signs that their places in the whole decide.

    So the shards' sketches add up to the whole's, and norms are kept on average. `places` has the whole's
    index of each of the shard's, for each dimension. A tensor that fits only changes signs.

    Neighbours go to different bins, which measures a local error best. If `banded` they go to the same, which
    keeps a fused weight's parts apart.
    """
    rows = np.zeros(1, np.int64)
    for place, size in zip(places[:-1], shape[:-1], strict=True):
        rows = np.add.outer(rows * size, place).ravel()
    columns = places[-1] if places else rows
    if banded:
        down, across = bands(shape)
        numbers = rows * down // math.prod(shape[:-1]), columns * across // math.prod(shape[-1:])
    else:
        down, across = bins(shape)
        numbers = rows % down, columns % across
    row_bins, row_signs, column_bins, column_signs = (
        torch.from_numpy(each).to(shard.device)
        for each in (numbers[0], _signs(rows, 1)[:, None], numbers[1], _signs(columns, 2))
    )
    matrix = shard.detach().to_dense().reshape(len(rows), len(columns))
    sketch = torch.zeros(down, across, dtype=torch.float64, device=shard.device)
    step = max(_CHUNK // max(len(columns), 1), 1)
    for part in (slice(top, top + step) for top in range(0, len(rows), step)):
        narrow = sketch.new_zeros(len(rows[part]), across).index_add_(
            1, column_bins, matrix[part] * column_signs
        )
        sketch.index_add_(0, row_bins[part], narrow * row_signs[part])
    return sketch.float().cpu()


def _signs(index: np.ndarray, salt: int) -> np.ndarray:
    """By a hash, which is part of the format."""
    mixed = (index + salt * 0x3C6EF372) & 0x7FFFFFFF
    for _ in range(3):
        mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6D & 0x7FFFFFFF
    return (mixed >> 29 & 2) - 1.0


def of_rows(activation: Tensor) -> Tensor:
    """For each row, the sums of every FOLDS-th element. Those of a row's shards add up to the row's."""
    rows, width = activation.detach(), activation.shape[-1]
    if width % FOLDS:
        rows = torch.nn.functional.pad(rows, (0, -width % FOLDS))
    return rows.reshape(-1, math.ceil(width / FOLDS), FOLDS).sum(1, dtype=torch.float32).cpu()


def norm(sketch: Tensor) -> float:
    """Infinite if anything in it is not finite."""
    return float(sketch.double().norm().nan_to_num(math.inf, math.inf))


def distance(first: Tensor, second: Tensor) -> float:
    """Between two sets of rows, relative to their size: how far a row is from the other set's nearest.

    Neither order nor repetition counts, so it does not matter which rank or microbatch had a token. Rows of
    zeros are padding.
    """
    first, second = (rows[rows.any(1)].double() for rows in (first, second))
    if not (len(first) and len(second)):
        return float(len(first) != len(second))
    if not (first.isfinite().all() and second.isfinite().all()):
        return math.inf
    return max(_one_way(first, second), _one_way(second, first))


def _one_way(queries: Tensor, rows: Tensor) -> float:
    queries = queries[:: math.ceil(len(queries) / _QUERIES)]
    nearest = [rows[torch.cdist(part, rows).argmin(1)] for part in queries.split(_QUERIES_AT_ONCE)]
    return float((queries - torch.cat(nearest)).norm() / queries.norm())
