"""Shrinking, stages, scripts and the command."""

import os
import runpy
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import refimpl
from conformance import subjects
from conformance.cases import parse, plan
from conformance.cases.program import program
from conformance.cli import main
from conformance.devices import Device
from conformance.engine import run_case
from conformance.engine.drive.primitives import same_bits
from conformance.engine.finding_log import FindingLog
from conformance.engine.judge import patterns
from conformance.engine.run import new_judge
from conformance.explain import script as scripts
from conformance.explain.case_runner import CaseRunner
from conformance.explain.explanation import choose, explain, save
from conformance.explain.shrink import Shrinker
from conformance.runs.records import Finding, Record, Target
from tests.conformance.explain.scripts import verdicts
from tests.conformance.runner.harness import environment

CPU = Device("cpu")
HAND_OFF = "the hand-off of the gradient"


def failing(case, pattern=""):
    finding = Finding("VAL-1", "bounded", 2, "output", "wrong", pattern)
    return Record(case.id, "cpu", "fail", ["VAL-1"], findings=[finding])


def shrunk(case_id, run, seconds=60):
    shrinker = Shrinker(run(parse(case_id)), run, time.monotonic() + seconds)
    return shrinker.shrink().case, shrinker.finished


def test_shrinking_keeps_what_the_failure_needs_and_nothing_else():
    def run(case):
        fails = case.rows > 32 and case.x == "sliced" and "bias" in case.frozen
        return failing(case) if fails else Record(case.id, "cpu", "pass")

    start = "Linear:dtype-fp16:rows-272:x-sliced:fused:attach-late:frozen-input+bias:micro-4:schedule-lifo"
    assert shrunk(start, run) == ("Linear:rows-33:width-1:out-1:x-sliced:frozen-bias", True)
    assert shrunk(start, run, seconds=-1) == (start, False)


def test_shrinking_neither_changes_the_failure_nor_invents_a_pattern():
    def run(case):
        record = failing(case, "off by a constant factor of 3" if case.width == 1 else "")
        if len(case.splits) < 3:
            record.findings[0].tensor = "input.grad"
        return record

    assert (
        shrunk("GroupedLinear:splits-5+0+17+1+0+0+12", run)[0] == "GroupedLinear:splits-1+0+1:width-2:out-1"
    )


@pytest.mark.parametrize(
    ("fault", "case", "tensor", "stage", "pattern"),
    [
        ("always-overwrites", "Linear:fused:micro-2", "weight.main_grad", HAND_OFF, patterns.OVERWRITTEN),
        ("wgrad-rounded-before-main-grad", "Linear:fused", "weight.main_grad", HAND_OFF, "rounded early"),
        (
            "P05-delayed-wgrad-assigned",
            "Linear:delay-end:micro-4",
            "weight.grad",
            HAND_OFF,
            patterns.OVERWRITTEN,
        ),
        ("flag-never-set", "Linear:fused:flags-flag:hook", "weight.grad_added_to_main_grad", HAND_OFF, ""),
        ("P29-dx-written-over-dy", "LayerNorm:dtype-fp32", "grad_output", "backward", ""),
        ("wgrad-last-row-dropped", "Linear:rows-129", "weight.grad", "the wgrad GEMM", None),
        ("unbiased-variance", "LayerNormLinear:dtype-fp32", "output", "the norm", None),
        ("erf-gelu", "LayerNormMLP:dtype-fp32:data-kinks", "output", "the activation", None),
        (
            "erf-gelu-in-backward",
            "LayerNormMLP:dtype-fp32:data-kinks",
            None,
            "the activation's backward",
            None,
        ),
        ("margin-inverted", "Linear:recipe-delayed:margin-2", None, "the update of the FP8 scales", ""),
        ("missing-main-grad-ignored", "Linear:fused:also-misuse", None, "checking the arguments", ""),
    ],
)
def test_a_fault_is_explained_and_its_script_tells_it_from_correct_layers(
    fault, case, tensor, stage, pattern, tmp_path
):
    runner = CaseRunner(f"fault:{fault}")
    explanation = explain(runner.run(parse(case), CPU, 60), runner, CPU, 60)
    record, first = explanation.record, explanation.record.findings[0]
    assert explanation.stage == stage
    assert tensor in (None, first.tensor)
    assert pattern in (None, first.pattern)
    script = runner.scripts(record, CPU, 60)[0]
    correct = [subjects.load("refimpl"), subjects.load("fastimpl")]
    assert verdicts(script, record, tmp_path, runner.subject, *correct) == ["fails", "passes", "passes"]


