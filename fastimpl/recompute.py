"""Activation checkpointing whose replay sees FP8 as the first pass did."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint

from fastimpl.eager import eager

T = TypeVar("T")


class _Tape:
    """The FP8 decision of each layer call in one checkpointed function. It is the context of every pass."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.passes = 0
        self.position = 0

    def __enter__(self) -> None:
        self.passes += 1
        self.position = 0
        open_tapes.append(self)

    def __exit__(self, *exception: object) -> None:
        open_tapes.remove(self)

    def read(self) -> Any:
        if self.position == len(self.entries):
            raise RuntimeError("the replay of a checkpointed function calls more layers than its first pass")
        self.position += 1
        return self.entries[self.position - 1]


open_tapes: list[_Tape] = []  # Outermost first.


def taped(decide: Callable[[], T]) -> T:
    """`decide()` in a first pass, and what that returned in a replay."""
    recording = []
    for tape in reversed(open_tapes):
        if tape.passes > 1:
            entry = tape.read()
            break
        recording.append(tape)
    else:
        entry = decide()
    for tape in recording:
        tape.entries.append(entry)
    return entry


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@eager
def checkpoint(function: Callable[..., T], *args: Any, use_reentrant: bool = True, **kwargs: Any) -> T:
    """Calls `function(*args, **kwargs)`, keeps none of its activations, and calls it again in backward.

    The second call uses the recipe, scales and weights of the first, and changes no FP8 state. Either value
    of `use_reentrant` gives torch's non-reentrant form, which needs no input that requires a gradient.
    """
    tape = _Tape()
    return torch.utils.checkpoint.checkpoint(
        partial(function, **kwargs), *args, use_reentrant=False, context_fn=lambda: (tape, tape)
    )
