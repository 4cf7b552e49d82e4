import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import conformance
from conformance.errors import UsageError

ROOT = Path(conformance.__path__[0]).parent

LAYERS = """
from conformance.subjects import torch_nn

Linear = torch_nn.Linear


class RMSNorm(torch_nn.RMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)
"""
TESTS = """
import conformance
import layers

test_right = conformance.contract_tests(layers, keyword="Linear:rows-7:out-9")
test_wrong = conformance.contract_tests("layers.py", keyword="RMSNorm:rows-7:width-9")
test_absent = conformance.contract_tests(layers, keyword="LayerNorm:rows-7:width-9")
test_required = conformance.contract_tests(layers, keyword="LayerNorm:rows-7:width-9", strict=True)
test_known = conformance.contract_tests(layers, keyword="RMSNorm:rows-7:width-9", expect="known.toml")
"""


def test_each_outcome_in_a_users_own_run(tmp_path):
    (tmp_path / "layers.py").write_text(LAYERS)
    (tmp_path / "test_layers.py").write_text(TESTS)
    (tmp_path / "known.toml").write_text(
        '[[known]]\nclause = ["VAL-1", "VAL-2", "VAL-5", "VAL-6"]\nreason = "doubled"\n'
    )
    command = [sys.executable, "-m", "pytest", "-n", "1", "--junitxml", "junit.xml"]
    run = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert run.returncode == 1, run.stdout
    outcomes = {
        case.get("name"): [
            f"{part.tag} {part.get('type')} {part.get('message')}"
            for part in case
            if part.tag != "properties"
        ]
        for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    }
    assert outcomes["test_right[Linear:rows-7:out-9]"] == []
    assert "RMSNorm:rows-7:width-9: failed on cpu" in outcomes["test_wrong[RMSNorm:rows-7:width-9]"][0]
    assert "pytest.skip unsupported" in outcomes["test_absent[LayerNorm:rows-7:width-9]"][0]
    assert outcomes["test_required[LayerNorm:rows-7:width-9]"][0].startswith("failure")
    assert outcomes["test_known[RMSNorm:rows-7:width-9]"] == ["skipped pytest.xfail doubled"]


def test_collecting_loads_neither_torch_nor_the_subject():
    code = "import sys, conformance; conformance.contract_tests('absent'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"


def test_no_case_is_an_error():
    with pytest.raises(UsageError, match="no case of the level quick matches 'nothing'"):
        conformance.contract_tests("refimpl", keyword="nothing")


def test_the_simulated_architecture_does_not_outlive_a_case(monkeypatch):
    monkeypatch.delenv("FASTIMPL_SIM_ARCH", raising=False)
    test, properties = (
        conformance.contract_tests("fastimpl", keyword="RMSNorm:rows-7:width-9", device="sim:sm_80"),
        {},
    )
    test(test.pytestmark[0].args[1][0], properties.__setitem__)
    assert properties == {"device": "sim:sm_80"}
    assert "FASTIMPL_SIM_ARCH" not in os.environ
