"""Makes `import transformer_engine` give `refimpl` or `fastimpl`. Imports no torch until the program does."""

import contextlib
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

IMPLEMENTATIONS = ("refimpl", "fastimpl")
VARIABLE = "LAYER_CONFORMANCE_TRANSFORMER_ENGINE"
"""Carries the choice to the processes of `conformance simulate`."""

_PACKAGES = ("transformer_engine", "transformer_engine_torch", "fused_weight_gradient_mlp_cuda")
_CLIENT = "megatron.core"  # It looks for Transformer Engine once, as it is imported.


def as_transformer_engine(name: str) -> contextlib.ExitStack:
    """From now on, `import transformer_engine` gives the layers of `name`: "refimpl" or "fastimpl".

    Call it before anything imports Transformer Engine. Used in a `with`, it is undone at the block's end.
    """
    if name not in IMPLEMENTATIONS:
        raise ValueError(f"name must be 'refimpl' or 'fastimpl', not {name!r}")
    undo = contextlib.ExitStack()
    if (earlier := standing_in()) == name:
        return undo
    if earlier:
        raise RuntimeError(f"{earlier} already stands in for Transformer Engine in this process")
    for module in (_PACKAGES[0], _CLIENT):
        if sys.modules.get(module):
            raise RuntimeError(
                f"{module} is imported already, so {name} would not be used; "
                "call conformance.as_transformer_engine before that import"
            )
    importer = _Importer(name)
    sys.meta_path.insert(0, importer)
    undo.callback(importer.withdraw)
    return undo


def standing_in() -> str | None:
    """The implementation that `import transformer_engine` gives, if it is one of ours."""
    return next((finder.name for finder in sys.meta_path if isinstance(finder, _Importer)), None)


class _Importer:
    def __init__(self, name: str) -> None:
        self.name = name
        self._modules: dict[str, dict[str, Any]] = {}

    def withdraw(self) -> None:
        sys.meta_path.remove(self)
        for module in self._modules:
            sys.modules.pop(module, None)

    def find_spec(self, module: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if module.partition(".")[0] not in _PACKAGES:
            return None
        if not self._modules:
            from conformance.stand_in import names

            self._modules = names.modules(self.name)
        if module not in self._modules:  # or the search would go on, and might find the real one's
            raise ModuleNotFoundError(self._lacks(module), name=module)
        origin = f"{self.name}, standing in for Transformer Engine"
        return ModuleSpec(module, self, origin=origin, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def absent(attribute: str) -> Any:
            if (child := f"{module.__name__}.{attribute}") in self._modules:
                return importlib.import_module(child)
            raise AttributeError(self._lacks(child))

        vars(module).update(self._modules[module.__name__], __getattr__=absent)

    def _lacks(self, what: str) -> str:
        return f"{self.name} stands in for Transformer Engine, and has no {what}"
