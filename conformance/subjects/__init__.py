"""Finds the implementation under test."""

import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from conformance import stand_in
from conformance.errors import UsageError
from conformance.subjects import planting
from conformance.subjects.subject import UPSTREAM_ENVIRONMENT, Subject, from_module

BUILT_IN = {
    "transformer_engine": "transformer_engine.pytorch",
    "transformer_engine_cpu": "conformance.subjects.transformer_engine_cpu",
    "transformer_engine_triton": "conformance.subjects.transformer_engine_triton",
    "fsdp1": "conformance.subjects.fsdp1",
    "fsdp2": "conformance.subjects.fsdp2",
    "torch_nn": "conformance.subjects.torch_nn",
    "fla_attention": "conformance.subjects.fla_attention",
    "torch_sdpa": "conformance.subjects.torch_sdpa",
}

__all__ = ["BUILT_IN", "Subject", "from_module", "load"]


def load(name: str) -> Subject:
    """`name` is a built-in subject, an importable module, the path of a .py file, or a planted entry."""
    if name.startswith(("fault:", "variant:")):
        return planting.load(name)
    if name.startswith("transformer_engine") and (ours := stand_in.standing_in()):
        raise UsageError(f"{ours} stands in for Transformer Engine here, so {name} cannot be checked")
    if name == "transformer_engine":
        os.environ.update(UPSTREAM_ENVIRONMENT | os.environ)
    try:
        module = _from_file(Path(name)) if name.endswith(".py") else _from_name(BUILT_IN.get(name, name))
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"cannot import the subject {name!r}: {type(error).__name__}: {reason}") from error
    return from_module(name, module)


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
