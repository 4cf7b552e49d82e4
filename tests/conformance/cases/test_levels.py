import hashlib
from importlib import resources
from itertools import product

import pytest

from conformance.cases import LAYERS, LEVELS, Case, parse, plan
from conformance.cases.generate.axes import HAND_OFF, NUMERICS, axes
from conformance.cases.generate.extend import additions
from conformance.cases.generate.pairwise import missing_pairs
from conformance.cases.program import program
from conformance.layers.options import takes
from conformance.layers.recipes import RECIPES
from conformance.layers.registry import DESCRIPTIONS

WITH_ROWS = [layer for layer in LAYERS if DESCRIPTIONS[layer].has_rows]

# For each level: how many ids its file had when this was last brought up to date, and their hash.
PINNED = {
    "quick": (2013, "79dd1121d83f4ff4"),
    "standard": (4616, "d3307b682df74c2f"),
    "full": (121, "6e865c02d328895a"),
}


@pytest.mark.parametrize("level", LEVELS)
def test_a_level_only_gains_cases(level):
    count, digest = PINNED[level]
    ids = (resources.files("conformance.cases") / "levels" / f"{level}.txt").read_text().split()
    assert hashlib.sha256(" ".join(ids[:count]).encode()).hexdigest()[:16] == digest


@pytest.mark.parametrize("level", LEVELS)
def test_the_files_hold_all_that_the_code_asks_for(level):
    assert not additions(level), "run python -m conformance.cases.generate.extend"


@pytest.mark.parametrize("layer", WITH_ROWS)
def test_standard_covers_every_pair_of_values(layer):
    every = axes(layer, NUMERICS + HAND_OFF)
    cases = [case for case in plan("standard") if case.layer == layer]
    assert not missing_pairs(Case(layer), every, cases)
    assert missing_pairs(Case(layer), every, [case for case in cases if case.dtype != "fp16"])


def test_quick_has_300_linear_cases_for_the_tensor_cores_and_needs_only_one_cpu():
    quick = plan("quick")
    assert sum(case.layer == "Linear" and case.dtype != "fp32" and not case.fp8 for case in quick) >= 300
    assert not any(case.ranks or case.stream != "default" or case.repeat > 1 for case in quick)


def test_full_goes_beyond_16_bit_grids_and_32_bit_offsets():
    for layer in WITH_ROWS:
        rows = [(sum(c.m_splits) * c.repeat, c.widest) for c in plan("full") if c.layer == layer]
        assert any(count > 65_535 and count * width > 2**31 for count, width in rows)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"micro": 2}, "F1 B1 F2 B2"),
        ({"micro": 2, "schedule": "fifo"}, "F1 F2 B1 B2"),
        ({"micro": 2, "schedule": "lifo", "delay": "each"}, "F1 F2 B2 W2 B1 W1"),
        ({"micro": 2, "delay": "end"}, "F1 B1 F2 B2 W1 W2 W1"),
        ({"schedule": "retain"}, "F1 B1 B1"),
    ],
)
def test_schedules(options, expected):
    letters = {"forward": "F", "backward": "B", "backward_dw": "W"}
    steps = program(Case("Linear", **options))[1:]
    assert " ".join(f"{letters[step.action]}{step.microbatch + 1}" for step in steps) == expected


def test_a_life_keeps_its_order_and_a_load_brings_back_the_saved_parameters():
    case = parse("Linear:recipe-delayed:life-train+save+train+load+current+evaluate")
    steps = [step for step in program(case) if step.event or step.action == "forward"]
    assert [(step.event, step.iteration, step.recipe) for step in steps] == [
        ("", 0, ""),
        ("save", 0, ""),
        ("", 1, ""),
        ("load", 0, ""),
        ("evaluate", 0, "current"),
        ("", 2, "current"),
    ]


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if takes(layer, "parallel")])
def test_every_recipe_meets_every_parallel_mode_and_returned_norm_output(layer):
    cases = [case for case in plan("standard") if case.layer == layer and case.ranks > 1]
    found = {(case.recipe, case.parallel, case.sequence, case.ln_out) for case in cases}
    modes = set(DESCRIPTIONS[layer].parallel_modes) - {"off"}
    sequences = {False, takes(layer, "sequence")}
    outputs = ["off", "on", "gathered"] if takes(layer, "ln_out") else ["off"]
    assert found >= set(product(RECIPES, modes, sequences, outputs))
