"""Runs PTX on CPU tensors, and reports what a GPU would punish. It knows nothing of layers."""

from fastimpl.simulator.counters import Counters
from fastimpl.simulator.errors import BuildError, InvalidPTX, KernelFault
from fastimpl.simulator.module import Function, Module, load

__all__ = ["BuildError", "Counters", "Function", "InvalidPTX", "KernelFault", "Module", "load"]
