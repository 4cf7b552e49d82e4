"""Takes the subject and the reference through a case in lockstep, and compares them after every step."""

from contextlib import ExitStack

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.program import Call, Step
from conformance.engine.bounds.balls import Ball, Sum
from conformance.engine.bounds.call import CallBounds, bounds_of, gradients_of
from conformance.engine.bounds.fp8 import Fp8Ambiguity, Quantization
from conformance.engine.bounds.setting import Setting
from conformance.engine.drive.loop import TrainingLoop
from conformance.engine.drive.lowering import FORWARDS, Lowering
from conformance.engine.drive.param_grad_state import ParamGradState
from conformance.engine.drive.phrases import variable
from conformance.engine.drive.primitives import all_freed, shares_storage
from conformance.engine.drive.reference import reference_loop
from conformance.engine.drive.settings import apart_from_subject
from conformance.engine.finding_log import FindingLog
from conformance.engine.inputs.data import Data
from conformance.engine.inputs.memory import dirty_allocator
from conformance.engine.judge import fp8_state
from conformance.engine.judge.dropout import DropoutReader
from conformance.engine.judge.expectation import Accumulation, Expectation
from conformance.engine.judge.param_grads import ParamGradChecker
from conformance.engine.judge.results import judge_memory, judge_results
from conformance.engine.judge.values import ValueJudge, kind_of
from conformance.engine.signals import blame_subject
from conformance.runs.records import Target
from conformance.subjects import Subject


def _has_ordinary_data(case: Case) -> bool:
    repeats = case.repeat > 1 or {"broadcast", "pooled"} & {case.x, case.dy}
    return case.data == "normal" and not repeats and case.description.errs_like_noise(sum(case.m_splits))


