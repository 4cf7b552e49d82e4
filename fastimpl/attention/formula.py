"""One attention as a node of autograd's graph. It saves Q, K, V, the output and the log-sum-exp."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastimpl.attention.sequences import batch_first, in_format
from fastimpl.cast import contiguous, shaped
from fastimpl.function import Call, Grads
from fastimpl.kernels import attention as kernels
from fastimpl.kernels.attention import Gradients, Problem, aligned


class Attended(NamedTuple):
    """What forward leaves for backward."""

    output: Tensor  # [batch, token, head, width], laid out as the queries' first two dimensions are
    lse: Tensor


class Formula(Call):
    """`terms` are the fields of `Problem` other than Q, K and V."""

    def __init__(self, format: str, **terms: Any) -> None:
        self.format = format
        self.terms = terms

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Takes tensors in the caller's format, and returns the output with its heads merged."""
        differentiable = [k, v, self.terms.get("bias"), self.terms.get("sinks")]
        self.wanted = [x is not None and x.requires_grad for x in (q, *differentiable)]
        self.operands = [k, v]
        return self.run(q, differentiable)

    def attend(self, problem: Problem) -> Attended:
        return Attended(*kernels.forward(problem))

    def differentiate(self, problem: Problem, attended: Attended, dout: Tensor) -> Gradients:
        delta = kernels.row_sums(attended.output, dout, attended.lse)
        return kernels.backward(problem, dout, attended.lse, delta, None, *self.wanted[3:])

    def forward(self, inp: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        operands = tuple(aligned(batch_first(x, self.format)) for x in (inp, *self.operands))
        terms = self.terms
        self.operands, self.terms = [], {}
        attended = self.attend(self._problem(operands, terms))
        out = in_format(attended.output, self.format)
        terms.pop("row_maxima", None)
        merged = (*out.shape[:-2], out.shape[-2] * out.shape[-1])
        return shaped(contiguous(out, out.dtype), merged), (operands, attended, tuple(terms.items()))

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        operands, attended, terms = saved
        problem = self._problem(tuple(map(aligned, operands)), dict(terms))
        attended = attended._replace(output=aligned(attended.output))
        dout = aligned(
            batch_first(grads[0].unflatten(-1, (problem.q.shape[2], problem.v.shape[3])), self.format)
        )
        *of_operands, dbias, dsinks = self.differentiate(problem, attended, dout)
        if dbias is not None and problem.bias is not None:
            dbias = contiguous(dbias, problem.bias.dtype)
        gradients = (*(in_format(gradient, self.format) for gradient in of_operands), dbias, dsinks)
        dq, *others = (g if wanted else None for g, wanted in zip(gradients, self.wanted, strict=True))
        return dq, others

    def _problem(self, operands: tuple[Tensor, ...], terms: dict[str, Any]) -> Problem:
        q, k, v = operands
        return Problem(q, k, v, packed=self.format == "thd", tokens_outermost=self.format == "sbhd", **terms)


@functools.cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """In fp32, and kept for good, since a CUDA graph may point to it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def default_slopes(heads: int) -> tuple[float, ...]:
    """ALiBi's: those for the largest power of two that fits, then every other one of those for twice that."""
    whole = 1 << (heads.bit_length() - 1)
    halves = [*range(2, 2 * whole + 1, 2), *range(1, 2 * whole, 2)]
    return tuple(2 ** (-4 * half / whole) for half in halves[:heads])
