"""The context managers that switch FP8 on, and the scale updates that a region owes."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fastimpl.arguments import switch
from fastimpl.eager import eager
from fastimpl.quant.delayed_scaling import DelayedScales, reduce_amaxes
from fastimpl.quant.recipe import DelayedScaling, Recipe, checked


class ScaleUpdates:
    """The layers with delayed scaling that ran inside one outermost enabled `autocast`."""

    def __init__(self) -> None:
        # Layers that share a recipe, a group and a device share a collective. The dicts are ordered sets.
        self.batches: dict[tuple[Any, ...], dict[tuple[DelayedScales, DelayedScales], None]] = {}
        self.claimed = False

    def add(
        self, forward: DelayedScales, backward: DelayedScales, recipe: DelayedScaling, group: Any
    ) -> None:
        self.batches.setdefault((recipe, group, forward.scale.device), {})[forward, backward] = None

    def claim_backward(self) -> bool:
        """True for the first GEMM to ask. Its backward comes last, so it starts the backward update."""
        first, self.claimed = not self.claimed, True
        return first

    def run(self, gradient: bool) -> None:
        for (recipe, group, _), layers in self.batches.items():
            states = [directions[gradient] for directions in layers]
            if recipe.reduce_amax:
                reduce_amaxes(states, group)
            for state in states:
                state.update(recipe, gradient)


_run_untraced = eager(ScaleUpdates.run)  # A backward is untraced already.


class AutocastMode(NamedTuple):
    """What the innermost `autocast` asked for."""

    recipe: Recipe
    enabled: bool  # Otherwise it is calibrating.
    group: Any


class WeightStorage(NamedTuple):
    """How new layers store their weights."""

    recipe: Recipe
    preserve_high_precision: bool


class _Current:
    """Process-wide, as in Transformer Engine: a recomputation runs on a thread of autograd's."""

    mode: AutocastMode | None = None
    updates: ScaleUpdates | None = None
    storage: WeightStorage | None = None


current = _Current()


def current_mode() -> AutocastMode | None:
    """That of the innermost `autocast`, if that quantizes or calibrates."""
    return current.mode


def current_recipe() -> Recipe | None:
    return current.mode and current.mode.recipe


@contextlib.contextmanager
def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
) -> Iterator[None]:
    """Runs the GEMM layers' forward passes in FP8. Their backward passes follow, wherever they are called.

    With `calibrating` and not `enabled`, they stay in high precision and only record amaxes.
    """
    switch("enabled", enabled)
    switch("calibrating", calibrating)
    recipe = checked(recipe)
    outer_mode, outer_updates = current.mode, current.updates
    records = calibrating and isinstance(recipe, DelayedScaling)
    current.mode = AutocastMode(recipe, enabled, amax_reduction_group) if enabled or records else None
    updates = ScaleUpdates() if enabled and outer_updates is None else None
    current.updates = updates or outer_updates
    try:
        yield
    finally:
        current.mode, current.updates = outer_mode, outer_updates
    # Not after an exception: the other ranks may never reach the collective.
    if updates is not None and updates.batches and torch.is_grad_enabled():
        _run_untraced(updates, gradient=False)


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """GEMM layers that are made inside store their weights as `QuantizedTensor`s."""
    switch("enabled", enabled)
    wanted = WeightStorage(checked(recipe), preserve_high_precision_init_val)
    outer, current.storage = current.storage, wanted if enabled else None
    try:
        yield
    finally:
        current.storage = outer