class Judge(ExitStack):
    """Leaving it closes every loop."""

    def __init__(self, subject: Subject, data: Data, device: str, log: FindingLog) -> None:
        super().__init__()
        self.subject, self.data, self.device, self.log = subject, data, device, log
        self.case, self.layer = data.case, data.layer
        self.runs: list[TrainingLoop] = []  # of the subject; a finding's target names them by number
        self.loop, self.reference = self.new_run(self.case), reference_loop(data)
        self.callback(self.reference.close)
        ordinary = _has_ordinary_data(self.case)
        self.values = ValueJudge(log, self.layer, data.dtype, data.device, self.case.fp8, ordinary)
        pairs = zip(self.loop.states, self.reference.states, strict=True)
        self.checkers = {
            one.label: ParamGradChecker(self.loop, one, oracle, self.values) for one, oracle in pairs
        }
        self.ambiguities = [Fp8Ambiguity() for _ in self.loop.code.modules]
        self._bounds: dict[int, CallBounds] = {}  # by call
        self._gradients: dict[int, dict[str, Sum]] = {}
        self._dropout = DropoutReader(self.loop, log)
        self._drawn: dict[str, Tensor] = {}  # what the subject draws at random in this step

    def new_run(self, case: Case) -> TrainingLoop:
        self.runs.append(
            TrainingLoop(self.subject.module, Lowering(case, self.data, self.data.dtype), self.device)
        )
        self.callback(self.runs[-1].close)
        return self.runs[-1]

    def take_steps(self) -> None:
        self.enter_context(self.values.tracking_variance())
        with blame_subject(), dirty_allocator():
            self.loop.construct()
        self.log.mark("RUN-1", "API-6")
        with self._for_reference():
            self.reference.construct()
        for number, step in enumerate(self.loop.code.steps, 1):
            self.log.step, self.log.action = number, str(step)
            self._perform(number, step)
            with self._for_reference():
                self.reference.perform(number)
            getattr(self, f"_after_{step.action}")(step)
            if step.action != "start":
                self._check_state(step)
            if self.case.fp8:
                self._check_fp8(step)

    def _for_reference(self) -> ExitStack:
        """Under dropout it leaves the random state alone, so that a script draws the same masks again."""
        apart, device = apart_from_subject(), torch.device(self.data.device)
        if self.case.draws:
            apart.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        return apart

    def _perform(self, number: int, step: Step) -> None:
        """The subject's side of a step."""
        if step.action in FORWARDS and self.case.dropout != "0":
            self._adopt_dropout(step)
        with blame_subject(), dirty_allocator():
            self.loop.perform(number)

    def _adopt_dropout(self, step: Step) -> None:
        reference = self.reference.modules[0].train(self.case.made != "eval")
        if reference.training:
            reference.keep_mask = self._dropout.read(step.calls[0], step.action == "forward")
            self._drawn = {"keep": reference.keep_mask.double()}

    def _after_start(self, _step: Step) -> None:
        self._bounds.clear()
        self._gradients.clear()
        for checker in self.checkers.values():
            checker.open()

    def _after_forward(self, step: Step) -> None:
        for call in step.calls:
            judge_results(self.values, self.loop, call)
            bounds = self._bounds[call.index] = self._bound(call, step)
            for name, part in bounds.outputs.items():
                exact = self.reference.of(name, call).detach()
                due = Expectation("VAL-1", exact, self.data.dtype_of(name), [part], splits=call.splits)
                target = Target(variable(name, call), "value", name)
                self.values.judge(name, self._rows(self.loop.of(name, call), exact), due, target)

    _after_evaluate = _after_forward

    def _bound(self, call: Call, step: Step) -> CallBounds:
        case, data, subject = self.case, self.data, self.subject
        wholes = data.parameters(call.module, call.iteration)
        setting = Setting(data.dtype, wholes, call.splits, subject.tf32, subject.narrow_affine)
        setting.constants, setting.narrow_scores = data.constants(call) | self._drawn, subject.narrow_scores
        ambiguity = self.ambiguities[call.module]
        if case.fp8 and step.event not in ("plain", "calibrate"):
            recording = self.reference.variables.pop(variable("recording", call))
            fp8 = case.setting_under(step.recipe or case.recipe)
            setting.fp8 = Quantization(fp8, recording, ambiguity, case.repeat, case.override)
        inputs = {name: data.input(call, name) for name in self.layer.inputs}
        bounds, self.values.inputs = bounds_of(data.layer_of(call), setting, inputs), inputs.values()
        for stage in self.layer.projections if step.event == "calibrate" else ():
            ambiguity.note(stage.number, "input", bounds.operands[stage.inputs[0]])
        return bounds

    def _rows(self, tensor: Tensor, exact: Tensor) -> Tensor:
        """A result as a matrix like `exact`. Of each run of repeated rows, it keeps the worst values."""
        if self.case.repeat == 1:
            return self.values.widen(tensor).reshape(exact.shape)
        tensor = tensor.detach().reshape(len(exact), self.case.repeat, exact.shape[-1])
        low, high = self.values.widen(tensor.amin(1)), self.values.widen(tensor.amax(1))
        return torch.where(exact - low > high - exact, low, high)

    def _gradient(self, call: Call, name: str) -> Sum:
        """Of an input or a whole."""
        if name == self.layer.returned_bias:
            return Sum.of(Ball.exact(self.data.grad_returned_bias(call)))
        if call.index not in self._gradients:
            self._gradients[call.index] = gradients_of(self._bounds[call.index], self.data.grad_outputs(call))
        gradient = self._gradients[call.index][name]
        return gradient if name in self.layer.inputs else gradient.repeated(self.case.repeat)

    def _after_backward(self, step: Step) -> None:
        for call in step.calls:
            for name in self.layer.inputs:
                self._judge_input_grad(call, name)
            for state in self._trainable(call):
                self.checkers[state.label].waiting += state.delayed
                if not (state.delayed and state.is_weight):
                    self._expect(state, call)
        if self.case.embedding != "off" and (tied := self.loop.code.first_weight).trainable:
            checker = self.checkers[tied.label]
            checker.grad_parts.append(
                Sum.of(Ball.exact(self.data.grad_embedding(step.calls[0], tied.spec.shape)))
            )
            checker.tied = True
        self._judge_sharing()
        if storages := self.loop.variables["old_storages"]:
            found, target = (
                "freed" if all_freed(storages) else "still held",
                Target("all_freed(old_storages)"),
            )
            self.log.require("MEM-3", "the parameters' old storage", "freed", found, target)
            storages.clear()

    def _after_backward_dw(self, step: Step) -> None:
        for call in step.calls:
            for state in self._trainable(call):
                self.checkers[state.label].waiting -= state.delayed
                if state.is_weight:
                    self._expect(state, call)
        code, calls = self.loop.code, self.loop.variables["wgrad_calls"]
        if hasattr(self.loop.modules[0], "need_backward_dw") and not self.loop.evaluate(
            asks := "layer.need_backward_dw()"
        ):
            self.log.require("DW-1", "need_backward_dw()", True, False, Target(asks))
        if calls is None or not step.calls or not code.trains_a_weight:
            return
        expected, first = sum(call.module == 0 for call in step.calls), code.first_weight
        if self.log.require(
            "DW-1", "calls of backward_dw's hook", expected, len(calls), Target("len(wgrad_calls)")
        ):
            gradient = code.first_weight_gradient()
            if first.trainable and self.loop.evaluate(gradient) is not None:
                target = Target(f"wgrad_calls[-1] is not None and same_bits(wgrad_calls[-1], {gradient})")
                target.owner = first.label
                found = "written" if self.loop.evaluate(target.expression) else "not yet written"
                self.log.require("DW-1", f"{first.label}'s gradient in the hook", "written", found, target)

    def _trainable(self, call: Call) -> list[ParamGradState]:
        """The parameters to which the call's backward owes a gradient."""
        unused = self.layer.returned_bias if self.case.unused else None
        return [s for s in self.loop.code.states_of(call.module) if s.trainable and s.spec.whole != unused]

    def _expect(self, state: ParamGradState, call: Call) -> None:
        spec = state.spec
        part = self._gradient(call, spec.whole)[spec.index]
        self.checkers[state.label].expect(
            part, spec.rows_of(call.splits) + (spec.whole == self.layer.returned_bias)
        )

    def _judge_input_grad(self, call: Call, name: str) -> None:
        grad, exact = self.loop.of(name, call).grad, self.reference.of(name, call).grad
        tensor, expression = f"{name}.grad", f"{variable(name, call)}.grad"
        if exact is None or grad is None:
            clause, target = (
                "GRAD-2" if exact is None else "GRAD-1",
                Target(f"{expression} is None", owner=name),
            )
            self.log.require(clause, tensor, kind_of(exact), kind_of(grad), target, show=True)
            return
        self.log.mark("GRAD-1", on=tensor)
        parts = [self._gradient(call, name)]
        if self.case.graph == "residual" and name == next(iter(self.layer.inputs)):
            parts.append(Sum.of(Ball.exact(self.data.grad_residual(call))))
        exact = self._exact_input_grad(exact, parts)
        due = Accumulation(None, parts, True, False, self.data.dtype).in_grad("input", exact, grad.dtype)
        due.splits = call.splits
        self.values.judge(tensor, self._rows(grad, exact), due, Target(expression, "value", name))

    def _exact_input_grad(self, references: Tensor, parts: list[Sum]) -> Tensor:
        return references / self.case.repeat

    def _judge_sharing(self) -> None:
        # Autograd sums the placeholders of a weight that is used twice into a tensor of its own.
        if "shared_placeholder" not in self.subject.claims or self.case.graph in ("twice", "tied"):
            return
        firsts: dict[torch.Size, ParamGradState] = {}
        for state in self.loop.states:
            if state.grad_is_arbitrary and (delivered := state.observed("delivered")):
                if (first := firsts.setdefault(delivered[0].shape, state)) is state:
                    continue
                shared = shares_storage(first.observed("delivered")[0], delivered[0])
                pair = f"delivered[{first.label!r}][0], delivered[{state.label!r}][0]"
                found, target = (
                    "shared" if shared else "a buffer of its own",
                    Target(f"shares_storage({pair})"),
                )
                target.owner = state.label
                self.log.require("MG-7", f"{state.label}'s placeholder", "shared", found, target)

    def _check_fp8(self, step: Step) -> None:
        case, loop = self.case, self.loop
        if step.action == "start" and not (step.event or (step.iteration and case.resume)):
            return
        for number, name in enumerate(loop.code.modules):
            state = fp8_state.Fp8StateJudge(
                self.log, name, loop.variables[name], self.reference.variables[name]
            )
            state.judge_scales(self.ambiguities[number], "API-19" if step.action == "start" else "")
            if (step.action == "forward" or step.event) and "quantizers" in self.subject.claims:
                state.judge_weights(stored=case.stored != "off")
        alone = step.action == "forward" and (case.graph, case.evaluate, case.life) == ("single", "off", ())
        alone &= case.fp8_setting.kind.delayed
        if alone and case.history > 1 and self.layer.projections[0].inputs[0] in self.layer.outputs:
            name = self.layer.projections[0].inputs[0]
            state.judge_input_amax(name, variable(name, step.calls[0]), loop.of(name, step.calls[0]))

    def _check_state(self, step: Step) -> None:
        variables = self.loop.variables
        grads = [state.parameter.grad for state in self.loop.states if state.gets_placeholder]
        arbitrary = variables["placeholders"] + [grad for grad in grads if grad is not None]
        for checker in self.checkers.values():
            checker.check(step, arbitrary)
        judge_memory(self.log, self.loop)
