"""The parameters that a case's layer must have, and the keywords that construct it."""

from dataclasses import dataclass
from typing import Any, Literal

from conformance.cases.case import FUSED_NORM_LAYERS, GROUPED, MLP, Case

Role = Literal["weight", "bias", "gamma", "beta"]
TUNED_ACTIVATION = {"limit": 1.5, "alpha": 1.25, "glu_linear_offset": 0.5}


@dataclass(frozen=True)
class Slot:
    """One parameter, as a part of a whole tensor.

    The wholes are `gamma` and `beta` of shape [width], `weight0` and `weight1` of shape [groups, out, in],
    and `bias0` and `bias1` of shape [groups, out]. The digit counts the layer's GEMMs.
    """

    name: str
    role: Role
    whole: str
    index: tuple[int | slice, ...]
    trainable: bool = True


def whole_shapes(case: Case) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    if case.normalization:
        shapes["gamma"] = (case.width,)
    if case.normalization == "LayerNorm":
        shapes["beta"] = (case.width,)
    for gemm, (out, width) in enumerate(case.projections):
        shapes[f"weight{gemm}"] = (len(case.m_splits), out, width)
        if case.bias != "off":
            shapes[f"bias{gemm}"] = (len(case.m_splits), out)
    return shapes


def slots(case: Case) -> list[Slot]:
    found = []
    for whole in whole_shapes(case):
        role: Any = whole.rstrip("01")
        found += [(name, role, whole, index) for name, index in _parts(case, whole, role)]
    weights = [name for name, role, *_ in found if role == "weight"]
    places = {"first": 0, "middle": len(weights) // 2, "last": -1}
    singled_out = {weights[at] for word, at in places.items() if word in case.frozen}
    return [
        Slot(name, role, whole, index, role not in case.frozen and name not in singled_out)
        for name, role, whole, index in found
    ]


def _parts(case: Case, whole: str, role: Role) -> list[tuple[str, tuple[int | slice, ...]]]:
    if role in ("gamma", "beta"):
        prefix = "layer_norm_" if case.layer in FUSED_NORM_LAYERS else ""
        return [(prefix + ("weight" if role == "gamma" else "bias"), ())]
    if case.layer in MLP:
        return [(f"fc{int(whole[-1]) + 1}_{role}", (0,))]
    if case.layer in GROUPED:
        if case.single in ("both", role):
            return [(role, ())]
        return [(f"{role}{expert}", (expert,)) for expert in range(len(case.splits))]
    if case.pieces == "one":
        return [(role, (0,))]
    parts: list[tuple[str, tuple[int | slice, ...]]] = []
    start = 0
    for piece, rows in _piece_sizes(case).items():
        parts.append((f"{piece}_{role}", (0, slice(start, start + rows))))
        start += rows
    return parts


def _piece_sizes(case: Case) -> dict[str, int]:
    if case.pieces == "equal":
        return {"gate": case.out // 2, "up": case.out // 2}
    return {"query": case.out - 2 * (case.out // 4), "key": case.out // 4, "value": case.out // 4}


def sizes(case: Case) -> list[int]:
    """The constructor's positional arguments."""
    if not case.projections:
        return [case.width]
    groups = [len(case.splits)] if case.layer in GROUPED else []
    return [*groups, case.width, case.ffn if case.layer in MLP else case.out]


def activation_params(case: Case) -> dict[str, float]:
    if not case.tuned:
        return {}
    return TUNED_ACTIVATION | ({"glu_linear_offset": 0.0} if case.no_offset else {})


def keywords(case: Case) -> dict[str, Any]:
    """Only the options that the case needs, apart from the dtype and the device."""
    pieces = _piece_sizes(case)
    wanted = [
        (case.bias == "off", "bias", False),
        (case.bias == "returned", "return_bias", True),
        (case.norm != "LayerNorm", "normalization", case.norm),
        (case.eps != "1e-5", "eps", float(case.eps)),
        (case.zero_centered, "zero_centered_gamma", True),
        (case.ln_out != "off", "return_layernorm_output", True),
        (case.ln_out == "gathered", "return_layernorm_output_gathered", True),
        (case.activation != "gelu", "activation", case.activation),
        (case.tuned, "activation_params", activation_params(case)),
        (case.pieces != "one", "parameters_split", tuple(pieces) if case.pieces == "equal" else pieces),
        (case.single != "off", "single_grouped_weight", True),
        (case.single == "both", "single_grouped_bias", True),
        (case.single != "off", "use_grouped_tensor", True),
        (case.keep_input, "save_original_input", True),
        (case.fused, "fuse_wgrad_accumulation", True),
        (case.delay != "off", "delay_wgrad_compute", True),
        (case.recompute == "own", "checkpoint", True),
    ]
    return {keyword: value for needed, keyword, value in wanted if needed}
