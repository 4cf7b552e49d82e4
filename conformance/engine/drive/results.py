"""The form of what a layer returns. The suite, the ranks and shadow mode all hold it to this."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from conformance.engine.signals import Malformed
from conformance.layers.description import Layer
from conformance.runs.records import Target


def require_form(layer: Layer, result: Any, target: Target | None = None) -> None:
    names = layer.results
    parts = list(result) if isinstance(result, tuple | list) and len(names) > 1 else [result]
    if layer.extras:
        parts = parts[: -len(layer.extras)] if len(parts) == len(names) else parts[:0]
    biases = layer.groups if layer.returned_bias else 0
    if len(parts) == len(names) and biases and layer.grouped and parts[1] is not None:
        parts[1:2] = list(parts[1])
    if len(parts) != len(layer.outputs) + biases or not all(isinstance(part, Tensor) for part in parts):
        found = ", ".join(type(part).__name__ for part in parts or [result])
        raise Malformed("API-8", "result", f"the tensors ({', '.join(names)})", f"({found})", target)


def require_shape(name: str, output: Tensor, shape: Sequence[int], target: Target | None = None) -> None:
    if list(output.shape) != list(shape):
        raise Malformed("API-8", name, f"shape {list(shape)}", f"shape {list(output.shape)}", target)
