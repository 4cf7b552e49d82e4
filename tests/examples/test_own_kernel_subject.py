from pathlib import Path

import pytest

from conformance import cases, devices, subjects
from conformance.engine import run_case
from fastimpl import runtime

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_kernel_subject.py"


@pytest.fixture
def records(monkeypatch):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_80")
    subject, device = subjects.load(str(EXAMPLE)), devices.parse_device("sim:sm_80")
    return (run_case(case, subject, device) for case in cases.plan("quick") if case.layer == "RMSNorm")


def test_the_example_conforms_in_the_simulator(records):
    records = list(records)
    assert [
        (r.case, r.findings, r.message)
        for r in records
        if r.outcome not in ("pass", "unsupported", "skipped")
    ] == []
    assert sum(record.outcome == "pass" and record.simulated for record in records) > len(records) / 2


def test_a_fault_in_its_cuda_source_is_caught(records):
    with runtime.edit_sources(lambda name, text: text.replace("distance = 16", "distance = 8")):
        assert any(record.outcome == "fail" for record in records)


def test_a_race_is_traced_to_the_line_of_cuda_and_to_the_launch(records):
    def every_lane_writes(name, text):
        return text.replace(
            "if (threadIdx.x == 0) dgamma[blockIdx.x] = sum;", "dgamma[blockIdx.x] = threadIdx.x;"
        )

    with runtime.edit_sources(every_lane_writes):
        message = next(record.message for record in records if record.outcome == "error")
    assert "global-memory race at own_kernel_subject.cu:" in message
    assert "(in backward, own_kernel_subject.py:" in message
