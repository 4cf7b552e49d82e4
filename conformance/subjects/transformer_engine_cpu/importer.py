"""Finds Transformer Engine, and imports its layers with every mention of CUDA turned to the CPU."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from types import CodeType, ModuleType

from conformance.errors import UsageError
from conformance.subjects import peers
from conformance.subjects.subject import UPSTREAM_ENVIRONMENT

from . import extension

PACKAGE = "transformer_engine"
PYTORCH = f"{PACKAGE}.pytorch"

ENVIRONMENT = UPSTREAM_ENVIRONMENT | {
    "NVTE_PROJECT_BUILDING": "1",  # Do not load the shared libraries.
    "NVTE_RELEASE_BUILD": "0",
    "NVTE_FLASH_ATTN": "0",  # Only the unfused back end is written in Python.
    "NVTE_FUSED_ATTN": "0",
    "NVTE_MASKED_SOFTMAX_FUSION": "0",
}

# Modules that would import JAX, ONNX, Triton or einops, and the source that each gets instead.
FROM_EXTENSION = "def __getattr__(name): return getattr(_host.extension, name)"
REPLACED = {
    PACKAGE: "from importlib.metadata import version; __version__ = version(__name__)",
    PYTORCH: "from .constants import DType",
    f"{PYTORCH}.attention": "",
    f"{PYTORCH}.attention.inference": FROM_EXTENSION,
    f"{PYTORCH}.onnx_extensions": FROM_EXTENSION,
    f"{PYTORCH}.ops.fused": "",
    f"{PYTORCH}.triton.grouped_dbias_dscales": FROM_EXTENSION,
    f"{PYTORCH}.triton.pad": FROM_EXTENSION,
}

# Applied in this order to the source of `transformer_engine.pytorch`. Line numbers stay as they are.
REWRITES = [
    (r'torch\.device\("cuda", torch\.cuda\.current_device\(\)\)', 'torch.device("cpu")'),
    (r"\btorch\.cuda\.", "_host.cuda."),
    (r"(?<!def )\b_(get|set)_cuda_rng_state\(", r"_host.\1_rng_state("),
    (r"\btorch\.compile\(", "_host.fuse("),
    (r"\btorch\.is_autocast_enabled\(\)", 'torch.is_autocast_enabled("cpu")'),
    (r'"cuda"', '"cpu"'),
    (r"\.cuda\(\)", ".cpu()"),
    (r"\.is_cuda\b", ".is_cpu"),
    # What only the two compiled back ends can do is unsupported here, and no error of Transformer Engine's.
    (r'ValueError(?=\(\s+"No dot product attention backend)', "NotImplementedError"),
]


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Compiles afresh. Rewritten bytecode must never reach the installation's `__pycache__`."""
        source = REPLACED.get(fullname, self.get_source(fullname)) or ""
        for pattern, replacement in REWRITES:
            source = re.sub(pattern, replacement, source)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["_host"] = extension
        super().exec_module(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname not in REPLACED and not fullname.startswith(f"{PYTORCH}."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(fullname, path)
        if spec is not None and spec.origin is not None and spec.origin.endswith(".py"):
            spec.loader = _Loader(fullname, spec.origin)
        return spec


def locate() -> None:
    needs = "transformer_engine_cpu needs Transformer Engine"
    peers.locate(PACKAGE, "transformer-engine", needs, "transformer-engine==2.20.2 pydantic")


def import_modules(*names: str) -> tuple[str, list[ModuleType]]:
    """Transformer Engine's version, and these modules of `transformer_engine.pytorch`."""
    if sys.modules.get(PACKAGE) is not None:
        raise UsageError("transformer_engine_cpu needs a process that has not imported transformer_engine")
    locate()
    os.environ.update(ENVIRONMENT)
    sys.modules[extension.extension.__name__] = extension.extension
    sys.meta_path.insert(0, _Finder())
    return importlib.metadata.version(PACKAGE), [
        importlib.import_module(f"{PYTORCH}.{name}") for name in names
    ]
