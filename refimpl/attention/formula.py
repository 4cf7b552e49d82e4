"""Attention, written out. Autograd derives its gradients.

    S = cap(scale·(Q·Kᵀ + pre-scale bias)) + post-scale bias - slope·|j - c|,   and -∞ where key j is hidden
    P = exp(S) / (Σⱼ exp(S) + exp(sink))
    O = dropout(P)·V

Q is [b, heads, s_q, d_qk], K is [b, groups, s_kv, d_qk] and V is [b, groups, s_kv, d_v]. All are wide, and
nothing here rounds to the activation dtype.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dropout import Dropout
from ..gemm import matmul
from ..recording import Note
from .masks import Mask
from .sequences import Tokens


class Attended(NamedTuple):
    output: Tensor
    log_sum: Tensor
    """[b, heads, s_q, 1]: the logarithm of P's denominator."""
    max_logit: Tensor
    """[heads]: the largest score that is not hidden."""


@dataclass(frozen=True)
class Formula:
    """The terms of one call. Each tensor broadcasts to the scores, [b, heads, s_q, s_kv]."""

    mask: Mask
    scale: float
    softcap: float
    dropout: Dropout
    note: Note
    hidden: Tensor | None = None
    """An arbitrary mask, in which True hides."""
    pre_scale_bias: Tensor | None = None
    post_scale_bias: Tensor | None = None
    slopes: Tensor | None = None
    sink: Tensor | None = None
    keep: Tensor | None = None
    """The dropout mask, if it is not to be drawn."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, queries: Tokens, keys: Tokens) -> Attended:
        k, v = for_each_query_head(k, q.shape[1]), for_each_query_head(v, q.shape[1])
        scores = self.note("scores", self.scores(q, k, queries, keys))
        probabilities, log_sum = softmax(scores, self.sink)
        probabilities = self.note("probabilities", probabilities)
        output = product(self.dropout(probabilities, self.keep, self.note), v)
        return Attended(output, log_sum, largest_per_head(scores.detach()))

    def scores(self, q: Tensor, k: Tensor, queries: Tokens, keys: Tokens) -> Tensor:
        visible = self.mask.visible(queries, keys)
        if self.hidden is not None:
            visible = visible & ~self.hidden

        scores = product(q, k.mT)
        if self.pre_scale_bias is not None:
            scores = scores + self.pre_scale_bias
        scores = scores * self.scale
        if self.softcap:
            # A NaN in a hidden score would come back through the slope of tanh.
            scores = self.softcap * torch.tanh(torch.where(visible, scores, 0) / self.softcap)
        if self.post_scale_bias is not None:
            scores = scores + self.post_scale_bias
        if self.slopes is not None:
            scores = scores - self.slopes * self.mask.distance(queries, keys).abs()
        return torch.where(visible, scores, -math.inf)


def for_each_query_head(x: Tensor, heads: int) -> Tensor:
    """Query head i uses the key and value of group i // (heads / groups)."""
    batch, groups, slots, width = x.shape
    return x[:, :, None].expand(batch, groups, heads // groups, slots, width).flatten(1, 2)


def softmax(scores: Tensor, sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """P, and the logarithm of its denominator. A row that sees no key gives zeros, and takes no gradient.

    A sink is one more score, which has no value vector.
    """
    last = scores.new_full((), -math.inf) if sink is None else sink
    scores = torch.cat([scores, last.expand(*scores.shape[:-1], 1)], dim=-1)
    top = scores.detach().amax(dim=-1, keepdim=True)
    empty = top == -math.inf
    weights = torch.exp(scores - torch.where(empty, 0, top))
    total = torch.where(empty, 1, weights.sum(dim=-1, keepdim=True))
    return weights[..., :-1] / total, top + torch.log(total)


def largest_per_head(scores: Tensor) -> Tensor:
    if scores.numel() == 0:
        return scores.new_full(scores.shape[1:2], -math.inf)
    return scores.amax(dim=(0, 2, 3))


def default_slopes(heads: int) -> list[float]:
    """ALiBi's 2^(-8k/n) for k = 1…n, where n is a power of two. Further heads get 2^(-4k/n) for odd k."""
    n = 2 ** math.floor(math.log2(heads))
    further = range(1, 2 * (heads - n), 2)
    return [2 ** (-8 * k / n) for k in range(1, n + 1)] + [2 ** (-4 * k / n) for k in further]


def product(a: Tensor, b: Tensor) -> Tensor:
    return _Product.apply(a, b)


class _Product(torch.autograd.Function):
    """A batched a·b whose backward does not obey a surrounding `torch.autocast`."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return matmul(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return matmul(grad, b.mT), matmul(a.mT, grad)
