"""Fused training layers on our own CUDA kernels.

CUDA tensors run on the GPU. CPU tensors run the same compiled kernels in `fastimpl.simulator`.
"""

from fastimpl.cat import noop_cat
from fastimpl.grouped_linear import GroupedLinear
from fastimpl.handoff import clear_placeholders
from fastimpl.layernorm_linear import LayerNormLinear
from fastimpl.layernorm_mlp import LayerNormMLP
from fastimpl.linear import Linear
from fastimpl.norm import LayerNorm, RMSNorm

CONFORMANCE = {"claims": ["deterministic", "batch_invariant", "shared_placeholder"], "simulated": True}

__all__ = [
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "RMSNorm",
    "clear_placeholders",
    "noop_cat",
]
