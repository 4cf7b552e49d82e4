"""Fused training layers on our own CUDA kernels.

CUDA tensors run on the GPU. CPU tensors run the same compiled kernels in `fastimpl.simulator`.
"""

from fastimpl import pickled_names
from fastimpl.attention.dot_product import DotProductAttention
from fastimpl.attention.multihead import MultiheadAttention
from fastimpl.attention.rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from fastimpl.cat import noop_cat
from fastimpl.cross_entropy import parallel_cross_entropy
from fastimpl.grouped_linear import GroupedLinear
from fastimpl.handoff import clear_placeholders
from fastimpl.layernorm_linear import LayerNormLinear
from fastimpl.layernorm_mlp import LayerNormMLP
from fastimpl.linear import Linear
from fastimpl.norm import LayerNorm, RMSNorm
from fastimpl.padding import Fp8Padding, Fp8Unpadding
from fastimpl.permutation import (
    moe_permute,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from fastimpl.quant.autocast import autocast, quantized_model_init
from fastimpl.quant.quantizer import (
    Float8BlockQuantizer,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    MXFP8Quantizer,
)
from fastimpl.quant.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MMParams,
    MXFP8BlockScaling,
)
from fastimpl.quantized_tensor import QuantizedTensor
from fastimpl.recompute import checkpoint
from fastimpl.sharding.flat import ShardedModule
from fastimpl.transformer import TransformerLayer

pickled_names.register()

CONFORMANCE = {
    "claims": [
        "deterministic",
        "batch_invariant",
        "shared_placeholder",
        "quantizers",
        "capturable",
        "defined_edges",
    ],
    "simulated": True,
}

__all__ = [
    "DelayedScaling",
    "DotProductAttention",
    "Float8BlockQuantizer",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Format",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MMParams",
    "MXFP8BlockScaling",
    "MXFP8Quantizer",
    "MultiheadAttention",
    "QuantizedTensor",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "ShardedModule",
    "TransformerLayer",
    "apply_rotary_pos_emb",
    "autocast",
    "checkpoint",
    "clear_placeholders",
    "moe_permute",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "noop_cat",
    "parallel_cross_entropy",
    "quantized_model_init",
]
