"""Which multi-rank cases exist. Their data are exact only at fixed sizes, and for some of the options."""

from collections.abc import Callable
from typing import Any

from conformance.cases import composite_rules, context_rules
from conformance.cases.case import Case, spell
from conformance.layers.options import OPTIONS, takes

MAX_RANKS = 3
SHARED = 96  # rows or features, of whatever the ranks share
_OWN = ("parallel", "sequence", "unreduced", "late_group", "subgroup", "context")
_FREE = (
    *("ranks", *_OWN, "story", "model", "half", "seed", "dtype", "dims", "bias", "norm", "zero_centered"),
    *("ln_out", "pieces", "keep_input", "fused", "frozen", "recipe", "override"),
)
_LIMITED: dict[str, list[object]] = {
    "x": ["transposed"],
    "dy": ["transposed"],
    "activation": ["reglu"],
    "delay": ["each"],
    "micro": [2],
    "first": ["once"],
    "recompute": ["own"],
}


def has_outliers(case: Case) -> bool:
    """Whether its FP8 data are exact, through values so large that only a lone GEMM can take them."""
    alone = case.description.projections and "off" in case.description.parallel_modes
    return bool(case.fp8 and alone and case.fp8_setting.kind.per_tensor and case.override == "off")


def fixed_options(case: Case) -> dict[str, Any]:
    """What a multi-rank case of a layer has to spell."""
    layer = case.description
    if layer.wraps or takes(case.layer, "heads") or layer.shards_classes:
        return {}
    fixed: dict[str, Any] = {"splits": (32, 0, 64)} if layer.grouped else {"rows": SHARED}
    fixed["data"] = "integers"
    if layer.activation_stage:
        fixed["activation"] = "reglu" if layer.activation_stage.gated else "relu"
    elif layer.projections:
        fixed["width" if case.parallel == "row" else "out"] = SHARED
    if layer.norm:
        fixed["eps"] = "1e-8"
    if case.fp8:
        fixed |= {"dtype": "fp32", "steps": 2} | ({"bias": "off"} if has_outliers(case) else {})
    return fixed


_RULES: list[tuple[Callable[[Case], object], str]] = [
    (lambda c: c.world_size > MAX_RANKS, f"the limit is {MAX_RANKS} ranks"),
    (lambda c: not c.description.parallel_modes, "the layer has no cases on several ranks"),
    (lambda c: c.parallel not in c.description.parallel_modes, "the layer needs another value of parallel"),
    (
        lambda c: c.description.projections and c.parallel == "off" and not c.fp8,
        "ranks needs parallel or a recipe",
    ),
    (
        lambda c: c.description.norm and not c.description.projections and not c.sequence,
        "a norm on several ranks needs sequence",
    ),
    (lambda c: c.description.projections and c.sequence and c.parallel == "off", "sequence needs parallel"),
    (lambda c: c.unreduced and c.recipe != "delayed", "unreduced needs recipe-delayed"),
    (
        lambda c: (
            (c.unreduced or (c.parallel == "off" and c.fp8 and c.recipe != "delayed")) and not c.sequence
        ),
        "only sequence shares such a scale",
    ),
    (lambda c: c.late_group and c.parallel == "off", "late_group needs parallel"),
    (
        lambda c: c.fp8 and (c.dims > 2 or c.pieces != "one" or c.activation == "reglu"),
        "FP8 on several ranks needs 2 dims, one piece and no gate",
    ),
    (
        lambda c: c.fp8 and SHARED // c.ranks % c.fp8_setting.kind.multiple,
        "the recipe cannot take a share of that many ranks",
    ),
    (lambda c: c.first != "none" and not c.fp8, "on several ranks, first needs a recipe"),
    (lambda c: c.dims > 3, "dims must be 2 or 3 on several ranks"),
    (
        lambda c: c.description.grouped and (c.bias != "off" or c.dims > 2),
        "sharded experts need bias-off, 2 dims",
    ),
    (lambda c: c.description.activation_stage and c.bias == "off", "an MLP on several ranks needs a bias"),
    (lambda c: c.activation == "reglu" and c.dtype == "bf16", "a gate's products are not exact in bf16"),
    (
        lambda c: c.half and c.story.startswith(("random", "stepped", "decayed", "fine")),
        "this story's values are not exact in bf16",
    ),
]


def why_invalid(case: Case) -> str | None:
    if not case.ranks:
        needy = case.description.wraps or any(getattr(case, name) != OPTIONS[name].default for name in _OWN)
        return "it needs ranks" if needy else None
    if case.context != "off" or takes(case.layer, "scores"):
        return context_rules.why_invalid(case, MAX_RANKS)
    if case.description.shards_classes:
        return _why_no_shards(case)
    if takes(case.layer, "qkv"):
        return composite_rules.why_not_on_ranks(case, MAX_RANKS)
    fixed = fixed_options(case)
    if reason := next((reason for broken, reason in _RULES if broken(case)), None):
        return reason
    if wrong := [f"{name}-{spell(value)}" for name, value in fixed.items() if getattr(case, name) != value]:
        return f"with ranks it needs {':'.join(wrong)}"
    for name, spec in OPTIONS.items():
        value = getattr(case, name)
        if name not in (*_FREE, *fixed) and value not in (spec.default, *_LIMITED.get(name, ())):
            return f"ranks does not go with {name}" + ("" if value is True else f"-{spell(value)}")
    return None


def _why_no_shards(case: Case) -> str | None:
    """Each rank judges such a case by itself, so its data need not be exact."""
    if case.world_size > MAX_RANKS:
        return f"the limit is {MAX_RANKS} ranks"
    if case.width % case.ranks:
        return "the ranks must have equal shares of the width"
    return (
        "ranks takes no check and no other stream"
        if (case.also, case.stream) != ("none", "default")
        else None
    )
