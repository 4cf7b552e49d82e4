"""How much error attention may make.

Ball arithmetic would lose what makes a softmax stable: an error that a whole row shares, in its denominator
or in D, moves a result only by that much of the result itself. So each computed weight is written as
(P + own) (1 + shared), and the two errors are followed apart. docs/internals/verdicts.md has the derivation.
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from conformance.engine.bounds.balls import STEP, WITH_VARIANCE, ZERO, Ball, Sum
from conformance.engine.bounds.scores import Roundings, Scores
from conformance.engine.bounds.setting import Gradients, Setting
from conformance.engine.floats import SMALLEST_NORMAL, U32, ulp
from conformance.layers import attention
from conformance.layers.attention import SINK

Lazy = Callable[[], Tensor]  # a variance, which only a statistical verdict needs

EXP = 4 * STEP  # an approximate exp2 or log2, with the product that follows it
SMALLEST_TILE = 16  # keys between two rescalings of an online softmax
HOPELESS = 50.0  # the logarithm of an error that admits anything, and yet is finite


class Attention:
    """Sequence by sequence, on the real tokens alone. Everything else is exactly zero."""

    def __init__(self, stage: attention.Attention, setting: Setting, *inputs: Ball) -> None:
        assert all(one.is_exact for one in inputs), "attention is bounded only on inputs that are known"
        self.stage, self.inputs = stage, [one.mid for one in inputs]
        q, k, v, *bias = self.inputs
        places = zip(stage.queries.real(stage.layout), stage.keys.real(stage.layout), strict=True)
        self.sequences: list[tuple[tuple, tuple, _Sequence]] = []
        output = _zeros(q.new_empty(*q.shape[:-1], v.shape[-1]))
        for number, (rows, keys) in enumerate(places):
            if stage.queries.lengths[number] and stage.keys.lengths[number]:
                heads = [_by_head(x, stage.heads) for x in (q[rows], k[keys], v[keys])]
                scores = Scores(stage, setting, number, heads[0], heads[1], *bias)
                self.sequences.append((rows, keys, _Sequence(scores, *heads)))
                _add(output, rows, self.sequences[-1][2].output.map(lambda x: x.transpose(0, 1)))
        self.output = output.map(lambda x: x.flatten(-2))

    def backward(self, dy: Ball) -> Gradients:
        assert dy.is_exact, "attention is bounded only on a gradient that is known"
        stage, found = self.stage, [_zeros(x) for x in self.inputs]
        sink = _zeros(dy.mid.new_empty(stage.heads))
        for rows, keys, sequence in self.sequences:
            back = _Backward(sequence, dy.mid[rows].unflatten(-1, (stage.heads, -1)).transpose(0, 1))
            _add(found[0], rows, back.query().map(lambda x: x.transpose(0, 1)))
            for total, part in ((found[1], back.key()), (found[2], back.value())):
                _add(total, keys, _by_group(part, total.mid.shape[-2], sequence.roundings))
            if found[3:]:
                shape = found[3].mid.shape
                place = sequence.scores.place_in(shape)
                _add(found[3], place, back.bias(found[3].mid[place].shape, len(stage.queries.lengths)))
            if stage.wholes:
                _add(sink, (), back.sink(len(stage.queries.lengths)))
        gradients: Gradients = dict(zip(stage.inputs, found, strict=True))
        if stage.wholes:
            gradients[SINK] = sink
        return gradients

    def largest_scores(self) -> Ball:
        """Of each head, among the keys that are seen."""
        nothing = self.output.mid.new_full((self.stage.heads,), -math.inf)
        every = [sequence.scores for _, _, sequence in self.sequences]
        low, mid, high = (
            torch.stack([nothing, *((s.mid + side * s.rad).amax((1, 2)) for s in every)]).amax(0)
            for side in (-1, 0, 1)
        )
        return Ball(mid, torch.maximum(high - mid, mid - low).nan_to_num(0), ZERO)


def _zeros(like: Tensor) -> Ball:
    var = torch.zeros_like(like) if WITH_VARIANCE.get() else ZERO
    return Ball(torch.zeros_like(like), torch.zeros_like(like), var)


def _add(total: Ball, place: tuple, part: Ball) -> None:
    total.mid[place] += part.mid
    total.rad[place] += part.rad
    if total.var is not ZERO:
        total.var[place] += part.var


def _by_head(x: Tensor, heads: int) -> Tensor:
    """[tokens, groups, width] as [heads, tokens, width]."""
    return x.repeat_interleave(heads // x.shape[1], 1).transpose(0, 1)


def _by_group(ball: Ball, groups: int, roundings: Roundings) -> Ball:
    """The reverse, for a gradient. Each head's part may be rounded before they are added."""
    if groups < len(ball.mid):
        ball = ball.maybe_rounded(roundings.dtype)
        ball = ball.widened(len(ball.mid) // groups * STEP * ball.reach)
    return ball.map(lambda x: x.unflatten(0, (groups, -1)).sum(1).transpose(0, 1))


class _Sequence:
    """Forward. Tensors are [heads, queries, keys], or have a width in the place of one of these."""

    def __init__(self, scores: Scores, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.scores, self.roundings, self.q, self.k, self.v = scores, scores.roundings, q, k, v
        roundings, self.kept, keys = self.roundings, scores.kept, k.shape[1]
        logits, error = scores.with_sink()
        log_sum = logits.logsumexp(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
        logs = logits - log_sum
        # The exponent is a difference, scaled to base 2, and each tile may rescale what came before it.
        size = logits.abs().nan_to_num(math.nan, 0) + log_sum.abs() + math.log1p(keys)
        error = error + 4 * U32 * size + EXP * (2 + keys / SMALLEST_TILE)
        weights = logs.exp()
        own = (logs + error).clamp_max(HOPELESS).exp() - weights
        own = own + roundings.error(weights + own, scores.p_roundings)
        # The denominator may be summed from weights that are already rounded.
        least = torch.maximum((weights - own).sum(-1, keepdim=True), _least_sum(logs, error, roundings))
        sees = weights.sum(-1, keepdim=True) > 0
        self.shared = (1 / least * (1 + (keys + 4) * U32) - 1).clamp_max(math.exp(HOPELESS)).where(sees, 0)
        self.p, self.own = weights[..., :-1], own[..., :-1]
        self.p_sink, self.own_sink = weights[..., -1:], own[..., -1:]
        self.output = self.weigh(self.p * self.kept, self.own * self.kept, v, self._variance_of_output)

    @cached_property
    def p_var(self) -> Tensor:
        own = self.roundings.variance(self.p, self.scores.p_roundings) + self.p**2 * self.scores.var
        return own + self.p**2 * (self.p**2 * self.scores.var).sum(-1, keepdim=True)

    def _variance_of_output(self) -> Tensor:
        return (self.p_var * self.kept**2) @ self.v**2

    def weigh(self, weights: Tensor, own: Tensor, x: Tensor, variance: Lazy) -> Ball:
        """weights x, where each row of the weights has the error that it shares."""
        mid = weights @ x
        rad = (own + self.roundings.slip(x.shape[1]) * (weights.abs() + own)) @ x.abs()
        return _ball(mid, (1 + self.shared) * rad + self.shared * mid.abs(), variance, x.shape[1])


def _least_sum(logs: Tensor, error: Tensor, roundings: Roundings) -> Tensor:
    """A lower bound on the weights' sum that stays positive, however large their errors are."""
    return (logs - error).exp().sum(-1, keepdim=True) * (1 - 4 * roundings.unit) / 2


def _ball(mid: Tensor, rad: Tensor, variance: Lazy, terms: int) -> Ball:
    """Each term of a sum may be flushed to zero."""
    return Ball(mid, rad + terms * SMALLEST_NORMAL * rad.sign(), variance() if WITH_VARIANCE.get() else ZERO)


class _Backward:
    """dS = P (dP - D), where dP = dO V^T, and D is the sum of P dP or of dO O along a row."""

    def __init__(self, sequence: _Sequence, do: Tensor) -> None:
        self.forward, self.do = sequence, do
        self.scores, self.roundings = scores, roundings = sequence.scores, sequence.roundings
        p, own, shared, kept = sequence.p, sequence.own, sequence.shared, sequence.kept
        product: Sum = scores.product(do, sequence.v)
        self.dp, dp_error = product.mid * kept, product.closed().maybe_rounded(roundings.dtype).rad * kept
        dp_error = dp_error + roundings.error(self.dp.abs() + dp_error, 2 * scores.drops)
        self.d = (p * self.dp).sum(-1, keepdim=True)

        output, (keys, width) = sequence.output, sequence.v.shape[1:]
        terms = ((p + own) * kept * product.magnitude).sum(-1, keepdim=True)
        from_dp = ((p + own) * dp_error).sum(-1, keepdim=True)
        from_output = (do.abs() * ulp(output.reach, roundings.dtype) / 2).sum(-1, keepdim=True)
        from_weights = (own * self.dp.abs()).sum(-1, keepdim=True) + roundings.slip(keys + width) * terms
        self.d_error = (1 + shared) * (from_weights + torch.maximum(from_dp, from_output))
        self.d_error += shared * self.d.abs()

        # The error of dS, but for `shared` and that of D. P may multiply dP and D before they meet.
        self.ds = p * (self.dp - self.d)
        self.ds_error = own * (self.dp - self.d).abs()
        self.ds_error += (p + own) * (dp_error + 4 * STEP * (self.dp.abs() + self.d.abs()))
        self.ds_error += roundings.error(self._reach(self.ds, self.ds_error, p + own), scores.ds_roundings)

        # The same for the gradient of Q K^T, which has passed the soft cap and the scale.
        slope, slope_error = (torch.as_tensor(one, dtype=p.dtype, device=p.device) for one in scores.slope)
        self.draw, self.weights = self.ds * slope, p * slope
        self.draw_error = self.ds_error * (slope.abs() + slope_error) + self.ds.abs() * slope_error
        self.weights_error = own * slope.abs() + (p + own) * slope_error
        reach = self._reach(self.draw, self.draw_error, self.weights.abs() + self.weights_error)
        self.draw_error += roundings.underflow(reach)

    def _reach(self, ds: Tensor, error: Tensor, weights: Tensor) -> Tensor:
        return ds.abs() + error + weights * self.d_error

    def _whole_error(self, ds: Tensor, error: Tensor, weights: Tensor) -> Tensor:
        """Across rows, the errors that each row shares are as good as independent."""
        return (1 + self.forward.shared) * self._reach(ds, error, weights) - ds.abs()

    @cached_property
    def raw_error(self) -> Tensor:
        return self._whole_error(self.draw, self.draw_error, self.weights.abs() + self.weights_error)

    @cached_property
    def d_var(self) -> Tensor:
        forward, dtype = self.forward, self.roundings.dtype
        inner = forward.p_var * self.dp**2 + forward.p**2 * self.roundings.variance(self.dp)
        stored = (self.do * ulp(forward.output.mid.contiguous(), dtype)) ** 2 / 12
        return inner.sum(-1, keepdim=True) + stored.sum(-1, keepdim=True)

    @cached_property
    def ds_var(self) -> Tensor:
        """But for that of D."""
        forward, variance = self.forward, self.roundings.variance
        inner = forward.p_var * (self.dp - self.d) ** 2 + forward.p**2 * variance(self.dp)
        return inner + variance(self.ds, self.scores.ds_roundings)

    @cached_property
    def draw_var(self) -> Tensor:
        var = self.ds_var * self.scores.slope[0] ** 2 + self.ds**2 * self.scores.slope_var
        return var + self.roundings.variance(self.draw, 0)

    def query(self) -> Ball:
        forward, k = self.forward, self.forward.k
        mean = self.weights @ k
        ball = forward.weigh(
            self.draw, self.draw_error, k, lambda: self.draw_var @ k**2 + self.d_var * mean**2
        )
        off = self.weights_error + self.roundings.slip(k.shape[1]) * self.weights.abs()
        return ball.widened((1 + forward.shared) * self.d_error * (mean.abs() + off @ k.abs()))

    def key(self) -> Ball:
        def variance() -> Tensor:
            return self.draw_var + self.d_var * self.weights**2

        return self._across_rows(self.draw, self.raw_error, variance, self.forward.q)

    def value(self) -> Ball:
        forward, kept = self.forward, self.forward.kept
        error = (1 + forward.shared) * (forward.p + forward.own) - forward.p
        return self._across_rows(forward.p * kept, error * kept, lambda: forward.p_var * kept**2, self.do)

    def _across_rows(self, weights: Tensor, error: Tensor, variance: Lazy, x: Tensor) -> Ball:
        terms = x.shape[1] * self.scores.stage.heads
        rad = (error + self.roundings.slip(terms) * (weights.abs() + error)).mT @ x.abs()
        return _ball(weights.mT @ x, rad, lambda: variance().mT @ x**2, terms)

    def bias(self, shape: torch.Size, batch: int) -> Ball:
        """Summed over the heads and rows that share an element."""
        forward = self.forward
        mid, rad, after = self.draw, self.raw_error, self.scores.stage.bias_type == "post_scale_bias"
        if after:
            mid, rad = self.ds, self._whole_error(self.ds, self.ds_error, forward.p + forward.own)
        terms = batch * mid.numel() // max(math.prod(shape), 1)
        rad = rad + terms * STEP * (mid.abs() + rad)

        def variance() -> Tensor:
            own, weights = (self.ds_var, forward.p) if after else (self.draw_var, self.weights)
            return (own + self.d_var * weights**2).sum_to_size(shape)

        return _ball(mid.sum_to_size(shape), rad.sum_to_size(shape), variance, terms)

    def sink(self, batch: int) -> Ball:
        forward = self.forward
        ds, most = -forward.p_sink * self.d, forward.p_sink + forward.own_sink
        rad = self._whole_error(ds, forward.own_sink * self.d.abs(), most)
        rad = rad + self.roundings.error(ds.abs() + rad, self.roundings.narrow_scores)
        terms = batch * ds.shape[1] + 1
        return _ball(ds.sum((1, 2)), (rad + terms * STEP * (ds.abs() + rad)).sum((1, 2)), lambda: ZERO, terms)
