"""What every layer with attention has in common: its sequences, its mask and the terms of its scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from conformance.layers.attention import NO_LIMIT, Attention, BiasType, Layout, Sequences, SoftmaxType
from conformance.layers.description import Operand
from conformance.layers.operation import Operation
from conformance.layers.stages import Shape

MaskType = Literal[
    "no_mask",
    "causal",
    "causal_bottom_right",
    "padding",
    "padding_causal",
    "padding_causal_bottom_right",
    "arbitrary",
]
GROWTH = 4  # tokens


@dataclass(frozen=True)
class WithSequences(Operation):
    """`shape` is the width of a head."""

    layout: Layout = "sbhd"
    heads: int = 1
    queries: Sequences = field(default_factory=Sequences)
    grows: bool = False  # in a case, every other call has longer sequences

    def keywords(self) -> dict[str, Any]:
        return {}

    def changed(self, sequences: Sequences, index: int) -> Sequences:
        return sequences.turned(index).grown(GROWTH if self.grows and index % 2 else 0)

    def for_call(self, index: int) -> Self:
        return replace(self, queries=self.changed(self.queries, index))

    def why_invalid(self) -> str | None:
        if len(self.shape) != 1 or min(self.heads, *self.shape) < 1:
            return "its sizes must be positive"
        return self.queries.why_invalid(self.layout)


@dataclass(frozen=True)
class WithAttention(WithSequences):
    kv_heads: int = 1
    value_width: int = 1
    keys: Sequences = field(default_factory=Sequences)
    attn_mask_type: MaskType = "causal"
    window: list[int] = field(default_factory=list)  # `window_size`, if it is given
    bottom_right_diagonal: bool | None = None
    lengths_in_mask: bool = False  # padding is given as `attention_mask`, and not as `cu_seqlens`
    softmax_scale: float | None = None
    softcap: float = 0.0
    softmax_type: SoftmaxType = "vanilla"
    bias_type: BiasType = "no_bias"
    # Which dimensions of [b, h, s_q, s_kv] each has; a 1 is broadcast.
    bias_spread: str = "1hss"
    mask_spread: str = "1hss"
    slopes: Literal["", "h", "bh"] = ""  # the dimensions of `alibi_slopes`, if it is given
    attention_dropout: float = 0.0
    training: bool = True
    checkpoint: bool = False  # `checkpoint_core_attention`
    context_ranks: int = 1  # that share each sequence, in a case

    @property
    def padded(self) -> bool:
        return self.attn_mask_type.startswith("padding")

    @property
    def cross(self) -> bool:
        return self.queries != self.keys

    @property
    def drops(self) -> bool:
        return bool(self.attention_dropout) and self.training

    @property
    def has_bias(self) -> bool:
        return self.bias_type.endswith("scale_bias")

    def for_call(self, index: int) -> Self:
        return replace(super().for_call(index), keys=self.changed(self.keys, index))

    def scores_shape(self, spread: str = "bhss") -> Shape:
        whole = len(self.queries.lengths), self.heads, self.queries.slots, self.keys.slots
        return tuple(1 if letter == "1" else size for letter, size in zip(spread, whole, strict=True))

    def attention(self, inputs: tuple[str, ...], output: str) -> Attention:
        """The mask's type wins over the window and the diagonal."""
        left, right = self.window or (NO_LIMIT, NO_LIMIT)
        bottom_right = self.bottom_right_diagonal is not False
        if "causal" in self.attn_mask_type:
            right, bottom_right = 0, self.attn_mask_type.endswith("bottom_right")
        elif (left, right) == (NO_LIMIT, 0):
            right = NO_LIMIT
        scale = self.width**-0.5 if self.softmax_scale is None else self.softmax_scale
        geometry = self.layout, self.heads, self.queries, self.keys, left, right, bottom_right
        dropout = self.attention_dropout if self.training else 0.0
        terms = scale, self.softcap, self.bias_type, self.softmax_type, dropout
        return Attention(inputs, output, *geometry, *terms, ranks=self.context_ranks)

    def score_operands(self) -> dict[str, Operand]:
        """The bias, the masks, the offsets and the slopes."""
        found = {"bias": Operand(self.scores_shape(self.bias_spread))} if self.has_bias else {}
        if self.attn_mask_type == "arbitrary":
            found["hidden"] = Operand(self.scores_shape(self.mask_spread), "bool", constant=True)
        if self.slopes:
            found["slopes"] = Operand(self.scores_shape()[2 - len(self.slopes) : 2], "fp32", constant=True)
        gaps = any(side.lengths != side.rooms for side in (self.queries, self.keys))
        for side, one in (("q", self.queries), ("kv", self.keys)) if self.padded else ():
            batch = len(one.lengths)
            if self.lengths_in_mask:
                padding = [[slot >= length for slot in range(one.slots)] for length in one.lengths]
                if side == "q" or self.cross:
                    found[f"padding_{side}"] = Operand((batch, 1, 1, one.slots), "bool", True, padding)
                continue
            found[f"cu_seqlens_{side}"] = Operand((batch + 1,), "int32", True, one.totals)
            if self.layout == "thd" and gaps:
                found[f"cu_seqlens_{side}_padded"] = Operand((batch + 1,), "int32", True, one.offsets)
        return found

    def score_keywords(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Those of forward that pass `score_operands`."""
        found = {name: tensor for name, tensor in tensors.items() if name.startswith("cu_seqlens")}
        if masks := [tensors[name] for name in ("hidden", "padding_q", "padding_kv") if name in tensors]:
            found["attention_mask"] = tuple(masks) if masks[1:] else masks[0]
        if self.layout == "thd":
            found |= {"max_seqlen_q": self.queries.slots, "max_seqlen_kv": self.keys.slots}
        if "cu_seqlens_q_padded" in found:
            found["pad_between_seqs"] = True
        if self.bias_type != "no_bias":
            found["core_attention_bias_type"] = self.bias_type
        names = {"bias": "core_attention_bias", "slopes": "alibi_slopes"}
        found |= {keyword: tensors[name] for name, keyword in names.items() if name in tensors}
        return found | ({"checkpoint_core_attention": True} if self.checkpoint else {})

    def why_invalid(self) -> str | None:
        if reason := super().why_invalid() or self.keys.why_invalid(self.layout):
            return reason
        sides, spreads = (self.queries, self.keys), (self.bias_spread, self.mask_spread)
        reasons = {
            "its sizes must be positive": min(self.kv_heads, self.value_width) < 1,
            "the heads must be a multiple of the groups": self.heads % max(self.kv_heads, 1),
            "queries and keys need as many sequences": len(self.queries.lengths) != len(self.keys.lengths),
            "thd needs cu_seqlens": self.layout == "thd" and (self.lengths_in_mask or not self.padded),
            "thd takes no bias": self.layout == "thd" and self.has_bias,
            "unequal lengths and gaps need padding": not self.padded
            and any(side.lengths != side.rooms for side in sides),
            "a window has two sides, each at least -1": len(self.window) not in (0, 2)
            or min(self.window, default=0) < NO_LIMIT,
            "a spread has four letters": any(len(spread) != 4 for spread in spreads),
            "slopes need ALiBi": self.slopes and self.bias_type != "alibi",
            "the soft cap is negative": not self.softcap >= 0,
            "the dropout rate lies between 0 and 1": not 0 <= self.attention_dropout <= 1,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)
