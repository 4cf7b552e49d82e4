"""An implementation under test, and what it declares about itself."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

from conformance.errors import UsageError
from conformance.plain_data import Mismatch, from_plain, known, must

OURS = ("fastimpl", "refimpl")
CLAIMS = (
    "deterministic",
    "batch_invariant",
    "shared_placeholder",
    "quantizers",
    "capturable",
    "defined_edges",
)
# Transformer Engine asks cuBLAS for TF32 in every fp32 GEMM, and its unfused attention has 16-bit scores.
# It cannot declare that itself.
DECLARED_FOR = {"transformer_engine.pytorch": {"tf32": True, "narrow_scores": True}}
# Without this, Transformer Engine ignores `single_grouped_weight`.
UPSTREAM_ENVIRONMENT = {"NVTE_GROUPED_LINEAR_SINGLE_PARAM": "1"}


@dataclass(frozen=True, kw_only=True)
class Declarations:
    """The keys of a subject's CONFORMANCE."""

    claims: frozenset[Annotated[str, known("claim", CLAIMS)]] = frozenset()
    simulated: bool = False  # given CPU tensors, its kernels run in the simulator
    cpu_only: bool = False
    tf32: bool = False
    narrow_affine: bool = False  # its norms apply gamma and beta in the activation dtype
    narrow_scores: bool = False  # its attention keeps the scores in the activation dtype
    multiple: Annotated[int, must("be at least 1", lambda n: n >= 1)] = 1  # that divides every size
    note: str = ""


@dataclass(frozen=True)
class Subject(Declarations):
    name: str
    module: Any  # anything that has layer classes as attributes
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # surrounds each of its cases

    @property
    def ours(self) -> bool:
        return self.name in OURS

    @property
    def version(self) -> str:
        package = sys.modules.get(getattr(self.module, "__name__", "").partition(".")[0])
        return str(getattr(self.module, "__version__", None) or getattr(package, "__version__", ""))


def from_module(name: str, module: Any) -> Subject:
    declared = getattr(module, "CONFORMANCE", DECLARED_FOR.get(getattr(module, "__name__", ""), {}))
    try:
        return Subject(name, module, **vars(from_plain(Declarations, declared, strict=True)))
    except Mismatch as error:
        raise UsageError(f"CONFORMANCE in {name}: {error}") from error
