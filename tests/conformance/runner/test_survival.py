"""Crashes, hangs, interrupts and full disks."""

import errno
import resource
import shlex
import signal
import tempfile
from collections import Counter

import pytest

from conformance.runner import folder
from conformance.runs import results
from conformance.runs.records import Record
from tests.conformance.runner.harness import Scripted, case_options, finish, ids, start, wait_until

SICK, WELL = "sim:sm_90a", "sim:sm_80"
ACTS = [
    "pass",
    "segfault",
    "segfault",
    "kill",
    "pass",
    "hang",
    "poison",
    "pass",
    "interrupt",
    "flood",
    "exit",
]
SCRIPT = dict(zip(ids(len(ACTS)), ACTS, strict=True))


@pytest.fixture(scope="module")
def ordeal(tmp_path_factory):
    subject = Scripted(tmp_path_factory.mktemp("ordeal"), cases=SCRIPT, on=SICK)
    options = ["--devices", f"{WELL},{SICK}", "--each", "--timeout", 3]
    return subject, subject.run(*case_options(SCRIPT), *options)


def test_each_disaster_costs_one_case(ordeal):
    _, ended = ordeal
    outcome = {"pass": "pass", "hang": "timeout", "flood": "timeout", "poison": "error", "interrupt": "error"}
    expected = {(case, SICK): outcome.get(act, "crash") for case, act in SCRIPT.items()}
    assert ended.outcomes == expected | {(case, WELL): "pass" for case in SCRIPT}
    assert (ended.status, ended.err) == (1, "")
    assert f"conformance explain Linear:seed-2 subject.json --devices {SICK}" in ended.out


def test_a_death_is_explained(ordeal):
    messages = {SCRIPT[r.case]: r.message for r in ordeal[1].run.records if r.device == SICK}
    assert "SIGSEGV" in messages["segfault"]
    assert "in string_at" in messages["segfault"]
    assert "memory" in messages["kill"]
    assert "status 3" in messages["exit"]
    assert "in hang_holding_the_gil" in messages["hang"]
    assert messages["hang"].count("chatter") == 1, "only the output of its own case"
    assert "in hang_on_a_lock" in messages["flood"]
    assert "in print_for_ever" in messages["flood"]


def test_workers_are_replaced_on_their_device_and_none_survives(ordeal):
    subject, ended = ordeal
    workers = Counter(device for _, device in {(entry["pid"], entry["device"]) for entry in subject.diary()})
    assert workers == {WELL: 1, SICK: len(ACTS) - ACTS.count("pass")}
    assert len({entry["pid"] for entry in subject.diary()}) == workers.total()
    wait_until(lambda: not subject.survivors())
    assert not ended.out.startswith("chatter")


def test_a_device_whose_workers_cannot_start_is_given_up(tmp_path):
    ended = Scripted(tmp_path, gpus=2, start="exit", on="cuda:1").run(*case_options(ids(4)), "--each")
    assert ended.outcomes == {(case, "cuda:0"): "pass" for case in ids(4)}
    assert ended.status == 1
    assert "the driver is gone" in ended.out
    assert "No record for 4 planned cases" in ended.out


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interrupted_run_keeps_its_records_and_resumes(tmp_path, how):
    cases = ids(6)
    subject = Scripted(tmp_path, cases={cases[3]: "hang"})
    subject.out.mkdir()
    (subject.out / "index.html").write_text("layer-conformance: an older, green run")
    # A shell that starts the tests in the background would otherwise hand down its ignoring of SIGINT.
    listen = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = subject.start(*case_options(cases), "--devices", "cpu", **listen)
    wait_until(lambda: subject.diary("child") and len(results.read(subject.out).records) == 3, process)
    process.send_signal(how)
    ended = finish(process, subject.out)
    wait_until(lambda: not subject.survivors())

    assert ended.outcomes == {(case, "cpu"): "pass" for case in cases[:3]}
    if how == signal.SIGKILL:
        assert not (subject.out / "index.html").exists()
        with (subject.out / "results.jsonl").open("a") as file:
            file.write('{"case": "Linear:se')
        ended = finish(start("conformance", tmp_path, "report", subject.out), subject.out)
    assert (ended.status, ended.err) == (1, "")
    assert "subject.json: incomplete" in ended.out
    assert "green" not in (subject.out / "index.html").read_text()[:100]

    subject.rewrite()
    resumed = subject.run("--resume")
    assert resumed.status == 0
    assert resumed.outcomes == {(case, "cpu"): "pass" for case in cases}
    assert [entry["case"] for entry in subject.diary()] == cases[:4] + cases[3:]


def test_resume_refuses_another_plan_or_version(tmp_path):
    subject = Scripted(tmp_path)
    assert subject.run("--case", "Linear", "--resume").status == 0
    before = (subject.out / "results.jsonl").read_bytes()
    ended = subject.run("--resume", "--each")
    assert (ended.status, "cases or devices" in ended.err) == (2, True)
    subject.rewrite(version="2")
    ended = subject.run("--resume")
    assert (ended.status, "versions" in ended.err) == (2, True)
    assert (subject.out / "results.jsonl").read_bytes() == before


def test_a_full_disk_leaves_whole_records_that_resume(tmp_path):
    limit = 30_000
    cases = ids(12)
    subject = Scripted(tmp_path, cases=dict.fromkeys(cases, "MG-1"), message="x" * (limit // 8))
    small_disk = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))}
    ended = subject.run(
        *case_options(cases), "--devices", "cpu", env={"PYTHONDONTWRITEBYTECODE": "1"}, **small_disk
    )
    assert ended.status == 2
    assert ended.err.count("\n") == 1
    assert "--resume" in ended.err
    assert 0 < len(ended.run.records) < len(cases)
    assert not ended.run.cut_short
    assert len(subject.run("--resume").outcomes) == len(cases)


def test_records_that_do_not_fit_are_saved_elsewhere(tmp_path, monkeypatch):
    def full(record, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(results, "append", full)
    (temporary := tmp_path / "a b;c").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    run = results.Run(results.Header(), [Record("Linear", "cpu", "pass")])
    with pytest.raises(folder.WriteFailed) as failure:
        folder.add(run.records[0], tmp_path / "out")
    message = str(folder.rescue(run, failure.value))
    (spare,) = temporary.iterdir()
    assert shlex.split(message.partition("continue with")[2]) == ["--resume", "--out", str(spare)]
    assert results.read(spare) == run
