"""The checks that a case's `also` names. Each follows the ordinary program."""

from collections.abc import Callable

from conformance.engine.checks.arguments import buffers, restacked, tracker, unbiased
from conformance.engine.checks.attention import forked, logits
from conformance.engine.checks.fp8 import edited, quantizer, shapes, storage
from conformance.engine.checks.relations import (
    again,
    alone,
    computed,
    defaulted,
    exempt,
    graphed,
    isolated,
    plain,
)
from conformance.engine.checks.state import cat, freed, init, misuse
from conformance.engine.inputs.memory import dirty_allocator
from conformance.engine.judge.lockstep import Judge
from conformance.engine.signals import blame_subject

# Each check, and the claim without which it does not apply.
CHECKS: dict[str, tuple[Callable[[Judge], None], str | None]] = {
    "again": (again, "deterministic"),
    "alone": (alone, "batch_invariant"),
    "isolated": (isolated, "deterministic"),
    "plain": (plain, "deterministic"),
    "defaulted": (defaulted, "deterministic"),
    "computed": (computed, "deterministic"),
    "exempt": (exempt, "deterministic"),
    "graphed": (graphed, "deterministic"),
    "freed": (freed, None),
    "init": (init, None),
    "misuse": (misuse, None),
    "cat": (cat, None),
    "quantizer": (quantizer, "quantizers"),
    "shapes": (shapes, None),
    "tracker": (tracker, None),
    "buffers": (buffers, None),
    "storage": (storage, None),
    "edited": (edited, "quantizers"),
    "unbiased": (unbiased, None),
    "restacked": (restacked, None),
    "forked": (forked, None),
    "logits": (logits, None),
}


def follow_up(judge: Judge) -> None:
    if judge.case.also == "none":
        return
    check, claim = CHECKS[judge.case.also]
    if check is graphed and (judge.case.fp8 or judge.layer.grouped or judge.layer.mistakes):
        # A deterministic layer may still read splits or routes back, or copy scales from the host.
        claim = "capturable"
    if claim is None or claim in judge.subject.claims:
        judge.log.step, judge.log.action = judge.log.step + 1, f"the check named {judge.case.also}"
        with blame_subject(), dirty_allocator():
            check(judge)
