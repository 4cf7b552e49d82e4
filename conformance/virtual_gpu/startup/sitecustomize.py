"""Python imports this as it starts, in every process under `conformance simulate`, by way of PYTHONPATH."""

import atexit
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _simulate_once_torch_is_imported() -> None:
    if importlib.util.find_spec("conformance") is None:  # the command may be another environment's Python
        sys.path.append(os.path.normpath(os.path.join(_HERE, "..", "..", "..")))
    from conformance.virtual_gpu.imports import AfterImport

    atexit.register(_leave)  # first, so that it runs after the program's own
    AfterImport("torch", _join)


def _stand_in_for_transformer_engine() -> None:
    from conformance import stand_in

    if name := os.environ.get(stand_in.VARIABLE):
        stand_in.as_transformer_engine(name)


def _join(_torch: object) -> None:
    from conformance.virtual_gpu import session

    session.join()


def _leave() -> None:
    if session := sys.modules.get("conformance.virtual_gpu.session"):
        session.leave()


def _run_the_users_own() -> None:
    """Python imports only the first `sitecustomize` that it finds, so this one hands on to the next."""
    after = [os.path.abspath(folder) for folder in sys.path]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", after[after.index(_HERE) + 1 :])
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_simulate_once_torch_is_imported()
_stand_in_for_transformer_engine()
_run_the_users_own()
