"""x += dropout(attention(norm(x))), perhaps the same with cross-attention, and x += dropout(mlp(norm(x)))."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from conformance.layers.description import RETURNED_BIAS, Operand
from conformance.layers.kinds.composite import calls
from conformance.layers.kinds.composite.base import NORMS, Attending, Composite, returned
from conformance.layers.kinds.dot_product_attention import DotProductAttention
from conformance.layers.kinds.layernorm_mlp import LayerNormMLP
from conformance.layers.wiring import Plan, Residual, Sublayer
from conformance.layers.with_attention import MaskType

ARRANGEMENTS = ("apply_residual_connection_post_layernorm", "output_layernorm", "parallel_attention_mlp")


@dataclass(frozen=True)
class TransformerLayer(Composite):
    """`out` is `ffn_hidden_size`. The mask of the base is that of self-attention."""

    activation: str = "gelu"
    activation_params: dict[str, float] = field(default_factory=dict)
    hidden_dropout: float = 0.0
    drop_path_rate: float = 0.0
    apply_residual_connection_post_layernorm: bool = False
    output_layernorm: bool = False
    parallel_attention_mlp: bool = False
    enc_dec_attn_mask_type: MaskType = "no_mask"
    enc_dec_window: list[int] = field(default_factory=list)
    enc_dec_bottom_right_diagonal: bool | None = None

    position = 21
    without = (*Composite.without, "ln_out", "unused")

    @cached_property
    def self_core(self) -> DotProductAttention:
        return self.core(keys=self.queries)

    @cached_property
    def cross_core(self) -> DotProductAttention:
        return self.core(
            attn_mask_type=self.enc_dec_attn_mask_type,
            window=self.enc_dec_window,
            bottom_right_diagonal=self.enc_dec_bottom_right_diagonal,
        )

    def lay_out(self, plan: Plan) -> None:
        post, parallel = self.apply_residual_connection_post_layernorm, self.parallel_attention_mlp
        normed = not self.output_layernorm
        how = Attending(False, normed, not parallel, post and normed)
        attended = self.attend(plan, "self_attention.", "input", self.self_core, how)
        x = "input" if parallel else self._join(plan, "self_attention", attended)
        if self.decoder:
            how = Attending(True, True, True, post)
            x = self._join(
                plan, "inter_attention", self.attend(plan, "inter_attention.", x, self.cross_core, how)
            )
        initialisers = ("init_method", "output_layer_init_method")
        fed = plan.call(Sublayer("layernorm_mlp", self._mlp(), returned(not parallel, post), initialisers), x)
        x = self._join(plan, "layernorm_mlp", fed, *([attended["output"]] if parallel else []))
        if self.output_layernorm:
            norm = NORMS[self.normalization]([self.hidden_size], self.eps, self.zero_centered_gamma)
            x = plan.call(Sublayer("layernorm", norm, ("output",)), x)["output"]
        plan.deliver(x, "output")

    def _mlp(self) -> LayerNormMLP:
        return LayerNormMLP(
            [self.hidden_size],
            out=self.out,
            return_bias=not self.parallel_attention_mlp,
            activation=self.activation,
            activation_params=self.activation_params,
            **self.gemm_settings(),
            **self.norm_settings(self.apply_residual_connection_post_layernorm),
        )

    def _join(self, plan: Plan, child: str, names: dict[str, str], *others: str) -> str:
        """Cross-attention's path is never dropped."""
        terms = [names[name] for name in ("output", RETURNED_BIAS) if name in names]
        rate = self.hidden_dropout if self.training else 0.0
        path_rate = self.drop_path_rate if self.training and child != "inter_attention" else 0.0
        inputs = (names.get("ln_out") or plan.origin(names["input"]), *terms, *others)
        return plan.add(Residual(inputs, f"after {child}", child, rate, path_rate))

    def score_operands(self) -> dict[str, Operand]:
        own = {name: one for name, one in self.self_core.score_operands().items() if "_kv" not in name}
        return own | (self.cross_core.score_operands() if self.decoder else {})

    def sizes(self) -> list[Any]:
        return [self.hidden_size, self.out, self.heads]

    def _masks(self) -> tuple[dict[str, Any], dict[str, Any]]:
        built, called = self.mask_keywords(self.self_core, "self_attn_mask_type", "causal")
        if not self.decoder:
            return built, called
        cross = self.mask_keywords(self.cross_core, "enc_dec_attn_mask_type", "no_mask", "enc_dec_")
        return built | cross[0], called | cross[1]

    def keywords(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*ARRANGEMENTS, "drop_path_rate", "activation_params")}
        own |= {
            "attn_input_format": self.layout != "sbhd" and self.layout,
            "layer_type": self.decoder and "decoder",
            "activation": self.activation != "gelu" and self.activation,
        }
        found = self.shared_keywords() | self._masks()[0] | {"hidden_dropout": self.hidden_dropout}
        return found | {name: value for name, value in own.items() if value}

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        positional, keywords = super().arguments({n: t for n, t in tensors.items() if n != "padding_kv"})
        if not self.decoder:
            keywords.pop("max_seqlen_kv", None)
        elif "padding_q" in tensors and self.cross_core.padded:
            keywords["enc_dec_attn_mask"] = (
                tensors["padding_q"],
                tensors.get("padding_kv", tensors["padding_q"]),
            )
        return positional, keywords | self._masks()[1]

    def why_invalid(self) -> str | None:
        if reason := super().why_invalid() or self._mlp().why_invalid():
            return reason
        others = self.decoder or self.apply_residual_connection_post_layernorm or self.output_layernorm
        reasons = {
            "parallel attention takes no other arrangement": self.parallel_attention_mlp and others,
            "fused accumulation needs fuse_qkv_params": self.fuse_wgrad_accumulation
            and not self.fuse_qkv_params,
            "its output has the bias in it": self.return_bias or self.return_layernorm_output,
            "a dropout rate lies between 0 and 1": not (
                0 <= self.hidden_dropout <= 1 and 0 <= self.drop_path_rate <= 1
            ),
            "one bias cannot fit both attentions": self.has_bias and self.queries.slots != self.keys.slots,
            "cross-attention's arbitrary mask is not described": self.enc_dec_attn_mask_type == "arbitrary",
            "only one attention has padding": self.decoder and self.padded != self.cross_core.padded,
        }
        reason = next((reason for reason, holds in reasons.items() if holds), None)
        return reason or (self.cross_core.why_invalid() if self.decoder else None)

    @classmethod
    def _read_masks(cls, module: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
        found = calls.mask(module, arguments, "self_attn_mask_type")
        if module.layer_type == "decoder":
            cross = calls.mask(module, arguments, "enc_dec_attn_mask_type", "enc_dec_")
            found |= {f"enc_dec_{name}": value for name, value in cross.items() if name != "softcap"}
        return found

    @classmethod
    def read(cls, module: Any) -> Self:
        mlp = LayerNormMLP.read(module.layernorm_mlp)
        path = getattr(module, "drop_path", None)  # Transformer Engine's
        own = cls._read_masks(module, {})
        own |= {name: bool(getattr(module, name)) for name in ARRANGEMENTS}
        own |= {name: getattr(mlp, name) for name in ("out", "activation", "activation_params", *calls.NORM)}
        own |= {
            "decoder": module.layer_type == "decoder",
            "hidden_dropout": float(module.hidden_dropout),
            "drop_path_rate": float(getattr(module, "drop_path_rate", getattr(path, "drop_prob", 0))),
        }
        return cls(**calls.settings(module.self_attention) | own)

    @classmethod
    def read_call(cls, module: Any, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        layer = replace(cls.read(module), **cls._read_masks(module, arguments))
        if layer.decoder and (pair := arguments.get("enc_dec_attn_mask")) is not None and layer.padded:
            arguments = {**arguments, "attention_mask": (arguments["attention_mask"], pair[1])}
        fields, tensors = calls.operands(layer, module.self_attention, arguments)
        return replace(layer, **fields), tensors
