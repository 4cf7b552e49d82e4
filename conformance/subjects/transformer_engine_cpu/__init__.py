"""Transformer Engine's real Python layers on a CPU, as a subject.

Everything that decides where a gradient goes is Transformer Engine's own code. Only its compiled
kernels are replaced, by the plain torch in `kernels`. There is no FP8. Importing this package takes
over the name `transformer_engine`, so the real one cannot be used in the same process.
"""

from .importer import import_layers

__version__, _layers = import_layers()

Linear = _layers.Linear
LayerNormLinear = _layers.LayerNormLinear
LayerNormMLP = _layers.LayerNormMLP
GroupedLinear = _layers.GroupedLinear
LayerNorm = _layers.LayerNorm
RMSNorm = _layers.RMSNorm
noop_cat = _layers._common.noop_cat

CONFORMANCE = {
    "cpu_only": True,
    "claims": ["deterministic"],
    "note": (
        "These records show Transformer Engine's control flow on stand-in kernels, on a CPU. "
        "They say nothing about its CUDA kernels."
    ),
}

__all__ = ["GroupedLinear", "LayerNorm", "LayerNormLinear", "LayerNormMLP", "Linear", "RMSNorm", "noop_cat"]
