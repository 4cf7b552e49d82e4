"""Coverage by construction: `standard` sets every argument of refimpl, and reaches every line and branch.

CI runs the cases of covering.txt. If they fall short, add to `standard` whatever it lacks, and write that
file again as `survey` says.
"""

import inspect
import multiprocessing
import tomllib
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import get_args

import pytest

import refimpl
from conformance.cases import plan
from tests.conformance.cases.reach.survey import COVERING, entry_points, public_arguments, survey

EXCUSED = tomllib.loads(Path(__file__).with_name("excused.toml").read_text())
# Every other number counts something, from 1.
SMALLEST = {"eps": 0, "layernorm_epsilon": 0, "qk_norm_eps": 0, "margin": -100}
ANNOTATIONS = {
    f"{title}.{argument}": inspect.signature(getattr(owner, name)).parameters[argument].annotation
    for title, owner, name in entry_points(refimpl)
    for argument in public_arguments(getattr(owner, name))
}


def surveyed(ids):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(survey, ids).result(timeout=3600)


def matches(text, pattern):
    return fnmatchcase(text, pattern.replace("[", "[[]"))


def unexcused(texts, table):
    return [text for text in texts if not any(matches(text, pattern) for pattern in EXCUSED[table])]


def unset(found):
    return [argument for argument in ANNOTATIONS if (argument, "set") not in found.arguments]


def never_smallest(found):
    numbers = [name for name, kind in ANNOTATIONS.items() if {kind, *get_args(kind)} & {int, float}]
    smallest = {name: SMALLEST.get(name.rpartition(".")[2], 1) for name in numbers if ".device" not in name}
    return [name for name, value in smallest.items() if (name, value) not in found.arguments]


@pytest.fixture(scope="module")
def covering():
    return surveyed(COVERING.read_text().split())


def test_the_covering_cases_are_of_standard_and_pass(covering):
    assert set(COVERING.read_text().split()) <= {case.id for case in plan("standard")}
    assert covering.not_passed == []


def test_some_case_sets_each_argument(covering):
    assert {"Linear.forward.fp8_grad", "autocast.calibrating", "DelayedScaling.margin"} <= set(ANNOTATIONS)
    assert unexcused(unset(covering), "arguments") == []


def test_some_case_gives_each_number_its_smallest_value(covering):
    assert unexcused(never_smallest(covering), "arguments") == []


def test_some_case_reaches_each_line_and_branch(covering):
    assert unexcused(covering.gaps, "lines") == []


@pytest.mark.soak
def test_one_case_leaves_gaps_of_each_kind():
    found = surveyed(["Linear"])
    assert "autocast.calibrating" in unexcused(unset(found), "arguments")
    assert "LayerNorm.eps" in unexcused(never_smallest(found), "arguments")
    gaps = unexcused(found.gaps, "lines")
    assert "handoff.py:acknowledge: return placeholder(weight)" in gaps
    assert "gemm.py:Gemm.__call__: if bias is not None: -> return result(y, self.dtype)" in gaps


@pytest.mark.soak
def test_the_whole_level_needs_every_excuse_and_no_more():
    found = surveyed([case.id for case in plan("standard")])
    for table, missing in (("arguments", unset(found) + never_smallest(found)), ("lines", found.gaps)):
        assert unexcused(missing, table) == []
        assert [one for one in EXCUSED[table] if not any(matches(text, one) for text in missing)] == []
