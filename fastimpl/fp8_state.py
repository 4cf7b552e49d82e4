"""What FP8 keeps between calls of a layer, and one call's view of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fastimpl import recompute
from fastimpl.kernels.quantize import Quantizer as Rule
from fastimpl.quantized_tensor import Forms, QuantizedTensor
from fastimpl.quantizer import rule_of
from fastimpl.recipe import DelayedScaling, Recipe
from fastimpl.region import Region, Updates, current
from fastimpl.scaling import BACKWARD_ROLES, FORWARD_ROLES, Scaling

FORWARD, BACKWARD = "scaling_fwd", "scaling_bwd"


class Gemms(NamedTuple):
    """A run of a layer's GEMMs that one launch serves: a dense GEMM, or all the experts."""

    first: int
    size: int = 1


def _with_slots(rule: Rule, scaling: Scaling, role: str, gemms: Gemms) -> Rule:
    roles = FORWARD_ROLES if role in FORWARD_ROLES else BACKWARD_ROLES
    step = len(roles)
    slots = slice(gemms.first * step + roles.index(role), (gemms.first + gemms.size) * step, step)
    return rule._replace(scale=scaling.scale[slots], amax=scaling.amax_history[0, slots])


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
        self.scalings: dict[str, Scaling] = {}
        self.cache = WeightCache()
        self.last_call_was_fp8 = False

    def become(self, kind: type) -> None:
        if kind is not self.kind:
            self.kind = kind
            self.scalings.clear()
            self.cache.clear()

    def adopt(self, recipe: Recipe, device: torch.device) -> None:
        self.become(type(recipe))
        if isinstance(recipe, DelayedScaling):
            for key, roles in ((FORWARD, FORWARD_ROLES), (BACKWARD, BACKWARD_ROLES)):
                if key not in self.scalings:
                    self.scalings[key] = Scaling.initial(
                        self.gemms * len(roles), recipe.amax_history_len, device
                    )
                self.scalings[key].fit(recipe.amax_history_len, device)

    def move(self, device: torch.device) -> None:
        for scaling in self.scalings.values():
            scaling.fit(len(scaling.amax_history), device)
        if any(forms.either.data.device != device for forms, _ in self.cache.entries.values()):
            self.cache.clear()

    def begin_call(self) -> "Fp8Call | None":
        """None for a call in high precision. Nothing is changed until the call has passed its checks."""
        if recompute.open_tapes:
            return recompute.taped(self._decide)
        return None if current.region is None and not self.last_call_was_fp8 else self._decide()

    def _decide(self) -> "Fp8Call | None":
        region = current.region
        enabled = region is not None and region.enabled
        delayed = region is not None and region.enabled and isinstance(region.recipe, DelayedScaling)
        if recompute.in_backward() and (delayed or enabled != self.last_call_was_fp8):
            raise RuntimeError(
                "this layer is being recomputed, but the FP8 recipe or the scales of its first pass are "
                "gone: use fastimpl.checkpoint in place of torch.utils.checkpoint"
            )
        self.last_call_was_fp8 = enabled
        return region and Fp8Call(self, region, current.updates, replayable=bool(recompute.open_tapes))


@dataclass
class SlotQuantizer:
    """For a tensor that outlives its call, such as a stored weight: it uses the layer's latest scale."""

    state: Fp8State
    recipe: Recipe
    role: str
    gemms: Gemms

    def rule(self) -> Rule:
        rule = rule_of(self.recipe, self.role)
        if not isinstance(self.recipe, DelayedScaling):
            return rule
        if FORWARD not in self.state.scalings:
            raise RuntimeError("the layer that made this tensor has changed its recipe, and lost its scales")
        return _with_slots(rule, self.state.scalings[FORWARD], self.role, self.gemms)


class Fp8Call:
    """FP8 in one forward call and its backward.

    If it is `replayable`, the forward may run again with the same object. Each tensor is then quantized with
    the scale that it had the first time, and no amax is recorded twice.
    """

    def __init__(self, state: Fp8State, region: Region, updates: Updates | None, replayable: bool) -> None:
        self.state = state
        self.recipe, self.enabled, self._group = region
        self.updates = updates
        self.replayable = replayable
        self.cached_weights: dict[Gemms, Forms | None] = {}  # For a replay; None where there was no cache.
        self._scalings: dict[str, Scaling] | None = None
        self._frozen: Scaling | None = None
        self._seen: set[tuple[str, Gemms]] = set()

    def start(self, device: torch.device) -> None:
        if self._scalings is not None:
            return
        self.state.adopt(self.recipe, device)
        self._scalings = dict(self.state.scalings)  # Backward needs them even if the recipe changes first.
        if isinstance(self.recipe, DelayedScaling):
            if self.replayable:
                self._frozen = self._scalings[FORWARD].frozen()
            if self.enabled and self.updates is not None:
                self.updates.add(self._scalings[FORWARD], self._scalings[BACKWARD], self.recipe, self._group)

    def rule(self, role: str, gemms: Gemms, rowwise: bool = True, columnwise: bool = False) -> Rule:
        rule = rule_of(self.recipe, role)._replace(rowwise=rowwise, columnwise=columnwise)
        if not self._scalings:
            return rule
        if role in BACKWARD_ROLES:
            return _with_slots(rule, self._scalings[BACKWARD], role, gemms)
        if self._frozen is not None and (role, gemms) in self._seen:
            return _with_slots(rule, self._frozen, role, gemms)
        self._seen.add((role, gemms))
        return _with_slots(rule, self._scalings[FORWARD], role, gemms)
