"""The options of the experts' functions and of cross-entropy."""

import random
from dataclasses import dataclass
from typing import Any

from conformance.layers.kinds.cross_entropy import ParallelCrossEntropy
from conformance.layers.kinds.permutation import MoePermuteWithProbs, MoeSortChunksWithProbs, MoeUnpermute
from conformance.layers.option import option
from conformance.layers.with_routes import ChunkSort, WithChunks, WithPadding, WithRoutes

BATCH = 2  # of cross-entropy's logits
OWN_IGNORED = 1  # a class that `ignore_idx` takes away


def _shuffled(count: int, draws: random.Random) -> list[int]:
    """Of all that `random` offers, only `random()` gives the same numbers in every version of Python."""
    return sorted(range(count), key=lambda _: draws.random())


def _choices(c: Any) -> dict[str, Any]:
    draws, choices = random.Random(c.seed), []
    for token in range(c.tokens):
        experts = list(range(c.experts))[::-1] if c.routes == "skewed" else _shuffled(c.experts, draws)
        experts = experts[: c.top]
        if c.routes == "gaps":
            experts = [-1 if e == 1 or token % 7 == 2 or draws.random() < 0.125 else e for e in experts]
        choices.append([-1] * c.top if c.routes == "none" else experts)
    return {"choices": choices}


def _chunks(c: Any) -> dict[str, Any]:
    return {"chunks": list(c.chunks)}


def _order(c: Any) -> dict[str, Any]:
    """One cycle through all chunks, so that from three chunks on it is not its own inverse."""
    cycle = _shuffled(len(c.chunks), random.Random(c.seed))
    following = dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    return {"order": [following[place] if c.order == "shuffled" else place for place in range(len(cycle))]}


def _probs(c: Any) -> dict[str, Any]:
    return {"probs_dtype": "" if c.narrow_probs else "fp32"}


def _targets(c: Any) -> dict[str, Any]:
    """They begin with the classes at the edges of the vocabulary, and of two or three ranks' shards."""
    draws, rows, classes = random.Random(c.seed), c.tokens * BATCH, max(c.width, 1)
    edges = [-1, 0, classes // 2, classes // 2 - 1, classes // 3, classes // 3 - 1]
    targets = [edge % classes for edge in edges] + [int(draws.random() * classes) for _ in range(rows)]
    ignored = OWN_IGNORED if c.ignored == "own" else -100
    for row in {"none": (), "all": range(rows)}.get(c.ignored, range(1, rows, 5)):
        targets.insert(row, ignored)
    return {"targets": targets[:rows], "batch": BATCH, "ignore_idx": ignored, "fp16": c.dtype == "fp16"}


@dataclass(frozen=True)
class ExpertOptions:
    # fmt: off
    tokens: int = option(12, "The tokens to route. Cross-entropy has two rows of logits for each.",
                         layers=(WithRoutes, ParallelCrossEntropy), size=True)
    experts: int = option(5, "The experts to choose from.", layers=WithRoutes, keyword="experts", size=True)
    top: int = option(3, "How many experts a token chooses.", layers=WithRoutes, keyword="top", size=True)
    routes: str = option("gaps", "Some choices, tokens and one expert are left out; or none is; or all "
                         "tokens choose the last experts; or nothing is routed.", "gaps full skewed none",
                         WithRoutes, keyword=_choices)
    routing_as: str = option("mask", "The routing map is an int32 mask, a bool mask, or an index map; with "
                             "`inferred`, its `num_out_tokens` is 0.", "mask bool index inferred", WithRoutes,
                             keyword="form")
    spare: int = option(0, "The rows asked for beyond those that are routed.", layers=WithRoutes,
                        keyword=lambda c: {"spare": c.spare - c.dropped}, size=True)
    dropped: int = option(0, "How many fewer rows an index map asks for.", layers=WithRoutes, size=True)
    weighted: bool = option(False, "`merging_probs` is given.", layers=MoeUnpermute, keyword="weighted")
    narrow_probs: bool = option(False, "The probabilities have the activation dtype, not fp32.",
                                layers=(MoePermuteWithProbs, MoeUnpermute, MoeSortChunksWithProbs),
                                keyword=_probs)
    chunks: tuple[int, ...] = option((3, 0, 16, 5), "Rows of each chunk or expert.", layers=WithChunks,
                                     keyword=_chunks, size=True)
    order: str = option("shuffled", "`sorted_index`.", "shuffled kept", ChunkSort, keyword=_order)
    align: int = option(0, "`align_size`. With 0 it is left out.", layers=WithPadding,
                        keyword=lambda c: {"align_size": c.align or None}, size=True)

    smoothing: str = option("0", "`label_smoothing`.", "0 1e-1 1", ParallelCrossEntropy,
                            keyword=lambda c: {"label_smoothing": float(c.smoothing)})
    mean: bool = option(False, "`reduce_loss`.", layers=ParallelCrossEntropy, keyword="reduce_loss")
    ignored: str = option("some", "The rows whose target is `ignore_idx`. With `own`, that is a class.",
                          "some none all own", ParallelCrossEntropy, keyword=_targets)
    logits: str = option("normal", "Their distribution. `blocked` has -inf for seven eighths of the classes, "
                         "and `poisoned` has NaN in the rows that are ignored.",
                         "normal shifted negative peaked rising blocked poisoned", ParallelCrossEntropy)
    spend: bool = option(False, "`overwrite_input`.", layers=ParallelCrossEntropy, keyword="overwrite_input")
    # fmt: on
