"""The ways in which a case can end early, and the one rule that tells a refusal from an error."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch

from conformance.runs.records import Outcome, Target

# What every subject builds on. An exception that these raise is never the subject's own word.
PLATFORM = frozenset({"torch", "triton", "numpy", "cupy", *sys.stdlib_module_names})
_SUITE = "conformance"  # its built-in subjects refuse too


class Unsupported(Exception):
    """The subject lacks something that the case needs."""


class Skipped(Exception):
    """This machine lacks something that the case needs."""


class Raised(Exception):
    """The subject raised the exception that is this one's cause."""

    @property
    def outcome(self) -> Outcome:
        """What the simulator lacks says nothing about the subject."""
        return "skipped" if _is_the_simulators(self.__cause__, "CannotSimulate") else "error"


class Malformed(Exception):
    """The subject broke a clause in a way that leaves nothing more to compare."""

    def __init__(
        self, clause: str, tensor: str, expected: str, observed: str, target: Target | None = None
    ) -> None:
        super().__init__(f"expected {expected}, found {observed}")
        self.clause, self.tensor, self.expected, self.observed = clause, tensor, expected, observed
        self.target = target


@contextmanager
def blame_subject() -> Iterator[None]:
    """Tells an exception in the subject's code from one in the suite's, and a refusal from an error."""
    try:
        yield
    except (Unsupported, Skipped, Malformed, Raised):
        raise
    except torch.OutOfMemoryError as error:
        raise Raised(f"out of memory: {error}") from error
    except (Exception, SystemExit) as error:
        refused = isinstance(error, NotImplementedError) and raised_by_subject(error)
        raise (Unsupported if refused else Raised)(f"{type(error).__name__}: {error}") from error


def is_device_fault(error: BaseException) -> bool:
    """Whether a GPU or the simulator reported it. That is never a refusal."""
    on_a_gpu = isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError)
    return on_a_gpu or _is_the_simulators(error, "KernelFault")


def _is_the_simulators(error: BaseException | None, kind: str) -> bool:
    """Only a subject imports the simulator."""
    return isinstance(error, getattr(sys.modules.get("fastimpl.simulator"), kind, ()))


def raised_by_subject(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` in the subject's own code made it.

    torch raises NotImplementedError for plain bugs too: a dtype without a kernel, or a missing backward. So
    do other libraries. One from compiled code surfaces at the instruction that called it.
    """
    places = []
    place = error.__traceback__
    while place is not None:
        places.append(place)
        place = place.tb_next
    if not places or not _is_the_subjects([place.tb_frame for place in places]):
        return False
    return dis.opname[places[-1].tb_frame.f_code.co_code[places[-1].tb_lasti]] == "RAISE_VARARGS"


def _is_the_subjects(frames: list[FrameType]) -> bool:
    """Of the last frame. An installed package counts if the suite called it, or a layer of its is running."""
    package = _package(frames[-1])
    if package in PLATFORM:
        return False
    if package == _SUITE or not _is_installed(package):
        return True
    beyond = [frame for frame in frames if _package(frame) not in {*PLATFORM, _SUITE, ""}]
    return package in map(_package, [beyond[0], *filter(_is_of_a_layer, beyond)])


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _is_installed(package: str) -> bool:
    """Whether it lies where pip puts packages, and not in somebody's project."""
    module = sys.modules.get(package)
    places = [*getattr(module, "__path__", ()), *filter(None, [getattr(module, "__file__", None)])]
    return bool(places) and any(Path(places[0]).parent.glob("*.dist-info"))


def _is_of_a_layer(frame: FrameType) -> bool:
    """Whether it is a module's method, or an autograd function's."""
    first = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
    return isinstance(first, torch.nn.Module | torch.autograd.function.FunctionCtx)
