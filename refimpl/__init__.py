"""Fused training layers in pure PyTorch, written to be read and stepped through.

The layers carry Transformer Engine's names and are built from stages that have one file each:
`norm`, `gemm`, `activation`. `precision` holds every rounding, and `handoff` decides where a weight's
gradient goes. Start with `linear.py`, and for FP8 with `quant/gemm.py`.
"""

from . import pickled_names
from .attention.dot_product import DotProductAttention
from .attention.multihead import MultiheadAttention
from .attention.rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from .cat import noop_cat
from .cross_entropy import parallel_cross_entropy
from .grouped_linear import GroupedLinear
from .handoff import clear_placeholders
from .layernorm_linear import LayerNormLinear
from .layernorm_mlp import LayerNormMLP
from .linear import Linear
from .norm import LayerNorm, RMSNorm
from .padding import Fp8Padding, Fp8Unpadding
from .permutation import (
    moe_permute,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from .quant.autocast import autocast, quantized_model_init
from .quant.quantizer import (
    Float8BlockQuantizer,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    MXFP8Quantizer,
)
from .quant.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MMParams,
    MXFP8BlockScaling,
)
from .quantized_tensor import QuantizedTensor
from .recompute import checkpoint
from .recording import record
from .sharding.flat import ShardedModule
from .transformer import TransformerLayer

pickled_names.register()

# Not "batch_invariant": torch's matmul chooses its order of summation by shape.
CONFORMANCE = {"claims": ["deterministic", "shared_placeholder", "quantizers", "defined_edges"]}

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
    "record",
]
