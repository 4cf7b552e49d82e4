"""The runner and its user's surroundings leave each other alone."""

import tomllib

import pytest

from conformance.errors import UsageError
from conformance.runner import folder
from conformance.runner.run import execute
from conformance.runner.settings import Settings
from tests.conformance.runner.harness import ROOT, Scripted


def test_a_users_pytest_settings_do_not_reach_the_run_nor_the_run_their_folder(tmp_path):
    project, scratch = tmp_path / "project", tmp_path / "scratch"
    for path in (project, scratch, project / "loud-1.0.dist-info"):
        path.mkdir()
    for name in ("conftest.py", "loud.py", "test_theirs.py"):
        (project / name).write_text("raise SystemExit('a file of the user was loaded')")
    (project / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (project / "loud-1.0.dist-info" / "METADATA").write_text("Name: loud\nVersion: 1.0\n")
    (project / "loud-1.0.dist-info" / "entry_points.txt").write_text("[pytest11]\nloud = loud\n")
    subject = Scripted(project)
    subject.out = tmp_path / "out"
    before = set(project.rglob("*"))
    env = {"PYTEST_ADDOPTS": "--collect-only", "PYTEST_PLUGINS": "loud", "TMPDIR": str(scratch)}
    ended = subject.run("--case", "Linear", env=env)
    assert (ended.status, ended.err) == (0, "")
    assert set(project.rglob("*")) - before == {project / "subject.diary"}
    assert not list(scratch.iterdir())


def test_installing_the_package_adds_no_plugin_to_other_pytest_runs():
    assert "pytest11" not in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"].get(
        "entry-points", {}
    )


def test_a_rerun_replaces_its_own_files_and_no_others(tmp_path):
    subject = Scripted(tmp_path)
    subject.run("--case", "Linear")
    (subject.out / "notes.txt").write_text("mine")
    assert [case for case, _ in subject.run("--case", "RMSNorm").outcomes] == ["RMSNorm"]
    assert {path.name for path in subject.out.iterdir()} == {
        "index.html",
        "junit.xml",
        "results.jsonl",
        "notes.txt",
    }


@pytest.mark.parametrize("name", ["index.html", "junit.xml", "results.jsonl"])
def test_a_file_of_the_user_with_one_of_our_names_is_refused(tmp_path, name):
    mine = '{"format":"mine"}'
    (tmp_path / name).write_text(mine)
    with pytest.raises(UsageError, match=f"{name} is not from a run"), folder.claimed(tmp_path):
        pass
    assert (tmp_path / name).read_text() == mine


def test_two_runs_cannot_share_a_folder(tmp_path):
    with folder.claimed(tmp_path), pytest.raises(UsageError, match="another run"), folder.claimed(tmp_path):
        pass


@pytest.mark.parametrize(
    "mistake", [{"require": ["Lineer"]}, {"expect": ["absent.toml"]}, {"cases": ["Linear:rows-"]}]
)
@pytest.mark.parametrize("report", ["by layer-conformance", "the user's own"])
def test_a_refused_run_leaves_the_earlier_records_but_not_their_reports(mistake, report, tmp_path):
    kept = {"results.jsonl": '{"format":1}\n'}
    reports = dict.fromkeys(folder.REPORT_FILES, report)
    for name, text in (kept | reports).items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UsageError) as refusal:
        execute(Settings("refimpl", **mistake), tmp_path, listener=None)
    ours = "layer-conformance" in report
    assert ("reports were removed" in str(refusal.value)) == ours
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == (kept if ours else kept | reports)
