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
    tokens: int = option(
        12, "Tokens", "The tokens to route. Cross-entropy has two rows of logits for each.",
        layers=(WithRoutes, ParallelCrossEntropy), size=True,
    )
    experts: int = option(
        5, "Experts", "The experts to choose from.",
        layers=WithRoutes, keyword="experts", size=True,
    )
    top: int = option(
        3, "Experts for each token", "How many experts a token chooses (top-k).",
        layers=WithRoutes, keyword="top", size=True,
    )
    routes: str = option(
        "gaps", "Routing", "Which experts the tokens choose.",
        {
            "gaps": "random choices, with some choices, some tokens and one expert left out",
            "full": "random choices, with none left out",
            "skewed": "all tokens choose the last experts",
            "none": "no token is routed",
        },
        layers=WithRoutes, keyword=_choices,
    )
    routing_as: str = option(
        "mask", "Routing map", "The form of the routing map.",
        {
            "mask": "an int32 mask of tokens by experts",
            "bool": "a boolean mask of tokens by experts",
            "index": "a list of experts for each token (`map_type` is `index`)",
            "inferred": "an index map, with `num_out_tokens` 0",
        },
        layers=WithRoutes, keyword="form",
    )
    spare: int = option(
        0, "Spare rows", "The rows asked for beyond those that are routed.",
        layers=WithRoutes, keyword=lambda c: {"spare": c.spare - c.dropped}, size=True,
    )
    dropped: int = option(
        0, "Dropped rows", "How many fewer rows an index map asks for than are routed.",
        layers=WithRoutes, size=True,
    )
    weighted: bool = option(
        False, "Weighted merge",
        "Rows are weighted by their probabilities as they are added (`merging_probs`).",
        layers=MoeUnpermute, keyword="weighted",
    )
    narrow_probs: bool = option(
        False, "Narrow probabilities", "The probabilities have the activation dtype, not fp32.",
        layers=(MoePermuteWithProbs, MoeUnpermute, MoeSortChunksWithProbs), keyword=_probs,
    )
    chunks: tuple[int, ...] = option(
        (3, 0, 16, 5), "Rows of each chunk", "The rows of each chunk or expert.",
        layers=WithChunks, keyword=_chunks, size=True,
    )
    order: str = option(
        "shuffled", "Order of the chunks", "`sorted_index`.",
        {
            "shuffled": "the chunks change places in one cycle",
            "kept": "the chunks keep their order",
        },
        layers=ChunkSort, keyword=_order,
    )
    align: int = option(
        0, "Alignment", "`align_size`. With 0 it is left out.",
        layers=WithPadding, keyword=lambda c: {"align_size": c.align or None}, size=True,
    )

    smoothing: str = option(
        "0", "Label smoothing", "`label_smoothing`.",
        {
            "0": "no label smoothing",
            "1e-1": "a tenth of the target is spread over all classes",
            "1": "the target is uniform",
        },
        layers=ParallelCrossEntropy, keyword=lambda c: {"label_smoothing": float(c.smoothing)},
    )
    mean: bool = option(
        False, "Mean loss", "The result is the mean over the rows that are not ignored (`reduce_loss`).",
        layers=ParallelCrossEntropy, keyword="reduce_loss",
    )
    ignored: str = option(
        "some", "Ignored rows", "The rows whose target is `ignore_idx`.",
        {
            "some": "about every fifth row is ignored",
            "none": "no row is ignored",
            "all": "every row is ignored",
            "own": "some rows are ignored, and `ignore_idx` is a real class",
        },
        layers=ParallelCrossEntropy, keyword=_targets,
    )
    logits: str = option(
        "normal", "Logits", "The values of the logits.",
        {
            "normal": "Gaussian noise",
            "shifted": "near 200, whose exponential overflows fp32",
            "negative": "near -200, whose exponential is 0 in fp32",
            "peaked": "rows are by turns sure of the target, and sure of another class",
            "rising": "they rise along the row, so the running maximum keeps changing",
            "blocked": "-inf for seven eighths of the classes",
            "poisoned": "NaN in the rows that are ignored",
        },
        layers=ParallelCrossEntropy,
    )
    spend: bool = option(
        False, "Logits overwritten", "The layer may write the gradient over the logits (`overwrite_input`).",
        layers=ParallelCrossEntropy, keyword="overwrite_input",
    )
    # fmt: on
