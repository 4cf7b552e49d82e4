"""Other legitimate ways to attend. The correct variants put them into a copy of `refimpl`.

Each takes that copy's `Formula`, with Q, K and V as [b, heads or groups, s, width] in the activation dtype.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.faults.arithmetic import ampere

LOG2E = 1 / math.log(2)


class Attended(NamedTuple):
    output: Tensor
    max_logit: Tensor


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """Autograd rounds each head's gradient before it adds them."""
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _with_sink(formula: Any, scores: Tensor) -> Tensor:
    sink = scores.new_full((), -math.inf) if formula.sink is None else formula.sink.to(scores.dtype)
    return torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)


def _largest(scores: Tensor) -> Tensor:
    return torch.nn.functional.pad(scores.detach(), (0, 1, 0, 1), value=-math.inf).amax((0, 2, 3))


def _softmax(formula: Any, scores: Tensor) -> Tensor:
    logits = _with_sink(formula, scores)
    blind = (logits == -math.inf).all(-1, keepdim=True)
    return logits.where(~blind, 0).softmax(-1).where(~blind, 0)[..., :-1]


def _dropout_factors(formula: Any, like: Tensor) -> Tensor:
    """From a stream of its own, which follows the reference's seed and gives another mask."""
    rate, generator = formula.dropout.rate, torch.Generator(like.device).manual_seed(formula.dropout.seed)
    draws = torch.randint(256, like.mT.shape, generator=generator, device=like.device).mT
    return ((draws >= int(rate * 256)) / (1 - rate if rate < 1 else 1)).to(like.dtype)


def eager(formula: Any, q: Tensor, k: Tensor, v: Tensor, *tokens: Any) -> Attended:
    """Scores and softmax in fp32, and all that follows in the activation dtype."""
    scores = formula.scores(q.float(), _for_each_head(k, q).float(), *tokens)
    weights = _softmax(formula, scores).to(q.dtype)
    return Attended((weights * _dropout_factors(formula, weights)) @ _for_each_head(v, q), _largest(scores))


def narrow(formula: Any, q: Tensor, k: Tensor, v: Tensor, queries: Any, keys: Any) -> Attended:
    """Every step in the activation dtype, with Q scaled first where there is no bias to scale too."""
    visible, dtype = formula.mask.visible(queries, keys), q.dtype
    visible = visible if formula.hidden is None else visible & ~formula.hidden
    if formula.pre_scale_bias is None:
        scores = (q * formula.scale) @ _for_each_head(k, q).mT
    else:
        scores = (q @ _for_each_head(k, q).mT + formula.pre_scale_bias.to(dtype)) * formula.scale
    if formula.softcap:
        scores = formula.softcap * torch.tanh(scores / formula.softcap)
    if formula.post_scale_bias is not None:
        scores = scores + formula.post_scale_bias.to(dtype)
    if formula.slopes is not None:
        scores = scores - (formula.slopes * formula.mask.distance(queries, keys).abs()).to(dtype)
    scores = scores.where(visible, -math.inf)
    weights = _softmax(formula, scores)
    return Attended((weights * _dropout_factors(formula, weights)) @ _for_each_head(v, q), _largest(scores))


@dataclass(frozen=True)
class Flash:
    """An online softmax in base 2, whose backward works from the log of the sum and the rounded output."""

    tile: int
    backwards: bool = False  # from the last tile to the first
    lag: float = 0.0  # by how many powers of two a row's maximum may rise before anything is rescaled
    sums_rounded_weights: bool = False
    exp2: Callable[[Tensor], Tensor] = torch.exp2
    matmul: Callable[[Tensor, Tensor], Tensor] = torch.matmul

    def __call__(self, formula: Any, q: Tensor, k: Tensor, v: Tensor, *tokens: Any) -> Attended:
        k, v = _for_each_head(k, q), _for_each_head(v, q)
        # The product goes in as a bias, so that the reference adds the other terms to it.
        raw, bias = _Scores.apply(self, q, k), formula.pre_scale_bias
        formula = replace(formula, pre_scale_bias=raw if bias is None else raw + bias)
        scores = formula.scores(
            torch.zeros_like(q[..., :1]).float(), torch.zeros_like(k[..., :1]).float(), *tokens
        )
        factors = _dropout_factors(formula, scores)
        return Attended(_Online.apply(self, _with_sink(formula, scores), factors, v), _largest(scores))


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flash: Flash, q: Tensor, k: Tensor) -> Tensor:
        ctx.flash = flash
        ctx.save_for_backward(q, k)
        return flash.matmul(q.float(), k.float().mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        q, k = ctx.saved_tensors
        ds, matmul = grad.to(q.dtype).float(), ctx.flash.matmul
        return None, matmul(ds, k.float()).to(q.dtype), matmul(ds.mT, q.float()).to(q.dtype)


class _Online(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flash: Flash, logits: Tensor, factors: Tensor, v: Tensor) -> Tensor:
        scores, top = logits[..., :-1] * LOG2E, logits[..., -1:] * LOG2E
        total, output = top.isfinite().float(), scores.new_zeros(*scores.shape[:-1], v.shape[-1])
        starts = range(0, scores.shape[-1], flash.tile)
        for keys in (slice(at, at + flash.tile) for at in (reversed(starts) if flash.backwards else starts)):
            highest = scores[..., keys].amax(-1, keepdim=True)
            old, top = top, highest.where(highest > top + flash.lag, top)
            shift = top.nan_to_num(neginf=0)
            weights, rescale = flash.exp2(scores[..., keys] - shift), flash.exp2(old - shift)
            summed = weights.to(v.dtype).float() if flash.sums_rounded_weights else weights
            total = total * rescale + summed.sum(-1, keepdim=True)
            kept = (weights * factors[..., keys]).to(v.dtype).float()
            output = output * rescale + flash.matmul(kept, v[..., keys, :].float())
        output = (output * total.reciprocal().nan_to_num(posinf=0)).to(v.dtype)
        ctx.flash = flash
        ctx.save_for_backward(logits, factors, v, output, (top + total.log2()).nan_to_num(neginf=0))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, Tensor]:
        (logits, factors, v, output, log_sum), flash, do = ctx.saved_tensors, ctx.flash, grad.float()
        weights = flash.exp2(logits * LOG2E - log_sum)
        dp = torch.nn.functional.pad(flash.matmul(do, v.float().mT) * factors, (0, 1))
        kept = (weights[..., :-1] * factors).to(v.dtype).float()
        dlogits = weights * (dp - (do * output.float()).sum(-1, keepdim=True))
        return None, dlogits, None, flash.matmul(kept.mT, do).to(v.dtype)


def approximate_exp2(x: Tensor) -> Tensor:
    """Off by up to two units in the last place and flushed to zero, as PTX lets `ex2.approx.ftz` be."""
    exact = torch.exp2(x).contiguous()
    bits = exact.view(torch.int32)
    return (bits + (bits % 5 - 2)).view(torch.float32).where(exact >= 2.0**-125, 0)


def on_tensor_cores(a: Tensor, b: Tensor) -> Tensor:
    products = [
        ampere(x.contiguous(), y.contiguous()) for x, y in zip(a.flatten(0, 1), b.flatten(0, 1), strict=True)
    ]
    return torch.stack(products).unflatten(0, a.shape[:2])


online = Flash(tile=16, backwards=True, exp2=approximate_exp2, matmul=on_tensor_cores)
lagging = Flash(tile=64, lag=8.0, sums_rounded_weights=True, exp2=approximate_exp2)
