"""Every description, by the name of the class or the function that it describes."""

import importlib
import pkgutil
from collections.abc import Iterator

from conformance.layers import kinds
from conformance.layers.description import Layer


def _described() -> Iterator[type[Layer]]:
    for found in pkgutil.iter_modules(kinds.__path__, f"{kinds.__name__}."):
        for value in vars(importlib.import_module(found.name)).values():
            if isinstance(value, type) and issubclass(value, Layer) and value.__module__ == found.name:
                yield value


DESCRIPTIONS = {
    kind.function or kind.__name__: kind for kind in sorted(_described(), key=lambda kind: kind.position)
}
CLASSES = tuple(DESCRIPTIONS)  # what a subject may offer, and an id may begin with
LAYERS = tuple(name for name, kind in DESCRIPTIONS.items() if not kind.wraps)
