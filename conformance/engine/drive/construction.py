"""The one constructor, with its rule for what is unsupported and what is an error."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from conformance.engine.drive import primitives
from conformance.engine.signals import Unsupported, blame_subject, raised_by_subject
from conformance.layers.description import Layer
from conformance.layers.recipes import Recipe
from conformance.subjects import Subject


class Offered:
    """A subject's attributes. Asking for one that it lacks makes the case unsupported."""

    def __init__(self, namespace: Any, owner: str = "the subject") -> None:
        self._namespace, self._owner = namespace, owner

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._namespace, name):
            raise Unsupported(f"{self._owner} has no {name}")
        return getattr(self._namespace, name)


def construct(kind: Any, *sizes: Any, **options: Any) -> nn.Module:
    """Raises `Unsupported` if the class rejects a keyword, names one as it raises, or switches one off."""
    title = getattr(kind, "__name__", "the layer")
    try:
        module = primitives.construct(kind, *sizes, **options)
    except (TypeError, ValueError, AssertionError) as error:
        if keyword := rejected_keyword(error):  # one that the suite never passed is a slip in the subject
            refused = keyword in options
        elif not sizes and "required positional argument" in str(error):  # the size has another name there
            refused = True
        else:
            named = any(re.search(rf"\b{name}\b", str(error)) for name in options if name != "device")
            refused = named and raised_by_subject(error)
        if refused:
            raise Unsupported(f"{title} rejects an option: {error}") from error
        raise
    for name in options.keys() & {"single_grouped_weight", "single_grouped_bias"}:
        if getattr(module, name, True) is False:  # Transformer Engine turns these off with a warning
            raise Unsupported(f"{title} switched {name} off")
    return module


def build(namespace: Any, layer: Layer, dtype: torch.dtype, device: str) -> Any:
    """A described layer, outside a case."""
    kind = getattr(Offered(namespace), layer.kind)
    if layer.function:
        return primitives.AsModule(
            kind.forward if isinstance(kind, primitives.AsModule) else kind, layer.kind
        )
    return construct(kind, *layer.sizes(), **layer.keywords(), **dtype_keyword(layer, dtype), device=device)


def dtype_keyword(layer: Layer, dtype: torch.dtype) -> dict[str, torch.dtype]:
    return {"params_dtype": dtype} if layer.takes_dtype and dtype != torch.get_default_dtype() else {}


def require_sizes(subject: Subject, sizes: Iterable[int]) -> None:
    if any(size % subject.multiple for size in sizes):
        raise Unsupported(f"the subject needs sizes that are multiples of {subject.multiple}")


def require_recipe(subject: Subject, recipe: Recipe) -> None:
    """Transformer Engine raises RuntimeError for a recipe that the GPU lacks, but it can be asked first."""
    if is_available := getattr(subject.module, recipe.availability, None):
        with blame_subject():
            answer = is_available()
        if not (answer[0] if isinstance(answer, tuple) else answer):
            raise Unsupported(
                f"the subject's {recipe.availability}() says that it cannot run {recipe.class_name} here"
            )


def rejected_keyword(error: BaseException) -> str | None:
    found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
    return found[1] if found and isinstance(error, TypeError) else None
