"""Our recipes, with the further arguments and the questions that Transformer Engine's take."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

MODULE = "transformer_engine.common.recipe"

_ANSWERS_YES = {
    "DelayedScaling": ("delayed", "float8_per_tensor_scaling"),
    "Float8CurrentScaling": ("float8_current_scaling", "float8_per_tensor_scaling"),
    "Float8BlockScaling": ("float8_block_scaling",),
    "MXFP8BlockScaling": ("mxfp8",),
}
_QUESTIONS = {"custom", "nvfp4"}.union(*_ANSWERS_YES.values())


class Recipe:
    fp8_dpa = fp8_mha = False

    def __init__(
        self,
        *args: Any,
        fp8_dpa: bool = False,
        fp8_mha: bool = False,
        override_linear_precision: Sequence[bool] = (False, False, False),
        params_dtype: object = None,
        device: object = None,
        **kwargs: Any,
    ) -> None:
        """Megatron-Core passes its layers' `params_dtype` and `device`, which mean nothing to a recipe."""
        for name, asked in (("fp8_dpa", fp8_dpa), ("fp8_mha", fp8_mha)):
            if asked:
                raise NotImplementedError(f"{name}=True: attention in FP8 is not supported")
        if any(override_linear_precision):  # Transformer Engine drops it, and runs that GEMM in FP8.
            raise NotImplementedError(
                f"override_linear_precision={tuple(override_linear_precision)}, which Megatron-Core's "
                "fp8_wgrad=False sets, is not supported: all three GEMMs run in FP8"
            )
        super().__init__(*args, **kwargs)


def classes(package: ModuleType) -> dict[str, type]:
    """They claim Transformer Engine's module, since Megatron-Core pickles them into experts' checkpoints."""

    def answer(value: bool) -> Any:
        return staticmethod(lambda: value)

    found: dict[str, type] = {"Recipe": Recipe}
    for name, yes in _ANSWERS_YES.items():
        answers = {question: answer(question in yes) for question in _QUESTIONS}
        found[name] = type(name, (Recipe, getattr(package, name)), {"__module__": MODULE, **answers})
    return found


def answering(recipe: Any) -> Recipe:
    """`recipe`, or its like if it is the package's own, as the default of `autocast` is."""
    if isinstance(recipe, Recipe):
        return recipe
    name = next(cls.__name__ for cls in type(recipe).__mro__ if cls.__name__ in _ANSWERS_YES)
    return getattr(importlib.import_module(MODULE), name)(**vars(recipe))
