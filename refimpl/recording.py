"""`record()`: every named intermediate of forward and backward."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

Phase = Literal["forward", "backward"]


@dataclass(frozen=True)
class Intermediate:
    """A copy of one value. `call` counts the recorded forward calls from 0, over all layers."""

    layer: torch.nn.Module
    call: int
    phase: Phase
    name: str
    value: Tensor


@dataclass
class Recording:
    """The intermediates, in the order in which they were computed."""

    entries: list[Intermediate] = field(default_factory=list)
    calls: int = 0
    containing: str = ""

    def __iter__(self) -> Iterator[Intermediate]:
        return iter(self.entries)

    def __contains__(self, name: str) -> bool:
        return any(entry.name == name for entry in self.entries)

    def __getitem__(self, name: str) -> Tensor:
        """The latest value of that name."""
        if name not in self:
            raise KeyError(f"{name!r} was not recorded; there are: {', '.join(self.names())}")
        return self.values(name)[-1]

    def names(self) -> list[str]:
        return list(dict.fromkeys(entry.name for entry in self))

    def values(self, name: str, layer: torch.nn.Module | None = None) -> list[Tensor]:
        """Every value of that name, from one layer or from all."""
        return [e.value for e in self if e.name == name and (layer is None or e.layer is layer)]


_open: list[Recording] = []


@contextmanager
def record(containing: str = "") -> Iterator[Recording]:
    """Record the forward calls made inside the block, and their backward passes whenever those run.

    The gradient of `name` is recorded as `name.grad`. Recording changes no result. With `containing`, only
    the values whose names contain that text are kept.
    """
    recording = Recording(containing=containing)
    _open.append(recording)
    try:
        yield recording
    finally:
        _open[:] = [other for other in _open if other is not recording]


@dataclass(frozen=True)
class Note:
    """Names the intermediates of one forward call: `y = note("name", y)`."""

    layer: torch.nn.Module
    targets: tuple[tuple[Recording, int], ...] = ()
    prefix: str = ""

    @classmethod
    def begin(cls, layer: torch.nn.Module) -> "Note":
        for recording in _open:
            recording.calls += 1
        return cls(layer, tuple((recording, recording.calls - 1) for recording in _open))

    def __call__(self, name: str, value: Tensor) -> Tensor:
        if not self.targets or not any(one.containing in self.prefix + name for one, _ in self.targets):
            return value
        self.keep("forward", name, value)
        if value.requires_grad and torch.is_grad_enabled():
            # On an alias, the hook neither stays on a caller's tensor nor sees that tensor's other uses.
            value = value.view_as(value)
            value.register_hook(lambda grad: self.keep("backward", f"{name}.grad", grad))
        return value

    def keep(self, phase: Phase, name: str, value: Tensor | None) -> None:
        if value is None:
            return
        for recording, call in self.targets:
            if recording.containing in self.prefix + name:
                copy = (value.detach() if value.requires_grad else value).clone()
                recording.entries.append(Intermediate(self.layer, call, phase, self.prefix + name, copy))

    def within(self, stage: str) -> "Note":
        return Note(self.layer, self.targets, f"{self.prefix}{stage}.")

    def muted(self) -> "Note":
        return replace(self, targets=())
