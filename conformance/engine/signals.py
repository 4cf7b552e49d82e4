"""The ways in which a case can end early, and the one rule that tells a refusal from an error."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from conformance.runs.records import Outcome, Target

# What every subject builds on. An exception that these raise is never the subject's own word.
PLATFORM = frozenset({"torch", "triton", "numpy", "cupy", *sys.stdlib_module_names})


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
    """Whether a `raise` or an `assert` outside the platform made it.

    torch raises NotImplementedError for plain bugs too: a dtype without a kernel, or a missing backward. One
    from compiled code surfaces at the instruction that called it.
    """
    place = error.__traceback__
    while place is not None and place.tb_next is not None:
        place = place.tb_next
    if place is None or place.tb_frame.f_globals.get("__name__", "").partition(".")[0] in PLATFORM:
        return False
    return dis.opname[place.tb_frame.f_code.co_code[place.tb_lasti]] == "RAISE_VARARGS"
