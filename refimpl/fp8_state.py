"""What FP8 carries from step to step in one layer: delayed scales, and the cache of quantized weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from . import scaling
from .parallel import Group
from .quantized import Quantized
from .quantized_tensor import QuantizedTensor
from .quantizer import Float8BlockQuantizer, Float8Quantizer, Quantizer
from .recipe import BACKWARD_ROLES, FORWARD_ROLES, DelayedScaling, Recipe, Role

DIRECTIONS = {"scaling_fwd": FORWARD_ROLES, "scaling_bwd": BACKWARD_ROLES}


@dataclass
class Slots:
    """One direction's delayed scaling: `scale` [n] and `amax_history` [H, n], GEMM by GEMM, role by role."""

    scale: Tensor
    amax_history: Tensor

    def fit(self, history_len: int, device: torch.device) -> None:
        """Follow the layer to its device, and the recipe to its length of history."""
        if len(self.amax_history) != history_len:
            self.amax_history = scaling.pad(self.amax_history[:history_len], (history_len, 1))
        self.scale, self.amax_history = self.scale.to(device), self.amax_history.to(device)

    def update(self, recipe: DelayedScaling, fp8_dtype: torch.dtype, group: Group) -> None:
        """FP-6 and FP-7."""
        history = self.amax_history
        if recipe.reduce_amax:
            reduce_amax(history[0], group)
        ran = saw_a_tensor(history)
        scale = next_scale(recipe, window_amax(recipe, history), self.scale, scaling.fp8_max(fp8_dtype))
        self.scale.copy_(torch.where(ran, scale, self.scale))
        history.copy_(torch.where(ran, scaling.rotate(history), history))


def reduce_amax(amax: Tensor, group: Group) -> None:
    """The maximum over the group's ranks, in place. None is the group of all ranks."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
        dist.all_reduce(amax, dist.ReduceOp.MAX, group)


def saw_a_tensor(history: Tensor) -> Tensor:
    """FP-7: a slot whose row 0 is zero keeps both its history and its scale."""
    return history[0] != 0


def window_amax(recipe: DelayedScaling, history: Tensor) -> Tensor:
    if callable(recipe.amax_compute_algo):
        return recipe.amax_compute_algo(history.clone())
    return (
        history[0] if recipe.amax_compute_algo == "most_recent" else scaling.magnitudes(history).amax(dim=0)
    )


def next_scale(recipe: DelayedScaling, amax: Tensor, scale: Tensor, limit: float) -> Tensor:
    if recipe.scaling_factor_compute_algo is not None:
        return recipe.scaling_factor_compute_algo(amax.clone(), scale.clone(), limit, recipe)
    return scaling.delayed_scale(amax, scale, limit, recipe.margin)


class Fp8State:
    """`names` has one entry per GEMM: the key of its weight in the cache."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.kind: type[Recipe] | None = None
        self.slots: dict[str, Slots] = {}
        self.cache: dict[str, QuantizedTensor] = {}

    def become(self, kind: type[Recipe]) -> None:
        """Nothing survives a change of the recipe's class (FP-15)."""
        if kind is not self.kind:
            self.slots.clear()
            self.cache.clear()
        self.kind = kind

    def adopt(self, recipe: Recipe, device: torch.device) -> None:
        """Get ready to run under `recipe`. Delayed scaling starts with scales of 1 and an empty history."""
        self.become(type(recipe))
        if not isinstance(recipe, DelayedScaling):
            return
        with torch.inference_mode(False):  # Training may follow, and must be able to update them.
            for key, roles in DIRECTIONS.items():
                if key not in self.slots:
                    ones = torch.ones(len(self.names) * len(roles), dtype=torch.float32, device=device)
                    self.slots[key] = Slots(ones, ones.new_zeros(1, len(ones)))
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
