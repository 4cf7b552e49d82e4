"""What the command does before any worker starts."""

import json
import os
import resource
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from conformance import cases
from conformance.cli import COMMANDS, main
from conformance.contract import CLAUSES
from conformance.errors import UsageError
from conformance.runner import backend, smoke
from conformance.runs import results
from conformance.runs.records import Finding, Record
from tests.conformance.runner.harness import environment, finish, start


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_help_and_the_controller_do_not_import_torch():
    script = """
import sys
from conformance.cli import main
for words in (["--help"], ["run", "--help"], ["list", "-k", "fused"]):
    main(words, standalone_mode=False)
import conformance.runner.run, conformance.report
sys.exit("torch" in sys.modules)
"""
    ended = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert all(f"\n  {name} " in ended.stdout for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name):
    result = invoke(name, "--help")
    assert (result.exit_code, result.output[:6]) == (0, "Usage:")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "--devices", "tpu:0"], "unknown device 'tpu:0'"),
        (["run", "--devices", ","], "--devices"),
        (["run", "--level", "huge"], "huge"),
        (["run", "-k", "fused and ("], "not an expression"),
        (["run", "--case", "Linear:rows-x"], "bad case id"),
        (["run", "--shard", "0/2"], "I/N"),
        (["run", "--timeout", "nan"], "--timeout"),
        (["run", "--require", "MG-99"], "MG-99"),
        (["run", "--expect", "absent.toml"], "absent.toml"),
        (["run", "--out", "/dev/null/x"], "choose another --out"),
        (["report", "two\nlines"], "cannot read two lines"),
        (["frobnicate"], "'frobnicate'. The commands are run, explain"),
        (["explain"], "See `conformance explain --help`"),
        (["explain", "refimpl", "Linear:fused"], "first: conformance explain Linear:fused refimpl"),
        (["explain", "MG-1"], "takes the id of a case"),
        (["run", "--case", "Linear:fp16"], "did you mean dtype-fp16?"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_is_one_line_and_status_2(words, cause):
    result = invoke(*words)
    assert result.exit_code == 2
    assert result.output.count("\n") == 1
    assert cause in result.output


def test_the_list_of_features_has_every_clause():
    output = invoke("list", "features").output
    assert "CUDA graphs  (needs --level standard, a GPU, the claim deterministic)" in output
    assert all(f"{clause.id:<8}{clause.title}" in output for clause in CLAUSES.values())


def test_a_fault_of_the_command_is_not_blamed_on_the_subject(monkeypatch):
    monkeypatch.setattr(cases, "plan", lambda level: 1 / 0)
    result = invoke("run")
    assert result.exit_code == 2
    assert "ZeroDivisionError" in result.output


def listed(*words):
    return invoke("list", *words).output.split()


def test_list_prints_ids_and_k_narrows_them():
    quick = cases.plan("quick")
    assert listed() == [case.id for case in quick]
    expected = [
        case.id
        for case in quick
        if case.layer == "Linear" and case.dtype == "bf16" and ":fused" not in case.id
    ]
    assert listed("-k", "layer-linear and dtype-bf16 and not fused") == expected
    assert expected


def test_k_takes_a_whole_id_that_no_level_holds():
    assert listed("-k", "Linear:seed-987654:rows-33") == ["Linear:rows-33:seed-987654"]


def test_list_prints_clauses_and_options():
    assert set(CLAUSES) <= set(listed("clauses"))
    assert set(cases.parse("Linear").options()) <= set(listed("options"))


@pytest.fixture
def red(tmp_path):
    text = "[bold]a\x1b[2Jb[/red]\u202e"
    records = [
        Record(
            case,
            "cpu",
            "fail",
            ["MG-1"],
            "Linear",
            size=size,
            findings=[Finding("MG-1", "state", 2, "w", text)],
        )
        for case, size in (("Linear:rows-9:fused", 2), ("Linear:rows-5:fused", 1))
    ]
    header = results.Header(subject="mine.py", note="stand-in kernels", clauses={"MG-1": "The title"})
    (tmp_path / "red").mkdir()
    results.write(results.Run(header, records), tmp_path / "red" / "results.jsonl")
    return tmp_path / "red"


def test_the_summary_groups_by_clause_and_keeps_a_subjects_text_inert(red):
    result = invoke("report", "red")
    assert result.exit_code == 1
    assert "MG-1  The title\n  In 2 cases of Linear on cpu" in result.output
    assert "step 2, w: [bold]a\\x1b[2Jb[/red]\\u202e" in result.output
    assert "conformance explain Linear:rows-5:fused mine.py --devices cpu" in result.output
    assert "stand-in kernels" in result.output
    assert (red / "index.html").exists()


def test_report_and_expect_do_not_overwrite_their_users_files(red):
    before = (red / "results.jsonl").read_bytes()
    assert invoke("report", "red", "red", "--out", "red").exit_code == 2
    assert invoke("expect", "red", "--out", "red/results.jsonl").exit_code == 2
    assert (red / "results.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("pipe", "words", "status", "cause"),
    [
        ("pipe", "report pipe", 2, "pipe: not a regular file"),
        ("pipe", "run --expect pipe", 2, "pipe: not a regular file"),
        ("pipe.html", "diff red red --html pipe.html", 2, "pipe.html: not a regular file"),
        ("red/index.html", "report red", 2, "index.html is not from a run"),
        ("red/bench.json", "report red", 1, "does not conform"),
    ],
)
def test_a_named_pipe_is_not_waited_for(red, tmp_path, pipe, words, status, cause):
    os.mkfifo(pipe)
    ended = finish(start("conformance", tmp_path, *words.split()), red)
    assert (ended.status, cause in ended.out + ended.err) == (status, True), ended


def test_a_draft_that_does_not_fit_the_disk_is_not_left_half_written(red, tmp_path):
    small_disk = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))}
    words = ["expect", "red", "--out", "known.toml"]
    ended = finish(
        start("conformance", tmp_path, *words, env={"PYTHONDONTWRITEBYTECODE": "1"}, **small_disk), red
    )
    assert (ended.status, (tmp_path / "known.toml").exists()) == (2, False)


def test_report_takes_a_results_file_that_another_program_has_saved(red):
    path = red / "results.jsonl"
    lines = [json.dumps(json.loads(line), sort_keys=True) for line in path.read_text().splitlines()]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert invoke("report", "red").exit_code == 1


@pytest.mark.parametrize(
    "option",
    [{"shard": [1, 0]}, {"workers": 0}, {"timeout": -1}, {"level": "huge"}, {"each": "yes"}],
    ids=str,
)
def test_resume_names_a_damaged_option(tmp_path, option):
    results.write(results.Run(results.Header(options=option)), tmp_path / "results.jsonl")
    result = invoke("run", "--resume", "--out", ".", "--case", "Linear:rows-x")
    assert (result.exit_code, f"line 1: options.{next(iter(option))}" in result.output) == (2, True)


def test_a_gpu_that_is_listed_but_cannot_start_is_named_as_the_cause(monkeypatch):
    def too_old(index):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", too_old)
    monkeypatch.setattr(smoke, "require_kernels", lambda device: None)
    result = invoke("doctor")
    assert (result.exit_code, "PROBLEM: cannot use cuda:0: The NVIDIA driver" in result.output) == (1, True)
    assert "sim:sm_90a" in result.output
    with pytest.raises(UsageError, match="cannot use cuda:0: The NVIDIA driver"):
        backend.describe("refimpl", [])
