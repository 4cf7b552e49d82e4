"""Lowers a case's steps to the training loop that a person would have written."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.program import Call, Step, module_count, program
from conformance.engine.drive.param_grad_state import FLAG, ParamGradState
from conformance.engine.drive.phrases import MODULES, TRIAL_ROWS, Phrases, listed, variable
from conformance.engine.drive.source import SUITE
from conformance.engine.inputs.data import Data
from conformance.engine.inputs.memory import strides_of
from conformance.layers.description import RETURNED_BIAS
from conformance.layers.recipes import REPLACEMENTS

NEIGHBOUR = 3.0  # what lies around `main_grad`; finite, since adding to a NaN would not show
MOST_WATCHED = 48  # of a step's inputs and results; the latest are kept
FORWARDS = ("evaluate", "forward")


class Lowering(Phrases):
    def __init__(self, case: Case, data: Data, dtype: torch.dtype) -> None:
        super().__init__(case, data, dtype)
        self.steps = program(case)
        self.variables: dict[str, Any] = {}  # stays empty unless the program is run
        self.modules = MODULES[: module_count(case)]
        self.owners = self.modules[:1] if case.graph == "tied" else self.modules  # those with parameters
        self.states: list[ParamGradState] = []
        weights = 0
        for prefix in ("", "second.")[: len(self.owners)]:
            for name, spec in self.layer.parameters.items():
                self.states.append(ParamGradState(prefix + name, spec, case, weights, self.variables))
                weights += spec.role == "weight"
        self._started = self._attached = self.in_autocast = False

    def states_of(self, module: int) -> list[ParamGradState]:
        count = len(self.layer.parameters)
        return self.states[count:] if module and len(self.owners) > 1 else self.states[:count]

    @property
    def first_weight(self) -> ParamGradState:
        return next(state for state in self.states if state.is_weight)

    @property
    def trains_a_weight(self) -> bool:
        return any(state.is_weight and state.trainable for state in self.states)

    def construction(self) -> None:
        if self.case.draws:
            self.say("torch.manual_seed(0)")
        for module in self.modules:
            self.build(module)
        self._name_parameters()
        if self.case.graph == "tied":
            self._adopt_parameters("second")
        if self.case.hook:
            self.say("taken = {}")
        self.say("delivered, placeholders = {}, []", topic="delivered")
        for topic in ("hook_calls", "decoys", "neighbours"):
            self.say(f"{topic} = {{}}", topic=topic)
        for state in self.states:
            self._wrap(state)
        self._listen_to_wgrad()

    def _name_parameters(self) -> None:
        for number, module in enumerate(self.owners):
            self.say(*(f"{s.variable} = {module}.{s.spec.name}" for s in self.states_of(number)))

    def _adopt_parameters(self, module: str) -> None:
        self.say(*(f"{module}.{state.spec.name} = {state.variable}" for state in self.states))

    def _wrap(self, state: ParamGradState) -> None:
        name, label = state.variable, repr(state.label)
        self.say(f"{name}.requires_grad_({state.trainable})", topic=SUITE if state.trainable else "")
        if state.overwrite != "absent":
            self.say(f"{name}.overwrite_main_grad = {state.overwrite == 'true'}")
        if state.zero_out_wgrad:
            self.say(f"{name}.zero_out_wgrad = True")
        if state.has_main_grad:
            self.say(f"decoys[{label}] = Watch({MOST_WATCHED})", topic="decoys")
        if state.gets_placeholder:
            self.say(f"delivered[{label}] = keep_delivered({name})", topic="delivered")
        if state.hooked:
            register = f"{name}.register_post_accumulate_grad_hook"
            note = f"note_hook_call(p, {state.buffer if state.fused else None}, hook_calls[{label}])"
            self.say(f"{register}(lambda p: {note})", topic="hook_calls")
            self.say(f"{register}(lambda p: take(p, taken))")

    def _listen_to_wgrad(self) -> None:
        if self.case.delay != "off":
            gradient = self.first_weight_gradient()
            self.say(f"wgrad_calls = listen_to_wgrad(layer, lambda: {gradient})", topic="wgrad_calls")

    def first_weight_gradient(self) -> str:
        first = self.first_weight
        return first.buffer if first.fused else f"{first.variable}.grad"

    def step(self, number: int) -> None:
        """Lowers the step of that number, counted from 1."""
        step = self.steps[number - 1]
        self.heading(f"Step {number}: {step}")
        self.running = step.recipe or self.running
        if step.action not in FORWARDS:
            self.leave_autocast()
            getattr(self, f"_{step.action}")(step)
            return
        # One region spans consecutive forward passes, since its cache of casts lives as long.
        goes_on = any(later.action in FORWARDS for later in self.steps[number : number + 1])
        if self.autocast() and goes_on and not self.in_autocast:
            self.say("autocast = contextlib.ExitStack()", f"autocast.enter_context({self.autocast()})")
            self.in_autocast = True
        self._forward(step, "" if self.in_autocast else self.autocast())

    def leave_autocast(self) -> None:
        if self.in_autocast:
            self.say("autocast.close()")
            self.in_autocast = False

    # The start of an optimizer step

    def _start(self, step: Step) -> None:
        if self.temporaries:
            self.say(f"del {', '.join(self.temporaries)}", topic="old_storages")
            self.temporaries.clear()
        self.say(f"watched = Watch({MOST_WATCHED})", topic="watched")
        self.say("old_storages = []", topic="old_storages")
        if step.iteration and self.case.resume:
            self.build("resumed")  # it gets the old layer's parameter objects, and all else by the state dict
            self._adopt_parameters("resumed")
            self.say("resumed.load_state_dict(copy.deepcopy(layer.state_dict()))", "layer = resumed")
            self._listen_to_wgrad()
        if step.event:
            self.undergo(step.event)
        for number in () if step.event else range(len(self.owners)):
            self._load(number, step.iteration)
        parameters = ", ".join(f"{state.label!r}: {state.variable}" for state in self.states)
        self.say(f"parameters = ParameterWatch({{{parameters}}})", topic="parameters")
        for state in self.states:
            self._open(state, step.iteration)
        first, self._started, self._attached = not self._started, True, False
        if first and any(s.gets_placeholder and s.flags == "zero" for s in self.states):
            self._dirty_placeholder_cache()

    def undergo(self, event: str) -> None:
        if event == "save":
            self.say("saved_state = copy.deepcopy(layer.state_dict())")
        elif event == "load":
            self.say("layer.load_state_dict(saved_state)")
        elif event == "cast":
            self.say(f"layer = layer.float().to({self.params_dtype})")
        elif event == "resume":
            self.build("resumed")
            self.say("resumed.load_state_dict(copy.deepcopy(layer.state_dict()))", "layer = resumed")
        else:
            self.say("original, layer = layer, copy.deepcopy(layer)", "# The copy must not notice this.")
            with self.under("torch.no_grad()", self.region()):
                self.say(f"original({self.trial_arguments(32)}, is_first_microbatch=True)")
        if event in REPLACEMENTS:
            self._name_parameters()
            for state in self.states:
                self._wrap(state)

    def trial_arguments(self, rows: int = TRIAL_ROWS) -> str:
        """Of a call whose results do not matter, with that many rows in each group."""
        splits = [self.splits([rows] * len(self.case.splits), 1)] if self.layer.grouped else []
        return self.on_ones(rows * len(self.case.m_splits), self.params_dtype, splits)

    def _load(self, number: int, iteration: int) -> None:
        loading = self.case.made == "loaded" and not iteration
        if loading:
            self.build("saved")
        for state in self.states_of(number):
            values = self.data.parameter(state.spec, number, iteration)
            if self.case.autocast != "off" and state.is_weight:
                values = self.data.before_autocast(values)
            given = self.values(state.label, values, self.dtype_of(state.spec.whole, self.params_dtype))
            name = f"saved.{state.spec.name}" if loading else state.variable
            if iteration and self.case.update == "rebound":
                if self.case.pieces != "one":
                    self.say(
                        f"old_storages += [StorageWeakRef({name}.untyped_storage())]", topic="old_storages"
                    )
                self.say(f"{name}.data = {given}")
            else:  # as an optimizer does, leaving the version counter alone
                self.say(f"{name}.data.copy_({given})")
        if loading:
            self.say(f"{MODULES[number]}.load_state_dict(saved.state_dict())", "del saved")

    def _open(self, state: ParamGradState, iteration: int) -> None:
        """Clears the gradient, and gives the parameter a new buffer."""
        case, name, buffer, label = self.case, state.variable, state.buffer, repr(state.label)
        if self._started:
            self.say(f"{name}.grad = None", *([f"taken.pop({name}, None)"] if case.hook else []))
        if state.flags != "absent":
            self.say(f"{name}.{FLAG} = False")
        if not state.has_main_grad:
            return
        values = self.data.main_grad(
            state.label, iteration, tuple(self.data.parameter(state.spec, 0, iteration).shape)
        )
        if state.fused and (state.overwrite == "true" or case.first in ("once", "always", "mixed")):
            values = values.clone()
            values[..., 1::2] = math.nan  # the other half tells adding from multiplying by 0
        dtype = self.params_dtype if case.main == "same" or self.dtype == torch.float64 else torch.float32
        if self._started:
            self.say(f"""decoys[{label}].add("the last step's main_grad", {buffer})""", topic="decoys")
        self.say(f"{buffer} = {self.values(f'{state.label}.main_grad', values, dtype)}")
        strides, odd = strides_of(tuple(values.shape), "contiguous"), case.main == "odd"
        guarded = f"{buffer} = lay_out({buffer}, {strides}, offset={int(odd)}, around={NEIGHBOUR})"
        self.say(guarded, topic="" if odd else "neighbours")
        self.say(f"neighbours[{label}] = NeighbourWatch({buffer})", topic="neighbours")
        if case.attach == "early":
            self.say(f"{name}.main_grad = {buffer}")
        elif case.attach == "late":
            self.say(f'vars({name}).pop("main_grad", None)')
        else:
            self.say(f"{name}.main_grad = torch.full_like({buffer}, {NEIGHBOUR})  # not the one to write")
            decoy = f'"the buffer that was there during forward", {name}.main_grad'
            self.say(f"decoys[{label}].add({decoy})", topic="decoys")
        if case.attach == "getter":
            self.say(f"{name}.__fsdp_param__ = True", f"{name}.get_main_grad = Getter({buffer})")

    def _dirty_placeholder_cache(self) -> None:
        case = replace(self.case, delay="off", recompute="off", repeat=1)
        weights = listed(f"other.{state.spec.name}" for state in self.states_of(0) if state.is_weight)
        self.say("# Another layer hands out placeholders first, and they are filled with NaN.")
        self.say(f"other = {self.constructor(case, self.params_dtype)}")
        with self.block(f"for parameter in {weights}"):
            self.say(f"parameter.main_grad, parameter.{FLAG} = torch.zeros_like(parameter), False")
        # The case's own calls will show whatever goes wrong here, at a step of their own.
        with self.under("contextlib.suppress(Exception)"):
            self.say(f"output = other({self.trial_arguments()}){'[0]' if self.layer.results[1:] else ''}")
            self.say("output.backward(torch.ones_like(output))")
        self.say(f"placeholders = poison([p.grad for p in {weights}], {self._owned()})")

    def _owned(self) -> str:
        buffers = [state.buffer for state in self.states if state.has_main_grad]
        return listed([*(state.variable for state in self.states), *buffers])

    # Forward and backward

    def _forward(self, step: Step, autocast: str) -> None:
        case, training = self.case, step.action == "forward"
        if training and case.embedding != "off" and self.first_weight.trainable:
            self.bind(variable("embedded", step.calls[0]), f"{self.first_weight.variable} * 1")
        inputs = [self.inputs(call) for call in step.calls]
        mode = "torch.inference_mode()" if case.evaluate == "inference" else "torch.no_grad()"
        with self.under(autocast, "" if training else mode, "" if case.inside else self.region(step.event)):
            for call, operands in zip(step.calls, inputs, strict=True):
                self.earlier_call(call)
                self.call(call, operands)
                self.later_layer(call)
        for call in step.calls if training else ():
            for name in self.layer.outputs:
                self.say(f'watched.add("an earlier {name}", {variable(name, call)})', topic="watched")

    def before_backward(self) -> None:
        if not self._attached and self.case.attach in ("late", "swapped"):
            self.say(*(f"{s.variable}.main_grad = {s.buffer}" for s in self.states if s.fused))
        self._attached = True
        for state in self.states:
            if state.gets_placeholder:
                self.say(f"delivered[{state.label!r}].clear()", topic="delivered")
            if state.hooked:
                self.say(f"hook_calls[{state.label!r}] = []", topic="hook_calls")

    def _backward(self, step: Step) -> None:
        self.before_backward()
        if step.repeated:
            self.say(*(f"{variable(n, call)}.grad = None" for call in step.calls for n in self.layer.inputs))
        passes = [[root for call in step.calls for root in self._roots(call)], []]
        if (embedded := variable("embedded", step.calls[0])) in self.temporaries:
            grad = self.data.grad_embedding(step.calls[0], self.first_weight.spec.shape)
            given = self.values(f"grad_{embedded}", grad, self.params_dtype)
            passes[self.case.embedding == "apart"].append((embedded, given))
        for roots in filter(None, passes):
            outputs, grads = map(listed, zip(*roots, strict=True))
            self.say(f"backward({outputs}, {grads}{', retain_graph=True' if step.retain else ''})")
        if arbitrary := [f"*delivered[{s.label!r}]" for s in self.states if s.grad_is_arbitrary]:
            poisoned = f"poison({listed(arbitrary)}, {self._owned()})"
            self.say(f"placeholders[{len(self.states)}:] = {poisoned}", topic="delivered")

    def grad_outputs(self, call: Call) -> dict[str, Tensor]:
        return self.data.grad_outputs(call)

    def _roots(self, call: Call) -> list[tuple[str, str]]:
        """Each result of the call with the gradient that it gets."""
        case = self.case
        roots: list[tuple[str, str]] = []
        layout = "uniform" if case.dy == "broadcast" else case.dy
        for name, values in self.grad_outputs(call).items():
            label = f"{name}'s gradient" if roots else "grad_output"
            dtype = self.dtype_of(name, self.dtype)
            grad = self.place(variable(f"grad_{name}", call), label, values, dtype, layout)
            roots.append((variable(name, call), grad))
            layout = "contiguous" if layout in ("uniform", "pooled", "vast") else layout
        if self.layer.returned_bias and not case.unused:
            biases = variable(RETURNED_BIAS, call)
            grads = self.values(f"grad_{biases}", self.data.grad_returned_bias(call))
            roots.append((f"*(b.view_as(b) for b in {biases})", f"*{grads}"))
        if case.graph == "residual":
            first, values = next(iter(self.layer.inputs)), self.data.grad_residual(call)
            x, grad = variable(first, call), roots[0][1]
            if case.autocast == "on" or values.shape != self.data.shape(call, "output"):
                dtype = torch.float32 if case.autocast == "on" else self.dtype
                grad = self.place(
                    variable("grad_residual", call), "the residual", values, dtype, "contiguous"
                )
            roots.append((f"{x}.view_as({x})", grad))
        return roots

    def _backward_dw(self, step: Step) -> None:
        if self.case.stream == "side":
            self.say("streams.change_stream()", topic=SUITE)
        with self.block("if wgrad_calls", topic="wgrad_calls"):
            self.say("wgrad_calls.clear()", topic="wgrad_calls")
        for module in [MODULES[call.module] for call in reversed(step.calls)] or MODULES[:1]:
            self.say(f"Offered({module}, {self.case.layer!r}).backward_dw", topic=SUITE)
            with self.under("" if step.calls and self.trains_a_weight else "contextlib.suppress(Exception)"):
                self.say(f"{module}.backward_dw()")
        if self.case.hook:
            self.say(*(f"take({state.variable}, taken)" for state in self.states if state.delayed))
