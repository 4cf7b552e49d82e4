"""The input distributions. Each differs from `Normal` only where its name says.

A case id must give the same bits in every release, so a distribution never changes; a test pins each.
"""

import math

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.engine.floats import DTYPES
from conformance.engine.inputs.bitstream import Shape, Stream
from conformance.layers.description import Layer
from conformance.layers.layer_options import TUNED_ACTIVATION


class Normal:
    """Noise everywhere: gamma is not 1 and has a zero, biases are not 0, and dY is not uniform."""

    def __init__(self, case: Case) -> None:
        self.case, self.layer = case, case.description

    def input(self, s: Stream, shape: Shape) -> Tensor:
        return s.normal(shape) + 0.25

    def operand(self, s: Stream, shape: Shape, name: str, layer: Layer) -> Tensor:
        """An input, a constant or "grad_output" of the call that `layer` describes."""
        return self.grad_output(s, shape) if name == "grad_output" else self.input(s, shape)

    def grad(self, s: Stream, shape: Shape) -> Tensor:
        """A gradient that comes from outside, or what `main_grad` holds at first."""
        return s.normal(shape)

    def grad_output(self, s: Stream, shape: Shape) -> Tensor:
        return self.grad(s, shape)

    def weight(self, s: Stream, shape: Shape) -> Tensor:
        return s.normal(shape) / math.sqrt(shape[-1])

    def bias(self, s: Stream, shape: Shape) -> Tensor:
        return s.normal(shape) / 2

    def gamma(self, s: Stream, shape: Shape) -> Tensor:
        """The effective gamma, whether or not the parameter is zero-centred."""
        values = 1 + s.normal(shape) / 2
        values[5::29] = 0
        return values

    def beta(self, s: Stream, shape: Shape) -> Tensor:
        return s.normal(shape) / 2

    def finish(self, wholes: dict[str, Tensor]) -> None:
        """Edits the parameters together."""


