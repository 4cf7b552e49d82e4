"""Transformer Engine's routing and cross-entropy as a subject, with its own Triton kernels in the simulator.

The Python around them is loaded as for `transformer_engine_cpu`. An index map needs its compiled extension,
and is unsupported.
"""

import importlib

from triton.runtime import KernelInterface

from conformance.subjects import transformer_engine_cpu
from conformance.subjects.transformer_engine_cpu.importer import PYTORCH
from fastimpl.runtime import TritonKernel

__version__ = transformer_engine_cpu.__version__

for _name in ("permutation", "cross_entropy"):
    _launchers = vars(importlib.import_module(f"{PYTORCH}.triton.{_name}"))
    _launchers |= {
        name: TritonKernel(one) for name, one in _launchers.items() if isinstance(one, KernelInterface)
    }

_permutation = importlib.import_module(f"{PYTORCH}.permutation")

moe_permute = _permutation.moe_permute
moe_permute_with_probs = _permutation.moe_permute_with_probs
moe_unpermute = _permutation.moe_unpermute
moe_sort_chunks_by_index = _permutation.moe_sort_chunks_by_index
moe_sort_chunks_by_index_with_probs = _permutation.moe_sort_chunks_by_index_with_probs
parallel_cross_entropy = importlib.import_module(f"{PYTORCH}.cross_entropy").parallel_cross_entropy

CONFORMANCE = {
    "simulated": True,
    "cpu_only": True,
    "claims": ["deterministic"],
    "note": "Transformer Engine's own Triton kernels, simulated, each in its first autotuning configuration.",
}

__all__ = [
    "moe_permute",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "parallel_cross_entropy",
]
