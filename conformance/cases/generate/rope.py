"""The cases of rotary embeddings."""

from collections.abc import Iterator
from typing import Any

from conformance.cases.case import Case
from conformance.cases.generate.attention import DTYPES, listed
from conformance.cases.generate.pairwise import cover

ANGLES = {
    "quick": """
        positions-1900:width-8
        positions-260:width-8:made-converted
        autocast-on:positions-260:width-8
        interleaved:percent-50
        offset-1000:base-500000:micro-4
        interpolate-factor
        interpolate-within:offset-7
        interpolate-beyond:micro-2
        offset-70000:width-8
    """,
    "standard": """
        interpolate-length
        dtype-fp32:made-converted:offset-1
        positions-1:width-2:base-1
        positions-70000:width-4
        offset-16777000:width-128
        width-80:percent-40
        dtype-fp16:positions-2100:width-8:made-converted
    """,
    "full": "positions-131072:width-128:base-1000000",
}
ROTATION = {
    "quick": """
        fused_rope
        fused_rope:dtype-fp32:interleaved
        interleaved:rotated-24
        fused_rope:dtype-fp16:rotated-24:x-sliced:dy-transposed
        layout-bshd:grows:micro-2:schedule-fifo
        layout-bshd:fused_rope:queries-1+1:starts-9
        queries-1+1
        queries-5+5:starts-1857+3:width-16:micro-2
        queries-4+4+4+4:heads-4:width-4:layout-bshd
        layout-thd:queries-5+0+9:micro-2
        layout-thd:queries-5+0+9:fused_rope:starts-2+7+0
        queries-6+6:cp_size-2:cp_rank-1
        layout-thd:queries-6+2:cp_size-3:cp_rank-1:fused_rope
        queries-1900:heads-1:width-8:fused_rope
        layout-thd:queries-130+3:heads-1:width-16:rotated-8:interleaved:fused_rope
        layout-bshd:queries-3+3:heads-10:width-128:interleaved:fused_rope
        queries-4+4:cp_size-2:starts-3+40:fused_rope
    """,
    "standard": """
        queries-0
        layout-thd:queries-0+0:fused_rope
        queries-1:heads-1:width-2
        queries-3:heads-70:width-256:fused_rope
        width-13:rotated-6:fused_rope
        queries-9:starts-100000:width-8:dtype-fp32:fused_rope
        frozen-input
        layout-thd:queries-5+0+9:fused_rope:also-graphed
    """,
    "full": """
        queries-70000:heads-2:width-16:fused_rope
        queries-4096+4096:heads-8:width-128:fused_rope
        queries-3:heads-1:fused_rope:x-vast
        queries-3:heads-1:fused_rope:dy-vast
    """,
}
PAIRED: dict[str, list[Any]] = {
    "dtype": DTYPES,
    "layout": ["sbhd", "bshd", "thd"],
    "queries": [(24, 24), (2, 2, 2), (6, 0, 34)],
    "rotated": [0, 10, 32],
    "interleaved": [False, True],
    "fused_rope": [False, True],
    "starts": [(), (3, 40)],
    "cp_size": [1, 2],
    "x": ["contiguous", "transposed", "strided"],
    "dy": ["contiguous", "sliced", "broadcast"],
}


def angles(level: str, layer: str, have: list[Case]) -> Iterator[Case]:
    return listed(layer, ANGLES[level])


def rotation(level: str, layer: str, have: list[Case]) -> Iterator[Case]:
    yield from listed(layer, ROTATION[level])
    if level == "standard":
        yield from cover(Case(layer), PAIRED, have)
