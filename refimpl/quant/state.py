"""What FP8 carries from step to step in one layer: delayed scales, and the cache of quantized weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..quantized_tensor import Quantized, QuantizedTensor
from ..sharding.tensor_parallel import Group
from .delayed_scaling import DelayedScales
from .quantizer import Float8BlockQuantizer, Float8Quantizer, Quantizer
from .recipe import BACKWARD_ROLES, FORWARD_ROLES, DelayedScaling, Recipe, Role, kind_of

DIRECTIONS = {"scaling_fwd": FORWARD_ROLES, "scaling_bwd": BACKWARD_ROLES}


class Fp8State:
    """`names` has one entry per GEMM: the key of its weight in the cache."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.kind: type[Recipe] | None = None
        self.slots: dict[str, DelayedScales] = {}
        self.cache: dict[str, QuantizedTensor] = {}

    def become(self, kind: type[Recipe]) -> None:
        """Nothing survives a change of the recipe's class (FP-15)."""
        if kind is not self.kind:
            self.slots.clear()
            self.cache.clear()
        self.kind = kind

    def adopt(self, recipe: Recipe, device: torch.device) -> None:
        """Get ready to run under `recipe`. Delayed scaling starts with scales of 1 and an empty history."""
        self.become(kind_of(recipe))
        if not isinstance(recipe, DelayedScaling):
            return
        with torch.inference_mode(False):  # Training may follow, and must be able to update them.
            for key, roles in DIRECTIONS.items():
                if key not in self.slots:
                    ones = torch.ones(len(self.names) * len(roles), dtype=torch.float32, device=device)
                    self.slots[key] = DelayedScales(ones, ones.new_zeros(1, len(ones)))
                self.slots[key].fit(recipe.amax_history_len, device)

    def quantizer(self, recipe: Recipe, gemm: int, role: Role) -> Quantizer:
        """Under delayed scaling it is live: it reads its slot's scale, and writes its slot's amax."""
        if not isinstance(recipe, DelayedScaling):
            return recipe.quantizer(role)
        key = "scaling_fwd" if role in FORWARD_ROLES else "scaling_bwd"
        slots, slot = self.slots[key], gemm * len(DIRECTIONS[key]) + DIRECTIONS[key].index(role)
        return Float8Quantizer(slots.scale[slot], slots.amax_history[0, slot], recipe.fp8_dtype(role))

    def update(self, key: str, recipe: Recipe, group: Group) -> None:
        if isinstance(recipe, DelayedScaling) and key in self.slots:
            self.slots[key].update(recipe, recipe.fp8_dtype(DIRECTIONS[key][0]), group)

    def cached(self, gemm: int, weight: Tensor, columnwise: bool) -> Quantized | None:
        """FP-15: the cached weight, however stale, if it has the needed forms. 128 x 128 blocks gain them."""
        entry = self.cache.get(self.names[gemm])
        if entry is None or entry.device != weight.device:
            return None
        (cached,) = entry.parts
        if columnwise and cached.columnwise is None:
            if not (isinstance(cached.quantizer, Float8BlockQuantizer) and cached.quantizer.transposable):
                return None
            cached.update_usage(None, True)
        return cached

    def keep(self, gemm: int, weight: Quantized) -> None:
        self.cache[self.names[gemm]] = QuantizedTensor([weight])
