"""The lockstep judge of a composite layer. Its state is judged like any layer's, and its values in parts."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from conformance.cases.program import Call, Step
from conformance.engine.bounds.balls import Ball, Sum
from conformance.engine.bounds.fp8 import Fp8Ambiguity, Quantization
from conformance.engine.bounds.setting import Setting
from conformance.engine.composite import sight, whole
from conformance.engine.composite.children import ChildBounds, RecordingOf, constants_of
from conformance.engine.composite.masks import MaskJudge
from conformance.engine.composite.wires import Wires
from conformance.engine.drive.lowering import FORWARDS
from conformance.engine.drive.phrases import MODULES, variable
from conformance.engine.drive.primitives import Taps
from conformance.engine.finding_log import FindingLog
from conformance.engine.inputs.data import Data
from conformance.engine.inputs.memory import dirty_allocator
from conformance.engine.judge.expectation import Accumulation, Expectation
from conformance.engine.judge.fp8_state import Fp8StateJudge
from conformance.engine.judge.lockstep import Judge
from conformance.engine.judge.results import judge_results
from conformance.engine.judge.values import ValueJudge
from conformance.engine.signals import Skipped, Unsupported, blame_subject
from conformance.layers.description import RETURNED_BIAS
from conformance.layers.recipes import Fp8Setting
from conformance.layers.wiring import Sublayer
from conformance.runs.records import Target
from conformance.subjects import Subject

OPAQUE = "the children and their wiring were not judged, only the whole and statistically"


@dataclass
class SeenCall:
    layer: Any
    taps: Taps
    seen: dict[str, Tensor] = field(default_factory=dict)  # in float64; empty if the children are opaque
    keeps: dict[str, Tensor] = field(default_factory=dict)  # each attention's dropout mask, by its path
    children: dict[str, ChildBounds] = field(default_factory=dict)
    wires: Wires | None = None
    estimate: whole.Estimate | None = None


@dataclass
class WholeValues(ValueJudge):
    """Gives the statistical verdict where a `ValueJudge` would give a bounded one."""

    code: Any = None  # of the subject's program

    def judge(self, name: str, observed: Tensor, due: Expectation, target: Any = None, *_: Any) -> Any:
        variance = sum(float(part.var.mean()) for part in due.parts)
        # Storing the sum, and each partial sum, rounds it.
        variance += len(due.parts) * float((torch.finfo(due.dtype).eps * due.exact).square().mean()) / 12
        verdict = whole.Verdict(due.exact, variance)
        if finding := verdict.judge(self.log, name, observed):
            exact = self.code.given(f"exact {name}", due.exact.clone(), torch.float64)
            error = f"({target.expression}.detach().double() - {exact}).norm()"
            finding.target = Target(f"float({error}) <= {verdict.limit!r}", owner=target.owner)
            self.log.add(finding)


class CompositeJudge(Judge):
    def __init__(self, subject: Subject, data: Data, device: str, log: FindingLog) -> None:
        super().__init__(subject, data, device, log)
        self.whole = WholeValues(log, self.layer, data.dtype, data.device, code=self.loop.code)
        self.masks, self.is_opaque = MaskJudge(log), False
        self._calls: dict[int, SeenCall] = {}
        self._ambiguities: dict[tuple[int, str], Fp8Ambiguity] = {}  # by module and child
        self._children = sight.children_of(data.layer)  # type: ignore[arg-type]
        entries = "".join(f"\n    {path!r}: {names}," for path, names in self._children.items())
        self.loop.code.say(f"children = {{{entries}\n}}")
        self.loop.code.taps, self.reference.code.taps = self._tap, self._pin

    # Seeing inside

    def _tap(self, call: Call) -> str:
        return self.loop.code.bind(variable("seen", call), f"Taps({MODULES[call.module]}, children)")

    def _pin(self, call: Call) -> str:
        module, this = self.reference.modules[call.module], self._calls[call.index]
        module.train(this.layer.training)
        self.reference.variables[variable("pins", call)] = sight.Pins(module, self._children, this.seen)
        for path, keep in this.keeps.items():
            module.get_submodule(path).keep_mask = keep
        return variable("pins", call)

    def _perform(self, number: int, step: Step) -> None:
        try:
            with blame_subject(), dirty_allocator():
                self.loop.perform(number)
        except Unsupported:
            self._judge_what_was_reached(step)
            raise
        for call in step.calls:
            if step.action in FORWARDS:
                self._see_forward(call, step)
            elif step.action == "backward" and (this := self._calls[call.index]).seen:
                grads = {name: grad for name, grad in this.taps.items() if name.endswith(".grad")}
                this.seen |= sight.widened(grads, self.data.dtype, self.data.device)

    def _see_forward(self, call: Call, step: Step) -> None:
        this = self._calls[call.index] = SeenCall(self.data.layer_of(call), self.loop.of("seen", call))
        if reason := sight.why_opaque(this.layer, this.taps):
            self._become_opaque(reason, step)
        if self.is_opaque:
            return
        this.seen |= self._widened(this.layer, this.taps)
        for child in this.layer.sublayers:
            if getattr(child.layer, "drops", False):
                this.keeps[child.path] = self._read_dropout(call, child, step.action == "forward")

    def _widened(self, layer: Any, taps: Taps) -> dict[str, Tensor]:
        shapes = layer.shapes(0)
        inner = {name: taps[name] for name in taps if tuple(taps[name].shape) == shapes.get(name)}
        return sight.widened(inner, self.data.dtype, self.data.device)

    def _become_opaque(self, reason: str, step: Step) -> None:
        if obstacle := whole.why_no_verdict(self.data.layer, self._fp8(step)):  # type: ignore[arg-type]
            raise Skipped(f"{reason}, so only the whole could be judged, and there {obstacle}")
        self.is_opaque, self.log.left_out = True, f"{reason}, so {OPAQUE}"
        self.values = self.whole
        for checker in self.checkers.values():
            checker.values = self.whole

    def _read_dropout(self, call: Call, child: Sublayer, training: bool) -> Tensor:
        """From the random state in which the child was called."""
        device, state = torch.device(self.device), self._calls[call.index].taps.random_states[child.path]
        module = self.loop.modules[call.module].get_submodule(child.path)
        constants = constants_of(child, self.data.constants(call), self.data.device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            if device.type == "cuda":
                torch.cuda.set_rng_state(state, device)
            else:
                torch.set_rng_state(state)
            return self._dropout.read_from(module, child.layer, constants, training)

    def _fp8(self, step: Step) -> Fp8Setting | None:
        quantizes = self.case.fp8 and step.event not in ("plain", "calibrate")
        return self.case.setting_under(step.recipe or self.case.recipe) if quantizes else None

    def _target(self, call: Call, name: str) -> Target:
        if name in self.layer.outputs:
            return Target(variable(name, call), "value", name)
        return Target(f"{variable('seen', call)}[{name!r}]", "value", name)

    # Forward

    def _after_start(self, step: Step) -> None:
        self._calls.clear()
        super()._after_start(step)

    def _after_forward(self, step: Step) -> None:
        for call in step.calls:
            this = self._calls[call.index]
            judge_results(self.values, self.loop, call)
            outputs = {name: self.values.widen(self.loop.of(name, call)) for name in self.layer.outputs}
            if step.action == "evaluate":
                asks = f"{variable('output', call)}.requires_grad"
                self.log.require(
                    "TL-6", "output.requires_grad", False, self.loop.evaluate(asks), Target(asks)
                )
            if not self.is_opaque:
                this.wires = self._wires(call, this.seen | outputs)
                self._judge_children(call, step, this.wires)
            if self._whole_can_tell() and not whole.why_no_verdict(this.layer, self._fp8(step)):
                this.estimate = self._estimate(call, step)
                for name, part in this.estimate.outputs().items():
                    due = Expectation("VAL-1", part.mid, self.data.dtype, [part])
                    self.whole.judge(name, outputs[name], due, self._target(call, name))

    _after_evaluate = _after_forward

    def _whole_can_tell(self) -> bool:
        """Once a part is known to be wrong, the whole would only repeat that."""
        return self.is_opaque or all(finding.kind == "state" for finding in self.log.findings.values())

    def _operands(self, call: Call) -> dict[str, Tensor]:
        return {name: self.data.input(call, name) for name in self.layer.inputs}

    def _wires(self, call: Call, seen: dict[str, Tensor]) -> Wires:
        layer: Any = self.data.layer_of(call)
        return Wires(layer, self.data.dtype, seen | self._operands(call), self.data.constants(call))

    def _judge_what_was_reached(self, step: Step) -> None:
        """A child that refuses its call may have been given the wrong tensors all the same."""
        for call in step.calls if step.action in FORWARDS else ():
            if taps := self.loop.variables.get(variable("seen", call)):
                wires = self._wires(call, self._widened(self.data.layer_of(call), taps))
                for name in wires.wiring.outputs:
                    wires.judge(name, self.values, self.masks, self._target(call, name))

    def _judge_children(self, call: Call, step: Step, wires: Wires) -> None:
        """In the order of forward, so that the first finding is where things begin to go wrong."""
        this, pins = self._calls[call.index], self.reference.of("pins", call)
        recording = self.reference.variables.pop(variable("recording", call), None)
        for child in this.layer.sublayers:
            for name in map(child.name, child.layer.inputs):
                wires.judge(name, self.values, self.masks, self._target(call, name))
            bounds = this.children[child.path] = self._bound_child(call, step, child, recording)
            for name, part in bounds.outputs.items():
                due = Expectation("VAL-1", pins[name], self.data.dtype, [part])
                self.values.judge(name, this.seen[name], due, self._target(call, name))
            if child.layer.returned_bias:
                name = child.name(RETURNED_BIAS)
                target = Target(f"{self._target(call, name).expression}.tolist()", owner=name)
                self.values.judge_returned_biases([this.taps[name]], [pins[name]], target)
        for name in self.layer.outputs:
            wires.judge(name, self.values, self.masks, self._target(call, name))

    def _bound_child(self, call: Call, step: Step, child: Sublayer, recording: Any) -> ChildBounds:
        this, data, subject = self._calls[call.index], self.data, self.subject
        every = data.parameters(call.module, call.iteration)
        wholes = {name: every[child.name(name)] for name in child.layer.wholes}
        setting = Setting(data.dtype, wholes, (), subject.tf32, subject.narrow_affine)
        setting.constants = constants_of(child, data.constants(call), data.device)
        setting.narrow_scores = subject.narrow_scores
        if child.path in this.keeps:
            setting.constants["keep"] = this.keeps[child.path].double()
        ambiguity = self._ambiguity(call.module, child)
        if (fp8 := self._fp8(step)) and child.layer.projections:
            module = self.reference.modules[call.module].get_submodule(child.path)
            own = RecordingOf(recording.entries, layer=module)
            setting.fp8 = Quantization(fp8, own, ambiguity, override=self.case.override)
        found = ChildBounds(child, setting, this.seen)
        for stage in child.layer.projections if step.event == "calibrate" else ():
            ambiguity.note(stage.number, "input", found.bounds.operands[stage.inputs[0]])
        return found

    def _ambiguity(self, module: int, child: Sublayer) -> Fp8Ambiguity:
        return self._ambiguities.setdefault((module, child.path), Fp8Ambiguity())

    def _estimate(self, call: Call, step: Step) -> whole.Estimate:
        layer = self._calls[call.index].layer
        unit = whole.noise_unit(layer, self.data.dtype, self.subject.tf32, self._fp8(step))
        return whole.estimate_of(self.data, call, unit)

    # Backward

    def _after_backward(self, step: Step) -> None:
        for call in step.calls:
            self._gradients[call.index] = {} if self.is_opaque else self._judge_backward(call)
        super()._after_backward(step)
        for call in step.calls if self._whole_can_tell() and not self.is_opaque else ():
            self._judge_whole_input_grads(call)

    def _judge_backward(self, call: Call) -> dict[str, Sum]:
        """From the last child to the first. Returns the gradients of the inputs and the wholes."""
        this, pins = self._calls[call.index], self.reference.of("pins", call)
        assert this.wires is not None
        dys = self.data.grad_outputs(call)
        found = this.wires.gradients(lambda name: dys.get(name, pins.gradient(name)))
        for child in reversed(this.layer.sublayers):
            given = {}
            for own in child.layer.results:
                if (grad := pins.gradient(name := child.name(own))) is not None:
                    given[own] = grad
                    if name in found:
                        self._judge_gradient(call, name, found[name].mid, found[name])
            if (bias := given.pop(RETURNED_BIAS, None)) is not None:
                found[child.name(child.layer.returned_bias)] = Sum.of(Ball.exact(bias[None]))
            parts = this.children[child.path].gradients(given)
            for name in map(child.name, child.layer.inputs):
                if f"{name}.grad" in pins:
                    self._judge_gradient(call, name, pins[f"{name}.grad"], parts[name])
            found |= {name: part for name, part in parts.items() if name in self.layer.wholes}
        return found

    def _judge_gradient(self, call: Call, owner: str, exact: Tensor, part: Sum) -> None:
        this, name = self._calls[call.index], f"{owner}.grad"
        target = self._target(call, name)
        if name not in this.seen:
            arrived = Target(f"{name!r} in {variable('seen', call)}", owner=name)
            self.log.require("GRAD-1", name, "value", "None", arrived)
            return
        due = Accumulation(None, [part], True, False, self.data.dtype).in_grad(
            "input", exact, this.taps[name].dtype
        )
        self.values.judge(name, this.seen[name], due, target)

    def _gradient(self, call: Call, name: str) -> Sum:
        if self.is_opaque and not self._gradients[call.index]:
            estimate: Any = self._calls[call.index].estimate
            self._gradients[call.index] = estimate.gradients(self.data.grad_outputs(call))
        return super()._gradient(call, name)

    def _exact_input_grad(self, references: Tensor, parts: list[Sum]) -> Tensor:
        """The reference's own has been through masks that the subject did not draw."""
        return torch.stack([part.mid for part in parts]).sum(0)

    def _judge_whole_input_grads(self, call: Call) -> None:
        """The parameters' gradients have their bounds already."""
        estimate = self._calls[call.index].estimate
        grads = {
            name: grad for name in self.layer.inputs if (grad := self.loop.of(name, call).grad) is not None
        }
        if estimate is None or not grads or self.case.graph == "residual":
            return
        parts = estimate.gradients(self.data.grad_outputs(call), parameters=False)
        for name, grad in grads.items():
            due = Expectation("VAL-2", parts[name].mid, grad.dtype, [parts[name]])
            target = Target(f"{variable(name, call)}.grad", owner=name)
            self.whole.judge(f"{name}.grad", self.values.widen(grad), due, target)

    def _check_fp8(self, step: Step) -> None:
        case, loads = self.case, step.action == "start"
        if self.is_opaque or (loads and not (step.event or (step.iteration and case.resume))):
            return
        for number, module in enumerate(self.loop.code.modules):
            for child in self.data.layer.sublayers:  # type: ignore[attr-defined]
                if not child.layer.projections:
                    continue
                sides = (
                    attrgetter(child.path)(loop.variables[module]) for loop in (self.loop, self.reference)
                )
                state = Fp8StateJudge(self.log, f"{module}.{child.path}", *sides)
                state.judge_scales(self._ambiguity(number, child), "API-19" if loads else "")
                if (step.action == "forward" or step.event) and "quantizers" in self.subject.claims:
                    state.judge_weights(stored=case.stored != "off")
