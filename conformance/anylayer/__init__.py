"""Judges any module or function against its plain PyTorch twin, with no tolerance. See docs/any-layer.md."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch

from conformance.anylayer.examination import Examination
from conformance.anylayer.isolation import caller_undisturbed
from conformance.anylayer.rounding import Precision
from conformance.anylayer.verdict import Verdict

__all__ = ["Verdict", "assert_conforms", "check"]


def check(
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

    `seed` picks the incoming gradients and the noise. `precision` declares that the subject computes in less
    than its inputs' dtype, as fp32 tensors through TF32 or bf16 tensor cores do.
    """
    for role, side in (("subject", subject), ("reference", reference)):
        if isinstance(side, type) or not callable(side):
            what = f"the class {side.__name__}" if isinstance(side, type) else f"a {type(side).__name__}"
            raise TypeError(f"the {role} must be a function or a module instance, not {what}")
    if not isinstance(seed, int):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    with caller_undisturbed():
        return Examination(subject, reference, inputs, kwargs, seed, Precision.declared(precision)).run()


def assert_conforms(
    subject: Callable[..., Any], reference: Callable[..., Any], /, *inputs: Any, **kwargs: Any
) -> Verdict:
    """`check`, raising AssertionError unless the subject conforms. An inconclusive check raises too.

    A subject that conforms, but of which some part could not be judged, gives a warning.
    """
    __tracebackhide__ = True
    verdict = check(subject, reference, *inputs, **kwargs)
    if not verdict.conforms:
        raise AssertionError(str(verdict))
    if verdict.not_concluded:
        warnings.warn("Not concluded: " + " ".join(verdict.not_concluded), stacklevel=2)
    return verdict
