"""The verdicts on a running loop that need no reference. The ranks reach them too."""

from conformance.cases.program import Call
from conformance.engine.drive.loop import TrainingLoop
from conformance.engine.drive.phrases import variable
from conformance.engine.drive.results import require_shape
from conformance.engine.finding_log import FindingLog
from conformance.engine.inputs.memory import leading_shape
from conformance.engine.judge.values import ValueJudge
from conformance.layers.description import RETURNED_BIAS
from conformance.runs.records import Target


def judge_results(values: ValueJudge, loop: TrainingLoop, call: Call) -> None:
    """The shapes and dtypes of a call's outputs, and its returned bias."""
    case, layer, data = loop.code.case, loop.code.layer, loop.code.data
    for name in layer.outputs:
        shape = data.shape(call, name)
        output, spelled = loop.of(name, call), variable(name, call)
        if layer.has_rows:
            shape = (*leading_shape(shape[0] * case.repeat, case.dims), shape[1])
        require_shape(name, output, shape, Target(f"{spelled}.shape", owner=name))
        values.log.mark("API-8")
        values.judge_dtype(name, output, Target(f"{spelled}.dtype", owner=name))
    for name, expected in data.layer_of(call).extras.items():
        if expected is not None:
            found = f"list({variable(name, call)})"
            values.log.require("API-8", name, expected, loop.evaluate(found), Target(found, owner=name))
    if layer.returned_bias:
        target = Target(f"[(bias.dtype, bias.tolist()) for bias in {variable(RETURNED_BIAS, call)}]")
        values.judge_returned_biases(loop.of(RETURNED_BIAS, call), list(data.returned_bias(call)), target)


def judge_memory(log: FindingLog, loop: TrainingLoop) -> None:
    log.mark("MEM-1")
    for label in loop.variables["watched"].changed():
        log.require("MEM-1", label, "unchanged", "changed", Target("watched.changed()"))
    parameters = loop.variables["parameters"]
    for label in parameters.changed():
        log.require("MEM-1", label, "unchanged", "changed", Target("parameters.changed()", owner=label))
    for label in parameters.moved():
        target = Target("parameters.moved()", owner=label)
        log.require("MEM-1", f"the storage of {label}", "the caller's", "another", target)
