"""The whole command, with torch, the engine and subject files."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conformance.runner.harness import case_options, finish, start

# Its Linear is refimpl's, but for what the number of input features makes it do.
MOODY = """
import ctypes, os, time
import refimpl

CONFORMANCE = {"simulated": True, "note": "a moody subject"}

class Linear(refimpl.Linear):
    def __init__(self, in_features, *args, **kwargs):
        if kwargs.get("fuse_wgrad_accumulation"):
            raise NotImplementedError("no fusion")
        if in_features == 11 and os.environ["FASTIMPL_SIM_ARCH"] == "sm_90a":
            ctypes.string_at(0)
        if in_features == 12:
            time.sleep(600)
        self.mood = in_features
        super().__init__(in_features, *args, **kwargs)

    def forward(self, *args, **kwargs):
        global poisoned
        poisoned |= self.mood == 13
        if poisoned:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if self.mood == 14:
            raise KeyError("lost")
        return super().forward(*args, **kwargs) * (2 if self.mood == 15 else 1)

poisoned = False
"""


def conformance(folder, *words, out="out", **options):
    return finish(start("conformance", folder, *words, **options), folder / out)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("moody")
    (path / "moody.py").write_text(MOODY)
    return path


def run(folder, cases, *words, out):
    return conformance(folder, "run", "moody.py", *case_options(cases), "--out", out, *words, out=out)


def test_a_hang_is_a_timeout(folder):
    ended = run(folder, ["Linear:width-12"], "--timeout", 2, out="hang")
    assert (ended.status, list(ended.outcomes.values())) == (1, ["timeout"])


def test_the_first_case_of_a_worker_does_not_pay_for_torchs_lazy_imports():
    code = (
        "import sys; from conformance.runner.backend import LoadedSubject\n"
        "subject = LoadedSubject('torch_nn', 'cpu', False); before = set(sys.modules)\n"
        "assert subject.run('Linear', 'cpu')[0].outcome == 'pass'\n"
        "assert not (late := [name for name in set(sys.modules) - before if 'sympy' in name]), late"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], check=True)


def test_a_crash_and_a_poisoned_context_cost_one_case_each(folder):
    expected = {"Linear:width-11": "crash", "Linear:width-13": "error", "Linear": "pass"}
    ended = run(folder, expected, "--devices", "sim:sm_90a", out="disasters")
    assert ended.outcomes == {(case, "sim:sm_90a"): outcome for case, outcome in expected.items()}
    assert (ended.status, ended.err) == (1, "")
    assert all(record.simulated for record in ended.run.records)
    assert 'moody.py", line' in ended.out


FAULTY = ["Linear", "Linear:width-14", "Linear:width-15", "Linear:fused", "RMSNorm"]


@pytest.fixture(scope="module")
def red(folder):
    return run(folder, FAULTY, "--devices", "sim:sm_80", out="red")


def test_a_red_run_says_what_broke_and_what_was_not_checked(red):
    assert list(red.outcomes.values()) == ["pass", "error", "fail", "unsupported", "unsupported"]
    assert red.status == 1
    for text in ("VAL-1  The output is right", "KeyError", "lacks: norms", "a moody subject", "(simulated)"):
        assert text in red.out
    assert {path.name for path in red.folder.iterdir()} == {"index.html", "junit.xml", "results.jsonl"}


def test_the_printed_command_explains_the_failure_and_its_own_repeats_it(folder, red):
    line = next(line for line in red.out.splitlines() if "conformance explain" in line and "width-15" in line)
    explained = conformance(folder, *shlex.split(line)[1:])
    assert (explained.status, "VAL-1 The output is right" in explained.out) == (1, True)
    line = explained.out.splitlines()[-1].removeprefix("Again:")
    again = conformance(folder, *shlex.split(line)[1:], out="reports/repeat")
    assert (again.status, [record.clauses[0] for record in again.run.records]) == (1, ["VAL-1"])


def test_drafted_expectations_make_the_run_green(folder, red):
    assert conformance(folder, "expect", "red", "--out", "known.toml").status == 0
    ended = run(folder, FAULTY, "--devices", "sim:sm_80", "--expect", "known.toml", out="known")
    assert list(ended.outcomes.values())[:3] == ["pass", "known", "known"]
    assert ended.status == 0


def test_require_fails_the_unsupported_cases_of_a_layer_or_a_clause(folder):
    cases = ["Linear", "Linear:fused", "RMSNorm", "LayerNorm"]
    ended = run(folder, cases, "--devices", "sim:sm_80", "--require", "MG-1,RMSNorm", out="required")
    assert list(ended.outcomes.values()) == ["pass", "fail", "fail", "unsupported"]
    assert ended.status == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["no_such_module"], "No module named 'no_such_module'"),
        (["dies.py"], "SIGSEGV"),
        (["refimpl", "--devices", "cuda:99"], "there is no cuda:99"),
    ],
)
def test_a_subject_or_device_that_is_not_there_is_one_line(tmp_path, words, cause):
    (tmp_path / "dies.py").write_text("import ctypes; print('noise'); ctypes.string_at(0)")
    ended = conformance(tmp_path, "run", *words)
    assert (ended.status, ended.out, ended.err.count("\n")) == (2, "", 1)
    assert cause in ended.err


def test_a_file_in_the_working_directory_hides_no_installed_module(tmp_path):
    for name in ("conformance", "refimpl"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a file of the user was loaded')")
    words = ["run", "refimpl", *case_options(["Linear", "ShardedModule:ranks-1"]), "--out", "out"]
    # As for the installed command, the working directory is not on the import path.
    ended = conformance(tmp_path, *words, env={"PYTHONSAFEPATH": "1"})
    assert (ended.status, list(ended.outcomes.values())) == (0, ["pass", "pass"])
