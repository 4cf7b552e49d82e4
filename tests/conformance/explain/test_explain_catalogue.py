"""`explain` on every fault of the catalogue that needs no GPU."""

import time
from fnmatch import fnmatchcase

import pytest

from conformance.explain.case_runner import CaseRunner
from conformance.explain.explanation import explain
from conformance.explain.shrink import action_at
from conformance.faults.hunt import device_for, witness
from conformance.subjects.entries import faults
from conformance.subjects.planting import host
from tests.conformance.explain.scripts import verdicts


@pytest.mark.soak
@pytest.mark.parametrize("name", [name for name, fault in faults().items() if not fault.gpus])
def test_explain_names_the_tensor_and_the_step(name, tmp_path, record_property):
    fault, runner = faults()[name], CaseRunner(f"fault:{name}")
    failure, device = witness(fault), device_for(fault)
    if failure is None and fault.level == "full":
        pytest.skip("this machine has no room for the case that shows it")
    assert failure is not None, "no case shows the fault where the catalogue says"
    started = time.process_time()
    explanation = explain(failure, runner, device, timeout=300)
    record = explanation.record
    script = runner.scripts(record, device, 300)[0]
    record_property("cpu_seconds", time.process_time() - started)
    record_property("explanation", f"{record.case} | {explanation.stage} | {record.findings[0].pattern}")

    first = record.findings[0]
    found = (first.clause, first.tensor, action_at(record, first.step)[0])
    assert all(map(fnmatchcase, found, (fault.clause, fault.tensor, fault.step))), (record.case, found)
    # Only the suite can start ranks, and read a dropout mask.
    assert script.standalone != (fault.cases == "ranks" or first.tensor.startswith("the dropout mask"))
    if script.standalone and fault.level != "full":
        faulty, sound = verdicts(script, record, tmp_path, runner.subject, host(fault))
        assert sound == "passes", script.text
        loud = fault.clause in ("RUN-1", "FP-16")
        assert faulty != "passes" if loud else faulty == "fails", f"{faulty}\n{script.text}"
