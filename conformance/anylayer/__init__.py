"""Judges any module or function against its plain PyTorch twin, with no tolerance."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch

from conformance.anylayer.examination import EDGE_NOTE, Examination
from conformance.anylayer.isolation import caller_undisturbed
from conformance.anylayer.rounding import Precision
from conformance.anylayer.trials import Arguments, Trial
from conformance.anylayer.verdict import Verdict

__all__ = ["Checker", "Verdict", "assert_conforms", "check"]


@dataclass(frozen=True, kw_only=True)
class Checker:
    """`check` and `assert_conforms` with options, which cannot be keywords since those go to both sides.

    `overwrites` names what the subject overwrites on purpose, as a verdict would: "inputs[0]", "grad_output".
    `edge_inputs` says what a difference on inputs of the checker's own making is: a "note", or a "problem"
    for an op that is defined on all finite values. With "skip" they are not tried.
    """

    overwrites: str | Collection[str] = ()
    edge_inputs: Literal["note", "problem", "skip"] = "note"

    def __post_init__(self) -> None:
        if self.edge_inputs not in ("note", "problem", "skip"):
            raise ValueError(f'edge_inputs must be "note", "problem" or "skip", not {self.edge_inputs!r}')
        given = self.overwrites
        names = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
        if not all(isinstance(name, str) for name in names):
            raise TypeError('overwrites takes names, such as "inputs[0]" or "grad_output"')
        object.__setattr__(self, "overwrites", names)

    def check(
        self,
        subject: Callable[..., Any],
        reference: Callable[..., Any],
        /,
        *inputs: Any,
        seed: int = 0,
        precision: torch.dtype | Literal["tf32"] | None = None,
        **kwargs: Any,
    ) -> Verdict:
        """Judges the outputs, gradients, None-ness, accumulation and input mutation of `subject`.

        Both sides are called with copies of `inputs` and `kwargs`. The verdict is statistical: each element's
        error against float64 is weighed against the noise that legitimate rounding causes there.

        `seed` picks the incoming gradients and the noise. `precision` declares that the subject computes in
        less than its inputs' dtype, as fp32 tensors through TF32 or bf16 tensor cores do.
        """
        for role, side in (("subject", subject), ("reference", reference)):
            if isinstance(side, type) or not callable(side):
                what = f"the class {side.__name__}" if isinstance(side, type) else f"a {type(side).__name__}"
                raise TypeError(f"the {role} must be a function or a module instance, not {what}")
        if not isinstance(seed, int):
            raise TypeError(f"seed must be an integer, not {seed!r}")
        first = Trial.as_given(Arguments.of(inputs, kwargs), tuple(self.overwrites), seed)
        with caller_undisturbed():
            return Examination(
                subject, reference, first, Precision.declared(precision), self.edge_inputs
            ).run()

    def assert_conforms(
        self, subject: Callable[..., Any], reference: Callable[..., Any], /, *inputs: Any, **kwargs: Any
    ) -> Verdict:
        """`check`, raising AssertionError unless the subject conforms. An inconclusive check raises too.

        A subject that conforms gives a warning if some part could not be judged, or differs on edge inputs.
        """
        __tracebackhide__ = True
        verdict = self.check(subject, reference, *inputs, **kwargs)
        if not verdict.conforms:
            raise AssertionError(str(verdict))
        if verdict.not_concluded:
            warnings.warn("Not concluded: " + " ".join(verdict.not_concluded), stacklevel=2)
        if remarks := [note for note in verdict.notes if note.startswith(EDGE_NOTE)]:
            warnings.warn(" ".join(remarks), stacklevel=2)
        return verdict


check = Checker().check
assert_conforms = Checker().assert_conforms
