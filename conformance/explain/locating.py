"""Names the stage in which a failure begins.

A fused layer's inner values cannot be seen. So the stage is inferred from which results are wrong and which
are right, and from running the case with one stage exposed or exchanged.
"""

from collections.abc import Callable
from dataclasses import replace

from conformance.cases import parse
from conformance.cases.case import Case
from conformance.cases.rules import why_invalid
from conformance.engine.judge import patterns
from conformance.explain.shrink import action_at, whole_of
from conformance.layers.kinds.composite.base import Composite
from conformance.layers.options import takes
from conformance.layers.stages import Projection, Stage
from conformance.runs.records import Finding, Record

Run = Callable[[Case], Record]
HAND_OFF = "the hand-off of the gradient"
BY_CLAUSE = {
    **dict.fromkeys(["API-6", "API-10"], "construction"),
    **dict.fromkeys(["API-8", "API-11"], "packing the result"),
    **dict.fromkeys(["FP-2", "FP-4", "FP-13"], "quantization"),
    **dict.fromkeys(["FP-5", "FP-6"], "the update of the FP8 scales"),
    **dict.fromkeys(["FP-14", "FP-15"], "quantizing the weight"),
    **dict.fromkeys(["RUN-2", "FP-16"], "checking the arguments"),
    **dict.fromkeys(["MEM-2", "MEM-3"], "releasing memory"),
    **dict.fromkeys(["CAT-2", "CAT-4"], "noop_cat"),
    **dict.fromkeys(["MG-2", "MG-3", "MG-4", "MG-5", "MG-6", "MG-7", "MG-8", "MG-10", "MG-11"], HAND_OFF),
    **dict.fromkeys(["GRAD-1", "GRAD-2", "DDP-2", "DW-1", "DW-2"], HAND_OFF),
    "API-19": "saving, loading, copying or casting the FP8 state",
}


def stage_of(record: Record, run: Run) -> str:
    case, first = parse(record.case), record.findings[0]
    layer = case.description
    if case.ranks and not first.step and first.clause != "RUN-1":
        return "construction"
    if case.ranks:
        return "the sharding wrapper" if layer.wraps else "the layer's exchange between ranks"
    action = action_at(record, first.step)[0]
    if first.clause in BY_CLAUSE:
        return BY_CLAUSE[first.clause]
    if first.clause in ("RUN-1", "MEM-1"):
        return {"evaluate": "forward", "start": "loading the parameters"}.get(action, action)
    if isinstance(layer, Composite):
        return _part_of(layer, first, action)
    owner = whole_of(case, first)
    if owner in layer.outputs:
        return _forward(case, owner, run)
    if owner in layer.inputs:
        wrong = {whole_of(case, finding) for finding in record.findings if finding.step == first.step}
        return _input_grad(case, owner, wrong, run)
    return _parameter_grad(case, owner, first, run)


def _part_of(layer: Composite, first: Finding, action: str) -> str:
    """A composite's children are seen, so nothing has to be inferred."""
    tensor = first.tensor.removeprefix("second.")
    if first.clause in ("TL-2", "TL-4"):
        wire = tensor.removesuffix(".grad")
        return f"the wiring that leads to {wire}" if wire == tensor else f"the backward of what reads {wire}"
    child = layer.owner(tensor)
    if child is None:
        return {"TL-3": tensor, "TL-7": "the layer as a whole"}.get(first.clause, "the layer's own code")
    part = "the forward" if action == "evaluate" else f"the {action}"
    if first.pattern in patterns.BOOKKEEPING or first.kind == "state":
        part = "the bookkeeping"
    return f"{part} of {child.path}, or the arguments that it is given"


def _or_quantization(case: Case, stage: Stage, title: str) -> str:
    return (
        f"{title} or the quantization of its operands"
        if case.fp8 and isinstance(stage, Projection)
        else title
    )


def _one_of(case: Case, suspects: list[Stage], backward: bool, run: Run) -> str:
    if case.description.activation_stage in suspects and _needs_its_activation(case, run):
        suspects = [stage for stage in suspects if stage is case.description.activation_stage]
    return ", or ".join(_or_quantization(case, stage, stage.title(backward)) for stage in suspects)


def _needs_its_activation(case: Case, run: Run) -> bool:
    """Whether the case passes with each of two other activations."""
    others = [name for name in ("relu", "silu", "geglu") if name != case.activation][:2]
    return all(run(replace(case, activation=name, tuned=False)).outcome == "pass" for name in others)


def _leading_to(case: Case, name: str) -> list[Stage]:
    needed, found = {name}, []
    for stage in reversed(case.description.stages):
        if stage.output in needed:
            needed.update(stage.inputs)
            found.append(stage)
    return found[::-1]


def _forward(case: Case, output: str, run: Run) -> str:
    suspects = _leading_to(case, output)
    exposed = replace(case, ln_out="on")
    if len(suspects) > 1 and takes(case.layer, "ln_out") and not why_invalid(exposed):
        wrong = {whole_of(exposed, finding) for finding in run(exposed).findings}
        for name in exposed.description.outputs[1:] if wrong else ():
            before = _leading_to(case, name)
            suspects = [stage for stage in suspects if (stage in before) == (name in wrong)]
    return _one_of(case, suspects, False, run)


def _input_grad(case: Case, name: str, wrong: set[str], run: Run) -> str:
    """The gradient of a weight, a bias or beta shows whether what entered that stage's backward was right."""
    stages = [
        stage
        for stage in case.description.stages
        if any(name in s.inputs for s in _leading_to(case, stage.output))
    ]
    trained = {parameter.whole for parameter in case.trainable.values() if parameter.role != "gamma"}
    suspects: list[Stage] = []
    for stage in stages:
        witnesses = {whole.name for whole in stage.wholes} & trained
        suspects = [] if witnesses & wrong and stage is not stages[-1] else [*suspects, stage]
        if witnesses and not witnesses & wrong:
            break
    found = _one_of(case, suspects, True, run)
    returned = [one for one in case.description.outputs[1:] if one in suspects[0].inputs]
    return f"{found}, or adding {returned[0]}'s gradient" if returned else found


def _parameter_grad(case: Case, whole: str, first: Finding, run: Run) -> str:
    layer = case.description
    stage = next((stage for stage in layer.stages if whole in [one.name for one in stage.wholes]), None)
    if stage is None or first.kind == "state" or first.pattern in patterns.BOOKKEEPING:
        return HAND_OFF
    if not isinstance(stage, Projection):
        return stage.title(backward=True)
    activation = layer.activation_stage
    if activation and stage.output in activation.inputs and _needs_its_activation(case, run):
        return activation.title(backward=True)
    if layer.wholes[whole].role == "bias":
        return "the sum for the bias gradient"
    gemm = _or_quantization(case, stage, stage.gemm("wgrad"))
    return f"{gemm}, or {HAND_OFF}" if case.fused or case.delay != "off" else gemm
