"""Which cases of context parallelism exist."""

from collections.abc import Callable

from conformance.cases.case import Case, spell
from conformance.layers.options import OPTIONS, takes

# The subject gets copies of its chunks, so a layout in memory would mean nothing.
_FREE = (
    *("ranks", "context", "subgroup", "seed", "dtype", "width", "micro", "steps", "schedule", "frozen"),
    *("evaluate", "recompute", "layout", "queries", "keys", "gap", "heads", "groups", "value_width", "mask"),
    *("padding", "poison", "behind", "ahead", "diagonal", "scale", "softcap", "softmax", "score_bias"),
    *("spread", "dropout", "scores"),
    *("hidden", "ffn", "decoder", "input_norm", "qkv", "rope", "interleaved", "unhinted", "qk_norm", "joins"),
)
_RULES: list[tuple[Callable[[Case], object], str]] = [
    (lambda c: c.context == "off", "attention on several ranks needs context"),
    (lambda c: c.ranks < 2, "context needs two ranks"),
    (lambda c: c.mask == "arbitrary" or c.padding == "mask", "context takes no mask in a tensor"),
    (lambda c: c.spread == "b11s", "under context a bias needs a row for each query"),
    (
        lambda c: c.context == "a2a" and (c.groups or c.heads) % c.ranks,
        "a2a needs groups that the ranks share",
    ),
    (lambda c: c.context == "a2a" and c.score_bias in ("pre", "post"), "a2a takes no bias"),
    (lambda c: takes(c.layer, "qkv") and c.dropout != "0", "under context a block's masks cannot be read"),
]


def why_invalid(case: Case, most_ranks: int) -> str | None:
    if case.world_size > most_ranks:
        return f"the limit is {most_ranks} ranks"
    if reason := next((reason for breaks, reason in _RULES if breaks(case)), None):
        return reason
    for name, declared in OPTIONS.items():
        if name not in _FREE and (value := getattr(case, name)) != declared.default:
            return f"context does not go with {name}" + ("" if value is True else f"-{spell(value)}")
    return None


def may_be_refused(case: Case) -> bool:
    """Whether it asks for what Transformer Engine has only in some modes, or with some back ends."""
    optional = ("keys", "value_width", "padding", "behind", "ahead", "softcap", "softmax", "score_bias")
    if case.decoder or any(getattr(case, name) != OPTIONS[name].default for name in optional):
        return True
    return (
        case.dtype == "fp32"
        or case.mask == "bottom_right"
        or (case.layout, case.context) == ("thd", "all_gather")
    )
