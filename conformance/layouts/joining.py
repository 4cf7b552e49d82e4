"""Puts the ranks of one record together."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from conformance.errors import UsageError
from conformance.layouts import record


@dataclass
class Whole:
    """A parameter's sketches. A replica is one holder of each shard."""

    entry: record.Parameter
    weights: list[Tensor]  # for each replica
    gradients: list[Tensor]
    ranks: list[list[int]]
    has_gradient: bool
    noise: float
    drift: float
    bands: list[Tensor]  # for each replica
    band_noise: Tensor


class Step:
    def __init__(self, folder: Path) -> None:
        self.folder, self.ranks = folder, record.read(folder)
        self.header = self.ranks[0].header
        holders: dict[str, list[record.Rank]] = defaultdict(list)
        for rank in self.ranks:
            for name in rank.header.parameters:
                holders[name].append(rank)
        self.parameters = {name: self._join(name, ranks) for name, ranks in holders.items()}

    def _join(self, name: str, holders: list[record.Rank]) -> Whole:
        entry = holders[0].header.parameters[name]
        by_shard = [
            [rank for rank in holders if rank.header.parameters[name].shard == shard]
            for shard in range(entry.shards)
        ]
        cuts = {(*each.shape, each.shards) for each in (rank.header.parameters[name] for rank in holders)}
        if len(cuts) > 1 or len(set(map(len, by_shard))) > 1:
            raise UsageError(f"{self.folder}: the ranks' shards of {name} do not make up one whole")
        replicas = list(zip(*by_shard, strict=True))

        def sums(kind: str) -> list[Tensor]:
            return [_sum([rank.tensors[f"{kind}/{name}"] for rank in replica]) for replica in replicas]

        def furthest(shift: str) -> float:
            return max(
                math.hypot(*(getattr(rank.header.parameters[name], shift) for rank in replica))
                for replica in replicas
            )

        squares = [
            _sum([rank.tensors[f"band noise/{name}"].double() ** 2 for rank in each]) for each in replicas
        ]
        numbers = [[rank.header.rank for rank in replica] for replica in replicas]
        has_gradient = any(rank.header.parameters[name].has_gradient for rank in holders)
        return Whole(
            entry,
            sums("weight"),
            sums("gradient"),
            numbers,
            has_gradient,
            furthest("noise"),
            furthest("drift"),
            sums("bands"),
            torch.stack(squares).amax(0).sqrt(),
        )

    def means(self, moments: str) -> Tensor:
        """The mean and the mean square over all ranks, which neither sharding nor replicas change."""
        total = torch.tensor([getattr(rank.header, moments) for rank in self.ranks], dtype=torch.float64).sum(
            0
        )
        return total[1:] / total[0].clamp(min=1)

    def noise(self, key: str) -> float:
        return max(rank.header.activations[key].noise for rank in self.ranks if key in rank.tensors)

    def rows(self, key: str, parts: int) -> Tensor | None:
        """All ranks' rows, each put together from so many `parts`. None if that cannot be done."""
        if any(key in rank.header.left_out for rank in self.ranks):
            return None
        rows = []
        for rank in (rank for rank in self.ranks if key in rank.tensors):
            group = rank.header.activations[key].group if parts > 1 else [rank.header.rank]
            terms = [self.ranks[number].tensors.get(key, torch.empty(0)) for number in group]
            if len(terms) != parts or len({term.shape for term in terms}) > 1:
                return None
            if rank.header.rank == group[0]:
                rows.append(_sum(terms))
        return torch.cat(rows)


def _sum(terms: list[Tensor]) -> Tensor:
    return torch.stack(terms).double().sum(0)
