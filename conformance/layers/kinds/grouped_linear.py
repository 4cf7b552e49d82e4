"""output = input W_e^T + b_e, on the rows of each expert e."""

from dataclasses import dataclass, replace
from typing import Any, Self

from conformance.layers.bases import WithGemm
from conformance.layers.description import Index, no_keyword
from conformance.layers.stages import Stage, Whole

MAX_EXPERTS = 2048


@dataclass(frozen=True)
class GroupedLinear(WithGemm):
    experts: int = no_keyword(1)
    single_grouped_weight: bool = False
    single_grouped_bias: bool = False
    save_original_input: bool = False

    position = 3
    grouped = True
    parallel_modes = ("column", "row")
    own_cases = (
        "splits-4+0+8:width-16:out-16:data-integers:fused:attach-getter:first-never:"
        "overwrite-mixed:delay-end:micro-3:made-eval",
        "splits-4+0+8:width-16:out-16:data-integers:splits_as-tensor:single-weight:fused:"
        "attach-getter:flags-zero:micro-2:steps-2",
        "splits-4+0+8:width-16:out-16:data-integers:fused:overwrite-mixed:frozen-first",
        "splits-4+0+8:width-16:out-16:x-transposed:keep_input",
        "splits-16+0+32:width-32:keep_input:steps-3:recipe-block:other_scales",
        "splits-16+0+32:width-32:fused:delay-each:steps-3:recipe-current",
        "splits-16+0+32:width-32:steps-3:recipe-delayed:recent:drift-tiny",
        "splits-4+0+8:width-16:out-16:data-integers:splits_as-tensor:single-weight:fused:overwrite-true",
        "splits-1+0+2:width-4104:out-8:data-integers",
    )

    def compose(self) -> list[Stage]:
        return [self.project("input", self.experts)]

    def sizes(self) -> list[Any]:
        return [self.experts, *super().sizes()]

    def keywords(self) -> dict[str, Any]:
        single = self.single_grouped_weight or self.single_grouped_bias
        return super().keywords() | ({"use_grouped_tensor": True} if single else {})

    def narrowed(self, out: int) -> Self:
        return replace(
            super().narrowed(out), experts=1, single_grouped_weight=False, single_grouped_bias=False
        )

    def cut(self, whole: Whole) -> list[tuple[str, Index]]:
        if self.single_grouped_weight if whole.role == "weight" else self.single_grouped_bias:
            return [(whole.role, ())]
        return [(f"{whole.role}{expert}", (expert,)) for expert in range(self.experts)]

    def why_invalid(self) -> str | None:
        if not 1 <= self.experts <= MAX_EXPERTS:
            return f"the limit is 1 to {MAX_EXPERTS:,} experts"
        return super().why_invalid()

    @classmethod
    def read(cls, module: Any) -> Self:
        found = cls.read_keywords(module) | {"bias": cls.holds_bias(module, "bias", "bias0")}
        found["single_grouped_bias"] = found["bias"] and found.get("single_grouped_bias", False)
        out, width = (module.weight if found.get("single_grouped_weight") else module.weight0).shape[-2:]
        return cls([width], out=out, experts=module.num_gemms, **found)
