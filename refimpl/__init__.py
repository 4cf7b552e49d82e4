"""Fused training layers in pure PyTorch, written to be read and stepped through.

The layers carry Transformer Engine's names and are built from stages that have one file each:
`norm`, `gemm`, `activation`. `precision` holds every rounding, and `handoff` decides where a weight's
gradient goes. Start with `linear.py`.
"""

from .cat import noop_cat
from .grouped_linear import GroupedLinear
from .handoff import clear_placeholders
from .layernorm_linear import LayerNormLinear
from .layernorm_mlp import LayerNormMLP
from .linear import Linear
from .norm import LayerNorm, RMSNorm
from .recording import record

# Not "batch_invariant": torch's matmul chooses its order of summation by shape.
CONFORMANCE = {"claims": ["deterministic", "shared_placeholder"]}

__all__ = [
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "RMSNorm",
    "clear_placeholders",
    "noop_cat",
    "record",
]
