"""Finds out whether a failed case would pass if the subject declared one more rounding."""

from dataclasses import replace

from conformance.cases import Case
from conformance.devices import Device
from conformance.engine import run_case
from conformance.engine.judge import patterns
from conformance.layers.bases import WithGemm, WithNorm
from conformance.layers.with_attention import WithAttention
from conformance.runs.records import Record
from conformance.subjects import Subject


def cure(case: Case, record: Record, subject: Subject, device: Device) -> str:
    """The declaration that permits the same results, found by running the case again. Empty if none."""
    if subject.ours or case.ranks or not _may_be_rounding(record):
        return ""
    for name in _applicable(case):
        if not getattr(subject, name):
            again = run_case(case, replace(subject, **{name: True}), device)  # type: ignore[arg-type]
            # Other bits would mean that the subject is erratic. But declaring TF32 also turns it on in a GPU.
            alike = again.digest == record.digest or (name == "tf32" and device.is_gpu)
            if alike and again.outcome in ("pass", "skipped"):  # skipped, if the wider bound says nothing
                return name
    return ""


def _may_be_rounding(record: Record) -> bool:
    return record.outcome == "fail" and all(
        finding.kind != "state" and finding.pattern not in patterns.BOOKKEEPING for finding in record.findings
    )


def _applicable(case: Case) -> list[str]:
    if case.dtype == "fp32":
        return ["tf32"] if isinstance(case.description, WithGemm | WithAttention) else []
    bases = {"narrow_affine": WithNorm, "narrow_scores": WithAttention}
    return [name for name, base in bases.items() if isinstance(case.description, base)]
