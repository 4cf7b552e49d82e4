"""The stages of attention and of rotary embeddings, and where the tokens of their sequences lie."""

import math
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal, Self

from conformance.layers.stages import Shape, Stage, Whole

Layout = Literal["sbhd", "bshd", "thd"]
BiasType = Literal["no_bias", "pre_scale_bias", "post_scale_bias", "alibi"]
SoftmaxType = Literal["vanilla", "off-by-one", "learnable"]
NO_LIMIT = -1  # on one side of a window
SINK = "softmax_offset"


@dataclass(frozen=True)
class Sequences:
    """The queries or the keys of a call. Each sequence begins with its real tokens, and padding follows."""

    lengths: list[int] = field(default_factory=list)
    rooms: list[int] = field(default_factory=list)  # the rows that each has, with its padding
    spare: int = 0  # in "thd", the rows after the last room

    @classmethod
    def of(cls, layout: str, lengths: list[int], gap: int = 0, multiple: int = 1) -> Self:
        """Each room is a `multiple`, with at least `gap` rows of padding."""
        rooms = [(length if layout == "thd" else max(lengths)) + gap for length in lengths]
        return cls(lengths, [room + -room % multiple for room in rooms])

    @property
    def totals(self) -> list[int]:
        """`cu_seqlens`."""
        return [0, *accumulate(self.lengths)]

    @property
    def offsets(self) -> list[int]:
        """`cu_seqlens_padded`."""
        return [0, *accumulate(self.rooms)]

    @property
    def slots(self) -> int:
        return max(self.rooms, default=0)

    def leading(self, layout: str) -> Shape:
        """The dimensions of a tensor before its heads."""
        batch = len(self.lengths)
        thd = (sum(self.rooms) + self.spare,)
        return {"sbhd": (self.slots, batch), "bshd": (batch, self.slots), "thd": thd}[layout]

    def real(self, layout: str) -> list[tuple[Any, ...]]:
        """For each sequence, the index of its real tokens in such a tensor."""
        if layout == "thd":
            return [(slice(at, at + n),) for at, n in zip(self.offsets, self.lengths, strict=False)]
        pairs = [(number, slice(length)) for number, length in enumerate(self.lengths)]
        return [pair if layout == "bshd" else pair[::-1] for pair in pairs]

    def turned(self, places: int) -> Self:
        """The same sequences in another order, so that no shape changes."""
        at = places % len(self.lengths)
        lengths, rooms = (one[at:] + one[:at] for one in (self.lengths, self.rooms))
        return replace(self, lengths=lengths, rooms=rooms)

    def grown(self, tokens: int) -> Self:
        lengths, rooms = ([size + tokens for size in one] for one in (self.lengths, self.rooms))
        return replace(self, lengths=lengths, rooms=rooms)

    def why_invalid(self, layout: str) -> str | None:
        if not self.lengths or len(self.lengths) != len(self.rooms):
            return "it needs a sequence, and a room for each"
        if self.spare < 0 or not all(
            0 <= n <= room for n, room in zip(self.lengths, self.rooms, strict=True)
        ):
            return "a sequence does not fit its room"
        return None if layout == "thd" or len(set(self.rooms)) == 1 else "only thd has unequal rooms"


@dataclass(frozen=True)
class Attention(Stage):
    """dropout(softmax(scores)) V. Its inputs are Q, K, V and perhaps a bias.

    Row i has its diagonal at key c, and sees the keys from c - left to c + right. It reads the constants
    "hidden", "slopes" and "keep", where the call has them.
    """

    layout: Layout
    heads: int
    queries: Sequences
    keys: Sequences
    left: int
    right: int
    bottom_right: bool
    scale: float
    softcap: float = 0.0
    bias_type: BiasType = "no_bias"
    softmax_type: SoftmaxType = "vanilla"
    dropout: float = 0.0
    ranks: int = 1  # whose partial results are added

    multiplies = True

    @property
    def wholes(self) -> list[Whole]:
        return [Whole(SINK, "sink", (self.heads,))] if self.softmax_type == "learnable" else []

    @property
    def may_drop_nan(self) -> bool:
        """A NaN in a hidden key reaches the rows of the tiles that are not skipped, and no others."""
        return True

    def shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0][:-2], self.heads * inputs[2][-1])

    def multiply_adds(self, *inputs: Shape) -> int:
        pairs = sum(map(math.prod, zip(self.queries.lengths, self.keys.lengths, strict=True)))
        return self.heads * pairs * (inputs[0][-1] + inputs[2][-1])

    def inner_elements(self, *inputs: Shape) -> int:
        return len(self.queries.lengths) * self.heads * self.queries.slots * self.keys.slots

    def diagonal(self, sequence: int) -> int:
        """c - i."""
        return self.keys.lengths[sequence] - self.queries.lengths[sequence] if self.bottom_right else 0


@dataclass(frozen=True)
class Rotation(Stage):
    """Turns pairs of columns by the constant that `angles` names, at each token's position.

    Of each sequence, a rank of several holds chunks `rank` and 2 `ranks` - 1 - `rank`.
    """

    layout: Layout
    tokens: Sequences
    starts: list[int]  # the position of each sequence's first token
    interleaved: bool
    fused: bool
    ranks: int = 1
    rank: int = 0
    angles: str = "freqs"


@dataclass(frozen=True)
class Angles(Stage):
    """position base^(-2k / width), each twice. The positions are divided by `compression`."""

    positions: range
    width: int
    base: float
    compression: float
    interleaved: bool

    def shape(self, *inputs: Shape) -> Shape:
        return len(self.positions), 1, 1, self.width

    def title(self, backward: bool) -> str:
        return "the angles"
