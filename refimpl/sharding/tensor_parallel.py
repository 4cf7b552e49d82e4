"""Tensor and sequence parallelism (API-17): what travels between the ranks around a GEMM.

Each exchange is a collective in forward and its adjoint in backward. They act on wide tensors, so
partial sums are added before they are rounded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..arguments import check_choice, check_size

Group = Any  # A ProcessGroup, which builds of torch without distributed support do not define.
Collective = Callable[[Tensor, Group], Tensor]
MODES = (None, "column", "row")


def identity(x: Tensor, group: Group) -> Tensor:
    return x.clone()


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum over the ranks."""
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def all_gather(x: Tensor, group: Group) -> Tensor:
    """The ranks' tensors, one after the other along dimension 0."""
    x = x.contiguous()
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group=group)
    return torch.cat(parts)


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    """This rank's share, along dimension 0, of the sum over the ranks."""
    shares = all_reduce(x, group).tensor_split(dist.get_world_size(group))
    return shares[dist.get_rank(group)].clone()


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, collective: Collective, adjoint: Collective) -> Tensor:
        ctx.group, ctx.adjoint = group, adjoint
        return collective(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.adjoint(grad, ctx.group), None, None, None


def exchange(x: Tensor, group: Group, collective: Collective, adjoint: Collective) -> Tensor:
    return _Exchange.apply(x, group, collective, adjoint)


@dataclass(frozen=True)
class Sharding:
    """How one GEMM's weight is cut: by output features ("column"), by input features ("row") or not."""

    mode: str | None = None
    group: Group = None
    sequence_parallel: bool = False

    def before(self, x: Tensor) -> Tensor:
        """A column shard needs every token, and yields a partial dX."""
        if self.mode != "column":
            return x
        if not self.sequence_parallel:
            return exchange(x, self.group, identity, all_reduce)
        check_sequence(x, 1)
        return exchange(x, self.group, all_gather, reduce_scatter)

    def after(self, y: Tensor) -> Tensor:
        """A row shard yields a partial Y, and needs every token's dY."""
        if self.mode != "row":
            return y
        if not self.sequence_parallel:
            return exchange(y, self.group, all_reduce, identity)
        check_sequence(y, dist.get_world_size(self.group))
        return exchange(y, self.group, reduce_scatter, all_gather)


def check_sequence(x: Tensor, shares: int) -> None:
    if x.ndim < 2:
        raise ValueError("with sequence_parallel, inp needs a first dimension for the sequence")
    if x.shape[0] % shares:
        raise ValueError(
            f"with sequence_parallel, the first dimension of inp ({x.shape[0]}) "
            f"must be a multiple of tp_size ({shares})"
        )


def local_size(name: str, size: int, tp_size: int) -> int:
    if size % tp_size:
        raise ValueError(f"{name} ({size}) must be a multiple of tp_size ({tp_size})")
    return size // tp_size


def local_features(in_features: int, out_features: int, mode: str | None, tp_size: int) -> tuple[int, int]:
    """This rank's share of the input and output features (API-17)."""
    check_choice("parallel_mode", mode, MODES)
    return (
        local_size("in_features", check_size("in_features", in_features), tp_size if mode == "row" else 1),
        local_size(
            "out_features", check_size("out_features", out_features), tp_size if mode == "column" else 1
        ),
    )


def sharded_tags(dim: int) -> dict[str, Any]:
    """Megatron's marks on a parameter that is cut along `dim`."""
    return {"tensor_model_parallel": True, "partition_dim": dim, "partition_stride": 1}


def replicated_tags(sequence_parallel: bool) -> dict[str, Any]:
    """The mark that has the caller sum a gradient over the ranks, each of which saw only its own tokens."""
    return {"sequence_parallel": sequence_parallel}


def bias_tags(mode: str | None, sequence_parallel: bool) -> dict[str, Any]:
    if mode == "row":
        return replicated_tags(sequence_parallel)
    return sharded_tags(0) if mode == "column" else {}
