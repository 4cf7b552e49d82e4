"""The options of attention that do not go together. Those that no layer could have are the description's."""

from collections.abc import Callable

from conformance.cases.case import Case
from conformance.layers.options import takes


def _is_padded(c: Case) -> bool:
    return c.layout == "thd" or c.padding != "off"


def _has_plain_calls(c: Case) -> bool:
    layouts = (c.x, c.packed, c.graph, c.stream) == ("contiguous", "off", "single", "default")
    return layouts and c.also in ("none", "forked")


_RULES: list[tuple[Callable[[Case], object], str]] = [
    (lambda c: c.layout == "thd" and c.padding != "off", "thd always has cu_seqlens"),
    (lambda c: c.mask == "arbitrary" and _is_padded(c), "an arbitrary mask takes no padding"),
    (lambda c: len(c.keys) > len(c.queries), "keys names more sequences than queries"),
    (lambda c: c.behind[1:] or c.ahead[1:], "behind and ahead are one number each"),
    (lambda c: c.ahead and c.mask in ("causal", "bottom_right"), "a causal mask sees nothing ahead"),
    (lambda c: any(c.ahead) and not c.behind, "Transformer Engine has no window that is open behind"),
    (
        lambda c: c.x == "strided" and takes(c.layer, "scores"),
        "Transformer Engine's attention needs adjacent columns",
    ),
    (lambda c: c.groups == c.heads, "groups must be fewer than heads"),
    (lambda c: c.poison and not (c.gap or len(set(c.queries)) > 1), "poison needs padding"),
    (lambda c: c.poison and c.layout == "thd" and not c.gap, "poison needs a gap in thd"),
    (lambda c: c.poison and c.graph == "residual", "poison must stay in the padding"),
    (
        lambda c: c.x == "broadcast" or c.dy == "pooled",
        "these layouts are for matrices",
    ),
    (
        lambda c: c.spread != "1hss" and c.mask != "arbitrary" and c.score_bias not in ("pre", "post"),
        "spread needs a bias or an arbitrary mask",
    ),
    (lambda c: c.scores == "blocked" and c.score_bias != "post", "blocked needs score_bias-post"),
    (
        lambda c: c.scores in ("mask", "onehot") and min(c.width, c.value_width or c.width) < 8,
        "this probe needs 8 columns",
    ),
    (lambda c: c.packed != "off" and c.x != "contiguous", "packed is a layout of its own"),
    (
        lambda c: c.dropout != "0" and not _has_plain_calls(c),
        "a dropout mask is read for single calls on contiguous tensors",
    ),
    (
        lambda c: c.dropout != "0" and c.score_bias == "alibi",
        "under ALiBi's own slopes, a far key that is kept looks dropped",
    ),
    (lambda c: c.also == "graphed" and c.grows, "a graph has fixed shapes"),
]


def why_invalid(case: Case) -> str | None:
    if case.also == "forked" and (case.dropout in ("0", "1") or case.made == "eval"):
        return "forked needs dropout"
    if case.also == "logits" and not takes(case.layer, "scores"):
        return "logits needs attention alone"
    if not takes(case.layer, "queries"):
        return None
    return next((reason for breaks, reason in _RULES if breaks(case)), None)
