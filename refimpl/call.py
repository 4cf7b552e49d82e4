"""One forward call of a GEMM layer: what was decided as it began, and the stage that multiplies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .cat import noop_cat
from .gemm import add_bias, product
from .handoff import HandOff
from .parallel import Sharding
from .precision import operand, result, round_to
from .recording import Note


@dataclass(frozen=True)
class Call:
    dtype: torch.dtype
    """The activation dtype."""
    weights: Mapping[str, Tensor]
    """The GEMM weights by name: wide, and with their gradients routed to `handoff`."""
    handoff: HandOff
    note: Note

    def input(self, inp: Tensor) -> Tensor:
        """Rounds under `torch.autocast`, and is exact otherwise."""
        return self.note("input", round_to(inp, self.dtype))

    def weight(self, names: Sequence[str]) -> Tensor:
        """One GEMM's weight, from its pieces. Nothing is kept, so rebinding a piece takes effect."""
        return noop_cat([self.weights[name] for name in names])

    def bias(self, pieces: Sequence[Tensor]) -> Tensor | None:
        """One GEMM's bias, wide, from its pieces."""
        return noop_cat([operand(piece, self.dtype) for piece in pieces]) if pieces else None

    def returned_bias(self, pieces: Sequence[Tensor]) -> Tensor:
        """A bias that the caller will add: in the activation dtype, and still differentiable (API-8)."""
        return noop_cat([round_to(piece, self.dtype) for piece in pieces])

    def project(
        self, stage: str, x: Tensor, weight: Tensor, bias: Tensor | None, sharding: Sharding
    ) -> Tensor:
        """X·Wᵀ + b over the last dimension of a wide X. Rounds once, after the bias is added."""
        note = self.note.within(stage)
        rows = note("input", x.reshape(-1, x.shape[-1]))
        y = note("product", product(rows, weight))
        y = sharding.after(y.view(*x.shape[:-1], weight.shape[0]))
        return result(add_bias(y, None if bias is None else note("bias", bias)), self.dtype)

    def output(self, out: Tensor) -> Tensor:
        return self.note("output", self.handoff.guard(out))
