"""Finds the implementation under test, and reads what it declares about itself."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from conformance.errors import UsageError

BUILT_IN = {
    "transformer_engine": "transformer_engine.pytorch",
    "transformer_engine_cpu": "conformance.subjects.transformer_engine_cpu",
    "fsdp1": "conformance.subjects.fsdp1",
    "fsdp2": "conformance.subjects.fsdp2",
    "torch_nn": "conformance.subjects.torch_nn",
}
OURS = ("fastimpl", "refimpl")
CLAIMS = ("deterministic", "batch_invariant", "shared_placeholder", "quantizers")
DECLARATIONS: dict[str, type | tuple[type, ...]] = {
    "claims": (list, tuple, set, frozenset),
    "simulated": bool,
    "cpu_only": bool,
    "tf32": bool,
    "narrow_affine": bool,
    "multiple": int,
    "note": str,
}
# Transformer Engine asks cuBLAS for TF32 in every fp32 GEMM, and cannot declare that itself.
DECLARED_FOR = {"transformer_engine.pytorch": {"tf32": True}}


@dataclass(frozen=True)
class Subject:
    name: str
    module: Any  # anything that has layer classes as attributes
    claims: frozenset[str] = frozenset()
    simulated: bool = False  # given CPU tensors, its kernels run in the simulator
    cpu_only: bool = False
    tf32: bool = False
    narrow_affine: bool = False  # its norms apply gamma and beta in the activation dtype
    multiple: int = 1  # of which every size must be a multiple
    note: str = ""
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # surrounds each of its cases

    @property
    def ours(self) -> bool:
        return self.name in OURS

    @property
    def version(self) -> str:
        package = sys.modules.get(getattr(self.module, "__name__", "").partition(".")[0])
        return str(getattr(self.module, "__version__", None) or getattr(package, "__version__", ""))


def load(name: str) -> Subject:
    """`name` is a built-in subject, an importable module, the path of a .py file, or a planted entry."""
    if name.startswith(("fault:", "variant:")):
        from conformance.faults import planting  # which builds on this module

        return planting.load(name)
    try:
        module = _from_file(Path(name)) if name.endswith(".py") else _from_name(BUILT_IN.get(name, name))
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"cannot import the subject {name!r}: {type(error).__name__}: {reason}") from error
    return from_module(name, module)


def from_module(name: str, module: Any) -> Subject:
    declared = getattr(module, "CONFORMANCE", DECLARED_FOR.get(getattr(module, "__name__", ""), {}))
    where = f"CONFORMANCE in {name}"
    if not isinstance(declared, dict):
        raise UsageError(f"{where} must be a dict, not {type(declared).__name__}")
    for key, value in declared.items():
        if key not in DECLARATIONS:
            raise UsageError(f"{where} has the unknown key {key!r}; the keys are {', '.join(DECLARATIONS)}")
        if not isinstance(value, DECLARATIONS[key]) or (key == "multiple" and declared[key] < 1):
            raise UsageError(f"{where}: {value!r} is not a valid value for {key!r}")
    for claim in declared.get("claims", ()):
        if claim not in CLAIMS:
            raise UsageError(f"{where} has the unknown claim {claim!r}; the claims are {', '.join(CLAIMS)}")
    return Subject(name, module, **{**declared, "claims": frozenset(declared.get("claims", ()))})


def _from_name(name: str) -> ModuleType:
    # `python -m` finds modules in the working directory, and the installed command should as well.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _from_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"cannot import the subject {str(path)!r}: there is no such file")
    path = path.resolve()
    # The name must not shadow a real module, whatever the file is called.
    name = "conformance_subject_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
