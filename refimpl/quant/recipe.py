"""The FP8 recipes: which format, and which quantizer, each tensor of a GEMM gets."""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ..arguments import check_choice, check_size
from .quantizer import Float8BlockQuantizer, Float8CurrentScalingQuantizer, MXFP8Quantizer, Quantizer
from .scaling import E4M3, E5M2

Role = Literal["input", "weight", "output", "grad_output", "grad_input"]
FORWARD_ROLES: tuple[Role, ...] = ("input", "weight", "output")
BACKWARD_ROLES: tuple[Role, ...] = ("grad_output", "grad_input")


class Format(enum.Enum):
    """HYBRID is E4M3 in forward and E5M2 for gradients. No recipe takes pure E5M2."""

    E4M3 = "E4M3"
    E5M2 = "E5M2"
    HYBRID = "HYBRID"


@dataclass(frozen=True)
class MMParams:
    """`use_split_accumulator=False` permits a less exact sum, for speed. The reference's stays as it is."""

    use_split_accumulator: bool = True

    def __post_init__(self) -> None:
        check_choice("use_split_accumulator", self.use_split_accumulator, (False, True))


class Recipe:
    fp8_format: Format
    backward_override: str | None = None
    fp8_gemm_fprop: MMParams = MMParams()
    multiple: ClassVar[int] = 16
    """What every summed dimension must be a multiple of (FP-16)."""

    def __post_init__(self) -> None:
        check_choice("fp8_format", self.fp8_format, (Format.E4M3, Format.HYBRID))
        check_choice("backward_override", self.backward_override, (None, "high_precision", "dequantized"))
        if not isinstance(self.fp8_gemm_fprop, MMParams):
            raise TypeError(f"fp8_gemm_fprop must be a refimpl.MMParams, not {self.fp8_gemm_fprop!r}")

    def fp8_dtype(self, role: Role) -> torch.dtype:
        return E5M2 if role in BACKWARD_ROLES and self.fp8_format is Format.HYBRID else E4M3

    def quantizer(self, role: Role) -> Quantizer:
        """For the recipes that have no state. `Fp8State` makes those of delayed scaling."""
        raise NotImplementedError


@dataclass(frozen=True)
class DelayedScaling(Recipe):
    """One scale per tensor, from the amax of earlier steps.

    `amax_compute_algo` is "max", "most_recent" or a function of the history [H, n].
    `scaling_factor_compute_algo(amax, scale, fp8_max, recipe)` replaces the formula for the scale.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[[Tensor], Tensor] = "max"
    scaling_factor_compute_algo: Callable[[Tensor, Tensor, float, Any], Tensor] | None = None
    reduce_amax: bool = True
    _: KW_ONLY
    fp8_gemm_fprop: MMParams = MMParams()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_size("amax_history_len", self.amax_history_len)
        if not isinstance(self.margin, int) or abs(self.margin) > 100:
            raise ValueError(f"margin must be an integer from -100 to 100, not {self.margin!r}")
        if not callable(self.amax_compute_algo):
            check_choice("amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        if self.scaling_factor_compute_algo is not None and not callable(self.scaling_factor_compute_algo):
            raise ValueError("scaling_factor_compute_algo must be None or a function")


@dataclass(frozen=True)
class Float8CurrentScaling(Recipe):
    """One scale per tensor, from its own amax (FP-4)."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    _: KW_ONLY
    backward_override: str | None = None
    fp8_gemm_fprop: MMParams = MMParams()

    def quantizer(self, role: Role) -> Quantizer:
        return Float8CurrentScalingQuantizer(self.fp8_dtype(role), force_pow_2_scales=self.use_power_2_scales)


@dataclass(frozen=True)
class Float8BlockScaling(Recipe):
    """One scale per block: 1 x 128 where a `*_block_scaling_dim` is 1, and 128 x 128 where it is 2."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    _: KW_ONLY
    backward_override: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        names = ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim")
        for name in names:
            check_choice(name, getattr(self, name), (1, 2))
        if sum(getattr(self, name) == 2 for name in names) > 1:
            raise ValueError(f"at most one of {', '.join(names)} may be 2")

    def quantizer(self, role: Role) -> Quantizer:
        dim = self.grad_block_scaling_dim if role in BACKWARD_ROLES else self.x_block_scaling_dim
        return Float8BlockQuantizer(
            self.fp8_dtype(role),
            force_pow_2_scales=not self.use_f32_scales,
            block_scaling_dim=self.w_block_scaling_dim if role == "weight" else dim,
        )


@dataclass(frozen=True)
class MXFP8BlockScaling(Recipe):
    """One power of 2 per 32 values. As upstream, `margin` has no effect."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    _: KW_ONLY
    backward_override: str | None = None
    multiple: ClassVar[int] = 32

    def quantizer(self, role: Role) -> Quantizer:
        return MXFP8Quantizer(self.fp8_dtype(role))


def kind_of(recipe: Recipe) -> type[Recipe]:
    """Which of the four it is. A subclass, such as Megatron's, shares state with its base."""
    return next(cls for cls in type(recipe).__mro__ if cls.__module__ == __name__)


def choose_recipe(recipe: Any) -> Recipe:
    """Delayed scaling by default, on every device, so that a script gives the same numbers everywhere."""
    if recipe is None:
        return DelayedScaling()
    if not isinstance(recipe, Recipe):
        kind = f"{type(recipe).__module__}.{type(recipe).__qualname__}"
        raise TypeError(
            f"recipe must be one of refimpl's recipes, such as refimpl.DelayedScaling(), not {kind}"
        )
    return recipe
