"""The FP8 side of a layer with GEMMs: its state, weights that are stored quantized, and checkpoints."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from . import extra_state, fp8_context
from .arguments import Device
from .fp8_gemm import Fp8Call, Fp8Options, check_weight_shapes
from .fp8_state import Fp8State, Slots
from .layer import Init, Layer
from .quantized import Quantized
from .quantized_tensor import QuantizedTensor
from .recipe import DelayedScaling, Recipe
from .recompute import as_first_time, inside_backward


class Gemm(NamedTuple):
    stage: str
    """Its name in `record()`."""
    weight: str
    """Its weight's name in the cache and in `_extra_state`."""
    shape: tuple[int, int]


class Fp8Layer(Layer):
    def __init__(self, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__(device, dtype)
        self.fp8 = False
        """Whether the latest forward call ran in FP8."""
        self._gemm_weights: list[str] = []
        self._weight_storage = fp8_context.weight_storage.get()

    def _declare_gemms(self, gemms: Sequence[Gemm]) -> None:
        self._gemms = gemms
        self._fp8_state = Fp8State([gemm.weight for gemm in gemms])
        if self._weight_storage is not None:
            self._check_weight_shapes(self._weight_storage.recipe)

    def _check_weight_shapes(self, recipe: Recipe) -> None:
        check_weight_shapes(recipe, {gemm.weight: gemm.shape for gemm in self._gemms})

    @property
    def fp8_meta(self) -> dict[str, Slots]:
        """Under delayed scaling, "scaling_fwd" and "scaling_bwd", each with `scale` and `amax_history`."""
        return self._fp8_state.slots

    @property
    def _fp8_workspaces(self) -> dict[str, QuantizedTensor]:
        return self._fp8_state.cache

    def _stored(self) -> list[Quantized | None]:
        """For each GEMM, its weight if that is stored quantized."""
        stored: list[Quantized | None] = []
        for name in self._gemm_weights:
            weight = getattr(self, name)
            stored += weight.parts if isinstance(weight, QuantizedTensor) else [None]
        return stored if any(stored) else [None] * len(self._gemms)

    def _fill(self, name: str, init: Init) -> None:
        """A stored weight starts in high precision. Made under `no_grad`, it is rowwise only (FP-14)."""
        storage, old = self._weight_storage, getattr(self, name)
        if storage is None or name not in self._gemm_weights:
            super()._fill(name, init)
            return
        values = torch.empty(old.shape, dtype=old.dtype, device=old.device)
        with torch.no_grad():
            init(values)
        again = isinstance(old, QuantizedTensor)
        columnwise = old.parts[0].columnwise is not None if again else torch.is_grad_enabled()
        self._fp8_state.adopt(storage.recipe, values.device)
        matrices = values.unbind() if values.ndim == 3 else [values]
        parts = []
        for gemm, matrix in enumerate(matrices, start=self._gemm_weights.index(name)):
            quantizer = self._fp8_state.quantizer(storage.recipe, gemm, "weight")
            parts.append(quantizer.quantize(matrix, values.dtype, True, columnwise))
        weight = QuantizedTensor(parts, stacked=values.ndim == 3)
        if again:
            old.data = weight
        else:
            self.register_parameter(name, Parameter(weight, old.requires_grad))
        getattr(self, name)._high_precision_init_val = values.cpu() if storage.keep_init_values else None

    def _begin_fp8(
        self, inp: Tensor, dtype: torch.dtype, options: Fp8Options, needs_wgrad: bool
    ) -> Fp8Call | None:
        def decide() -> Fp8Call | None:
            mode = fp8_context.mode.get()
            recipe = mode.recipe if mode is not None and mode.enabled else None
            self._check_recipe(recipe, options.save_original_input and needs_wgrad)
            self.fp8 = recipe is not None
            if mode is None or not (mode.enabled or mode.calibrating):
                return None
            call = Fp8Call(mode, self._fp8_state, dtype, options, self._stored())
            call.check_rows("inp", inp.shape[:-1].numel(), summed=needs_wgrad)
            return call

        return as_first_time(decide)

    def _check_recipe(self, recipe: Recipe | None, saves_original_input: bool) -> None:
        """Refuse in forward what would fail, or be silently wrong, later. None is high precision."""
        delayed = isinstance(recipe, DelayedScaling)
        if inside_backward() and (delayed or (self.fp8 and recipe is None)):
            raise RuntimeError(
                "this layer is being recomputed without the FP8 recipe or scales that it first ran with; "
                "use refimpl.checkpoint in place of torch.utils.checkpoint"
            )
        storage = self._weight_storage if any(self._stored()) else None
        if recipe is None:
            if storage is not None:
                warnings.warn(
                    "weights that are stored quantized are dequantized outside autocast", stacklevel=2
                )
            return
        self._check_weight_shapes(recipe)
        if delayed and saves_original_input:
            raise ValueError("save_original_input cannot be used with DelayedScaling")
        if storage is not None and not stores_alike(storage.recipe, recipe):
            raise RuntimeError(f"the weights were quantized for {storage.recipe}, but the recipe is {recipe}")

    def get_extra_state(self) -> Any:
        return extra_state.save(self._fp8_state, self._stored())

    def set_extra_state(self, state: Any) -> None:
        device = getattr(self, self._gemm_weights[0]).device
        saved = extra_state.read(state, len(self._gemms))
        extra_state.load_scales(
            self._fp8_state, saved, torch.device("cpu") if device.type == "meta" else device
        )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Stored weights go in dequantized, so that any layer can load them."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for name in self._gemm_weights):
            if not keep_vars and isinstance(destination.get(key), QuantizedTensor):
                destination[key] = destination[key].dequantize()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        saved = extra_state.read(state_dict.get(f"{prefix}_extra_state"), len(self._gemms))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        for first, name in enumerate(self._gemm_weights):
            weight, values = getattr(self, name), state_dict.get(prefix + name)
            if isinstance(weight, QuantizedTensor) and values is not None and values.shape == weight.shape:
                for i, matrix in enumerate(values.unbind() if values.ndim == 3 else [values]):
                    extra_state.load_bytes(self._gemms[first + i].weight, weight.parts[i], saved, matrix)


def stores_alike(a: Recipe, b: Recipe) -> bool:
    """Whether a weight that is quantized for one recipe serves the other."""
    return type(a) is type(b) and getattr(a, "w_block_scaling_dim", 0) == getattr(b, "w_block_scaling_dim", 0)
