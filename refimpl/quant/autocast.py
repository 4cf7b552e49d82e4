"""`autocast` and `quantized_model_init`, and when delayed scales are updated."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from ..arguments import check_switch
from ..sharding.tensor_parallel import Group
from .recipe import DelayedScaling, Recipe, choose_recipe
from .state import Fp8State


@dataclass
class ScaleUpdates:
    """The layers that ran inside one outermost, enabled `autocast`. Their scales move together."""

    members: dict[Fp8State, tuple[Recipe, Group]] = field(default_factory=dict)
    has_gradient: bool = False

    def is_first_with_gradient(self) -> bool:
        """True once. That GEMM is the region's last in backward, so it updates the backward scales."""
        first, self.has_gradient = not self.has_gradient, True
        return first

    def update(self, direction: str) -> None:
        for state, (recipe, group) in self.members.items():
            state.update(direction, recipe, group)


@dataclass(frozen=True)
class AutocastMode:
    """What the innermost `autocast` asked for."""

    enabled: bool
    calibrating: bool
    recipe: Recipe
    group: Group
    updates: ScaleUpdates | None


@dataclass(frozen=True)
class WeightStorage:
    """What the innermost `quantized_model_init` asked for, as a layer was built."""

    recipe: Recipe
    keep_init_values: bool


mode: ContextVar[AutocastMode | None] = ContextVar("mode", default=None)
weight_storage: ContextVar[WeightStorage | None] = ContextVar("weight_storage", default=None)


def current_mode() -> AutocastMode | None:
    """That of the innermost `autocast`, if that quantizes or calibrates."""
    now = mode.get()
    return now if now is not None and (now.enabled or now.calibrating) else None


def current_recipe() -> Recipe | None:
    now = current_mode()
    return None if now is None else now.recipe


@contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Group = None,
) -> Iterator[None]:
    """Run the GEMMs of the forward calls inside the block in FP8. Call backward after the block.

    With `enabled=False, calibrating=True` they stay in high precision, and only record their amax.
    """
    check_switch("enabled", enabled)
    check_switch("calibrating", calibrating)
    outer = mode.get()
    inherited = None if outer is None else outer.updates
    opened = ScaleUpdates() if enabled and inherited is None else None
    recipe = choose_recipe(recipe)
    calibrating = calibrating and isinstance(recipe, DelayedScaling)  # No other has anything to record.
    token = mode.set(AutocastMode(enabled, calibrating, recipe, amax_reduction_group, inherited or opened))
    try:
        yield
    finally:
        mode.reset(token)
    if opened is not None and torch.is_grad_enabled():
        opened.update("scaling_fwd")


@contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """The layers built inside the block hold their GEMM weights only as `QuantizedTensor`s."""
    check_switch("enabled", enabled)
    storage = WeightStorage(choose_recipe(recipe), preserve_high_precision_init_val)
    token = weight_storage.set(storage if enabled else None)
    try:
        yield
    finally:
        weight_storage.reset(token)
