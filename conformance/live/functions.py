"""Puts a layer in the place of each described function that a model's code calls by name."""

import inspect
import sys
from contextlib import ExitStack
from types import ModuleType

from torch import nn

import refimpl
from conformance.engine.drive.primitives import AsModule
from conformance.layers.registry import DESCRIPTIONS

FUNCTIONS = [name for name, kind in DESCRIPTIONS.items() if kind.function]


def stand_ins(model: nn.Module, cleanup: ExitStack) -> dict[str, nn.Module]:
    """By the function's full name. `cleanup` puts the functions back.

    It looks in the Python modules that define the model's classes, and in those that these have imported.
    """
    names = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    homes = {sys.modules[name] for name in names if name in sys.modules}
    homes |= {value for home in homes for value in vars(home).values() if isinstance(value, ModuleType)}
    found: dict[str, nn.Module] = {}
    for home in homes:
        for name in FUNCTIONS:
            function = vars(home).get(name)
            if not isinstance(function, AsModule) and _is_described(function, name):
                layer = AsModule(function, name)
                setattr(home, name, found.setdefault(f"{function.__module__}.{name}", layer))
                cleanup.callback(setattr, home, name, function)
    return found


def _is_described(function: object, name: str) -> bool:
    """Other libraries give the same name to a function with other arguments."""
    if not inspect.isfunction(function):
        return False
    own, described = (inspect.signature(one).parameters for one in (function, getattr(refimpl, name)))
    return own.keys() <= described.keys()