class Integers(Normal):
    """Sums that are exact in fp32, in any order, but not in 16 bits.

    Before a norm, half of each row is +c and half is -c, which normalises to +-1 and leaves the GEMMs
    behind it with almost exact inputs.
    """

    def _small(self, s: Stream, shape: Shape) -> Tensor:
        if self.case.fp8:  # exact even in Hopper's FP8 accumulator
            return s.integers(shape, -1, 1)
        longest = max(self.case.widest, sum(self.case.m_splits) * self.case.repeat * self.case.micro)
        largest = max(1, min(31, math.isqrt(2**22 // longest)))
        return s.integers(shape, -largest, largest)

    def input(self, s: Stream, shape: Shape) -> Tensor:
        if not self.layer.norm:
            return self._small(s, shape)
        signs = (s.permutations(*shape) % 2 * 2 - 1).double()
        return signs * s.powers((shape[0], 1), 5, 7)

    def grad(self, s: Stream, shape: Shape) -> Tensor:
        return self._small(s, shape) / (64 if self.layer.norm else 1)

    def weight(self, s: Stream, shape: Shape) -> Tensor:
        return self._small(s, shape) / (512 if self.layer.activation_stage else 1)

    def bias(self, s: Stream, shape: Shape) -> Tensor:
        return self._small(s, shape) / (16 if self.layer.activation_stage else 1)

    def gamma(self, s: Stream, shape: Shape) -> Tensor:
        return s.integers(shape, 1, 4) * s.signs(shape)

    def beta(self, s: Stream, shape: Shape) -> Tensor:
        return s.integers(shape, -2, 2) + 0.5


class Shifted(Normal):
    """A mean far larger than the spread."""

    def input(self, s: Stream, shape: Shape) -> Tensor:
        ratio = {"bf16": 64, "fp16": 512, "fp32": 2048}[self.case.dtype]
        return 100 * s.signs((shape[0], 1)) * (1 + s.normal(shape) / ratio)


class Constant(Normal):
    """Every other row is constant."""

    def input(self, s: Stream, shape: Shape) -> Tensor:
        values = super().input(s, shape)
        values[::2] = values[::2, :1] * (1e4 if shape[1] == 1 else 1)
        return values


class Tiny(Normal):
    """Inputs at the bottom of the range: subnormal in fp16, and near 1e-36 otherwise."""

    def input(self, s: Stream, shape: Shape) -> Tensor:
        return super().input(s, shape) * (2.0**-17 if self.case.dtype == "fp16" else 2.0**-119)

    def weight(self, s: Stream, shape: Shape) -> Tensor:
        lift = 1 if self.layer.norm else 2**10 if self.case.dtype == "fp16" else 2**20
        return super().weight(s, shape) * lift

    def bias(self, s: Stream, shape: Shape) -> Tensor:
        return super().bias(s, shape) * (1 if self.layer.norm else 0)


class Small(Normal):
    """Rows whose variance is near eps."""

    def input(self, s: Stream, shape: Shape) -> Tensor:
        eps = float(self.case.eps) or 1e-8
        return super().input(s, shape) * math.sqrt(eps) * s.powers((shape[0], 1), -2, 1)


class Large(Normal):
    """Inputs whose squares overflow fp16; in the other dtypes, inputs that do so themselves."""

    def input(self, s: Stream, shape: Shape) -> Tensor:
        return super().input(s, shape) * (300 if self.case.dtype == "fp16" else 2.0**24)


class Ragged(Normal):
    """Magnitudes that differ by row, by block of columns and by expert."""

    def input(self, s: Stream, shape: Shape) -> Tensor:
        blocks = s.powers((shape[1] // 16 + 1,), -2, 2).repeat_interleave(16)[: shape[1]]
        return super().input(s, shape) * s.powers((shape[0], 1), -5, 3) * blocks

    def grad_output(self, s: Stream, shape: Shape) -> Tensor:
        return super().grad_output(s, shape) * s.powers((shape[0], 1), -6, 0)

    def weight(self, s: Stream, shape: Shape) -> Tensor:
        return super().weight(s, shape) * s.powers((shape[0], 1, 1), -4, 1)


class Striped(Normal):
    """Neighbouring columns that no FP8 scale can serve together, and that a columnwise form keeps apart."""

    @staticmethod
    def _stripes(values: Tensor) -> Tensor:
        values[:, 3::8] *= 2.0**20
        return values

    def input(self, s: Stream, shape: Shape) -> Tensor:
        return self._stripes(super().input(s, shape))

    def grad_output(self, s: Stream, shape: Shape) -> Tensor:
        return self._stripes(super().grad_output(s, shape))


class Nonfinite(Normal):
    """A NaN and an infinity, which must show where they belong and nowhere else."""

    def input(self, s: Stream, shape: Shape) -> Tensor:
        values = super().input(s, shape)
        if shape[0] > 2:
            values[0, 0], values[-1, -1] = math.inf, math.nan
        return values

    def grad_output(self, s: Stream, shape: Shape) -> Tensor:
        values = super().grad_output(s, shape)
        if shape[0] > 3:
            values[shape[0] // 2, 0] = -math.inf
        return values


class Zeros(Normal):
    """Rows, columns and a block of zeros, next to ordinary values."""

    @staticmethod
    def _holes(values: Tensor) -> Tensor:
        rows, columns = values.shape[-2:]
        values[..., 1::3, :] = 0
        values[..., 2::5] = 0
        values[..., : rows // 2, : columns // 2] = 0
        return values

    def input(self, s: Stream, shape: Shape) -> Tensor:
        return self._holes(super().input(s, shape))

    def grad_output(self, s: Stream, shape: Shape) -> Tensor:
        return self._holes(super().grad_output(s, shape)).flip(-1)

    def weight(self, s: Stream, shape: Shape) -> Tensor:
        return self._holes(super().weight(s, shape))


class Outlier(Normal):
    """The largest magnitude is negative and comes last, where a dropped tail loses it."""

    def input(self, s: Stream, shape: Shape) -> Tensor:
        values = super().input(s, shape)
        values[-1:, -1] = -500
        return values

    def grad_output(self, s: Stream, shape: Shape) -> Tensor:
        values = super().grad_output(s, shape)
        values[-1:, -1] = -40
        return values


class Edges(Normal):
    """Values just either side of powers of two, and of 448, the largest E4M3."""

    def input(self, s: Stream, shape: Shape) -> Tensor:
        centres = torch.where(s.integers(shape, 0, 15) == 0, 448, s.powers(shape, -3, 5))
        nudges = s.integers(shape, -2, 2) * torch.finfo(DTYPES[self.case.dtype]).eps / 2
        return centres * (1 + nudges) * s.signs(shape)


class Positive(Normal):
    """Sums of one sign, in which a biased or narrow accumulator cannot hide."""

    def input(self, s: Stream, shape: Shape) -> Tensor:
        return s.normal(shape).abs() + 0.5

    def grad(self, s: Stream, shape: Shape) -> Tensor:
        return (s.normal(shape).abs() + 0.5) / 4

    def weight(self, s: Stream, shape: Shape) -> Tensor:
        return (s.normal(shape).abs() + 0.5) / shape[-1]

    def beta(self, s: Stream, shape: Shape) -> Tensor:
        return s.normal(shape).abs()


class Overflow(Normal):
    """Exact sums, of which some are too large for fp16. All are multiples of 4,096, before a small bias."""

    def input(self, s: Stream, shape: Shape) -> Tensor:
        return s.integers(shape, -3, 3) * 64

    grad = weight = input

    def bias(self, s: Stream, shape: Shape) -> Tensor:
        return s.integers(shape, -8, 8)  # too small to bring a product back into range


class Select(Normal):
    """A probe of the norm and the activation: each row of a weight picks one input, so GEMMs are exact."""

    def weight(self, s: Stream, shape: Shape) -> Tensor:
        _, out, width = shape
        picked = s.permutations(1, width)[0][torch.arange(out) % width]
        values = torch.zeros(shape, dtype=torch.float64)
        values[:, torch.arange(out), picked] = s.signs((out,))
        return values

    def finish(self, wholes: dict[str, Tensor]) -> None:
        for name in wholes.keys() & {"bias0", "bias1"}:
            wholes[name][:, ::2] = 0  # half of the results show a stage with no further rounding


class Kinks(Select, Integers):
    """A probe of the activation alone: exact inputs that sweep its range and sit on each of its corners."""

    def grad(self, s: Stream, shape: Shape) -> Tensor:
        return s.powers(shape, -3, 0) * s.signs(shape)

    def bias(self, s: Stream, shape: Shape) -> Tensor:
        return s.integers(shape, -48, 48) / 8

    def finish(self, wholes: dict[str, Tensor]) -> None:
        limit = TUNED_ACTIVATION["limit"] if self.case.tuned else 7.0
        wholes["weight0"][:, 3::7] = 0
        if "bias0" in wholes:
            corners = torch.tensor([limit, 0, -limit, 40, -40, 100, -100], dtype=torch.float64)
            chosen = wholes["bias0"][0, 3::7]
            chosen.copy_(corners[torch.arange(len(chosen)) % len(corners)])
        if "bias1" in wholes:
            wholes["bias1"].zero_()


_KINDS: list[type[Normal]] = [Normal, *Normal.__subclasses__(), Kinks]
DISTRIBUTIONS = {kind.__name__.lower(): kind for kind in _KINDS}
