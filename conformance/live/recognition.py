"""Finds a model's supported layers, and reads a `LayerSpec` from each."""

import sys
from fnmatch import fnmatchcase
from functools import reduce
from itertools import takewhile
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from conformance.engine.drive.primitives import AsModule
from conformance.layers.description import Layer
from conformance.layers.registry import DESCRIPTIONS, LAYERS
from conformance.live.foreign import foreign_of, has_own_formula, package_of
from conformance.live.observation import UnsupportedLayer
from conformance.live.stored import is_stored

TORCH_LAYERS = (nn.Linear, nn.LayerNorm, nn.RMSNorm)
ROUNDINGS = ("tf32", "narrow_affine", "narrow_scores")  # the declarations of a subject that widen a bound


def select(model: nn.Module, layers: str | list[str] | None) -> dict[str, nn.Module]:
    """The layers of `model` whose name, or a parent's, matches a pattern."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    found = {name: module for name, module in model.named_modules() if kind_of(module)}
    if layers is None:
        return found
    chosen = set()
    for pattern in [layers] if isinstance(layers, str) else layers:
        matches = {name for name in found if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matches:
            some = ", ".join(list(found)[:8]) or "none"
            raise ValueError(f"no supported layer matches {pattern!r}; the model's begin with: {some}")
        chosen |= matches
    return {name: module for name, module in found.items() if name in chosen}


def kind_of(module: nn.Module) -> Any:
    """Which of the described layers `module` claims to be, by its own class name or a base's; or None."""
    if isinstance(module, AsModule):
        return module.kind or None
    if foreign := foreign_of(module):
        return foreign.kind.__name__
    classes = takewhile(lambda cls: not has_own_formula(cls, module), type(module).__mro__)
    # Megatron's own TransformerLayer and DotProductAttention share only the name, as does torch's attention.
    names = [
        cls.__name__ for cls in classes if package_of(cls) != "megatron" and cls is not nn.MultiheadAttention
    ]
    return next((name for name in names if name in LAYERS), None)


def declared_roundings(module: nn.Module) -> set[str]:
    """Those that `CONFORMANCE` declares in a Python module or package that defines the layer or a base."""
    homes = {cls.__module__ for cls in type(module).__mro__}
    homes |= {name.partition(".")[0] for name in homes}
    found = [getattr(sys.modules.get(name), "CONFORMANCE", None) for name in homes]
    declared = {key for key in ROUNDINGS for one in found if isinstance(one, dict) and one.get(key)}
    return declared | set(foreign.roundings if (foreign := foreign_of(module)) else ())


def describe(module: Any, spec: Layer | None = None, passed: dict[str, Tensor] | None = None) -> Layer:
    """Reads the attributes that torch.nn and Transformer Engine give their layers, or checks `spec`.

    `passed` are the parameters that a call brings. Of a tensor-parallel layer this describes one shard.
    """
    if any(map(is_parametrized, module.modules())):  # reading a spectral norm's weight would advance it
        raise UnsupportedLayer("a parametrization computes its weight")
    kind, foreign = kind_of(module), foreign_of(module)
    try:
        spec = spec or (foreign or DESCRIPTIONS[kind]).read(module)
    except (AttributeError, TypeError, ValueError, NotImplementedError) as error:
        raise UnsupportedLayer(f"its attributes are not those of a {kind}: {error}") from error
    if reason := spec.why_invalid():
        raise UnsupportedLayer(reason)
    shapes = {name: list(parameter.shape) for name, parameter in spec.parameters.items()}
    for name, _ in module.named_parameters():
        if name not in shapes:
            raise UnsupportedLayer(f"a {kind} has no parameter {name}")
    for name, shape in shapes.items():
        found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
        found = (passed or {}).get(name, found)
        if (
            not isinstance(found, Tensor)
            or list((foreign.oriented(name, found) if foreign else found).shape) != shape
        ):
            raise UnsupportedLayer(f"its {name} is not a tensor of shape {shape}")
        if type(found) not in (Tensor, nn.Parameter) and not (spec.has_rows and is_stored(found)):
            raise UnsupportedLayer(f"its {name} is a {type(found).__name__}")
    return spec
