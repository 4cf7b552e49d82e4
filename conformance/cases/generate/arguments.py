"""The rarer arguments of the layers and recipes, and the smallest legal value of each number."""

from collections.abc import Iterator

from conformance.cases.case import Case
from conformance.cases.generate.directed import RECIPES, SMALL, Options, grid, valid
from conformance.layers.options import takes
from conformance.layers.registry import DESCRIPTIONS

OVERRIDES = ["high_precision", "dequantized"]
PER_TENSOR = ["delayed", "current"]


def _even(layer: str) -> Options:
    """The least that every recipe takes."""
    return ({"splits": (32, 32)} if takes(layer, "splits") else {"rows": 32}) | {"width": 32, "out": 32}


def quick(layer: str) -> Iterator[Case]:
    even = _even(layer)
    groups = [
        grid(**SMALL, dtype="fp32", data="small", eps="0"),
        grid(**SMALL, data="integers", also="buffers"),
        grid(**SMALL, single="both", also="restacked"),
        grid(**even, recipe="current", override="dequantized", keep_input=True),
    ]
    if DESCRIPTIONS[layer].most_cases:
        groups += [
            grid(**SMALL, also="tracker"),
            grid(**even, recipe="mx", override="high_precision"),
            grid(**even, recipe="delayed", steps=3, history=1),
            grid(**even, recipe="delayed", steps=2, algorithms=True),
            grid(**even, recipe="delayed", steps=2, data="select", fp8_output=True, fp8_grad=True),
            grid(**even, recipe="current", data="integers", fast=True),
            grid(**even, recipe="current", also="storage"),
            grid(**even, recipe="current", stored="on", also="edited"),
            grid(**SMALL, bias="off", also="unbiased"),
            grid(**even, recipe="block", data="striped", tiles="x"),
            grid(**even, recipe="mx", steps=2, first="warmed", evaluate="no_grad"),
        ]
    return valid(layer, *groups)


def standard(layer: str) -> Iterator[Case]:
    even, most = _even(layer), DESCRIPTIONS[layer].most_cases
    delayed = even | {"recipe": "delayed", "steps": 3}
    results = even | {"recipe": PER_TENSOR, "steps": 2, "data": "select"}
    return valid(
        layer,
        grid(**SMALL, data="small", eps="0", norm="RMSNorm"),
        grid(**SMALL, aliases=True, dtype=["bf16", "fp32"]),
        grid(rows=3, width=1, aliases=True),
        grid(**SMALL, bias="off", also="unbiased"),
        grid(**SMALL, single="weight", also="restacked"),
        grid(**SMALL, fp8_output=True, fp8_grad=True),
        grid(**even, recipe=RECIPES if most else "block", stored="on", also="edited"),
        grid(**SMALL, also="tracker"),
        grid(**SMALL, made="meta", also="init"),
        grid(**SMALL, also=["defaulted", "computed", "exempt"]),
        grid(**even, recipe=RECIPES if most else "delayed", steps=3, also="defaulted"),
        grid(**SMALL, data="integers", also="buffers", splits_as="tensor", fused=True, bias="returned"),
        grid(**SMALL, activation="clamped_swiglu", tuned=True, no_limit=True, data="kinks"),
        grid(**delayed, history=1),
        grid(**delayed, algorithms=True),
        grid(**delayed, margin=[1, 100], overshoot=True),
        grid(**even, recipe=RECIPES[1:], override=OVERRIDES),
        grid(**even, recipe="block", override=OVERRIDES, keep_input=True, fused=True, delay="each"),
        grid(**even, recipe="current", override=OVERRIDES, frozen=[("input",), ("weight",)], dtype="fp32")
        if most
        else iter(()),
        grid(**even, recipe="mx", override="dequantized", first="never", steps=2, recompute="checkpoint"),
        grid(**even, recipe="block", data="striped", tiles=["x", "grad", "none"]),
        grid(**even, recipe=PER_TENSOR, data="integers", fast=True),
        grid(**even, recipe=RECIPES if most else "block", steps=2, first="warmed", evaluate="no_grad"),
        grid(**even, recipe="delayed", also="storage"),
        grid(**results, fp8_output=True),
        grid(**results, fp8_grad=True),
    )
