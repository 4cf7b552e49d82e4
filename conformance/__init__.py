"""Checks an implementation of fused training layers against the contract."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformance.anylayer import Checker, Verdict, assert_conforms, check
    from conformance.layouts.recording import record_step
    from conformance.live.shadow import shadow
    from conformance.live.swap import from_reference, to_reference
    from conformance.pytest_items import contract_tests
    from conformance.stand_in import as_transformer_engine
    from conformance.subjects.adapter import attention_layer
    from conformance.virtual_gpu.session import simulate

__all__ = [
    "Checker",
    "Verdict",
    "as_transformer_engine",
    "assert_conforms",
    "attention_layer",
    "check",
    "contract_tests",
    "from_reference",
    "record_step",
    "shadow",
    "simulate",
    "to_reference",
]

# Loaded on first use, because they import torch and `conformance --help` must answer at once.
_MODULES = {
    "Checker": "conformance.anylayer",
    "Verdict": "conformance.anylayer",
    "as_transformer_engine": "conformance.stand_in",
    "assert_conforms": "conformance.anylayer",
    "attention_layer": "conformance.subjects.adapter",
    "check": "conformance.anylayer",
    "contract_tests": "conformance.pytest_items",
    "from_reference": "conformance.live.swap",
    "record_step": "conformance.layouts.recording",
    "shadow": "conformance.live.shadow",
    "simulate": "conformance.virtual_gpu.session",
    "to_reference": "conformance.live.swap",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
