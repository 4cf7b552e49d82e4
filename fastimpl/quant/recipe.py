"""FP8 recipes: plain descriptions of how each tensor is scaled."""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from fastimpl.arguments import one_of, positive_int


class Format(enum.Enum):
    """HYBRID is E4M3 for inputs and weights, and E5M2 for gradients. No recipe takes E5M2 alone."""

    E4M3 = "E4M3"
    E5M2 = "E5M2"
    HYBRID = "HYBRID"

    __hash__ = object.__hash__  # Recipes are hashed on every call, and Enum's own hash is written in Python.


@dataclass(frozen=True)
class MMParams:
    """Without the split accumulator, Hopper's tensor cores sum a whole product with 13 fraction bits."""

    use_split_accumulator: bool = True

    def __post_init__(self) -> None:
        one_of("use_split_accumulator", self.use_split_accumulator, (False, True))


def _check_fprop(params: MMParams) -> None:
    if not isinstance(params, MMParams):
        raise TypeError(f"fp8_gemm_fprop must be a fastimpl.MMParams, got {params!r}")


def _check(fp8_format: Format, backward_override: str | None = None) -> None:
    one_of("fp8_format", fp8_format, (Format.E4M3, Format.HYBRID))
    one_of("backward_override", backward_override, (None, "high_precision", "dequantized"))


@dataclass(frozen=True)
class DelayedScaling:
    """One scale for each tensor, from the largest magnitudes that it had in earlier steps."""

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[[Tensor], Tensor] = "max"
    scaling_factor_compute_algo: Callable[[Tensor, Tensor, float, Any], Tensor] | None = None
    reduce_amax: bool = True
    _: KW_ONLY
    fp8_gemm_fprop: MMParams = MMParams()

    def __post_init__(self) -> None:
        _check(self.fp8_format)
        _check_fprop(self.fp8_gemm_fprop)
        if not (isinstance(self.margin, int) and -100 <= self.margin <= 100):
            raise ValueError(f"margin must be an integer from -100 to 100, got {self.margin!r}")
        positive_int("amax_history_len", self.amax_history_len)
        if not callable(self.amax_compute_algo):
            one_of("amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        if not (self.scaling_factor_compute_algo is None or callable(self.scaling_factor_compute_algo)):
            raise ValueError("scaling_factor_compute_algo must be None or a function")


@dataclass(frozen=True)
class Float8CurrentScaling:
    """One scale for each tensor, from its own largest magnitude."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    _: KW_ONLY
    backward_override: str | None = None
    fp8_gemm_fprop: MMParams = MMParams()

    def __post_init__(self) -> None:
        _check(self.fp8_format, self.backward_override)
        _check_fprop(self.fp8_gemm_fprop)


@dataclass(frozen=True)
class Float8BlockScaling:
    """One scale for each block: 1x128 where a tensor's dimension is 1, and 128x128 where it is 2."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    _: KW_ONLY
    backward_override: str | None = None

    def __post_init__(self) -> None:
        _check(self.fp8_format, self.backward_override)
        names = ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim")
        if [one_of(name, getattr(self, name), (1, 2)) for name in names].count(2) > 1:
            raise ValueError(f"at most one of {', '.join(names)} may be 2")


@dataclass(frozen=True)
class MXFP8BlockScaling:
    """One power-of-two scale for each 32 values. `margin` has no effect, as in Transformer Engine."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    _: KW_ONLY
    backward_override: str | None = None

    def __post_init__(self) -> None:
        _check(self.fp8_format, self.backward_override)


Recipe = DelayedScaling | Float8CurrentScaling | Float8BlockScaling | MXFP8BlockScaling


def accumulates_fast(recipe: Recipe) -> bool:
    return (
        isinstance(recipe, (DelayedScaling, Float8CurrentScaling))
        and not recipe.fp8_gemm_fprop.use_split_accumulator
    )


def multiple_of(recipe: Recipe) -> int:
    """What every summed dimension must be a multiple of (FP-16)."""
    return 32 if isinstance(recipe, MXFP8BlockScaling) else 16


def kind_of(recipe: Recipe) -> type:
    """Which of ours it is. State belongs to that, whatever the subclass."""
    for cls in type(recipe).__mro__:
        if cls.__module__ == __name__:
            break
    return cls


def checked(recipe: Recipe | None) -> Recipe:
    if recipe is None:
        return DelayedScaling()
    if not isinstance(recipe, Recipe):
        kind = type(recipe)
        raise TypeError(f"recipe must be one of fastimpl's recipes, got {kind.__module__}.{kind.__name__}")
    return recipe
