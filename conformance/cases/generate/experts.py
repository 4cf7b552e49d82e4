"""The cases of the experts' functions and of cross-entropy."""

from collections.abc import Iterator
from typing import Any

from conformance.cases.case import Case
from conformance.cases.generate.directed import grid, valid
from conformance.cases.rank_rules import MAX_RANKS
from conformance.layers.registry import DESCRIPTIONS
from conformance.layers.with_routes import MovesRows

Grids = list[dict[str, Any]]
KINDS = [kind for kind in DESCRIPTIONS.values() if issubclass(kind, MovesRows) or kind.shards_classes]

# An entry applies to each layer that has its options. A list gives a case for each of its values.
_QUICK: Grids = [
    {"routes": ["full", "none"]},
    {"routing_as": ["bool", "index"], "micro": 2, "schedule": "fifo"},
    {"routing_as": "index", "routes": "full", "dropped": 4},
    {"routing_as": "inferred"},
    {"spare": 3, "width": 13},
    {"weighted": True, "routes": ["gaps", "none"]},
    {"weighted": True, "routing_as": "index", "narrow_probs": True},
    {"weighted": True, "spare": 2, "tokens": 3, "width": 1032},
    {"tokens": 0},
    {"chunks": [(0, 0), (16, 32)]},
    {"chunks": (1, 4, 2), "width": 13, "micro": 2, "schedule": "fifo"},
    {"align": 4, "width": 1, "dtype": "fp32"},
    {"smoothing": "1e-1", "mean": [False, True], "dtype": "fp32", "width": 37},
    {"ignored": ["all", "own"], "mean": True},
    {"logits": ["shifted", "negative", "peaked", "blocked", "poisoned"], "dtype": "fp32", "tokens": 4},
    {"logits": "rising", "width": 9000, "tokens": 1},
    {"spend": True},
    {"dy": "broadcast", "x": "sliced"},
    {"also": "misuse"},
]
_STANDARD: Grids = [
    {"routes": ["gaps", "full", "skewed", "none"], "routing_as": ["mask", "bool", "index", "inferred"]},
    {
        "routes": ["gaps", "full", "skewed"],
        "routing_as": ["mask", "index"],
        "weighted": True,
        "dtype": ["fp16", "fp32"],
    },
    {"tokens": [1, 33, 2100], "experts": 3, "top": 2, "width": 8, "routing_as": ["mask", "index"]},
    {"tokens": 70, "experts": [33, 257, 1024], "top": 8, "width": 8, "routing_as": ["bool", "index"]},
    {"experts": [1, 40], "top": [1, 40], "routes": "full", "width": 16},
    {"experts": 40, "top": 40, "routes": "full", "width": 16, "weighted": True},
    {"tokens": 3, "top": 3, "width": [1, 1031, 8200], "dtype": ["bf16", "fp32"]},
    {"tokens": 3, "weighted": True, "width": [1, 1031, 8200], "dtype": ["bf16", "fp32"]},
    {"weighted": True, "x": ["transposed", "strided", "offset"], "dy": "transposed"},
    {"weighted": True, "schedule": "retain"},
    {"weighted": True, "recompute": ["checkpoint", "copies"]},
    {"weighted": True, "also": ["again", "misuse", "graphed"]},
    {"weighted": True, "tokens": 0},
    {"routing_as": "index", "also": "misuse"},
    {"routing_as": "index", "routes": "full", "dropped": [1, 20], "weighted": True},
    {"spare": 40, "routes": ["gaps", "none"]},
    {"narrow_probs": True, "dtype": ["bf16", "fp16"]},
    {"frozen": ("input",)},
    {"chunks": [(1,), (0, 0, 5, 0), (300, 1, 17), (1, 0, 2) * 100], "width": 8},
    {"chunks": (2, 1), "width": [1, 1031, 8200], "dtype": ["bf16", "fp32"]},
    {"order": "kept"},
    {"align": [1, 3, 32, 128], "width": 8},
    {"smoothing": ["0", "1e-1", "1"], "mean": [False, True], "ignored": ["none", "some", "all", "own"]},
    {
        "logits": ["shifted", "negative", "peaked", "rising", "poisoned"],
        "smoothing": "1e-1",
        "dtype": ["bf16", "fp32"],
    },
    {"logits": "normal", "width": [1, 2, 1031, 50257], "tokens": 2},
    {"logits": ["blocked", "rising"], "width": 40000, "tokens": 1},
    {"mean": True, "tokens": [0, 300], "width": 8},
    {"spend": True, "mean": True, "dtype": "fp32", "micro": 2, "schedule": "lifo"},
    {"also": "graphed", "routes": "full"},
    {"also": "graphed", "order": "shuffled"},
    {"also": "graphed", "mean": True},
]
_FULL: Grids = [{"x": "vast"}, {"dy": "vast"}, {"weighted": True, "x": "vast", "dy": "vast"}]

_ON_RANKS: Grids = [
    {"smoothing": ["0", "1e-1"], "mean": [False, True], "dtype": "fp32"},
    {"logits": ["shifted", "peaked", "rising", "blocked"], "tokens": 4},
    {"ignored": "own", "micro": 2, "schedule": "fifo"},
    {"spend": True},
    {"tokens": 0, "mean": True},
]


def cases(level: str, layer: str, have: list[Case]) -> Iterator[Case]:
    grids = {"quick": _QUICK, "standard": _STANDARD, "full": _FULL}[level]
    return valid(layer, *(grid(**choices) for choices in grids))


def on_ranks() -> Iterator[Case]:
    """By world size. The last has a group that is not the world."""
    for layer in (name for name, kind in DESCRIPTIONS.items() if kind.shards_classes):
        yield Case(layer, ranks=1, smoothing="1e-1")
        for ranks in range(2, MAX_RANKS + 1):
            yield from valid(layer, *(grid(**choices, ranks=ranks, width=48) for choices in _ON_RANKS))
        yield Case(layer, ranks=MAX_RANKS - 1, subgroup=True, smoothing="1e-1")
