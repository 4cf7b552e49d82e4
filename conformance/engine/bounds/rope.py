"""How much error the angles of a rotary embedding may have, and the rotation by them."""

import math

import torch
from torch import Tensor

from conformance.engine.bounds.balls import STEP, ZERO, Ball
from conformance.engine.bounds.setting import Gradients, Setting
from conformance.layers import attention

SINE = 4 * STEP  # the absolute error of a GPU's approximate sine and cosine, up to a half turn


class Angles:
    """In fp32. The rounding of an exponent is magnified by the logarithm of the power."""

    def __init__(self, stage: attention.Angles, setting: Setting) -> None:
        logs = torch.arange(0, stage.width, 2, dtype=torch.float64) / stage.width * math.log(stage.base)
        positions = torch.arange(stage.positions.start, stage.positions.stop, dtype=torch.float64)
        mid = positions[:, None] / stage.compression * (-logs).exp()
        once = Ball(mid, mid.abs() * STEP * (8 + 2 * logs.abs()), ZERO)
        twice = once.map(lambda x: x.repeat_interleave(2, -1) if stage.interleaved else x.repeat(1, 2))
        self.output = twice.map(lambda x: x[:, None, None])

    def backward(self, dy: Ball) -> Gradients:
        return {}


class Rotation:
    """Fused, it rounds once. Otherwise the sine, the cosine and both products may be rounded too."""

    def __init__(self, stage: attention.Rotation, setting: Setting, x: Ball) -> None:
        self.stage, self.dtype = stage, torch.float32 if stage.fused else setting.dtype
        freqs = setting.constants[stage.angles]
        self.width = freqs.shape[-1]
        angles = freqs.new_zeros(
            *x.mid.shape[:-2], 1, self.width
        )  # rows outside every sequence stay as they are
        places = zip(stage.tokens.real(stage.layout), stage.tokens.lengths, stage.starts, strict=True)
        for place, length, start in places:
            angles[place] = freqs[self._positions(length, freqs.device) + start, 0]
        # Reducing an angle to one turn in fp32 costs about as much as rounding it did.
        error = SINE + STEP * angles.abs()
        self.cos, self.sin = (
            Ball(f(angles), error, ZERO).maybe_rounded(self.dtype) for f in (torch.cos, torch.sin)
        )
        turned = x[..., : self.width]
        self.output = self._sum(x, turned * self.cos, self._quarter_turn(turned) * self.sin)

    def _positions(self, held: int, device: torch.device) -> Tensor:
        ranks, rank = self.stage.ranks, self.stage.rank
        whole = torch.arange(held * ranks, device=device)
        return whole if ranks == 1 else whole.view(2 * ranks, held // 2)[[rank, -1 - rank]].flatten()

    def _quarter_turn(self, x: Ball) -> Ball:
        """(-b, a) for each pair (a, b)."""
        columns = torch.arange(self.width, device=x.mid.device)
        partners = columns ^ 1 if self.stage.interleaved else columns.roll(self.width // 2)
        swapped = x[..., partners]
        return Ball(swapped.mid * (columns - partners).sign(), swapped.rad, swapped.var)

    def _sum(self, whole: Ball, straight: Ball, across: Ball) -> Ball:
        turned = straight.maybe_rounded(self.dtype) + across.maybe_rounded(self.dtype)
        return Ball.join(lambda parts: torch.cat(parts, -1), [turned, whole[..., self.width :]])

    def backward(self, dy: Ball) -> Gradients:
        turned = dy[..., : self.width]
        return {
            self.stage.inputs[0]: self._sum(dy, turned * self.cos, -self._quarter_turn(turned * self.sin))
        }
