"""Which packed tokens a rank holds under context parallelism."""

import itertools

import torch
from torch import Tensor


def thd_get_partitioned_indices(cu_seqlens: Tensor, total_tokens: int, world_size: int, rank: int) -> Tensor:
    """Of each sequence's 2 * `world_size` chunks, the one numbered `rank` from each end."""
    ends, chunks = cu_seqlens.tolist(), 2 * world_size
    if ends[-1] != total_tokens:
        raise ValueError(f"cu_seqlens ends at {ends[-1]}, but total_tokens is {total_tokens}")
    indices: list[int] = []
    for start, end in itertools.pairwise(ends):
        size, rest = divmod(end - start, chunks)
        if rest:
            raise ValueError(f"cu_seqlens has a length of {end - start}, which is no multiple of {chunks}")
        for chunk in (rank, chunks - 1 - rank):
            indices += range(start + chunk * size, start + (chunk + 1) * size)
    return torch.tensor(indices, dtype=torch.int32, device=cu_seqlens.device)
