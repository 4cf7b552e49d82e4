"""output = activation(norm(input) W1^T + b1) W2^T + b2."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from conformance.layers.bases import WithFusedNorm
from conformance.layers.description import Index
from conformance.layers.stages import ACTIVATIONS, Activation, Projection, Stage, Whole


@dataclass(frozen=True)
class LayerNormMLP(WithFusedNorm):
    """`out` is `ffn_hidden_size`."""

    activation: str = "gelu"
    activation_params: dict[str, float] = field(default_factory=dict)
    checkpoint: bool = False

    position = 2
    parallel_modes = ("both",)
    own_cases = (
        "rows-12:width-16:ffn-16:data-integers:fused:attach-getter:first-never:overwrite-mixed:"
        "delay-end:micro-3:made-eval",
        "dtype-fp32:rows-12:width-16:ffn-16:data-kinks:norm-RMSNorm:eps-1e-1:zero_centered:ln_out-on:"
        "activation-clamped_swiglu:tuned:steps-2:evaluate-no_grad:made-copied",
        "dtype-fp16:rows-12:width-16:ffn-16:data-integers:bias-off:activation-geglu:fused:main-odd",
        "dtype-fp16:rows-12:width-16:ffn-16:data-kinks:activation-sreglu",
        "dtype-fp16:rows-12:width-16:ffn-16:data-tiny:eps-1e-8",
        "rows-12:width-16:ffn-16:activation-clamped_swiglu:tuned:recompute-own",
        "width-32:ffn-32:norm-RMSNorm:eps-1e-1:zero_centered:frozen-first:steps-3:recipe-delayed:recent",
    )

    def compose(self) -> list[Stage]:
        activation = Activation(("fc1_out",), "activated", self.activation, self.activation_params)
        wide = 2 * self.out if activation.gated else self.out
        return [
            self.first_stage(),
            Projection(("ln_out",), "fc1_out", 1, wide, self.width, "on" if self.bias else "off", 0, "fc1"),
            activation,
            Projection(("activated",), "output", 1, self.width, self.out, self.last_bias, 1, "fc2"),
        ]

    def cut(self, whole: Whole) -> list[tuple[str, Index]]:
        owner = next((stage for stage in self.projections if whole in stage.wholes), None)
        return [(f"{owner.name}_{whole.role}", (0,))] if owner else super().cut(whole)

    def arithmetic(self) -> Self:
        return replace(super().arithmetic(), checkpoint=False)

    def why_invalid(self) -> str | None:
        if self.activation not in ACTIVATIONS:
            return f"the reference has no activation {self.activation!r}"
        known = {"limit", "alpha", "glu_linear_offset"} if self.activation == "clamped_swiglu" else set()
        if not known.issuperset(self.activation_params):
            return f"{self.activation} has no such activation_params"
        return super().why_invalid()

    @classmethod
    def read(cls, module: Any) -> Self:
        width, hidden = module.fc2_weight.shape
        return cls([width], out=hidden, bias=cls.holds_bias(module, "fc1_bias"), **cls.read_keywords(module))
