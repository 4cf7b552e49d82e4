"""The values that attention and rotary embeddings are fed. Like every distribution, these never change."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.engine.inputs.bitstream import Shape, Stream
from conformance.engine.inputs.distributions import Normal

# Their product is below the finite values that stand for a mask, before and after the usual scales.
FAR_QUERY, FAR_KEY = 512.0, 256.0


class AttentionInputs(Normal):
    """Each value of the option `scores` is a method, which gets a sequence as [tokens, heads, width]."""

    def sink(self, s: Stream, shape: Shape) -> Tensor:
        return s.normal(shape) + 1

    def operand(self, s: Stream, shape: Shape, name: str, layer: Any) -> Tensor:
        if name == "hidden":
            hidden = self._hidden(s, shape)
            if self.case.scores == "mask":
                hidden[..., 2:3, :] = 1  # a row that sees nothing
            return hidden
        if name == "slopes":
            return s.integers(shape, 1, 96) / 256
        if name == "bias":
            blocked = self._hidden(s, shape).bool() & (self.case.scores == "blocked")
            return s.normal(shape).masked_fill(blocked, -math.inf)
        by_head = (*shape[:-1], layer.heads, layer.value_width) if name == "grad_output" else shape
        values = torch.full(by_head, math.nan, dtype=torch.float64) if self.case.poison else s.normal(by_head)
        side = layer.keys if name in ("key", "value") else layer.queries
        for place in side.real(layer.layout):
            values[place] = getattr(self, f"_{self.case.scores}")(s, tuple(values[place].shape), name)
        return values.view(shape)

    @staticmethod
    def _hidden(s: Stream, shape: Shape) -> Tensor:
        """A third of the keys, and for some rows the whole first half. Every row keeps its last key."""
        hidden = (s.integers(shape, 0, 2) == 0).double()
        hidden[..., 1::3, : shape[-1] // 2 + 1] = 1
        hidden[..., -1:] = 0
        return hidden

    def _normal(self, s: Stream, shape: Shape, name: str) -> Tensor:
        return s.normal(shape) + (0.25 if name == "value" else 0)

    _blocked = _normal

    def _positive(self, s: Stream, shape: Shape, name: str) -> Tensor:
        """Sums of one sign, in which a narrow accumulator cannot hide."""
        return s.normal(shape) if name in ("query", "key") else s.normal(shape).abs() + 0.5

    def _peaked(self, s: Stream, shape: Shape, name: str) -> Tensor:
        """A few keys take all the weight, and a row's largest score may come in any tile."""
        return s.normal(shape) * (4 if name in ("query", "key") else 1)

    def _rising(self, s: Stream, shape: Shape, name: str) -> Tensor:
        """Scores that rise from key to key in some rows and fall in others, at several rates."""
        values = self._normal(s, shape, name)
        if name == "query":
            values[..., 0] = s.powers(shape[:-1], -1, 5) * s.signs(shape[:-1])
        elif name == "key":
            values[..., 0] = torch.arange(shape[0])[:, None] / 8
        return values

    def _far(self, s: Stream, shape: Shape, name: str, sign: int) -> Tensor:
        """Ordinary scores, all moved by one amount. They are exact in fp32."""
        if name not in ("query", "key"):
            return self._normal(s, shape, name)
        values = s.integers(shape, -6, 6) / 4
        values[..., -1] = sign * FAR_QUERY if name == "query" else FAR_KEY
        return values

    def _negative(self, s: Stream, shape: Shape, name: str) -> Tensor:
        return self._far(s, shape, name, -1)

    def _large(self, s: Stream, shape: Shape, name: str) -> Tensor:
        return self._far(s, shape, name, 1)

    def _mask(self, s: Stream, shape: Shape, name: str) -> Tensor:
        """Every score is 0, and each token has a column of its own, until the columns run out.

        So a row of the output and of dQ lists the keys that it saw, and a row of dV and of dK the queries
        that saw it. Queries and keys use different halves of their columns, and the last column of V and of
        dO keeps every dS from vanishing.
        """
        tokens, heads, width = shape
        half = width // 2
        first, count = {"query": (0, half), "key": (half, half)}.get(name, (0, width - 1))
        values, numbers = torch.zeros(shape, dtype=torch.float64), torch.arange(tokens)[:, None]
        columns = first + (numbers + s.integers((heads,), 0, count - 1).long()) % count
        values.scatter_(
            -1, columns[..., None], (1.0 + numbers // count % 4).double().expand(-1, heads)[..., None]
        )
        if name in ("value", "grad_output"):
            values[..., -1] = s.signs((tokens, heads)) * 2
        return values

    def _onehot(self, s: Stream, shape: Shape, name: str) -> Tensor:
        """A key spells its number in signs, and a query that of an earlier key, whose value is its output."""
        if name not in ("query", "key"):
            return s.integers(shape, -8, 8)
        numbers = torch.arange(shape[0])[:, None].expand(shape[:2])
        if name == "query":
            numbers = s.integers(shape[:2], 0, 2**20).long() % (numbers + 1)
        bits = min(shape[-1], 12)
        values = torch.zeros(shape, dtype=torch.float64)
        values[..., :bits] = ((numbers[..., None] >> torch.arange(bits)) % 2 * 2 - 1).double()
        return values * (32 if name == "query" else 16)


class RotationInputs(Normal):
    def operand(self, s: Stream, shape: Shape, name: str, layer: Any) -> Tensor:
        """The angles of each call have frequencies of their own, from about 1 down to about 2^-12."""
        if name != "freqs":
            return super().operand(s, shape, name, layer)
        pairs = shape[-1] // 2
        frequencies = s.integers((pairs,), 2**19, 2**20) / (1 << 20 + torch.arange(pairs) * 12 // pairs)
        angles = torch.arange(shape[0])[:, None] * frequencies
        return (angles.repeat_interleave(2, -1) if layer.interleaved else angles.repeat(1, 2)).view(shape)


class CompositeInputs(AttentionInputs):
    """Padding holds tokens like any others, since a projection's gradient sums over every row."""

    def operand(self, s: Stream, shape: Shape, name: str, layer: Any) -> Tensor:
        if name.endswith("freqs"):
            return RotationInputs(self.case).operand(s, shape, "freqs", layer)
        if name in ("input", "encoder_output", "grad_output"):
            return Normal.operand(self, s, shape, name, layer)
        return super().operand(s, shape, name, layer)
