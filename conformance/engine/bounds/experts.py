"""The error that moving rows and cross-entropy may make."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.engine.bounds.balls import STEP, Ball, Sum
from conformance.engine.bounds.setting import Gradients, Setting
from conformance.engine.floats import SMALLEST_NORMAL
from conformance.layers import experts


class Move:
    """A row that is only copied is exact. Terms that meet in one row are added in fp32, in any order."""

    def __init__(self, stage: experts.Move, setting: Setting, x: Ball, weights: Ball | None = None) -> None:
        self.stage, self.dtype = stage, setting.dtype if stage.narrow else torch.float32
        self.shapes = [x.mid.shape, *([] if weights is None else [weights.mid.shape])]
        self.sources, self.targets, self.places = (
            torch.tensor(rows, dtype=torch.int64, device=x.mid.device)
            for rows in (stage.sources, stage.targets, stage.weights)
        )
        rows = x.map(torch.flatten) if len(stage.result) == 1 else x
        self.rows, self.length = rows[self.sources], len(rows.mid)
        self.weights = weights and weights.map(torch.flatten)[self.places, None].maybe_rounded(self.dtype)
        self.output = self._added(self._weighted(self.rows), self.targets, stage.result[0])

    def _weighted(self, rows: Ball) -> Ball:
        return rows if self.weights is None else (rows * self.weights).maybe_rounded(self.dtype)

    def _added(self, terms: Ball, index: Tensor, length: int) -> Sum:
        def add(values: Tensor) -> Tensor:
            return values.new_zeros(length, *values.shape[1:]).index_add_(0, index, values)

        additions = (add(terms.nonzero) - 1).clamp_min(0)
        total = replace(Sum.of(terms).map(add), steps=additions)
        return total.with_partial_roundings(int(additions.max()) if additions.numel() else 0, self.dtype)

    def backward(self, dy: Ball) -> Gradients:
        incoming = dy[self.targets]
        found = [self._added(self._weighted(incoming), self.sources, self.length)]
        if self.weights is not None:
            dots = Sum.along((incoming * self.rows).maybe_rounded(self.dtype), 1).closed()
            found.append(self._added(dots, self.places, self.shapes[1].numel()))
        pairs = zip(self.stage.inputs, found, self.shapes, strict=True)
        return {name: _reshaped(total, shape) for name, total, shape in pairs}


def _reshaped(total: Sum, shape: torch.Size) -> Sum:
    return total.map(lambda tensor: tensor.reshape(shape))


class CrossEntropy:
    """Admits a two-pass or a running softmax in fp32, over the classes and ranks in any order.

    With z = x - max, an exponential errs relatively by 2 |z| + 4 steps: for its argument, the change to base
    2, and itself. Their sum takes 2 more steps for each class, since a running one is rescaled as it goes.
    The log-sum-exp may be rounded to fp32 with the maximum in it, before a logit is taken from it.
    """

    def __init__(self, stage: experts.CrossEntropy, setting: Setting, logits: Ball) -> None:
        assert logits.is_exact, "cross-entropy is bounded only on the layer's own input"
        self.stage, target = stage, setting.constants["target"][..., None]
        self.counted, smoothing = target != stage.ignored, stage.smoothing
        x, classes = logits.mid.where(self.counted, 0), logits.mid.shape[-1]
        is_target = torch.arange(classes, device=x.device) == target
        top = x.amax(-1, keepdim=True)
        distance, p = (top - x).nan_to_num(posinf=0), x.softmax(-1)  # exp(-inf) is exactly 0
        log_total = x.logsumexp(-1, keepdim=True)
        exp_error = (2 * distance + 4) * STEP
        total_error = (p * exp_error).sum(-1, keepdim=True) + (2 * classes + 4) * STEP
        lse_error = total_error + 2 * STEP * (top.abs() + (log_total - top))

        chosen = x.where(is_target, 0).sum(-1, keepdim=True)
        loss, error = log_total - chosen, lse_error + 2 * STEP * (log_total.abs() + chosen.abs())
        if smoothing:
            size = (x.abs() + distance).mean(
                -1, keepdim=True
            )  # the logits are added before or after the shift
            loss = (1 - smoothing) * loss + smoothing * (log_total - x.mean(-1, keepdim=True))
            error = error + STEP * (smoothing * (classes + 4) * size + 2 * loss.abs())
        losses = self._of_counted(loss, error).map(lambda tensor: tensor[..., 0])
        self.share = Ball.exact(1 / self.counted.sum().clamp_min(1).double().reshape(1))
        self.share = self.share.widened(STEP * self.share.mid)
        self.output = Sum.along(losses.map(torch.flatten), 0).closed() * self.share if stage.mean else losses

        wanted = smoothing / classes + (1 - smoothing) * is_target.double()
        # A probability below fp32's normal range may be flushed to zero.
        p_error = p * (exp_error + lse_error).expm1() + SMALLEST_NORMAL
        self.slope = self._of_counted(p - wanted, p_error + 4 * STEP * (p + wanted + is_target))

    def _of_counted(self, values: Tensor, error: Tensor) -> Ball:
        return Ball.exact(values.where(self.counted, 0)).widened(error.where(self.counted, 0))

    def backward(self, dy: Ball) -> Gradients:
        scale = dy * self.share if self.stage.mean else dy[..., None]
        return {self.stage.inputs[0]: self.slope * scale}
