"""What several layers have in common. An option of a case applies to the layers with a given base."""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal, Self

from conformance.layers.description import Index, Layer, no_keyword
from conformance.layers.stages import Norm, Projection, Whole


@dataclass(frozen=True)
class WithNorm(Layer):
    eps: float = 1e-5
    zero_centered_gamma: bool = False

    def normalize(self, source: str, output: str, centred: bool) -> Norm:
        return Norm((source,), output, self.width, centred, self.eps, self.zero_centered_gamma)


@dataclass(frozen=True)
class WithGemm(Layer):
    """Its weights can hand their gradients to `main_grad`, at once or later, and it can run in FP8."""

    out: int = no_keyword(0)
    bias: bool = True
    return_bias: bool = False
    fuse_wgrad_accumulation: bool = False
    delay_wgrad_compute: bool = False

    def project(self, source: str, groups: int = 1) -> Projection:
        return Projection((source,), "output", groups, self.out, self.width, self.last_bias)

    @property
    def last_bias(self) -> Literal["on", "off", "returned"]:
        if not self.bias:
            return "off"
        return "returned" if self.return_bias else "on"

    def sizes(self) -> list[Any]:
        return [self.width, self.out]

    def arithmetic(self) -> Self:
        return replace(self, fuse_wgrad_accumulation=False, delay_wgrad_compute=False)

    def narrowed(self, out: int) -> Self:
        """One group of it, with so many of `out` and whole parameters, that does not add its last bias."""
        return replace(self, out=out, return_bias=self.bias)

    def why_invalid(self) -> str | None:
        if self.out < 1:
            return "its sizes must be positive"
        return super().why_invalid() or (
            "only a norm can span several dimensions" if self.shape[1:] else None
        )

    @classmethod
    def read_keywords(cls, module: Any) -> dict[str, Any]:
        found = super().read_keywords(module)
        if hasattr(module, "wgrad_store"):  # Transformer Engine
            found["delay_wgrad_compute"] = bool(module.wgrad_store.delay_wgrad_compute())
        return found

    @staticmethod
    def holds_bias(module: Any, *names: str) -> bool:
        """Transformer Engine keeps an empty tensor where there is none."""
        biases = [getattr(module, name, None) for name in names]
        return any(hasattr(bias, "numel") and bias.numel() for bias in biases)  # type: ignore[union-attr]


@dataclass(frozen=True)
class WithPieces(WithGemm):
    """One projection, whose parameters can be split by rows."""

    pieces: dict[str, int] = field(default_factory=dict)

    def keywords(self) -> dict[str, Any]:
        found = super().keywords()
        if found.pop("pieces", None):
            equal = len(set(self.pieces.values())) == 1
            found["parameters_split"] = tuple(self.pieces) if equal else self.pieces
        return found

    def narrowed(self, out: int) -> Self:
        return replace(super().narrowed(out), pieces={})

    def cut(self, whole: Whole) -> list[tuple[str, Index]]:
        ends = accumulate(self.pieces.values())
        parts: list[tuple[str, Index]] = [
            (f"{piece}_{whole.role}", (0, slice(end - rows, end)))
            for (piece, rows), end in zip(self.pieces.items(), ends, strict=True)
        ]
        return parts or [(whole.role, (0,))]

    def why_invalid(self) -> str | None:
        if self.pieces and (min(self.pieces.values()) < 1 or sum(self.pieces.values()) != self.out):
            return "its pieces do not add up"
        if not all(name.isidentifier() and name != "layer_norm" and name[-1] != "_" for name in self.pieces):
            return "a piece has no usable name"
        return super().why_invalid()

    @classmethod
    def read(cls, module: Any) -> Self:
        names = getattr(module, "weight_names", ["weight"])
        rows = {name.removesuffix("_weight"): getattr(module, name).shape[0] for name in names}
        found = cls.read_keywords(module)
        found["pieces"] = {} if names == ["weight"] else rows
        bias = cls.holds_bias(module, names[0].removesuffix("weight") + "bias")
        return cls([getattr(module, names[0]).shape[1]], out=sum(rows.values()), bias=bias, **found)


@dataclass(frozen=True)
class WithFusedNorm(WithNorm, WithGemm):
    """A norm before the GEMMs, whose output can be returned too."""

    normalization: Literal["LayerNorm", "RMSNorm"] = "LayerNorm"
    return_layernorm_output: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("output", "ln_out") if self.return_layernorm_output else ("output",)

    def first_stage(self) -> Norm:
        return self.normalize("input", "ln_out", centred=self.normalization == "LayerNorm")

    def cut(self, whole: Whole) -> list[tuple[str, Index]]:
        name = {"gamma": "layer_norm_weight", "beta": "layer_norm_bias"}.get(whole.role)
        return [(name, ())] if name else super().cut(whole)

    @classmethod
    def read_keywords(cls, module: Any) -> dict[str, Any]:
        return super().read_keywords(module) | {"eps": float(module.eps)}


@dataclass(frozen=True)
class NormAlone(WithNorm):
    """torch.nn's norms may lack parameters, and may span several dimensions."""

    affine: bool = no_keyword(True)

    parallel_modes = ("off",)
    own_cases = (
        "dtype-fp32:rows-3:width-1031:eps-1e-1:zero_centered:steps-2:evaluate-no_grad",
        "dtype-fp16:rows-3:width-1031:data-large:zero_centered",
        "autocast-on:rows-12:width-16:zero_centered:frozen-gamma",
    )

    def sizes(self) -> list[Any]:
        return [self.width if len(self.shape) == 1 else self.shape]

    def cut(self, whole: Whole) -> list[tuple[str, Index]]:
        return [("weight" if whole.role == "gamma" else "bias", ())] if self.affine else []

    def arithmetic(self) -> Self:
        return type(self)([self.width], self.eps, self.zero_centered_gamma)

    def part_shape(self, whole: Whole, index: Index) -> tuple[int, ...]:
        return tuple(self.shape)

    @classmethod
    def read(cls, module: Any) -> Self:
        affine = module.weight is not None
        found = cls.read_keywords(module)
        if module.eps is None:  # torch.nn.RMSNorm then takes that of fp32, in which it computes
            found["eps"] = 2.0**-23
        return cls(list(module.weight.shape if affine else module.normalized_shape), affine=affine, **found)
