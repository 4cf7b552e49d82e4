"""Rotary position embeddings: the layer that gives the angles, and the function that applies them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from conformance.layers import attention_calls as calls
from conformance.layers.attention import Angles, Rotation, Sequences
from conformance.layers.description import Operand, no_keyword
from conformance.layers.operation import Operation
from conformance.layers.stages import Stage
from conformance.layers.with_attention import WithSequences


@dataclass(frozen=True)
class RotaryPositionEmbedding(Operation):
    rotary_percent: float = 1.0
    seq_len_interpolation_factor: float | None = None
    pretrained_max_position_embeddings: int | None = None
    rotary_base: float = 10000.0
    interleaved: bool = False
    max_seq_len: int = no_keyword(1)
    offset: int = no_keyword(0)

    position = 7
    without = ("rows", "repeat", "dims", "data", "sequence", "hook")

    def sizes(self) -> list[Any]:
        return [self.width]

    def operands(self) -> dict[str, Operand]:
        return {}

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return [self.max_seq_len], {"offset": self.offset} if self.offset else {}

    def for_call(self, index: int) -> Self:
        """A table that is kept from the last call is by turns too short, too long and shifted."""
        longer, later = ((0, 0), (5, 0), (0, 0), (0, 3))[index % 4]
        return replace(self, max_seq_len=self.max_seq_len + longer, offset=self.offset + later)

    def compose(self) -> list[Stage]:
        factor, pretrained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        compression = max(factor, self.max_seq_len / pretrained) if factor and pretrained else 1.0
        positions = range(self.offset, self.offset + self.max_seq_len)
        return [
            Angles((), "output", positions, self._rotated, self.rotary_base, compression, self.interleaved)
        ]

    @property
    def _rotated(self) -> int:
        return int(self.width * self.rotary_percent)

    @property
    def dtypes(self) -> dict[str, str]:
        return {"output": "fp32"}

    def clauses(self, tensor: str) -> tuple[str, str]:
        return "ROPE-1", ""

    def why_invalid(self) -> str | None:
        factors = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings, self.rotary_base
        if self.max_seq_len < 1 or any(factor is not None and not factor > 0 for factor in factors):
            return "its sizes must be positive"
        if not 0 < self.rotary_percent <= 1 or self._rotated < 2 or self._rotated % 2:
            return "it must rotate an even number of its columns"
        return super().why_invalid()

    @classmethod
    def read(cls, module: Any) -> Self:
        names = ("seq_len_interpolation_factor", "pretrained_max_position_embeddings", "rotary_base")
        found = {name: getattr(module, name) for name in names}
        return cls([2 * len(module.inv_freq)], interleaved=bool(module.interleaved), **found)

    @classmethod
    def read_call(cls, module: Any, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        length, offset = int(arguments["max_seq_len"]), int(arguments.get("offset", 0))
        return replace(cls.read(module), max_seq_len=length, offset=offset), {}


@dataclass(frozen=True)
class ApplyRotaryPosEmb(WithSequences):
    """`queries` has the tokens that this rank holds."""

    rotated: int = 2  # columns
    table: int = 0  # the rows of `freqs`; by default a few more than are needed
    starts: list[int] = field(default_factory=list)  # `start_positions`, if it is given
    interleaved: bool = False
    fused: bool = False
    cp_size: int = 1
    cp_rank: int = 0

    position = 8
    function = "apply_rotary_pos_emb"
    without = (*WithSequences.without, "made", "hook")

    @property
    def _positions_needed(self) -> int:
        return self.queries.slots * self.cp_size + max(self.starts, default=0)

    def operands(self) -> dict[str, Operand]:
        batch, rows = len(self.queries.lengths), self.table or self._positions_needed + 3
        found = {
            "input": Operand((*self.queries.leading(self.layout), self.heads, self.width)),
            "freqs": Operand((rows, 1, 1, self.rotated), "fp32", constant=True),
        }
        if self.starts:
            found["start_positions"] = Operand((batch,), "int32", True, self.starts)
        if self.layout == "thd":
            totals = [total * self.cp_size for total in self.queries.totals]
            found["cu_seqlens"] = Operand((batch + 1,), "int32", True, totals)
        return found

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        keywords = {name: tensors[name] for name in ("start_positions", "cu_seqlens") if name in tensors}
        keywords |= {} if self.layout == "sbhd" else {"tensor_format": self.layout}
        keywords |= {name: True for name in ("interleaved", "fused") if getattr(self, name)}
        keywords |= {"cp_size": self.cp_size, "cp_rank": self.cp_rank} if self.cp_size > 1 else {}
        return [tensors["input"], tensors["freqs"]], keywords

    def for_call(self, index: int) -> Self:
        return replace(super().for_call(index), starts=self.starts[::-1] if index % 2 else self.starts)

    def compose(self) -> list[Stage]:
        starts = self.starts or [0] * len(self.queries.lengths)
        form = self.interleaved, self.fused, self.cp_size, self.cp_rank
        return [Rotation(("input",), "output", self.layout, self.queries, starts, *form)]

    def clauses(self, tensor: str) -> tuple[str, str]:
        plain = self.layout != "thd" and not self.starts and self.cp_size == 1
        return "ROPE-2" if plain else "ROPE-3", ""

    def why_invalid(self) -> str | None:
        if reason := super().why_invalid():
            return reason
        lengths = self.queries.lengths
        starts = self.starts or [0] * len(lengths)
        ends = [start + n * self.cp_size for start, n in zip(starts, lengths, strict=False) if n]
        reasons = {
            "it must rotate an even number of its columns": self.rotated not in range(2, self.width + 1, 2),
            "only thd has sequences of unequal lengths": lengths != self.queries.rooms,
            "each sequence needs a start of at least 0": len(starts) != len(lengths) or min(starts) < 0,
            "the rank lies outside its group": not 0 <= self.cp_rank < self.cp_size,
            "a rank holds two equal chunks of a sequence": self.cp_size > 1 and any(n % 2 for n in lengths),
            "freqs lacks a position": self.table and self.table < max(ends, default=0),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    @classmethod
    def read_call(cls, module: Any, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        x, freqs, layout = arguments["t"], arguments["freqs"], arguments.get("tensor_format", "sbhd")
        ranks, starts = int(arguments.get("cp_size", 1)), arguments.get("start_positions")
        if freqs.element_size() != 4:
            raise ValueError(f"its angles are {freqs.dtype}, and not fp32")
        tokens = calls.whole_sequences(layout, x)
        if layout == "thd":
            lengths = [length // ranks for length in calls.differences(arguments["cu_seqlens"])]
            tokens = Sequences(lengths, lengths, len(x) - sum(lengths))
        layer = cls(
            [x.shape[-1]],
            layout,
            x.shape[-2],
            tokens,
            rotated=freqs.shape[-1],
            table=len(freqs),
            starts=[] if starts is None else starts.tolist(),
            interleaved=bool(arguments.get("interleaved")),
            fused=bool(arguments.get("fused")),
            cp_size=ranks,
            cp_rank=int(arguments.get("cp_rank", 0)),
        )
        return layer, {"input": x, "freqs": freqs}
