"""Checks of what a layer holds, how it starts, and what it refuses."""

import math
from dataclasses import replace

from conformance.cases.case import Case
from conformance.engine.checks.trial import Trial
from conformance.engine.drive.phrases import listed, variable
from conformance.engine.judge.lockstep import Judge
from conformance.engine.signals import is_device_fault


def freed(judge: Judge) -> None:
    """Anything activation-sized that a forward pass made, on a layer whose caches are already warm."""
    trial, layer = Trial(judge), judge.layer
    code, call = trial.code, trial.call
    leaves = code.inputs(call)
    with code.block("with Allocations() as made"):
        code.call(call, [f"{leaf} * 1" for leaf in leaves])
    code.say(*(f"del {variable(name, call)}" for name in layer.results if name not in layer.outputs))
    code.say(f"outputs = {listed(variable(name, call) for name in layer.outputs)}")
    code.say("torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])")
    trial.backward_dw()
    shapes = layer.shapes(sum(call.splits))
    smallest = min(math.prod(shapes[name]) for name in (*layer.inputs, "output"))
    code.say(f"held = made.held({smallest}, outputs)")
    trial.require("MEM-2", "saved activations", "freed", 'f"{held:,} elements held" if held else "freed"')


def init(judge: Judge) -> None:
    trial, case, layer = Trial(judge, steps=None), judge.case, judge.layer
    constants = {keyword: 0.25 * number for number, keyword in enumerate(layer.init_methods, 1)}
    options = {name: f"lambda t: torch.nn.init.constant_(t, {value})" for name, value in constants.items()}
    if case.made == "meta":
        trial.code.say(f"layer = {trial.code.constructor(case, trial.code.params_dtype, repr('meta'))}")
        on_meta = "all(parameter.is_meta for parameter in layer.parameters())"
        trial.require("API-6", "parameters on the meta device, as asked", True, on_meta)
        trial.code.build_on_meta("layer", **options)
    else:
        trial.code.say(f"layer = {trial.code.constructor(case, trial.code.params_dtype, **options)}")
    if trial.loop.evaluate("any(parameter.is_meta for parameter in layer.parameters())"):
        return  # as with torch.nn, initialising it is left to the caller
    frozen = f"[name for name in {list(layer.parameters)} if not layer.get_parameter(name).requires_grad]"
    trial.require("API-10", "new parameters that are frozen", [], frozen)
    expected = {
        name: constants[value] if isinstance(value, str) else value
        for name, value in layer.initial_values().items()
    }
    for name, parameter in layer.parameters.items():
        if parameter.whole in expected:
            found = f"layer.{name}.detach().unique().tolist()[:3]"
            trial.require("API-10", f"the values of a new {name}", [expected[parameter.whole]], found)


def _mistakes(case: Case) -> dict[str, tuple[tuple[int, ...], int]]:
    """Bad calls: the splits, and the number of columns that the first input has too many."""
    good = case.m_splits
    found = {"an input that is too wide": (good, 8), "an input that is too narrow": (good, -1)}
    if case.description.grouped:
        first, *rest = good
        found |= {
            "splits that add up to too much": ((first + 1, *rest), 0),
            "splits that add up to too little": ((*good[:-1], 0) if rest and rest[-1] else (0, *rest), 0),
            "a negative split": ((-1, *rest[:-1], sum(rest[-1:]) + first + 1), 0),
            "too few splits": ((sum(good),) if rest else (), 0),
        }
    return found


