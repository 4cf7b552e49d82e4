"""output = proj(attention(Q, K, V)), where Q, K and V are projections of the input, or of an encoder's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from conformance.layers.kinds.composite import calls
from conformance.layers.kinds.composite.base import Attending, Composite
from conformance.layers.wiring import Plan


@dataclass(frozen=True)
class MultiheadAttention(Composite):
    input_layernorm: bool = False

    position = 20

    def lay_out(self, plan: Plan) -> None:
        how = Attending(self.decoder, self.input_layernorm, self.return_bias, self.return_layernorm_output)
        results = self.attend(plan, "", "input", self.core(), how)
        for name in self.outputs:
            plan.deliver(results[name], name)

    @cached_property
    def returned_bias(self) -> str | None:
        last = self.sublayers[-1]
        return last.layer.returned_bias and last.name(last.layer.returned_bias)

    def sizes(self) -> list[Any]:
        return [self.hidden_size, self.heads]

    def _masks(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.mask_keywords(self, "attn_mask_type", "causal")

    def keywords(self) -> dict[str, Any]:
        own = {
            "qkv_format": self.layout != "sbhd" and self.layout,
            "attention_type": self.decoder and "cross",
            "input_layernorm": self.input_layernorm,
            "return_bias": self.return_bias,
            "return_layernorm_output": self.return_layernorm_output,
        }
        return (
            self.shared_keywords() | self._masks()[0] | {name: value for name, value in own.items() if value}
        )

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        positional, keywords = super().arguments(tensors)
        if self.decoder and "padding_q" in tensors:
            keywords["attention_mask"] = tensors["padding_q"], tensors.get("padding_kv", tensors["padding_q"])
        return positional, keywords | self._masks()[1]

    def why_invalid(self) -> str | None:
        if self.return_layernorm_output and not self.input_layernorm:
            return "there is no norm whose output could be returned"
        return super().why_invalid()

    @classmethod
    def read(cls, module: Any) -> Self:
        own: dict[str, Any] = {
            name: bool(getattr(module, name)) for name in ("input_layernorm", "return_bias")
        }
        own["return_layernorm_output"] = bool(module.return_layernorm_output and module.input_layernorm)
        own["decoder"] = module.attention_type == "cross"
        return cls(**calls.settings(module), **calls.mask(module, {}, "attn_mask_type"), **own)

    @classmethod
    def read_call(cls, module: Any, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        layer = replace(cls.read(module), **calls.mask(module, arguments, "attn_mask_type"))
        fields, tensors = calls.operands(layer, module, arguments)
        return replace(layer, **fields), tensors
