"""Transformer Engine's real Python layers on a CPU, as a subject.

Everything that decides where a gradient goes is Transformer Engine's own code. Only its compiled
kernels are replaced, by the plain torch in `kernels`. There is no FP8, and attention has only its
unfused back end. Importing this package takes over the name `transformer_engine`, so the real one
cannot be used in the same process.
"""

from .importer import import_modules

__version__, (_layers, _attention, _rope, _transformer) = import_modules(
    "module", "attention.dot_product_attention", "attention.rope", "transformer"
)

Linear = _layers.Linear
LayerNormLinear = _layers.LayerNormLinear
LayerNormMLP = _layers.LayerNormMLP
GroupedLinear = _layers.GroupedLinear
LayerNorm = _layers.LayerNorm
RMSNorm = _layers.RMSNorm
noop_cat = _layers._common.noop_cat
DotProductAttention = _attention.DotProductAttention
RotaryPositionEmbedding = _rope.RotaryPositionEmbedding
apply_rotary_pos_emb = _rope.apply_rotary_pos_emb
MultiheadAttention = _transformer.MultiheadAttention
TransformerLayer = _transformer.TransformerLayer

CONFORMANCE = {
    "cpu_only": True,
    "narrow_scores": True,
    "claims": ["deterministic"],
    "note": (
        "These records show Transformer Engine's control flow on stand-in kernels, on a CPU. "
        "They say nothing about its CUDA kernels."
    ),
}

__all__ = [
    "DotProductAttention",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "apply_rotary_pos_emb",
    "noop_cat",
]
