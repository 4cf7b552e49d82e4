"""Turns a case's FP8 options into a subject's recipe and contexts."""

import importlib
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from conformance.cases.case import Case
from conformance.engine.signals import Unsupported

RECIPES = {
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "block": "Float8BlockScaling",
    "mx": "MXFP8BlockScaling",
}


def offered(namespace: Any, name: str) -> Any:
    if not hasattr(namespace, name) and getattr(namespace, "__name__", "") == "transformer_engine.pytorch":
        namespace = importlib.import_module("transformer_engine.common.recipe")
    if not hasattr(namespace, name):
        raise Unsupported(f"the subject has no {name}")
    return getattr(namespace, name)


def recipe(namespace: Any, case: Case) -> Any:
    kind, options = offered(namespace, RECIPES[case.recipe]), recipe_options(case)
    if "fp8_format" in options:
        options["fp8_format"] = getattr(offered(namespace, "Format"), case.format)
    return kind(**options)


def recipe_options(case: Case) -> dict[str, Any]:
    """The format is given by its name."""
    options: dict[str, Any] = {}
    if case.format != "default":
        options["fp8_format"] = case.format
    if case.recipe == "delayed":
        options["amax_history_len"] = case.history
    if case.margin:
        options["margin"] = case.margin
    if case.recent:
        options["amax_compute_algo"] = "most_recent"
    if case.other_scales:
        options["use_power_2_scales" if case.recipe == "current" else "use_f32_scales"] = True
    return options


def region(namespace: Any, case: Case) -> AbstractContextManager[Any]:
    if case.recipe == "none":
        return nullcontext()
    return offered(namespace, "autocast")(recipe=recipe(namespace, case))


def weight_storage(namespace: Any, case: Case) -> AbstractContextManager[Any]:
    return offered(namespace, "quantized_model_init")(recipe=recipe(namespace, case))
