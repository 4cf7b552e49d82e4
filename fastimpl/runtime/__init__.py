"""Compiles CUDA source with NVRTC and launches it: on the GPU for CUDA tensors, else in the simulator."""

from fastimpl.runtime.compiler import Binary, CompileError
from fastimpl.runtime.kernel import Kernel, Launch, edit_sources, observe_launches
from fastimpl.runtime.targets import Target, target
from fastimpl.runtime.triton_kernel import TritonKernel

__all__ = [
    "Binary",
    "CompileError",
    "Kernel",
    "Launch",
    "Target",
    "TritonKernel",
    "edit_sources",
    "observe_launches",
    "target",
]
