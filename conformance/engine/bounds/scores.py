"""The scores of one sequence: which keys each row sees, and how much error each score may have."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.engine.bounds.balls import STEP, Ball, Sum
from conformance.engine.bounds.setting import Setting
from conformance.engine.floats import SMALLEST_NORMAL, U32
from conformance.layers.attention import NO_LIMIT, SINK, Attention

TF32 = 2.0**-10  # the relative error of an operand that is cut to it
APPROXIMATE_TANH = 2.0**-11  # the relative error of PTX's tanh.approx.f32
# A rounding's variance, relative to the square of the unit roundoff, over evenly spread exponents.
ROUNDING_VARIANCE = 1 / (8 * math.log(2))


@dataclass(frozen=True)
class Roundings:
    """Of a value whose exponent is not known, since it may be scaled before it is rounded."""

    dtype: torch.dtype
    tf32: bool
    narrow_scores: bool

    @classmethod
    def of(cls, setting: Setting) -> "Roundings":
        wide = setting.dtype == torch.float32
        return cls(setting.dtype, setting.tf32 and wide, setting.narrow_scores and not wide)

    @property
    def unit(self) -> float:
        return torch.finfo(self.dtype).eps / 2

    @property
    def tiny(self) -> float:
        info = torch.finfo(self.dtype)
        return max(info.tiny * self.unit, SMALLEST_NORMAL)

    def underflow(self, size: Tensor) -> Tensor:
        return size.clamp_max(self.tiny)

    def error(self, size: Tensor, count: int = 1) -> Tensor:
        """Of so many roundings of a value of at most that size."""
        return ((1 + self.unit) ** count - 1) * size + count * self.underflow(size)

    def variance(self, values: Tensor, count: int = 1) -> Tensor:
        return count * ROUNDING_VARIANCE * (self.unit * values) ** 2 + self.underflow(values.abs()) ** 2 / 3

    def slip(self, terms: int) -> float:
        """The error of a product's sum, relative to the sum of its terms' magnitudes, with a few scalings."""
        return (terms + 4) * STEP + self.tf32 * TF32 * (2 + TF32)


def default_slopes(heads: int) -> list[float]:
    """Those of the next lower power of two, and then every other one of twice as many heads."""
    power = 1 << heads.bit_length() - 1
    twice = [2 ** (-4 * k / power) for k in range(1, 2 * power + 1)]
    return [*twice[1::2], *twice[::2]][:heads]


class Scores:
    """`mid` is -inf where a key is hidden. Tensors broadcast to [heads, queries, keys]."""

    def __init__(
        self,
        stage: Attention,
        setting: Setting,
        number: int,
        q: Tensor,
        k: Tensor,
        bias: Tensor | None = None,
    ) -> None:
        self.stage, self.setting, self.number = stage, setting, number
        self.roundings, self.drops = Roundings.of(setting), bool(stage.dropout)
        self._size = q.shape[1], k.shape[1]
        rows, keys = (torch.arange(size, device=q.device) for size in self._size)
        distance = keys - (rows + stage.diagonal(number))[:, None]
        visible = self._visible(distance)
        if bias is not None:
            bias = bias[self.place_in(bias.shape)]
            if stage.bias_type == "post_scale_bias":
                visible = visible & (bias != -math.inf)
            bias = bias.where(visible, 0)

        product = self.product(q, k)
        self.mid, self.rad, self.var = product.mid, product.error, torch.zeros_like(product.mid)
        if self.roundings.narrow_scores:  # one operand may be scaled first, and rounded
            self.rad = self.rad + self.roundings.unit * product.magnitude
            self.var = self.roundings.variance(q) @ (k**2).mT
        self._round()
        if stage.bias_type == "pre_scale_bias" and bias is not None:
            self._add(bias)
        self.mid, self.rad, self.var = (
            self.mid * stage.scale,
            self.rad * abs(stage.scale),
            self.var * stage.scale**2,
        )
        self._round()
        # Of the score as a function of Q K^T, with its error.
        self.slope: tuple[Tensor | float, Tensor | float] = stage.scale, 2 * STEP * abs(stage.scale)
        self.slope_var: Tensor | float = 0.0
        if stage.softcap:
            self._cap(stage.softcap)
        if stage.bias_type == "post_scale_bias" and bias is not None:
            self._add(bias)
        if stage.bias_type == "alibi":
            self._add_alibi(distance)
        self.mid, self.rad = self.mid.where(visible, -math.inf), self.rad.where(visible, 0)

    @property
    def p_roundings(self) -> int:
        """Dropout may round its factor, and its product."""
        return 1 + self.roundings.narrow_scores + 2 * self.drops + self.merges

    @property
    def ds_roundings(self) -> int:
        """With 16-bit scores, the gradient may be rounded again at each step on its way to Q K^T."""
        return (3 + 3 * bool(self.stage.softcap) if self.roundings.narrow_scores else 1) + self.merges

    @property
    def merges(self) -> int:
        """Each further rank may round a partial sum twice, which errs no more than rounding its terms."""
        return 2 * (self.stage.ranks - 1)

    @property
    def kept(self) -> Tensor | float:
        """What dropout multiplies each weight by."""
        if not self.drops:
            return 1.0
        keep, rate = self.setting.constants["keep"], self.stage.dropout
        return keep[self.place_in(keep.shape)] / (1 - rate if rate < 1 else 1)

    def place_in(self, shape: torch.Size) -> tuple[int | slice, ...]:
        """This sequence's part of a tensor that broadcasts to [b, heads, s_q, s_kv]."""
        return (self.number if shape[0] > 1 else 0, slice(None), *(slice(size) for size in self._size))

    def product(self, a: Tensor, b: Tensor) -> Sum:
        """a b^T for each head."""
        return self.setting.product(Ball.exact(a.contiguous()), Ball.exact(b.mT.contiguous()))

    def with_sink(self) -> tuple[Tensor, Tensor]:
        """The scores and their errors, with the sink as one more key."""
        heads, rows, _ = self.mid.shape
        sink = self.mid.new_full((heads,), -math.inf if self.stage.softmax_type == "vanilla" else 0.0)
        sink = self.setting.wholes.get(SINK, sink)[:, None, None].expand(heads, rows, 1)
        error = self.roundings.error(sink.abs().nan_to_num(0, 0), self.roundings.narrow_scores)
        return torch.cat([self.mid, sink], -1), torch.cat([self.rad, error], -1)

    def _visible(self, distance: Tensor) -> Tensor:
        stage, visible = self.stage, torch.ones_like(distance, dtype=torch.bool)
        if stage.left != NO_LIMIT:
            visible &= distance >= -stage.left
        if stage.right != NO_LIMIT:
            visible &= distance <= stage.right
        hidden = self.setting.constants.get("hidden")
        return visible if hidden is None else visible & (hidden[self.place_in(hidden.shape)] == 0)

    def _round(self, count: int = 1) -> None:
        """After so many operations. A 16-bit score that overflows leaves nothing known."""
        reach = self.mid.abs() + self.rad
        self.rad = self.rad + count * U32 * reach
        if self.roundings.narrow_scores:
            self.rad = self.rad + self.roundings.error(reach, count)
            self.rad = self.rad.masked_fill(reach > torch.finfo(self.roundings.dtype).max, math.nan)
            self.var = self.var + self.roundings.variance(self.mid, count)

    def _add(self, term: Tensor) -> None:
        """The term may be scaled on its own, as a kernel that works in base 2 does."""
        self.mid, self.rad = self.mid + term, self.rad + STEP * term.abs()
        self._round()

    def _cap(self, cap: float) -> None:
        self._round()
        tanh = Ball(self.mid / cap, self.rad / cap, self.var / cap**2).through(torch.tanh)
        # 1 - 2 / (exp(2x) + 1) cancels near 0. Only 16-bit results can afford the GPU's own tanh.
        approximate = APPROXIMATE_TANH * (self.roundings.dtype != torch.float32) * tanh.mid.abs()
        self.mid, self.rad = tanh.mid * cap, (tanh.rad + 4 * STEP + approximate) * cap
        self.var = (tanh.var + approximate**2 / 3) * cap**2
        self._round(2)
        error, scale = self.rad / cap, self.stage.scale
        self.slope = (1 - tanh.mid**2) * scale, (error * (2 * tanh.mid.abs() + error) + 4 * STEP) * abs(scale)
        self.slope_var = self.var * (2 * tanh.mid * scale / cap) ** 2

    def _add_alibi(self, distance: Tensor) -> None:
        heads, slopes = self.stage.heads, self.setting.constants.get("slopes")
        slopes = self.mid.new_tensor(default_slopes(heads)) if slopes is None else slopes
        slopes = (slopes[self.number] if slopes.ndim > 1 else slopes)[:, None, None]
        term = -slopes * distance.abs()
        # A slope may be a power that is taken in fp32, and a row may count from key 0 and not from c.
        self.rad = self.rad + slopes.abs() * (heads * U32 * distance.abs() + 2 * STEP * max(self._size))
        if self.roundings.narrow_scores:
            self.rad = self.rad + self.roundings.error(term.abs())
            self.var = self.var + self.roundings.variance(term)
        self._add(term)
