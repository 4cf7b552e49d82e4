"""Checks of a subject against itself. They compare bits, so each needs a claim of the subject's."""

from dataclasses import replace

from conformance.cases.program import Call
from conformance.engine.checks.trial import Trial
from conformance.engine.drive.phrases import variable
from conformance.engine.drive.primitives import differing
from conformance.engine.drive.source import SUITE
from conformance.engine.judge.lockstep import Judge
from conformance.runs.records import Target

Expressions = dict[str, str]  # by the name of the tensor


def _require_alike(clause: str, name: str, expression: str, *trials: Trial) -> None:
    """`expression` gives a pair of tensors in one trial, or one of the pair in each of two."""
    found = [trial.loop.evaluate(expression) for trial in trials]
    a, b = found if len(trials) == 2 else found[0]
    if a is not None and b is not None:
        count = differing(a, b)
        state = f"{count:,} of {a.numel():,} elements differ" if count else "the same bits"
        target = Target(expression, "alike", runs=[trial.number for trial in trials])
        trials[0].log.require(clause, name, "the same bits", state, target, show=True)


def _results(trial: Trial, call: Call) -> Expressions:
    layer = trial.code.layer
    grads = {f"{name}.grad": f"{variable(name, call)}.grad" for name in layer.inputs}
    return {name: variable(name, call) for name in layer.outputs} | grads


def _gradients(trial: Trial) -> Expressions:
    found = {}
    for state in trial.code.states:
        if state.has_main_grad:
            found[f"{state.label}.main_grad"] = state.buffer
        if not state.grad_is_arbitrary:
            found[f"{state.label}.grad"] = state.grad_expression
    return found


def _compare_runs(clause: str, first: Trial, second: Trial) -> None:
    steps = first.code.steps
    calls = {
        call.index: call for step in steps if step.iteration == steps[-1].iteration for call in step.calls
    }
    found = {
        f"{name} of call {index + 1}": expression
        for index, call in calls.items()
        for name, expression in _results(first, call).items()
    }
    for name, expression in (found | _gradients(first)).items():
        _require_alike(clause, name, expression, first, second)


def again(judge: Judge) -> None:
    _compare_runs("REL-1", Trial(judge), Trial(judge))


def plain(judge: Judge) -> None:
    other = replace(judge.case, delay="off", recompute="off", keep_input=False, inside=False)
    _compare_runs("REL-4", Trial(judge), Trial(judge, case=other))


def defaulted(judge: Judge) -> None:
    """Loaders of 16-bit models build them under this default, which must not reach scales or statistics."""
    ordinary, other = Trial(judge), Trial(judge, first="torch.set_default_dtype(torch.bfloat16)")
    other.loop.run("torch.set_default_dtype(torch.float32)")
    _compare_runs("REL-1", ordinary, other)


def computed(judge: Judge) -> None:
    """As with a parametrization, a LoRA merge or FSDP's views, the layer's parameters are not leaves."""
    copies = "{name: parameter * 1 for name, parameter in module.named_parameters()}"
    _compare_with_indirect_call(judge, "REL-1", f"return torch.func.functional_call(module, {copies}, args)")


def exempt(judge: Judge) -> None:
    """A layer that is kept out of FP8 needs no checkpoint but torch's own."""
    _compare_with_indirect_call(
        judge,
        "REL-4",
        "def forward(*args):",
        "    with layers.autocast(enabled=False):",
        "        return module(*args)",
        "return torch.utils.checkpoint.checkpoint(forward, *args, use_reentrant=False)",
    )


def _compare_with_indirect_call(judge: Judge, clause: str, *body: str) -> None:
    """`body` is that of a function of `args`, which calls `module`."""
    direct, indirect = Trial(judge, steps=1), Trial(judge, steps=1)
    indirect.code.say("module = layer")
    with indirect.code.block("def layer(*args)"):
        indirect.code.say(*body)
    indirect.code.say("layer.named_parameters = module.named_parameters", topic=SUITE)
    for trial in (direct, indirect):
        _pass(trial, trial.call, _operands(trial, trial.call))
    for name, expression in (_results(direct, direct.call) | _gradients(direct)).items():
        if direct.loop.evaluate(expression) is not None:
            indirect.require("GRAD-1", name, "a tensor", f'"None" if {expression} is None else "a tensor"')
        _require_alike(clause, name, expression, direct, indirect)


