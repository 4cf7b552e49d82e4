"""Attention's bank conflicts, and the products that a causal mask saves. These are counts, not timings."""

import re
from collections.abc import Iterator

import torch

from conformance.bench.inputs import normal
from conformance.bench.tables import Row, Table
from conformance.bench.traffic import counting
from fastimpl.kernels import attention
from fastimpl.simulator.counters import Counters

TOKENS, MOST_CAUSAL_SHARE = 2048, 0.55
_STAGES = {"forward": 2, "dQ": 3, "dK and dV": 4}  # each with its products
_PRODUCT = re.compile(r"mma.*\.m\d+n(\d+)k16\b")


def tables() -> Iterator[Table]:
    rows = [row for arch in ("sm_80", "sm_90a") for width in (64, 128) for row in rows_of(arch, width)]
    note = (
        f"Counted in the simulator, for a causal pass over one head of {TOKENS:,} tokens in bf16. The share "
        "is its work on the tensor cores, over the least that the kernel could do without a mask."
    )
    columns = ["Kernel", "Architecture", "Causal share", "Bank conflicts", "Target"]
    yield Table("Attention's products and bank conflicts", columns, rows, note)


def rows_of(arch: str, width: int, tokens: int = TOKENS) -> Iterator[Row]:
    x = normal(torch.device("cpu"), 1, tokens, 1, width)
    problem = attention.Problem(x, x, x, width**-0.5, window=(-1, 0))
    with counting(arch) as launches:
        _, lse = attention.forward(problem)
        attention.backward(problem, x, lse, torch.zeros_like(lse))
    for (stage, products), launch in zip(_STAGES.items(), launches, strict=True):
        share = _multiplications(launch.counters) / (products * tokens**2 * width)
        conflicts = launch.counters.bank_conflicts
        met = 0.5 < share <= MOST_CAUSAL_SHARE and not conflicts  # With less, the count has missed some.
        cells = [f"{stage}, width {width}", arch, round(share, 3), conflicts]
        yield Row([*cells, f"<= {MOST_CAUSAL_SHARE}, no conflicts"], met)


def _multiplications(counters: Counters) -> int:
    """In any of these instructions, a warp has 16 rows and sums 16 products."""
    return sum(
        16 * 16 * int(match[1]) * each.instructions
        for opcode, each in counters.by_opcode().items()
        if (match := _PRODUCT.search(opcode))
    )
