"""A layer is added as the manual says: one description and its reference, and no other edit."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.layers.registry import CLASSES

ROOT, TOY = Path(__file__).parents[3], Path(__file__).with_name("toy")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for package in ("conformance", "refimpl"):
        shutil.copytree(ROOT / package, folder / package)
    shutil.copy(TOY / "description.py", folder / "conformance/layers/kinds/linear_attention.py")
    shutil.copy(TOY / "reference.py", folder / "refimpl/linear_attention.py")
    with (folder / "refimpl/__init__.py").open("a") as exports:
        exports.write("from .linear_attention import LinearAttention\n")
    for name in ("faulty.py", "tour.py"):
        shutil.copy(TOY / name, folder)
    return folder


def python(project, *words):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(project), str(ROOT)])}
    return subprocess.run(
        [sys.executable, *words], cwd=project, env=environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def found(project):
    ended = python(project, "tour.py")
    assert ended.returncode == 0, ended.stderr
    found = json.loads((project / "found.json").read_text())
    assert (found["project"], found["layers"][-1]) == (str(project), "LinearAttention")
    return found


def test_it_gets_cases_and_verdicts(found):
    assert len(found["reference"]) > 80
    assert not [case for case in found["reference"] if re.search("dims-|repeat-|also-alone", case)]
    others = {case: outcome for case, outcome in found["reference"].items() if outcome != ["pass"]}
    assert others == {"LinearAttention:data-tiny": ["skipped"]}, "only there is every result zero"
    assert set(map(tuple, found["faulty"].values())) == {("fail", "key.grad")}


def test_it_is_explained_with_a_script(found, project):
    status, output = found["explain"]
    for words in ("in key.grad", "LinearAttention:rows-1:width-1 ", "the matmul's backward"):
        assert (status, words in output) == (1, True), output
    (script,) = (project / "scripts").glob("repro_*.py")
    assert "layer(query_1, key_1)" in script.read_text()
    assert python(project, script).stderr.endswith("AssertionError\n")


def test_it_is_shadowed_and_replayed(found):
    assert found["shadow"] == [True, ["gamma.grad", "key.grad", "output", "query.grad"], ["key.grad"]]
    assert [status for status, _ in found["replay"]] == [1, 0, 1], found["replay"]


def test_only_the_descriptions_compare_a_layers_name():
    names = "|".join(CLASSES)
    comparison = re.compile(rf"""(?:[=!]=|\bin) [(\[{{]?["'](?:{names})["']""")
    # A subject is an implementation, and the benchmarks time particular layers.
    others = ("layers", "subjects", "bench")
    paths = [path for path in (ROOT / "conformance").rglob("*.py") if not set(path.parts) & set(others)]
    paths.remove(ROOT / "conformance/faults/eager.py")
    assert [str(path) for path in paths if comparison.search(path.read_text())] == []
    assert comparison.search('if case.layer in ("LayerNorm", "RMSNorm"):')
