"""The options of MultiheadAttention and TransformerLayer that do not go together."""

import math
from collections.abc import Callable

from conformance.cases.case import Case
from conformance.layers.options import OPTIONS, takes
from conformance.layers.recipes import RECIPES

CHECKS = ("none", "again", "plain", "freed", "init", "graphed", "tracker")
NOT_ON_RANKS = (
    *("autocast", "main", "attach", "first", "overwrite", "flags", "hook", "steps", "schedule", "graph"),
    *("embedding", "evaluate", "made", "stream", "also", "recipe", "nested", "score_bias", "grows", "unused"),
)
FEWEST_IN_A_SLICE = 32  # elements, to tell a dropped path from one whose elements were all dropped


def _set_among(c: Case, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if getattr(c, name) != OPTIONS[name].default]


def _tokens_fit_fp8(c: Case) -> bool:
    shapes = c.description.shapes(0)
    rows = [math.prod(shapes[name][:-1]) for name in ("input", "encoder_output") if name in shapes]
    return not c.grows and not any(count % RECIPES[name].multiple for name in c.recipes for count in rows)


_RULES: list[tuple[Callable[[Case], object], str]] = [
    (lambda c: c.keys and not c.decoder, "keys needs decoder"),
    (
        lambda c: not min(c.queries + c.keys) and c.layout != "thd",
        "only thd has sequences without tokens here",
    ),
    (lambda c: not sum(c.queries) or (c.keys and not sum(c.keys)), "it needs a token"),
    (lambda c: c.also not in CHECKS, "this check is for a single layer"),
    (lambda c: c.also == "graphed" and c.draws, "a replayed graph draws other masks"),
    (lambda c: c.ln_out == "gathered", "the block does not gather its norm's output"),
    (lambda c: c.interleaved and c.rope == "off", "interleaved needs rope"),
    (lambda c: c.unhinted and not (c.layout == "thd" and c.gap), "unhinted needs gaps in thd"),
    (lambda c: c.qk_norm == "none" and (c.before_rope or c.qk_eps != "1e-6"), "this needs qk_norm"),
    (lambda c: c.qk_eps == "0" and c.width < 8, "qk_eps-0 needs heads that vary: 8 columns"),
    (
        lambda c: not c.decoder and (c.cross_mask != "none" or c.cross_behind or c.cross_top_left),
        "this needs decoder",
    ),
    (lambda c: c.cross_behind[1:], "cross_behind is one number"),
    (
        lambda c: (
            takes(c.layer, "input_norm")
            and not c.input_norm
            and _set_among(c, ("norm", "zero_centered", "eps"))
        ),
        "this needs input_norm",
    ),
    (
        lambda c: c.drop_path != "0" and math.prod(c.description.shapes(0)["input"][1:]) < FEWEST_IN_A_SLICE,
        f"drop_path needs slices of {FEWEST_IN_A_SLICE} elements",
    ),
    (lambda c: c.fp8 and not _tokens_fit_fp8(c), "FP8 needs tokens in multiples of 16, and mx of 32"),
    (lambda c: c.stored != "off" and c.qkv == "split", "stored weights are not split"),
    (lambda c: c.made == "meta" and c.qkv == "split", "Transformer Engine cannot split on the meta device"),
    (lambda c: c.made == "reused" and c.softmax == "learnable", "a cast would narrow the sink"),
]


def why_invalid(case: Case) -> str | None:
    if not takes(case.layer, "qkv"):
        return None
    return next((reason for breaks, reason in _RULES if breaks(case)), None)


def why_not_on_ranks(case: Case, most_ranks: int) -> str | None:
    """There it gets the verdict on the whole, for one optimizer step."""
    layer, ranks = case.description, case.ranks
    first = [shape[0] for name, shape in layer.shapes(0).items() if name in layer.inputs]
    other = _set_among(case, NOT_ON_RANKS)
    reasons = {
        f"the limit is {most_ranks} ranks": case.world_size > most_ranks,
        "ranks needs parallel-both": case.parallel != "both",
        "the ranks need equal shares of the groups and of ffn": (case.groups or case.heads) % ranks
        or (takes(case.layer, "ffn") and case.ffn % ranks),
        "sequence needs equal shares of the first dimension": case.sequence and any(n % ranks for n in first),
        "the ranks take no dropout, arbitrary mask or returned bias": case.draws
        or case.mask == "arbitrary"
        or case.bias == "returned",
        "the ranks need a smooth activation": layer.activation_stage and layer.activation_stage.has_corner,
        f"ranks does not go with {' or '.join(other)}": other,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
