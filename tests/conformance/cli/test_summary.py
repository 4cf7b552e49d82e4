import shlex

import pytest
from click.testing import CliRunner

from conformance.cases import ids_added_by
from conformance.cli import main
from conformance.cli.summary import print_summary
from conformance.contract import CLAUSES
from conformance.runs import results
from conformance.runs.assessment import assess
from conformance.runs.records import Finding, Record
from conformance.runs.results import DeviceInfo, Expected, Header, Run
from conformance.subjects.subject import CLAIMS
from tests.conformance.runs.test_features import TITLES, left_out, passed


def a_run(records, **header):
    header.setdefault("planned", [(record.case, record.device) for record in records])
    header |= {"level": "quick", "clauses": TITLES, "claims": list(CLAIMS), "devices": [DeviceInfo("cpu")]}
    return Run(Header(subject="my layers.py", **header), records)


@pytest.fixture
def printed(tmp_path):
    def summary(run, *flags):
        results.write(run, tmp_path / results.FILE_NAME)
        output = CliRunner().invoke(main, ["report", str(tmp_path), *flags], env={"COLUMNS": "80"}).output
        return output.replace(str(tmp_path), "out")

    return summary


def failed(case, clause="VAL-1", outcome="fail", **fields):
    finding = Finding(clause, "bounded", 2, "output", "it is wrong", "all zeros")
    return Record(case, "cpu", outcome, [clause], "Linear", findings=[finding], size=len(case), **fields)


def test_a_green_run_is_a_few_lines_of_words_and_the_clauses_are_behind_a_flag(printed):
    no_fp8 = "the subject has no autocast"
    run = a_run(
        [left_out(c, no_fp8) if "recipe" in c or "nested" in c else passed(c) for c in ids_added_by("quick")]
    )
    brief, details = printed(run), printed(run, "--details")
    assert len(brief.splitlines()) <= 20
    assert max(map(len, brief.splitlines())) <= 80
    assert "  The subject lacks: FP8, FP8 quantizers\n" in brief
    assert "  Needs a GPU: CUDA graphs, CUDA streams\n" in brief
    assert "  Needs --level standard: tensor parallelism, context parallelism," in brief
    assert not [clause for clause in CLAUSES if clause in brief]
    assert all(title in details for title in TITLES.values())
    assert "the subject has no FP8 (" in details
    assert "no autocast" not in brief + details


def test_a_selection_names_what_it_checked_and_says_that_the_rest_was_not(printed):
    output = printed(a_run([passed("RMSNorm")], selection="-k RMSNorm"))
    assert "Checked, within the selection\n  calls and parameters, outputs and gradients, norms\n" in output
    assert "Not checked\n  Cases outside -k RMSNorm, and so every other feature.\n" in output


def test_a_run_that_checked_nothing_gives_the_refusal_itself(printed):
    output = printed(a_run([left_out("Linear", "NotImplementedError: only on Tuesdays")], selection="-k x"))
    assert "only on Tuesdays: calls and parameters" in output


def test_a_selection_does_not_seem_to_leave_out_a_feature_that_it_checked(printed):
    output = printed(a_run([passed("RMSNorm", "VAL-6")], selection="-k RMSNorm"))
    assert "outputs and gradients: some clauses are outside the selection" in output


def test_a_layer_that_refuses_a_whole_dtype_is_said_to(printed):
    refused = [
        left_out(case, "NotImplementedError: ") for case in ("RMSNorm:schedule-retain", "RMSNorm:dtype-fp16")
    ]
    records = [passed("RMSNorm:dtype-fp32"), *refused]
    for record in records:
        record.layer = "RMSNorm"
    output = printed(a_run(records))
    assert "  RMSNorm in bf16 and fp16: every such case is unsupported.\n" in output
    assert "norms: the subject refuses some calls, and gives no reason" in output
    assert "The subject refuses its cases: retain_graph" in output


def test_a_subject_is_not_said_to_lack_a_feature_whose_cases_need_another(printed):
    refused = left_out("Linear:fused:hook", "Linear has no option fuse_wgrad_accumulation")
    output = " ".join(printed(a_run([passed("Linear"), refused])).split())
    assert "The subject lacks: main_grad accumulation " in output
    assert "Its cases need something else that the subject lacks: DDP hooks" in output


def test_a_triton_kernel_without_a_gpu_is_sent_to_the_simulator(printed):
    message = "RuntimeError: 0 active drivers ([]). There should only be one."
    output = printed(a_run([Record("RMSNorm", "cpu", "error", ["RUN-1"], message=message)]))
    assert "conformance simulate --" in " ".join(output.split())


def test_known_failures_are_brief_and_all_counted(printed):
    entries = [Expected(f"line {n}", f"MG-{n}", f"reason {n}") for n in range(1, 7)]
    records = [
        failed(f"Linear:rows-{n}", e.clause, "known", expected=[e.name]) for n, e in enumerate(entries)
    ]
    run = a_run(records, expectations=entries)
    assert "  MG-3 in 1 case: reason 3\n  And 3 more, of MG-4, MG-5, MG-6.\n" in printed(run)
    assert "MG-6 in 1 case: reason 6" in printed(run, "--details")


def test_a_red_run_offers_a_command_for_the_smallest_case_of_each_failure(printed):
    required = Record("RMSNorm", "cpu", "fail", ["RUN-1"], message=f"{results.REQUIRED} RMSNorm: it has none")
    hang = Record("Linear:rows-3", "cpu", "timeout", message="no result")
    records = [failed("Linear:dtype-fp32:fused", cured_by="tf32"), failed("Linear:fused"), required, hang]
    output = printed(a_run(records, required=["RMSNorm"], options={"timeout": 2.0}))
    commands = [
        " ".join(shlex.split(line)[1:]) for line in output.splitlines() if line[2:].startswith("conformance")
    ]
    assert commands == [
        "explain Linear:fused my layers.py --devices cpu",
        "run my layers.py --case RMSNorm --devices cpu --require RMSNorm --out reports/repeat",
        "explain Linear:rows-3 my layers.py --devices cpu --timeout 2",
    ]
    prose = " ".join(output.split())
    for words in ("Broken: VAL-1 The output is right", "Looks like: all zeros", "Timed out:", '"tf32": True'):
        assert words in prose


def test_an_interrupted_run_says_how_to_go_on(tmp_path, capsys):
    run = a_run([passed("Linear")], planned=[("Linear", "cpu"), ("RMSNorm", "cpu")])
    print_summary(run, assess(run), tmp_path, details=False, resumable=True)
    output = capsys.readouterr().out
    assert "The run ended first: norms" in output
    assert f"conformance run --resume --out {tmp_path}" in output
    assert "1 passed, 1 unfinished" in output
