"""One forward call of a GEMM layer: what was decided as it began, and the stage that multiplies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .cat import noop_cat
from .fp8_gemm import Fp8Call
from .gemm import add_bias, product
from .handoff import HandOff
from .parallel import Sharding
from .precision import operand, result, round_to
from .quantized_tensor import plain
from .recording import Note


@dataclass(frozen=True)
class Call:
    dtype: torch.dtype
    """The activation dtype."""
    weights: Mapping[str, Tensor]
    """The GEMM weights by name: wide, and with their gradients routed to `handoff`."""
    handoff: HandOff
    note: Note
    stages: Sequence[str]
    """The name under which each GEMM is recorded."""
    fp8: Fp8Call | None

    def input(self, inp: Tensor) -> Tensor:
        """Rounds under `torch.autocast`, and is exact otherwise."""
        return self.note("input", round_to(plain(inp), self.dtype))

    def weight(self, names: Sequence[str]) -> Tensor:
        """One GEMM's weight, from its pieces. Nothing is kept, so rebinding a piece takes effect."""
        return noop_cat([self.weights[name] for name in names])

    def bias(self, pieces: Sequence[Tensor]) -> Tensor | None:
        """One GEMM's bias, wide, from its pieces."""
        return noop_cat([operand(piece, self.dtype) for piece in pieces]) if pieces else None

    def returned_bias(self, pieces: Sequence[Tensor]) -> Tensor:
        """A bias that the caller will add: in the activation dtype, and still differentiable (API-8).

        Never the parameter itself, which a reentrant checkpoint would adopt as its own output (BUG-18).
        """
        bias = noop_cat([round_to(piece, self.dtype) for piece in pieces])
        if bias.numel() == 0:  # API-9. It stands for no bias, and so does not move with the layer.
            return next(iter(self.weights.values())).new_empty(0, dtype=self.dtype)
        return bias.view_as(bias)

    def project(
        self, gemm: int, x: Tensor, weight: Tensor, bias: Tensor | None, sharding: Sharding
    ) -> Tensor:
        """X·Wᵀ + b over the last dimension of a wide X. Rounds once, after the bias is added."""
        note = self.note.within(self.stages[gemm])
        rows = note("input", x.reshape(-1, x.shape[-1]))
        y = product(rows, weight) if self.fp8 is None else self.fp8.product(gemm, rows, weight, note)
        y = sharding.after(note("product", y).view(*x.shape[:-1], weight.shape[0]))
        if bias is not None:
            y = add_bias(y, note("bias", bias if self.fp8 is None else self.fp8.bias(bias)))
        return result(y, self.dtype)

    def output(self, out: Tensor) -> Tensor:
        out = self.note("output", self.handoff.guard(out))
        return out if self.fp8 is None else self.fp8.output(out)
