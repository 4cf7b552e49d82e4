"""Finds out how a live call quantizes, so that the reference can do the same."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from conformance.engine.drive.construction import Offered
from conformance.engine.drive.primitives import recipes_of
from conformance.layers.description import Layer
from conformance.layers.recipes import RECIPES, SCALE_SLOTS, Fp8Setting
from conformance.live.observation import UnsupportedLayer

_NAMES = {recipe.class_name: name for name, recipe in RECIPES.items()}


def setting_of(module: Any) -> Fp8Setting:
    """For the call that has just returned, while its region is still open. Raises `UnsupportedLayer`."""
    recipe = _recipe_of(module)
    classes = [cls.__name__ for cls in type(recipe).__mro__]  # Megatron has a subclass of DelayedScaling
    kind = next((name for name in classes if name in _NAMES), classes[0])
    form = getattr(getattr(recipe, "fp8_format", None), "name", None)
    if recipe is None:
        raise UnsupportedLayer("it ran in FP8, with a recipe that cannot be seen")
    if kind not in _NAMES or form not in ("E4M3", "HYBRID"):
        raise UnsupportedLayer(f"it ran with the recipe {kind}")
    known = RECIPES[_NAMES[kind]]
    for name, default in (known.defaults | {"backward_override": None}).items():
        if getattr(recipe, name, default) != default:
            raise UnsupportedLayer(f"its FP8 recipe sets {name}")
    return Fp8Setting(_NAMES[kind], form, bool(getattr(recipe, known.other_scales, False)))


def region(namespace: Any, setting: Fp8Setting | None, **more: Any) -> AbstractContextManager[Any]:
    """What makes a call quantize in that way again."""
    if setting is None:
        return nullcontext()
    return Offered(namespace).autocast(recipe=_recipe(namespace, setting, **more))


def storing(namespace: Any, setting: Fp8Setting | None) -> AbstractContextManager[Any]:
    """What makes a new layer store its weights in that way."""
    if setting is None:
        return nullcontext()
    return Offered(namespace).quantized_model_init(recipe=_recipe(namespace, setting))


def _recipe(namespace: Any, setting: Fp8Setting, **more: Any) -> Any:
    recipes, options = Offered(recipes_of(namespace)), setting.keywords() | more
    if "fp8_format" in options:
        options["fp8_format"] = getattr(recipes.Format, setting.format)
    return getattr(recipes, setting.kind.class_name)(**options)


def _recipe_of(module: Any) -> Any:
    meta = getattr(module, "fp8_meta", None)
    if isinstance(meta, dict) and "recipe" in meta:  # Transformer Engine
        return meta["recipe"]
    for package in (cls.__module__.partition(".")[0] for cls in type(module).__mro__):
        if package == "fastimpl" or package.startswith("refimpl"):  # or a copy with a planted fault
            return sys.modules[f"{package}.quant.autocast"].current_recipe()
    return None


def slot_count(spec: Layer, key: str) -> int:
    return len(SCALE_SLOTS[key]) * sum(stage.groups for stage in spec.projections)


def scales(module: Any, spec: Layer, key: str) -> Tensor:
    """The layer's own delayed scales of one direction, in Transformer Engine's layout."""
    found = getattr(getattr(module, "fp8_meta", {}).get(key), "scale", None)
    if not isinstance(found, Tensor) or found.shape != (slot_count(spec, key),):
        raise UnsupportedLayer("it does not show its delayed scales")
    return found.detach()


def weight_scales(forward_scales: Tensor) -> Tensor:
    roles = SCALE_SLOTS["scaling_fwd"]
    return forward_scales[roles.index("weight") :: len(roles)]