def sample_of_cases():
    """Few cases that have every option and value of the quick level between them."""
    chosen = []
    cases = [c for c in plan("quick") if not c.ranks and c.stream == "default" and "vast" not in (c.x, c.dy)]
    words = {
        case: {w for w in case.id.split(":") if not w[-1].isdigit() and "also" not in w} for case in cases
    }
    unseen = set().union(*words.values())
    while unseen:
        chosen.append(max(cases, key=lambda case: len(words[case] & unseen)))
        unseen -= words[chosen[-1]]
    return [replace(case, also="none") for case in chosen]


def failing_at_the_end(case, monkeypatch, expression):
    """A record whose finding follows the case's last step, and what the suite saw there."""
    seen = []
    finding = Finding("VAL-1", "state", len(program(case)), "the end", "", target=Target(expression))

    def add_the_finding(judge):
        seen[:] = judge.loop.evaluate(expression)
        judge.log.add(finding)

    monkeypatch.setattr("conformance.engine.run.follow_up", add_the_finding)
    return Record(case.id, "cpu", "fail", ["VAL-1"], findings=[finding]), seen


def test_a_script_gives_the_bits_that_the_suite_saw(monkeypatch, tmp_path):
    subject = subjects.load("refimpl")
    for case in sample_of_cases():
        number = next(step for step in reversed(program(case)) if step.calls).calls[-1].index + 1
        states = new_judge(case, subject, CPU, FindingLog()).loop.states
        names = [f"output_{number}", *(f"{name}_{number}.grad" for name in case.description.inputs)]
        names += [state.buffer for state in states if state.has_main_grad]
        names += [state.grad_expression for state in states if not state.grad_is_arbitrary]
        record, seen = failing_at_the_end(case, monkeypatch, f"[{', '.join(names)}]")
        for script in scripts.standalone(record, subject, CPU):
            found = runpy.run_path(str(save(script, record, tmp_path)))["run"](subject.module)
            for name, due, tensor in zip(names, seen, found, strict=True):
                assert due is tensor is None or same_bits(tensor.nan_to_num(), due.nan_to_num()), (
                    case.id,
                    name,
                )
        assert seen


class Unsteady(refimpl.Linear):
    """Within rounding, but never the same twice."""

    calls = 0

    def forward(self, x):
        Unsteady.calls += 1
        return super().forward(x) * (1 + 2**-23 * (Unsteady.calls % 2))


class Leaky(refimpl.GroupedLinear):
    def forward(self, x, m_splits):
        return super().forward(x + 0 * x[0].detach(), m_splits)


@pytest.mark.parametrize(
    ("case_id", "clause"),
    [
        ("Linear:dtype-fp32:also-again", "REL-1"),
        ("Linear:dtype-fp32:also-alone", "REL-2"),
        ("GroupedLinear:fused:also-isolated", "REL-3"),
        ("Linear:dtype-fp32:delay-each:also-plain", "REL-4"),
    ],
)
def test_a_script_repeats_what_a_relation_compares(case_id, clause, tmp_path):
    claims = frozenset(["deterministic", "batch_invariant"])
    subject = subjects.Subject("theirs", SimpleNamespace(Linear=Unsteady, GroupedLinear=Leaky), claims=claims)
    record = run_case(parse(case_id), subject, CPU)
    assert record.clauses == [clause]
    script = scripts.standalone(record, subject, CPU)[0]
    assert verdicts(script, record, tmp_path, subject, subjects.load("fastimpl")) == ["fails", "passes"]


def test_a_failure_that_needs_the_memory_around_an_input_gets_the_second_script(tmp_path):
    class Overreads(refimpl.Linear):
        def forward(self, x):
            before = x.detach().as_strided((1,), (1,), max(x.storage_offset() - 1, 0))
            return super().forward(x) + 0 * before

    subject = subjects.Subject("theirs", SimpleNamespace(Linear=Overreads))
    record = run_case(parse("Linear:rows-2:width-2:out-2"), subject, CPU)
    found = [
        verdicts(script, record, tmp_path, subject) for script in scripts.standalone(record, subject, CPU)
    ]
    assert found == [["passes"], ["fails"]]


def test_a_script_that_only_ran_out_of_time_is_called_so(monkeypatch):
    monkeypatch.setattr("conformance.explain.explanation.SCRIPT_SECONDS", 0.1)
    slow = scripts.Script("import time; time.sleep(600)", True)
    assert "timed out after 0.1 s" in choose([slow], Record("Linear", "cpu", "fail", ["MG-1"]))[1]
    assert "not tried" in choose([slow], Record("Linear", "cpu", "timeout"))[1]


