"""The machinery on mutants whose fate is known, the stored figures, and in soak the whole sample."""

from pathlib import Path

import pytest

from conformance.cases import plan
from tests.conformance.faults.mutants import campaign, figures, trial
from tests.conformance.faults.mutants.choice import choose
from tests.conformance.faults.mutants.generate import (
    COVERED,
    CUDA,
    PYTHON,
    Mutant,
    cuda_changes,
    python_changes,
)
from tests.conformance.faults.mutants.survey import observe

# The tests' workers have threads, none of which a mutant's fork needs.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
STORED = list(figures.read(figures.RESULTS).values())


def mutant(file, old, new):
    source = ((PYTHON if file.endswith(".py") else CUDA) / file).read_text()
    start = source.index(old)
    return Mutant("", file, source.count("\n", 0, start) + 1, start, old, new)


def changed(source, changes):
    return {source[:start] + new + source[start + len(old) :] for start, old, new in changes(source)}


def test_python_is_mutated_in_code_and_not_in_annotations():
    source = "def f(x: Literal[1]):\n    return (x) + 2\n"
    assert changed(source, python_changes) == {source.replace("+", "-"), source.replace("2", "3")}


def test_cuda_is_mutated_in_code_and_not_in_comments_strings_templates_or_pointers():
    source = '  T<U>* p = a < 2;  // 1 + 1\n  sync("3");\n'
    edits = [("a <", "a <="), ("2", "3"), ('sync("3")', "")]
    assert changed(source, cuda_changes) == {source.replace(*edit) for edit in edits}


@pytest.mark.parametrize(
    ("new", "how"),
    [
        ("variance + eps", ""),
        ("variance + 1", "VAL-1"),
        ("None", "exception"),
        ("__import__('os').kill(__import__('os').getpid(), 9)", "crash"),
        ("sum(__import__('itertools').repeat(0))", "timeout"),
    ],
)
def test_each_way_to_die_and_to_survive(new, how, monkeypatch):
    if how == "timeout":
        monkeypatch.setattr(trial, "SECONDS_FOR_A_CASE", 1)
    kill = trial.attempt(mutant("norm.py", "variance + eps", new), [observe("RMSNorm", "cpu")])
    assert kill.how.partition(" ")[0] == how


def test_a_fork_that_cannot_plant_anything_is_an_error_and_no_kill(monkeypatch):
    monkeypatch.setattr(trial, "plant", None)
    with pytest.raises(RuntimeError, match="the suite's own code"):
        trial.attempt(trial.UNCHANGED, [])


def test_a_mutant_meets_only_the_cases_that_reach_it():
    trials = [observe(case, "cpu") for case in ("Linear", "RMSNorm", "LayerNorm")]
    assert [t.case for t in choose(mutant("norm.py", "x - note", "x + note"), trials)] == ["LayerNorm"]


def test_cuda_that_does_not_compile_is_no_mutant():
    broken = mutant("norm.cuh", "#pragma once", "#error")
    assert trial.attempt(broken, [observe("RMSNorm", "sim:sm_80")]).how == trial.NO_MUTANT


def test_each_stored_survivor_has_one_label_and_nothing_else_has_any():
    labelled = [key for kind in figures.labels().values() for key in kind]
    assert sorted(labelled) == sorted(row["id"] for row in STORED if not figures.killed_first(row))
    named = figures.labels()["named"] | figures.labels()["new"]
    assert {row["id"] for row in STORED if row["second"]} == set(named)
    assert {case for case, _ in named.values()} <= {case.id for case in plan("standard")}


def test_the_covered_files_exist_and_hold_the_stored_mutants():
    for language, folder in (("python", PYTHON), ("cuda", CUDA)):
        assert [file for file in COVERED[language] if not (folder / file).exists()] == []
        mutated = {row["mutant"].partition(":")[0] for row in STORED if row["language"] == language}
        assert mutated <= set(COVERED[language])


def test_the_stored_sample_meets_the_goal():
    in_contract = figures.without(STORED, "equivalent", "outside")
    assert len(STORED) == sum(campaign.SAMPLE.values()) >= 500
    assert sum(map(figures.killed, in_contract)) >= 0.97 * len(in_contract)


def test_the_manual_has_the_stored_figures():
    assert figures.table(STORED) in (Path(__file__).parents[4] / "docs/internals/faults.md").read_text()


@pytest.mark.soak
@pytest.mark.parametrize("language", campaign.SAMPLE)
def test_every_sampled_mutant_is_killed_or_has_a_label(language, tmp_path):
    """A change of the source can bring a new mutant into the sample. If that survives, read and label it."""
    rows = list(campaign.measure(language, tmp_path))
    assert len(rows) == campaign.SAMPLE[language]
    unexcused = figures.without(rows, "equivalent", "outside", "gap")
    assert [(row["id"], row["mutant"]) for row in unexcused if not figures.killed(row)] == []
    assert [row for row in rows if figures.killed(row) and row["id"] in figures.labels()["equivalent"]] == []