def _operands(trial: Trial, call: Call, prefix: str = "all") -> list[str]:
    """Binds the inputs, the constants, and then dY."""
    code = trial.code
    values = {name: code.data.input(call, name) for name in code.layer.inputs}
    values |= code.data.constants(call)
    values["grad_output"] = code.data.grad_outputs(call)["output"]
    dtypes = {name: code.dtype_of(name.removeprefix("grad_"), code.dtype) for name in values}
    return [
        code.bind(f"{prefix}_{name}", code.values(f"{prefix}_{name}", one, dtypes[name]))
        for name, one in values.items()
    ]


def _pass(trial: Trial, call: Call, operands: list[str], splits: str = "") -> None:
    """One plain forward and backward."""
    code, (*sources, dy) = trial.code, operands
    names = [variable(name, call) for name in code.layer.inputs]
    for name, source in zip([*code.layer.inputs, *code.layer.constants], sources, strict=True):
        wanted = ".requires_grad_()" if name in code.layer.inputs else ""
        code.say(f"{variable(name, call)} = {source}.detach(){wanted}")
    with code.under(code.autocast(", cache_enabled=False"), code.region()):
        code.call(call, names, splits)
    code.before_backward()
    code.say(f"{variable('output', call)}.backward({dy})")
    trial.backward_dw()


def alone(judge: Judge) -> None:
    trial = Trial(judge, steps=1)
    call, total = trial.call, sum(trial.call.splits)
    operands = _operands(trial, call)
    _pass(trial, call, operands)
    groups = [group for group, rows in enumerate(call.splits) for _ in range(rows)]
    # Another order of summation changes the bits of only some rows, so a few single ones are not enough.
    for start, count in ((0, 1), (total // 2, 1), (total - 1, 1), (1, 7), (total // 4, 16), (1, 100)):
        chosen, rows = groups[start : start + count], f"[{start}:{start + count}]"
        part = replace(call, index=1, splits=tuple(map(chosen.count, range(len(call.splits)))))
        _pass(trial, part, [f"{operand}{rows}.clone()" for operand in operands])
        for (name, whole), own in zip(
            _results(trial, call).items(), _results(trial, part).values(), strict=True
        ):
            _require_alike("REL-2", f"{name}, {len(chosen)} from row {start}", f"{whole}{rows}, {own}", trial)


def isolated(judge: Judge) -> None:
    victim, rows = next((expert, rows) for expert, rows in enumerate(judge.case.m_splits) if rows)
    trials = []
    for poisoned in (False, True):
        trial = Trial(judge, steps=1)
        operands = _operands(trial, trial.call)
        if poisoned:
            trial.code.say(*(f"{operand}[:{rows}] = nan" for operand in operands))
            for state in trial.code.states:
                if state.spec.index in ((), (victim,)):
                    trial.code.say(f"{state.variable}.data{'' if state.spec.index else [victim]}.fill_(nan)")
        _pass(trial, trial.call, operands)
        trial.loop.run()
        trials.append(trial)
    others = {name: f"{expression}[{rows}:]" for name, expression in _results(trial, trial.call).items()}
    for state in trial.code.states:
        gradient = state.buffer if state.fused else state.grad_expression
        if state.spec.index != (victim,) and trial.loop.evaluate(gradient) is not None:
            others[f"{state.label}'s gradient"] = (
                gradient if state.spec.index else f"{gradient}[{victim + 1}:]"
            )
    for name, expression in others.items():
        _require_alike("REL-3", name, expression, *trials)


def graphed(judge: Judge) -> None:
    """Captures on one input and replays on another, against an eager call on that other.

    Splits that are given as a tensor change too, since a replay must read them from the device.
    """
    case = judge.case
    real = Call(2 * len(case.m_splits), 0, None, case.m_splits)
    warm = Call(0, 0, None, case.m_splits[::-1] if case.splits_as == "tensor" else case.m_splits)
    trials = []
    for captured in (False, True):
        trial = Trial(judge, steps=1)
        code, static = trial.code, _operands(trial, warm, "static")
        code.say(f"static_splits = {code.splits(warm.splits, 1)}")
        _pass(trial, warm, static, "static_splits")
        code.temporaries.clear()
        code.step(1)
        if captured:
            code.say("graph = torch.cuda.CUDAGraph()")
            with code.under("torch.cuda.graph(graph, stream=torch.cuda.current_stream())"):
                _pass(trial, real, static, "static_splits")
        code.say(*(f"{old}.copy_({new})" for old, new in zip(static, _operands(trial, real), strict=True)))
        if case.splits_as == "tensor":
            code.say(f"static_splits.copy_({code.splits(real.splits, 1)})")
        if captured:
            code.say("graph.replay()")
        else:
            _pass(trial, real, static)
        trial.loop.run()
        trials.append(trial)
    for name, expression in (_results(trial, real) | _gradients(trial)).items():
        _require_alike("REL-5", name, expression, *trials)