def test_a_script_that_does_not_fail_is_not_vouched_for_and_none_is_replaced(tmp_path):
    record = failing(parse("Linear"))
    passing, other = (scripts.Script(text, True) for text in ("print('refimpl gives')", "assert False"))
    # The other never ran the reference.
    assert choose([passing, other], record) == (passing, "it was not seen to fail in a new process")
    paths = [save(script, record, tmp_path) for script in (passing, other, passing)]
    assert paths[0] == paths[2] != paths[1]


def invoke(*arguments):
    result = CliRunner().invoke(main, ["explain", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


def test_the_command_writes_a_script_that_fails_until_the_subject_is_mended(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "conformance.explain.explanation.SCRIPT_SECONDS", 300.0
    )  # however busy the machine is
    subject = tmp_path / 'it\'s a "subject".py'
    subject.write_text("from tests.conformance.live.planted import Overwrites as Linear\n")
    status, output = invoke("Linear:dims-3:fused:first-once:micro-4", subject, "--out", tmp_path)
    assert status == 1
    for words in ("step 5 (backward of microbatch 2)", HAND_OFF, patterns.OVERWRITTEN, "it fails in a new"):
        assert words in output, output
    (script,) = tmp_path.glob("repro_*.py")
    assert "conformance" not in script.read_text().replace(str(tmp_path), "")
    subject.write_text("from refimpl import Linear  # mended\n")
    assert subprocess.run([sys.executable, script], env=environment(), capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("deed", "timeout", "words"),
    [("os._exit(7)", 300, "exited with status 7"), ("time.sleep(600)", 1, "no answer in 1 s")],
)
def test_the_command_survives_a_subject_that_crashes_or_hangs(deed, timeout, words, tmp_path, monkeypatch):
    monkeypatch.setattr("conformance.explain.explanation.SHRINK_SECONDS", -1.0)
    subject = tmp_path / "subject.py"
    subject.write_text(f"import os, time\ndef Linear(*sizes, **options):\n    {deed}\n")
    status, output = invoke("Linear", subject, "--out", tmp_path, "--timeout", timeout)
    assert (status, words in output, "stopped for time" in output) == (1, True, True), output
    assert len(list(tmp_path.glob("repro_*.py"))) == 1


# A kernel's fault is raised by a later call, which is usually one of the suite's own.
LATE_FAULT = """
import refimpl
from conformance.engine.judge.values import ValueJudge

def faulted(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

class Linear(refimpl.Linear):
    def forward(self, inp):
        if self.in_features > 1:
            ValueJudge.judge = faulted
        return super().forward(inp)
"""


def test_a_device_fault_that_surfaces_late_is_shrunk_in_fresh_processes(tmp_path):
    (tmp_path / "late.py").write_text(LATE_FAULT)
    status, output = invoke("Linear:rows-1:width-2:out-1", tmp_path / "late.py", "--out", tmp_path)
    assert (status, "illegal memory access" in output) == (1, True), output
    assert "Smallest:   Linear:rows-1:width-2:out-1 " in output, (
        "width 1 passes, unless its process is spoilt"
    )


def test_a_script_makes_its_gpu_the_current_one():
    text = scripts.assemble(failing(parse("Linear")), subjects.load("refimpl"), Device("cuda:1"), [], {}).text
    assert 'DEVICE = torch.device("cuda:1")\ntorch.cuda.set_device(DEVICE)' in text


def test_a_passing_case_and_bad_arguments(tmp_path):
    assert invoke("RMSNorm", "refimpl", "--out", tmp_path) == (0, "RMSNorm with refimpl on cpu: passed\n")
    assert not list(tmp_path.iterdir())
    for arguments, cause in [
        (["Linear:fuzed"], "did you mean fused"),
        (["Linear", "--devices", "tpu"], "unknown device"),
        (["Linear", "no_such_subject"], "cannot import"),
    ]:
        status, output = invoke(*arguments)
        assert (status, cause in output) == (2, True), output


def test_pdb_stops_beside_the_tensors_or_in_the_frame_that_raised():
    program_text = """
from conformance.cases import parse
from conformance.cli.explain import _debug
from conformance.explain.case_runner import CaseRunner
from conformance.devices import Device
for name, case in (("fault:always-overwrites", "Linear:fused"), ("fault:raises-on-no-rows", "Linear:rows-0")):
    _debug(CaseRunner(name).run(parse(case), Device("cpu"), 60), name, Device("cpu"))
"""
    typed = "p bool(wrong.any()), layer.in_features, 'gemm.product' in recording\ncontinue\nwhere\ncontinue\n"
    command = [sys.executable, "-c", program_text]
    ended = subprocess.run(command, input=typed, env=environment(), capture_output=True, text=True)
    assert "(True, 64, True)" in ended.stdout, ended.stderr
    assert "> refimpl_fault_raises_on_no_rows/" in ended.stdout.replace(os.getcwd() + "/", "")
