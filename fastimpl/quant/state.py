"""What FP8 keeps between calls of a layer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fastimpl.kernels.quantize import Quantizer as Rule
from fastimpl.quant.delayed_scaling import BACKWARD_ROLES, FORWARD_ROLES, DelayedScales
from fastimpl.quant.quantizer import rule_of
from fastimpl.quant.recipe import DelayedScaling, Recipe, kind_of
from fastimpl.quantized_tensor import Forms, QuantizedTensor

FORWARD, BACKWARD = "scaling_fwd", "scaling_bwd"


class GemmRange(NamedTuple):
    """A run of a layer's GEMMs that one launch serves: a dense GEMM, or all the experts."""

    first: int
    size: int = 1


class WeightCache(Mapping[str, QuantizedTensor]):
    """Quantized weights, each with its own scales (FP-15). Experts are one stack, shown singly."""

    def __init__(self) -> None:
        self.entries: dict[str, tuple[Forms, torch.dtype]] = {}

    def clear(self) -> None:
        self.entries.clear()

    def _places(self) -> dict[str, tuple[str, int | None]]:
        places: dict[str, tuple[str, int | None]] = {}
        for name, (forms, _) in self.entries.items():
            if forms.stacked:
                places |= {f"{name}{i}": (name, i) for i in range(len(forms.either.data))}
            else:
                places[name] = name, None
        return places

    def __getitem__(self, key: str) -> QuantizedTensor:
        name, expert = self._places()[key]
        forms, dtype = self.entries[name]
        forms = forms if expert is None else forms.expert(expert)
        return QuantizedTensor(forms, forms.shape, dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places())

    def __len__(self) -> int:
        return len(self._places())


class Fp8State:
    def __init__(self) -> None:
        self.gemms = 0
        self.kind: type | None = None  # The class of the recipe that `scalings` and `cache` belong to.
        self.scalings: dict[str, DelayedScales] = {}
        self.cache = WeightCache()
        self.last_call_was_fp8 = False

    def become(self, kind: type) -> None:
        if kind is not self.kind:
            self.kind = kind
            self.scalings.clear()
            self.cache.clear()

    def adopt(self, recipe: Recipe, device: torch.device) -> None:
        self.become(kind_of(recipe))
        if isinstance(recipe, DelayedScaling):
            for key, roles in ((FORWARD, FORWARD_ROLES), (BACKWARD, BACKWARD_ROLES)):
                if key not in self.scalings:
                    self.scalings[key] = DelayedScales.initial(
                        self.gemms * len(roles), recipe.amax_history_len, device
                    )
                self.scalings[key].fit(recipe.amax_history_len, device)

    def move(self, device: torch.device) -> None:
        for scaling in self.scalings.values():
            scaling.fit(len(scaling.amax_history), device)
        if any(forms.either.data.device != device for forms, _ in self.cache.entries.values()):
            self.cache.clear()


@dataclass
class SlotQuantizer:
    """For a tensor that outlives its call, such as a stored weight: it uses the layer's latest scale."""

    state: Fp8State
    recipe: Recipe
    role: str
    gemms: GemmRange

    def rule(self) -> Rule:
        if not isinstance(self.recipe, DelayedScaling):
            return rule_of(self.recipe, self.role)
        if FORWARD not in self.state.scalings:
            raise RuntimeError("the layer that made this tensor has changed its recipe, and lost its scales")
        return self.state.scalings[FORWARD].rule(self.recipe, self.role, self.gemms)
