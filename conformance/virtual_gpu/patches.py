"""Changes to other people's modules and classes, all of which can be undone."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from conformance.virtual_gpu import settings
from conformance.virtual_gpu.imports import AfterImport

_ABSENT = object()
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Thread(threading.local):
    plain = False


_thread = _Thread()


def pretending() -> bool:
    return bool(settings.in_force) and not _thread.plain


def never_compiled(function: _Function) -> _Function:
    """For what stands in for torch's C++. Dynamo would compile it if it were called after a graph break."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@contextlib.contextmanager
def plain_cpu() -> Iterator[None]:
    """Inside the block this thread sees the CPU tensors as they are, as the simulator must."""
    before, _thread.plain = _thread.plain, True
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        _thread.plain = before


class Patches(contextlib.ExitStack):
    """Closing it restores everything.

    A module that is imported meanwhile may keep a reference to a patched function. So each of them falls back
    to the original whenever nothing is being pretended.
    """

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any], *, static: bool = False) -> None:
        """A call of the function or method becomes `wrapper(original, *args, **kwargs)`."""
        original = getattr(owner, name, None) or functools.partial(_absent, name)

        @functools.wraps(original)
        @never_compiled
        def patched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return wrapper(original, *args, **kwargs) if pretending() else original(*args, **kwargs)

        self.set(owner, name, staticmethod(patched) if static else patched)

    def replace(self, owner: Any, **functions: Callable[..., Any]) -> None:
        """As `wrap`, for functions that have no use for the original."""
        for name, function in functions.items():
            self.wrap(owner, name, _instead(function))

    def answer(self, owner: type, name: str, getter: Callable[[Any, Any], Any]) -> None:
        """A read-only attribute becomes `getter(instance, its true value)`."""
        original = getattr(owner, name)

        @never_compiled
        def get(instance: Any) -> Any:
            value = original.__get__(instance)
            return getter(instance, value) if pretending() else value

        self.set(owner, name, property(get))

    def after_import(self, name: str, install: Callable[["Patches", Any], None]) -> None:
        self.callback(AfterImport(name, functools.partial(install, self)).cancel)


def nothing(*_args: Any, **_kwargs: Any) -> None:
    """For calls that have no effect when all work is done by the time that it is asked for."""


def _instead(function: Callable[..., Any]) -> Callable[..., Any]:
    """Not a `partial`, which Dynamo cannot trace in a closure."""
    return lambda _original, /, *args, **kwargs: function(*args, **kwargs)


def _absent(name: str, /, *_args: Any, **_kwargs: Any) -> None:
    raise RuntimeError(f"this build of torch has no {name}, and the simulation that provided it has ended")
