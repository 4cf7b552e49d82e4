"""The multi-rank cases themselves, on our subjects, on real FSDP, and on subjects that misbehave."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from conformance import subjects
from conformance.cases import parse, plan
from conformance.contract import CLAUSES
from conformance.devices import parse_device
from conformance.engine import run_case
from conformance.engine.drive.reference import reference_loop
from conformance.engine.finding_log import FindingLog
from conformance.engine.floats import DTYPES
from conformance.engine.ranks import parallel
from conformance.engine.ranks.comparison import compare_ranks
from conformance.engine.ranks.shards import ShardData
from conformance.errors import UsageError
from conformance.layers.stories import STORIES
from conformance.runs import expectations

CASES = [case for case in plan("standard") if case.ranks]
CPU = parse_device("cpu")
# A softmax cannot be exact, so those layers are judged on ranks by bounds, and on other data.
EXACT = {"GroupedLinear", "LayerNorm", "LayerNormLinear", "LayerNormMLP", "Linear", "RMSNorm"}
INEXACT = {"MultiheadAttention", "TransformerLayer", "parallel_cross_entropy"}


def test_quick_has_none_and_standard_has_every_story_and_layer_at_each_world_size():
    assert not any(case.ranks for case in plan("quick"))
    for ranks in (1, 2, 3):
        mine = [case for case in CASES if case.ranks == ranks]
        with_context = {"DotProductAttention"} if ranks > 1 else set()
        assert {case.layer for case in mine} == EXACT | INEXACT | with_context | {"ShardedModule"}
        assert {case.story for case in mine} >= {
            story for story in STORIES if ranks > 1 or "/" not in STORIES[story]
        }


@pytest.mark.parametrize(("name", "device"), [("refimpl", "cpu"), ("fastimpl", "sim:sm_90a")])
def test_our_subjects_pass_every_case(name, device):
    subject = subjects.load(name)
    records = [run_case(case, subject, parse_device(device)) for case in CASES]
    assert [(r.case, r.message or r.findings[0]) for r in records if r.outcome != "pass"] == []
    checked = {clause for record in records for clause in record.checked}
    assert checked >= {clause for clause in CLAUSES if clause.startswith(("FS-", "TP-", "API-17"))}


@pytest.mark.soak
@pytest.mark.parametrize(("name", "device"), [("refimpl", "cpu"), ("fastimpl", "sim:sm_80")])
def test_our_wrappers_pass_many_random_stories(name, device):
    subject, models = subjects.load(name), ("plain", "unfused", "fused", "split", "tied")
    for ranks, seed in itertools.product((2, 3), range(10, 60)):
        story = "random_divergent" if seed % 2 else "random"
        case = parse(f"ShardedModule:seed-{seed}:ranks-{ranks}:story-{story}:model-{models[seed % 5]}")
        record = run_case(case, subject, parse_device(device))
        assert record.outcome == "pass", record


@pytest.mark.parametrize(
    ("name", "smallest"),
    [
        (
            "fsdp1",
            {
                "FS-3": "ranks-2:story-abandoned",
                "FS-4": "ranks-1:story-frozen",
                "FS-5": "ranks-1:story-unused",
                "FS-6": "ranks-1:story-decayed",
                "RUN-1": "ranks-2:story-overlapped",
            },
        ),
        ("fsdp2", {"FS-3": "ranks-1:story-abandoned", "FS-8": "ranks-2:story-divergent"}),
    ],
)
def test_real_fsdp_breaks_just_what_its_expectations_say(name, smallest):
    subject, entries, records = subjects.load(name), expectations.load(name), {}
    for case in CASES:
        records[case.id] = record = run_case(case, subject, CPU)
        expectations.apply(entries, case, record)
        supported = case.layer == "ShardedModule" and case.model == "plain" and not case.subgroup
        assert record.outcome in (("pass", "known") if supported else ("unsupported",)), record
    assert {clause for record in records.values() for clause in record.clauses} == set(smallest)
    for clause, options in smallest.items():
        assert records[f"ShardedModule:{options}"].clauses == [clause]


def test_the_parallel_data_are_exact_in_every_dtype_and_never_all_zero():
    for case in CASES:
        if case.ranks == 2 and case.layer in EXACT and not case.fp8:
            narrow, wide = (
                parallel.play(reference_loop(ShardData(case, 0, 1), dtype), parallel.RankResult()).iterations[
                    0
                ]
                for dtype in (DTYPES[case.dtype], torch.float64)
            )
            for name, exact in wide.items():
                if exact is not None:
                    snapped = (exact * case.width).round() / case.width
                    assert torch.equal(narrow[name], snapped.to(narrow[name].dtype)), (case.id, name)
                    assert snapped.any() or name[0] == "weight1", (case.id, name)  # the expert without rows


@pytest.mark.parametrize(
    ("case_id", "reason"),
    [
        ("ShardedModule", "it needs ranks"),
        ("Linear:parallel-row", "it needs ranks"),
        ("ShardedModule:ranks-4", "the limit is 3 ranks"),
        ("Linear:ranks-2", "ranks needs parallel or a recipe"),
        ("Linear:ranks-2:parallel-row", "with ranks it needs rows-96:data-integers:width-96"),
        ("Linear:rows-96:width-96:data-integers:ranks-2:parallel-row:hook", "ranks does not go with hook"),
        ("ShardedModule:ranks-2:rows-3", "no option of ShardedModule"),
    ],
)
def test_an_impossible_id_says_why(case_id, reason):
    with pytest.raises(UsageError, match=reason):
        parse(case_id)


def subject_file(tmp_path, text):
    path = tmp_path / "subject.py"
    path.write_text(f"import os, torch, refimpl\n{text}\n")
    return subjects.load(str(path))


@pytest.mark.parametrize(
    ("body", "outcome", "message"),
    [
        ("raise NotImplementedError('no wrapping today')", "unsupported", "rank 0: no wrapping today"),
        ("raise KeyError('oops')", "error", "rank 0: KeyError: 'oops'"),
        ("print('last words'); os._exit(3)", "crash", "rank 0 exited with status 3\nlast words"),
    ],
)
def test_a_wrapper_that_cannot_run_gets_a_record(tmp_path, body, outcome, message):
    subject = subject_file(tmp_path, f"def ShardedModule(module): {body}")
    record = run_case(parse("ShardedModule:ranks-1"), subject, CPU)
    assert (record.outcome, record.clauses) == (outcome, ["RUN-1"] if outcome == "error" else [])
    assert record.message.startswith(message)


@pytest.mark.parametrize(
    ("story", "gathered"),
    [("muted", "g if g is not None and g.any() else None"), ("fine", "g if g is None else g.half().float()")],
)
def test_a_wrapper_that_takes_zeros_for_none_or_rounds_breaks_fs_2(tmp_path, story, gathered):
    subject = subject_file(
        tmp_path,
        "class ShardedModule(refimpl.ShardedModule):\n"
        "    def full_gradients(self):\n"
        f"        return {{n: {gathered} for n, g in super().full_gradients().items()}}",
    )
    assert run_case(parse("ShardedModule:ranks-1"), subject, CPU).outcome == "pass"
    assert run_case(parse(f"ShardedModule:ranks-1:story-{story}"), subject, CPU).clauses == ["FS-2"]


def test_a_layer_that_does_not_shard_breaks_api_17(tmp_path):
    subject = subject_file(
        tmp_path, "def Linear(*sizes, parallel_mode, **more): return refimpl.Linear(*sizes, **more)"
    )
    case = next(case for case in CASES if (case.layer, case.ranks) == ("Linear", 2))
    assert run_case(case, subject, CPU).clauses == ["API-17"]


@pytest.mark.parametrize(
    ("result", "clause"),
    [
        ("y.float()", "API-11"),
        ("y, None", "API-8"),
        ("(y, x.data.neg_(), x.data[0].neg_(), x.data.neg_())[0]", "MEM-1"),
    ],
)
def test_the_ranks_get_the_suites_clauses_on_results_and_memory(tmp_path, result, clause):
    subject = subject_file(
        tmp_path,
        "class Linear(refimpl.Linear):\n"
        "    def forward(self, x):\n"
        "        y = super().forward(x.clone())\n"
        f"        return {result}",
    )
    case = next(case for case in CASES if (case.layer, case.ranks) == ("Linear", 2))
    assert run_case(case, subject, CPU).clauses == [clause]


def test_a_subject_that_other_processes_cannot_import_is_skipped():
    subject = replace(subjects.load("refimpl"), module=SimpleNamespace(ShardedModule=None))
    record = run_case(parse("ShardedModule:ranks-1"), subject, CPU)
    assert record.outcome == "skipped"
    assert "by its name" in record.message


def test_too_few_gpus_skip_the_case(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    record = run_case(parse("ShardedModule:ranks-2"), subjects.load("refimpl"), parse_device("cuda:0"))
    assert (record.outcome, record.message) == ("skipped", "needs 2 GPUs, and has 1")


@pytest.mark.parametrize("bound", [0.0, 0.25])
@pytest.mark.parametrize(
    "wrong", [None, torch.zeros(2), torch.ones(3), torch.tensor([1, torch.nan]), torch.tensor([1, 1.5])]
)
def test_one_wrong_rank_fails_a_comparison(wrong, bound):
    notes, right = FindingLog(), torch.ones(2)
    compare_ranks(
        notes, parse("Linear").description, "TP-1", "output", [right.double()] * 2, [right, right], bound
    )
    assert not notes.findings
    compare_ranks(
        notes, parse("Linear").description, "TP-1", "output", [right.double()] * 2, [right, wrong], bound
    )
    assert notes.findings["TP-1", "output"].message.startswith("on rank 1")
