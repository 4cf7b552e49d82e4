"""The sdist and the wheel that is built from it, as a user who has no checkout meets them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ("conformance", "fastimpl", "refimpl")
FOR_DEVELOPERS = ("docs", "examples", "peers", "scripts", "tests")


def files(root, folders):
    found = (path for folder in folders for path in (root / folder).rglob("*") if path.is_file())
    names = {path.relative_to(root) for path in found}
    return {name for name in names if not any(part.startswith((".", "__pycache__")) for part in name.parts)}


def build(kind, source, into):
    """Returns the unpacked archive. The backend is called directly, so that nothing is downloaded."""
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=source, check=True)
    (archive,) = (source / "dist").iterdir()
    shutil.unpack_archive(archive, into, "zip" if kind == "wheel" else "gztar")
    return into


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    # A copy, because an old egg-info in the checkout would supply files that the settings leave out.
    source = tmp_path_factory.mktemp("source")
    for folder in (*PACKAGES, *FOR_DEVELOPERS):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(path, source)
    (folder,) = build("sdist", source, tmp_path_factory.mktemp("sdist")).iterdir()
    return folder


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    return build("wheel", sdist, tmp_path_factory.mktemp("wheel"))


def test_the_sdist_holds_what_the_tests_need(sdist):
    assert files(sdist, FOR_DEVELOPERS) == files(ROOT, FOR_DEVELOPERS)
    assert (sdist / "Makefile").is_file()
    assert (sdist / "constraints.txt").is_file()


def test_the_wheel_holds_every_file_of_the_packages_and_no_other(wheel):
    assert files(wheel, PACKAGES) == files(ROOT, PACKAGES)
    (metadata,) = (path for path in wheel.iterdir() if path.name not in PACKAGES)
    # A pytest11 entry point would load us into every pytest run of the user's.
    entry_points = (metadata / "entry_points.txt").read_text().splitlines()
    assert [line for line in entry_points if line.startswith("[")] == ["[console_scripts]"]


def test_the_wheel_checks_fastimpl_and_writes_nothing_where_it_runs(wheel, tmp_path):
    here, out = tmp_path / "here", tmp_path / "out"
    here.mkdir()
    # The checkout may be installed too, so the subject says which copy the workers found.
    (tmp_path / "subject.py").write_text(
        "import conformance, fastimpl\n"
        "from fastimpl import Linear\n"
        "CONFORMANCE = {'simulated': True, 'note': f'{conformance.__path__[0]} {fastimpl.__path__[0]}'}\n"
    )
    command = [sys.executable, "-m", "conformance", "run", tmp_path / "subject.py", "--case", "Linear:fused"]
    subprocess.run(
        [*command, "--out", out], cwd=here, env=os.environ | {"PYTHONPATH": str(wheel)}, check=True
    )
    header, record = map(json.loads, (out / "results.jsonl").read_text().splitlines())
    assert header["note"] == f"{wheel / 'conformance'} {wheel / 'fastimpl'}"
    assert (record["outcome"], record["simulated"]) == ("pass", True)
    assert {path.name for path in out.iterdir()} == {"index.html", "junit.xml", "results.jsonl"}
    assert not any(here.iterdir())
