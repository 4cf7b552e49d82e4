"""The FP8 member of a layer with GEMMs: its state, weights that are stored quantized, and checkpoints."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..gemm import GemmSite
from ..quantized_tensor import Quantized, QuantizedTensor
from ..recompute import in_backward
from . import autocast, extra_state
from .autocast import WeightStorage
from .call import Fp8Call, Fp8Options
from .recipe import DelayedScaling, Recipe, kind_of
from .state import Fp8State


@dataclass
class LayerFp8:
    """It holds no parameter, since callers rebind those. `weights` are always the layer's GEMM weights."""

    sites: Sequence[GemmSite]
    storage: WeightStorage | None
    state: Fp8State
    ran_in_fp8: bool = False

    @classmethod
    def for_new_layer(cls, sites: Sequence[GemmSite]) -> "LayerFp8":
        storage = autocast.weight_storage.get()
        if storage is not None:
            check_weight_shapes(sites, storage.recipe)
        return cls(sites, storage, Fp8State([site.weight for site in sites]))

    def begin_call(
        self,
        inp: Tensor,
        weights: Iterable[Tensor],
        dtype: torch.dtype,
        options: Fp8Options,
        needs_wgrad: bool,
    ) -> Fp8Call | None:
        """None for a call that neither quantizes nor calibrates."""
        mode = autocast.mode.get()
        if mode is None and self.storage is None and not self.ran_in_fp8:
            return None
        recipe = mode.recipe if mode is not None and mode.enabled else None
        stored = self.stored(weights)
        self.check_recipe(recipe, any(stored), options.save_original_input and needs_wgrad)
        self.ran_in_fp8 = recipe is not None
        if mode is None or not (mode.enabled or mode.calibrating):
            return None
        call = Fp8Call(mode, self.state, dtype, options, stored)
        call.check_rows("inp", inp.shape[:-1].numel(), summed=needs_wgrad)
        return call

    def check_recipe(
        self, recipe: Recipe | None, has_stored_weights: bool, saves_original_input: bool
    ) -> None:
        """Refuse in forward what would fail, or be silently wrong, later. None is high precision."""
        delayed = isinstance(recipe, DelayedScaling)
        if (delayed or (self.ran_in_fp8 and recipe is None)) and in_backward():
            raise RuntimeError(
                "this layer is being recomputed without the FP8 recipe or scales that it first ran with; "
                "use refimpl.checkpoint in place of torch.utils.checkpoint"
            )
        storage = self.storage if has_stored_weights else None
        if recipe is None:
            if storage is not None:
                warnings.warn(
                    "weights that are stored quantized are dequantized outside autocast", stacklevel=2
                )
            return
        check_weight_shapes(self.sites, recipe)
        if delayed and saves_original_input:
            raise ValueError("save_original_input cannot be used with DelayedScaling")
        if storage is not None and not stores_alike(storage.recipe, recipe):
            raise RuntimeError(f"the weights were quantized for {storage.recipe}, but the recipe is {recipe}")

    def stored(self, weights: Iterable[Tensor]) -> list[Quantized | None]:
        """For each GEMM, its weight if that is stored quantized."""
        stored: list[Quantized | None] = []
        for weight in weights:
            stored += weight.parts if isinstance(weight, QuantizedTensor) else [None]
        return stored if any(stored) else [None] * len(self.sites)

    def stored_weight(self, first_gemm: int, old: Tensor, values: Tensor) -> Tensor:
        """The parameter that holds these initial `values`: `old` itself, if that is quantized.

        One that is first made under `no_grad` is rowwise only (FP-14).
        """
        assert self.storage is not None
        recipe = self.storage.recipe
        columnwise = torch.is_grad_enabled()
        if isinstance(old, QuantizedTensor):
            columnwise = old.parts[0].columnwise is not None
        self.state.adopt(recipe, values.device)
        parts = [
            self.state.quantizer(recipe, gemm, "weight").quantize(matrix, values.dtype, True, columnwise)
            for gemm, matrix in enumerate(matrices(values), start=first_gemm)
        ]
        weight = QuantizedTensor(parts, stacked=values.ndim == 3)
        if isinstance(old, QuantizedTensor):
            old.data = weight
            parameter: Tensor = old
        else:
            parameter = torch.nn.Parameter(weight, old.requires_grad)
        vars(parameter)["_high_precision_init_val"] = values.cpu() if self.storage.keep_init_values else None
        return parameter

    def load_bytes(
        self, first_gemm: int, weight: Tensor, saved: Mapping[str, Tensor], values: Tensor
    ) -> None:
        """Restore a stored weight from `saved`. `values` is what the state dict had under its name."""
        if isinstance(weight, QuantizedTensor) and values.shape == weight.shape:
            for i, matrix in enumerate(matrices(values)):
                extra_state.load_bytes(self.sites[first_gemm + i].weight, weight.parts[i], saved, matrix)


def matrices(weight: Tensor) -> Sequence[Tensor]:
    return weight.unbind() if weight.ndim == 3 else [weight]


def check_weight_shapes(sites: Sequence[GemmSite], recipe: Recipe) -> None:
    """FP-16, for the features."""
    for site in sites:
        if any(size % recipe.multiple for size in site.shape):
            raise ValueError(
                f"{site.weight} has shape {list(site.shape)}, "
                f"and {type(recipe).__name__} needs a multiple of {recipe.multiple} in both dimensions"
            )


def stores_alike(a: Recipe, b: Recipe) -> bool:
    """Whether a weight that is quantized for one recipe serves the other."""
    same_blocks = getattr(a, "w_block_scaling_dim", 0) == getattr(b, "w_block_scaling_dim", 0)
    return kind_of(a) is kind_of(b) and same_blocks
