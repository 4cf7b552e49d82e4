"""Transformer Engine's modules, and what is behind each of their names.

A name that is not here cannot be imported, and Megatron-Core then takes its own path: torch's optimizers and
router, say. What it imports without such a fallback, and we lack, is here and raises when it is used.
"""

import functools
import importlib
from types import ModuleType
from typing import Any, NoReturn

from conformance.stand_in import apex, expert_checkpoints, fp8, recipes, recompute, sequences

VERSION = "2.20.2"
"""The release whose behaviour the layers follow. Megatron-Core chooses its arguments by it."""

_PERMUTATIONS = (
    "moe_permute",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
)
_MODULES = (
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "RMSNorm",
)
_ROUTER = ("fused_compute_score_for_moe_aux_loss", "fused_moe_aux_loss", "fused_topk_with_score_function")


def modules(name: str) -> dict[str, dict[str, Any]]:
    package = importlib.import_module(name)
    own_recipes = recipes.classes(package)
    state = fp8.functions(package)
    checkpointing = recompute.functions(package)
    ours = {each: getattr(package, each) for each in package.__all__ if each not in own_recipes}
    ours |= {"GroupedLinear": expert_checkpoints.grouped_linear(package, own_recipes)}

    def some(*names: str) -> dict[str, Any]:
        return {each: ours[each] for each in names}

    lacking = functools.partial(_lacking, package)
    rope = some("RotaryPositionEmbedding", "apply_rotary_pos_emb")
    quantization = state | some("autocast", "quantized_model_init")
    pytorch = {
        "attention": some("DotProductAttention", "MultiheadAttention") | rope,
        "attention.rope": rope,
        "cross_entropy": some("parallel_cross_entropy"),
        "distributed": checkpointing,
        "fp8": quantization,
        "module": some(*_MODULES),
        "module.base": {
            "TransformerEngineBaseModule": importlib.import_module(f"{name}.gemm_layer").GemmLayer,
            "get_dummy_wgrad": apex.get_dummy_wgrad,
        },
        "ops": lacking("FusibleOperation", "Sequential"),
        "permutation": some(*_PERMUTATIONS),
        "quantization": quantization,
        "router": lacking(*_ROUTER),
        "tensor": some("QuantizedTensor"),
        "tensor.utils": lacking("cast_master_weights_to_fp8", "replace_raw_data"),
        "transformer": some("TransformerLayer"),
    }
    return {
        "transformer_engine": {"__version__": VERSION},
        "transformer_engine.common": {},
        recipes.MODULE: own_recipes
        | some("Format", "MMParams")
        | lacking("CustomRecipe", "NVFP4BlockScaling"),
        "transformer_engine.pytorch": ours
        | state
        | {each: checkpointing[each] for each in ("checkpoint", "CudaRNGStatesTracker")}
        | lacking("initialize_ub", "make_graphed_callables"),
        **{f"transformer_engine.pytorch.{module}": names for module, names in pytorch.items()},
        "transformer_engine_torch": {"thd_get_partitioned_indices": sequences.thd_get_partitioned_indices},
        "fused_weight_gradient_mlp_cuda": apex.functions(package),
    }


def _lacking(package: ModuleType, *names: str) -> dict[str, type]:
    """Classes, so that they serve in annotations and `isinstance`. Calling one raises."""

    def refuse(cls: type, *args: Any, **kwargs: Any) -> NoReturn:
        missing = next(base.__name__ for base in cls.__mro__ if base.__name__ in names)
        raise NotImplementedError(
            f"{package.__name__} stands in for Transformer Engine, and has no {missing}"
        )

    return {name: type(name, (), {"__new__": refuse}) for name in names}
