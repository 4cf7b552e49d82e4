"""The multi-rank cases of `standard`, by world size, so that neighbours can share a process group."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from conformance.cases.case import Case
from conformance.cases.generate import context, experts
from conformance.cases.generate.axes import own
from conformance.cases.rank_rules import MAX_RANKS, fixed_options
from conformance.cases.rules import why_invalid
from conformance.layers.options import OPTIONS, takes
from conformance.layers.recipes import RECIPES
from conformance.layers.registry import DESCRIPTIONS, LAYERS

# Each is tried in every parallel mode of every layer that has its options.
_VARIATIONS: list[dict[str, Any]] = [
    {},
    {"fused": True, "micro": 2},
    {"frozen": ("weight",)},
    {"frozen": ("input",), "dtype": "fp16"},
    {"x": "transposed", "dy": "transposed"},
    {"dims": 3, "dtype": "fp32"},
    {"bias": "returned"},
    {"fused": True, "delay": "each"},
    {"keep_input": True},
    {"pieces": "uneven"},
    {"norm": "RMSNorm", "zero_centered": True},
    {"ln_out": "on"},
    {"ln_out": "gathered"},
    {"activation": "reglu", "dtype": "fp16"},
    {"recompute": "own"},
]
# Under FP8 each of the first meets every recipe, and each of the others one recipe in turn.
_FP8_OUTPUTS: list[dict[str, Any]] = [{}, {"ln_out": "on"}, {"ln_out": "gathered"}]
_FP8_VARIATIONS: list[dict[str, Any]] = [
    {"fused": True, "micro": 2, "first": "once", "late_group": True},
    {"frozen": ("weight",), "norm": "RMSNorm"},
    {"frozen": ("input",), "bias": "returned"},
    {"fused": True, "delay": "each", "x": "transposed", "dy": "transposed"},
    {"keep_input": True},
    {"recompute": "own"},
    {"override": "high_precision"},
    {"override": "dequantized"},
]
_OWN_LAYER_STORIES = ("micro", "held", "unused", "frozen", "refilled", "divergent", "random")


def cases() -> Iterator[Case]:
    for ranks in range(1, MAX_RANKS + 1):
        found = [*_wrappers(ranks), *_layers(ranks), *(_amax(ranks) if ranks > 1 else ())]
        found += [case for case in _fp8() if case.ranks == ranks and case not in found]
        yield from (case for case in found if not why_invalid(case))
    yield from _subgroups()
    yield from sorted(context.cases(), key=lambda case: case.world_size)
    yield from experts.on_ranks()


def _subgroups() -> Iterator[Case]:
    """Only here does it show if a collective, a rank or a size is the world's in place of the group's."""
    shared: dict[str, Any] = {"ranks": MAX_RANKS - 1, "subgroup": True}
    (wrapper,), (linear,) = OPTIONS["story"].layers, OPTIONS["unreduced"].layers
    yield Case(wrapper, story="divergent", **shared)
    yield from (_sized(layer, **shared | mode) for layer, mode in _modes() if "parallel" in mode)
    yield _sized(linear, recipe="delayed", **shared)
    yield _sized(linear, recipe="current", parallel="column", sequence=True, **shared)


def _wrappers(ranks: int) -> Iterator[Case]:
    (wrapper,) = OPTIONS["story"].layers
    stories = [story for story in OPTIONS["story"].choices if ranks > 1 or "divergent" not in story]
    for story in stories:
        seeds = range(4 if story.startswith("random") else 1)
        yield from (Case(wrapper, ranks=ranks, story=story, seed=seed) for seed in seeds)
    yield from (Case(wrapper, ranks=ranks, story=story, half=True) for story in ("micro", "held", "assigned"))
    for turn, story in enumerate(story for story in _OWN_LAYER_STORIES if story in stories):
        yield Case(wrapper, ranks=ranks, story=story, model="fused")
        other = ("unfused", "split", "tied")[(turn + ranks) % 3]
        yield Case(wrapper, ranks=ranks, story=story, model=other, half=story != "random")


def _layers(ranks: int) -> Iterator[Case]:
    for layer, mode in _modes():
        # Two ranks get every variation, and three every other one: in turn with and without `sequence`.
        for variation in (_VARIATIONS[:1], _VARIATIONS, _VARIATIONS["sequence" in mode :: 2])[ranks - 1]:
            if all(takes(layer, name) for name in variation):
                yield _sized(layer, ranks=ranks, **mode | variation)
        if ranks == 2 and "parallel" in mode:
            yield _sized(layer, ranks=ranks, late_group=True, **mode)


def _modes() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each layer with the options for each way of sharding it."""
    for layer in LAYERS:
        for mode in DESCRIPTIONS[layer].parallel_modes:
            if mode == "off" and takes(layer, "parallel"):  # only `_amax` has anything to share then
                continue
            options = {} if mode == "off" else {"parallel": mode}
            options |= {"bias": "off"} if DESCRIPTIONS[layer].grouped else {}
            yield layer, options
            if takes(layer, "sequence"):
                yield layer, options | {"sequence": True}


def _fp8() -> Iterator[Case]:
    def under(layer: str, options: dict[str, Any], recipes: list[str]) -> list[Case]:
        sizes = [(recipe, 2 if RECIPES[recipe].multiple == 16 else 3) for recipe in recipes]
        found = [_sized(layer, recipe=recipe, ranks=ranks, **options) for recipe, ranks in sizes]
        return [case for case in found if not why_invalid(case)]

    recipes = deque(RECIPES)
    for layer, mode in (pair for pair in _modes() if takes(pair[0], "recipe")):
        for variation in (*_FP8_OUTPUTS, *_FP8_VARIATIONS):
            if not variation or own(layer, variation):
                found = under(layer, own(layer, variation) | mode, list(recipes))
                yield from found if variation in _FP8_OUTPUTS else found[:1]
                recipes.rotate()


def _amax(ranks: int) -> Iterator[Case]:
    (layer,) = OPTIONS["unreduced"].layers
    for recipe, unreduced in (("delayed", False), ("current", False), ("delayed", True)):
        for mode in DESCRIPTIONS[layer].parallel_modes:
            for sequence in (False, True):
                yield _sized(
                    layer,
                    ranks=ranks,
                    recipe=recipe,
                    unreduced=unreduced,
                    parallel=mode,
                    sequence=sequence,
                    fused=ranks == 3,
                )


def _sized(layer: str, **options: Any) -> Case:
    case = Case(layer, **options)
    return replace(case, **fixed_options(case))
