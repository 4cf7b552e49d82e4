"""output = dropout(softmax(scale query key^T)) value, under a mask."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from conformance.layers import attention_calls as calls
from conformance.layers.attention import NO_LIMIT, SINK, Sequences
from conformance.layers.description import Operand
from conformance.layers.recipes import Code
from conformance.layers.stages import Stage
from conformance.layers.with_attention import WithAttention

QKV = ("query", "key", "value")
PACKINGS = {"heads": (QKV, -2), "columns": (QKV, -1), "kv": (QKV[1:], -1)}
FEWEST_ROWS = 64  # of all heads together. The errors within a row are correlated.
DEFAULTS: dict[str, Any] = {
    "attention_dropout": 0.0,
    "qkv_format": "sbhd",
    "attn_mask_type": "causal",
    "softcap": 0.0,
    "attention_type": "self",
    "softmax_type": "vanilla",
}


@dataclass(frozen=True)
class DotProductAttention(WithAttention):
    # Only a case sets these.
    packed: Literal["off", "heads", "columns", "kv", "qkv_layer", "kv_layer"] = "off"
    per_call: bool = False  # forward overrules the constructor
    company: Literal["off", "mask", "lengths", "layer"] = "off"
    focus: str = ""  # the clause that the case's data are made for
    ordinary: bool = True  # its data are not a probe

    position = 6

    def operands(self) -> dict[str, Operand]:
        queries, keys = self.queries.leading(self.layout), self.keys.leading(self.layout)
        return {
            "query": Operand((*queries, self.heads, self.width)),
            "key": Operand((*keys, self.kv_heads, self.width)),
            "value": Operand((*keys, self.kv_heads, self.value_width)),
        } | self.score_operands()

    def compose(self) -> list[Stage]:
        return [self.attention(tuple(self.inputs), "output")]

    @property
    def dtypes(self) -> dict[str, str]:
        return super().dtypes | {SINK: "fp32"}

    @property
    def packing(self) -> tuple[tuple[str, ...], int]:
        return PACKINGS.get(self.packed, ((), 0))

    def sizes(self) -> list[Any]:
        return [self.heads, self.width if self.width == self.value_width else (self.width, self.value_width)]

    def _either_way(self) -> dict[str, Any]:
        """What both the constructor and forward take."""
        return {
            "qkv_format": self.layout,
            "attn_mask_type": self.attn_mask_type,
            "window_size": tuple(self.window) or None,
            "bottom_right_diagonal": self.bottom_right_diagonal,
            "softcap": self.softcap,
        }

    def keywords(self) -> dict[str, Any]:
        overruled = {
            "qkv_format": "bshd" if self.layout == "sbhd" else "sbhd",
            "attn_mask_type": "no_mask" if "causal" in self.attn_mask_type else "causal",
            "window_size": (2, 1) if "causal" in self.attn_mask_type else (2, 0),
            "softcap": 1.0 if self.softcap else 0.0,
        }
        found = {
            "num_gqa_groups": None if self.kv_heads == self.heads else self.kv_heads,
            "attention_dropout": self.attention_dropout,
            **(overruled if self.per_call else self._either_way()),
            "attention_type": "cross" if self.cross and self.padded else "self",
            "softmax_scale": self.softmax_scale,
            "softmax_type": self.softmax_type,
        }
        return {name: value for name, value in found.items() if value != DEFAULTS.get(name)}

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        positional, keywords = [tensors[name] for name in QKV], self.score_keywords(tensors)
        if self.per_call:
            whole = (NO_LIMIT, 0 if "causal" in self.attn_mask_type else NO_LIMIT)
            given = self._either_way() | {"window_size": tuple(self.window) or whole}
            keywords |= {name: value for name, value in given.items() if value or value is False}
        if self.packed.endswith("_layer"):
            apart, dim = (0, -3) if self.packed == "qkv_layer" else (1, -2)
            keywords[self.packed] = Code(f"torch.stack({positional[apart:]}, {dim})")
            return positional[:apart], keywords | {"qkv_interleave_dim": dim}
        return positional, keywords

    def earlier_call(self) -> Self | None:
        if self.company == "mask":
            return replace(self._with_other_mask(), per_call=True)
        return self.for_call(1) if self.company == "lengths" else None

    def later_layer(self) -> Self | None:
        return replace(self._with_other_mask(), softmax_scale=0.75) if self.company == "layer" else None

    def _with_other_mask(self) -> Self:
        causal = "causal" in self.attn_mask_type
        if self.padded:
            return replace(self, window=[], attn_mask_type="padding" if causal else "padding_causal")
        return replace(self, window=[], attn_mask_type="no_mask" if causal else "causal")

    def clauses(self, tensor: str) -> tuple[str, str]:
        if self.context_ranks > 1:
            return "CP-1", ""
        if self.focus:
            return self.focus, ""
        return "ATT-15" if tensor.endswith(".grad") else "ATT-7", "ATT-9"

    @property
    def rounds_inside(self) -> bool:
        return True

    def errs_like_noise(self, rows: int) -> bool:
        """Dropout's factor may be rounded, which scales every result alike."""
        counts = sum(self.queries.lengths) * self.heads, sum(self.keys.lengths) * self.kv_heads
        return self.ordinary and not self.drops and min(counts) >= FEWEST_ROWS

    def why_invalid(self) -> str | None:
        same_shapes = self.width == self.value_width and (
            self.packed.startswith("kv") or (not self.cross and self.packed == "heads") or self._is_square
        )
        if self.packed != "off" and not same_shapes:
            return "packed inputs need shapes that fit together"
        if self.company != "off" and (self.drops or self.grows or self.attn_mask_type == "arbitrary"):
            return "company goes with no dropout, growth or arbitrary mask"
        if self.company == "lengths" and (self.layout != "thd" or self.queries == self.queries.turned(1)):
            return "company-lengths needs thd and unequal lengths"
        return super().why_invalid()

    @property
    def _is_square(self) -> bool:
        return not self.cross and self.heads == self.kv_heads

    @classmethod
    def read(cls, module: Any) -> Self:
        """What the constructor was given. One token stands for a call."""
        heads = module.num_attention_heads
        width, value_width = module.hidden_size_per_attention_head_k, module.hidden_size_per_attention_head_v
        if getattr(module, "tp_size", 1) > 1 or getattr(module, "cp_group", None) is not None:
            raise ValueError("it is shared among ranks")
        token = Sequences([1], [1])
        sizes = {"heads": heads, "kv_heads": module.num_gqa_groups, "value_width": value_width}
        return cls([width], queries=token, keys=token, **sizes, **calls.settings(module, {}))

    @classmethod
    def read_call(cls, module: Any, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        calls.require_plain_call(module, arguments)
        tensors = {name: arguments[f"{name}_layer"] for name in QKV}
        (heads, width), (kv_heads, value_width) = tensors["query"].shape[-2:], tensors["value"].shape[-2:]
        sizes = {"heads": heads, "kv_heads": kv_heads, "value_width": value_width}
        layer = cls([width], **sizes, **calls.settings(module, arguments))
        if layer.drops:
            raise ValueError("its dropout is on, and the mask cannot be seen")
        fields, operands = calls.scores(layer, arguments, tensors["query"], tensors["key"])
        return replace(layer, **fields), tensors | operands
