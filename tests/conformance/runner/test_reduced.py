"""A subject that lacks an option gets the rest of the case, as a case of its own."""

import pytest

from conformance.cases import plan
from conformance.report.diff import compare
from conformance.runs import results
from conformance.runs.assessment import assess
from tests.conformance.runner.harness import Scripted

LACKS = ["delay-each", "delay-end"]
# In quick, the two originals differ only in what the subject lacks, and the reduced case is not there.
ORIGINALS = [f"Linear:data-integers:{part}:micro-2" for part in LACKS]
REDUCED = "Linear:data-integers:micro-2"
NEIGHBOUR = "Linear:also-again"


def only(*ids):
    """A -k for those ids and for no longer ones, which also admits `REDUCED`."""
    longer = [case.id for case in plan("quick") if case.id not in ids and any(i in case.id for i in ids)]
    return "-k", f"({' or '.join(ids)})" + "".join(f" and not {case}" for case in longer)


CHOSEN = (*only(*ORIGINALS, REDUCED, NEIGHBOUR), "--workers", "1")


def outcomes(ended):
    return {case: outcome for (case, _), outcome in ended.outcomes.items()}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return Scripted(tmp_path_factory.mktemp("whole"), lacks=LACKS).run(*CHOSEN)


def test_two_cases_lead_to_one_record_and_stay_unsupported(whole):
    assert whole.status == 0
    assert outcomes(whole) == dict.fromkeys(ORIGINALS, "unsupported") | {REDUCED: "pass", NEIGHBOUR: "pass"}
    assert (whole.run.header.reduced, whole.run.originals()) == ([REDUCED], {REDUCED: ORIGINALS})
    assert sorted(lack for record in whole.run.records for lack in record.lacks) == LACKS
    junit = (whole.folder / "junit.xml").read_text()
    assert f'name="{REDUCED}"' in junit
    assert f"the rest of the case is {REDUCED}" in junit


@pytest.mark.parametrize("planned", [pytest.param(True, marks=pytest.mark.soak), False])
def test_a_run_that_ends_before_its_reduced_case_is_incomplete_and_resumes(whole, tmp_path, planned):
    run, subject = whole.run, Scripted(tmp_path, lacks=LACKS)
    run.records = [record for record in run.records if record.case != REDUCED]
    if not planned:
        run.header.reduced, run.header.planned = [], [i for i in run.header.planned if i[0] != REDUCED]
    assert assess(run).verdict == "incomplete"
    subject.out.mkdir()
    results.write(run, subject.out / results.FILE_NAME)
    resumed = subject.run("--resume")
    assert (resumed.status, resumed.outcomes) == (0, whole.outcomes)
    assert [entry["case"] for entry in subject.diary()] == [REDUCED]


@pytest.mark.soak
def test_shards_add_up_to_the_whole_run(whole, tmp_path):
    subject = Scripted(tmp_path, lacks=LACKS)
    merged = results.merge([subject.run(*CHOSEN, "--shard", f"{number}/2").run for number in (1, 2)])
    assert {(record.case, record.device): record.outcome for record in merged.records} == whole.outcomes
    assert (merged.header.reduced, assess(merged).conforms) == ([REDUCED], True)


@pytest.mark.soak
def test_each_runs_it_on_every_device(tmp_path):
    ended = Scripted(tmp_path, lacks=LACKS).run(*CHOSEN, "--each")
    assert {device for case, device in ended.outcomes if case == REDUCED} == {"sim:sm_80", "sim:sm_90a"}


@pytest.mark.parametrize("asked", [("--case", ORIGINALS[0]), only(ORIGINALS[0])], ids=["--case", "-k"])
def test_asking_for_what_the_subject_lacks_does_not_turn_green(tmp_path, asked):
    ended = Scripted(tmp_path, lacks=LACKS).run(*asked)
    assert (ended.status, outcomes(ended)) == (1, {ORIGINALS[0]: "unsupported"})
    assert assess(ended.run).verdict == "nothing was checked"


@pytest.mark.parametrize(
    ("act", "outcome"),
    [("kill", "crash"), pytest.param("hang", "timeout", marks=pytest.mark.soak), ("poison", "error")],
)
def test_a_reduced_case_that_ends_its_worker_costs_that_case_once(whole, tmp_path, act, outcome):
    subject = Scripted(tmp_path, lacks=LACKS, cases={REDUCED: act})
    ended = subject.run(*CHOSEN, *(["--timeout", "4"] if act == "hang" else []))
    assert (ended.status, outcomes(ended)) == (1, outcomes(whole) | {REDUCED: outcome})
    assert ended.run.originals() == {REDUCED: ORIGINALS}
    assert [entry["case"] for entry in subject.diary()].count(REDUCED) == 1


@pytest.mark.soak
def test_only_older_expectations_cover_a_reduced_case_that_they_do_not_name(tmp_path):
    subject = Scripted(tmp_path, lacks=LACKS, cases={NEIGHBOUR: "MG-1", REDUCED: "MG-1"})
    entry = f'[[known]]\nclause = "MG-1"\ncases = ["{NEIGHBOUR}"]\nreason = "known"\n'
    (tmp_path / "known.toml").write_text(f"format = 1\n{entry}")
    older = subject.run(*CHOSEN, "--expect", "known.toml")
    assert (older.status, outcomes(older)[REDUCED]) == (0, "known")
    assert "format 1" in older.out
    (tmp_path / "known.toml").write_text(f"format = 2\n{entry}")
    newer = subject.run("--resume")
    assert (newer.status, outcomes(newer)[REDUCED]) == (1, "fail")


def test_gaining_the_option_is_no_regression_but_losing_the_reduced_case_is(whole):
    gained, narrowed = whole.run, whole.run
    for run in (gained, narrowed):
        run.header.reduced, run.header.planned = [], [i for i in run.header.planned if i[0] != REDUCED]
        run.records = [record for record in run.records if record.case != REDUCED]
        for record in run.records:
            record.reduced = ""
    for record in gained.records:
        record.outcome = "pass"
    assert not compare(whole.run, gained).regressed
    assert [change.record.case for change in compare(whole.run, narrowed).unchecked] == [REDUCED]
    known = whole.run
    known.records[-1].outcome = "known"
    assert not compare(narrowed, known).new_failures
    known.records[-1].outcome = "fail"
    assert compare(narrowed, known).new_failures
