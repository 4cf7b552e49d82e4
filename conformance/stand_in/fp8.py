"""Transformer Engine's older names for the FP8 contexts, and its questions about the one in force."""

import importlib
from types import ModuleType
from typing import Any

from conformance.stand_in import recipes


def functions(package: ModuleType) -> dict[str, Any]:
    current_mode = importlib.import_module(f"{package.__name__}.quant.autocast").current_mode

    def fp8_autocast(
        enabled: bool = True, calibrating: bool = False, fp8_recipe: Any = None, fp8_group: Any = None
    ) -> Any:
        return package.autocast(enabled, calibrating, fp8_recipe, fp8_group)

    def get_default_fp8_recipe() -> Any:
        return importlib.import_module(recipes.MODULE).DelayedScaling()

    def is_available(return_reason: bool = False) -> bool | tuple[bool, str]:
        """Every recipe runs on every device."""
        return (True, "") if return_reason else True

    class FP8GlobalStateManager:
        @staticmethod
        def is_fp8_enabled() -> bool:
            return (mode := current_mode()) is not None and mode.enabled

        @staticmethod
        def is_fp8_calibration() -> bool:
            return (mode := current_mode()) is not None and not mode.enabled

        @staticmethod
        def get_fp8_recipe() -> Any:
            mode = current_mode()
            return get_default_fp8_recipe() if mode is None else recipes.answering(mode.recipe)

        @staticmethod
        def get_fp8_group() -> Any:
            return None if (mode := current_mode()) is None else mode.group

        @staticmethod
        def is_fp8_available() -> bool | tuple[bool, str]:
            return is_available(return_reason=True)

    return {
        "FP8GlobalStateManager": FP8GlobalStateManager,
        "fp8_autocast": fp8_autocast,
        "fp8_model_init": package.quantized_model_init,
        "get_default_fp8_recipe": get_default_fp8_recipe,
        "get_default_recipe": get_default_fp8_recipe,
        **dict.fromkeys(
            ("is_fp8_available", "is_fp8_block_scaling_available", "is_mxfp8_available"), is_available
        ),
    }