def misuse(judge: Judge) -> None:
    case = judge.case
    if not judge.layer.has_rows:
        for label, statement in judge.layer.mistakes.items():
            _with_a_mistake(Trial(judge, steps=1), label, statement)
        return
    for label, (splits, extra) in _mistakes(case).items():
        trial = Trial(judge, steps=1)
        code = trial.code
        code.say("buffers = Watch()")
        code.say(*(f"buffers.add({s.label!r}, {s.buffer})" for s in code.states if s.has_main_grad))
        may_be_nan = not extra and case.splits_as == "tensor"
        with code.block("try"):
            code.call(replace(trial.call, splits=splits), trial.ones(sum(case.m_splits), extra))
            trial.backward_of_ones()
            code.say(f"refused = {f'bool({trial.output}.isnan().all())' if may_be_nan else False}")
        with code.block("except Exception"):
            code.say("refused = True")
        trial.require("RUN-2", label, "refused", '"refused" if refused else "accepted"')
        trial.require("RUN-2", f"main_grad after {label}", [], '[f"{n} changed" for n in buffers.changed()]')
    if case.fused:
        _without_main_grad(Trial(judge, steps=1))


def _with_a_mistake(trial: Trial, label: str, statement: str) -> None:
    code, layer = trial.code, trial.code.layer
    inputs = code.inputs(trial.call)
    code.say(
        statement.format(**{name: variable(name, trial.call) for name in (*layer.inputs, *layer.constants)})
    )
    with code.block("try"):
        code.call(trial.call, inputs)
        code.say(f"refused, raised = not {trial.output}.isfinite().all(), None")
    with code.block("except Exception as error"):
        code.say("refused, raised = True, error")
    if (raised := trial.loop.evaluate("raised")) and is_device_fault(raised):
        raise raised
    trial.require("RUN-2", label, "refused", '"refused" if refused else "accepted"')


def _without_main_grad(trial: Trial) -> None:
    code, weight = trial.code, trial.code.first_weight.variable
    code.say(f"del {weight}.main_grad")
    with code.block("try"):
        code.call(trial.call, code.inputs(trial.call))
        trial.backward_of_ones()
        code.say(f'lost = {weight}.grad is None and getattr({weight}, "main_grad", None) is None')
    with code.block("except Exception"):
        code.say("lost = False")
    trial.require("RUN-2", "a missing main_grad", "refused", '"the gradient is lost" if lost else "refused"')


# The pieces of a 12 x 8 matrix, the dimension, and whether they are adjacent.
_ARRANGEMENTS = {
    "rows in order": ("whole[:3], whole[3:4], whole[4:]", 0, True),
    "rows at an offset": ("whole[2:5], whole[5:9]", 0, True),
    "columns in order": ("whole[:, :3], whole[:, 3:]", 1, True),
    "rows swapped": ("whole[6:], whole[:6]", 0, False),
    "rows with a gap": ("whole[:4], whole[5:]", 0, False),
    "a gap after the second piece": ("whole[:4], whole[4:6], whole[7:]", 0, False),
    "other strides": ("whole[:4], whole[4:].T", 0, False),
    "separate storages": ("whole[:4].clone(), whole[4:].clone()", 0, False),
}


def cat(judge: Judge) -> None:
    if getattr(judge.subject.module, "noop_cat", None) is None:
        return
    for label, (views, dim, adjacent) in _ARRANGEMENTS.items():
        trial = Trial(judge, steps=None)
        trial.code.say(
            "whole = torch.arange(96.0, device=DEVICE).view(12, 8)",
            f"views = [{views}]",
            "pieces = [view.detach().requires_grad_() for view in views]",
            f"joined, exact = layers.noop_cat(pieces, {dim}), torch.cat(views, {dim})",
            'kind = "a view" if shares_storage(joined, views[0]) else "a copy"',
        )
        found = 'kind if torch.equal(joined, exact) else "other values"'
        if trial.require("CAT-2", f"noop_cat of {label}", "a view" if adjacent else "a copy", found):
            trial.code.say(
                "grads = torch.autograd.grad(joined, pieces, exact + 1, allow_unused=True)",
                "right = [grad is not None and torch.equal(grad, v + 1) for grad, v in zip(grads, views)]",
            )
            trial.require(
                "CAT-4", f"the gradients of {label}", "slices", '"slices" if all(right) else "others"'
            )
