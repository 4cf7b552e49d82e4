"""Follows one live call through forward, backward and `backward_dw`, and hands on what it observes."""

from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from conformance.engine.drive.param_grad_state import FLAG
from conformance.engine.drive.primitives import same_bits
from conformance.engine.drive.results import require_form
from conformance.engine.signals import Malformed
from conformance.live import forward, stored, taps, tensor_parallel
from conformance.live import fp8 as live_fp8
from conformance.live.arguments import Arguments, fingerprint
from conformance.live.foreign import Foreign, foreign_of
from conformance.live.links import Links
from conformance.live.mistakes import Mistakes
from conformance.live.observation import Context, Handoff, Observation, Phase, UnsupportedLayer, Violation
from conformance.live.recognition import TORCH_LAYERS

Owed = tuple[Observation, list[str]]  # a call's operands, and the gradients that backward_dw must write


class Watcher(Protocol):
    """What a call needs of the hooks on its layer."""

    name: str
    module: Any
    declared: set[str]
    mistakes: Mistakes
    links: Links
    entries: int
    fp8_cache: Any

    def guarded(self, function: Any, call: "LiveCall | None" = None, *first: Any) -> Any: ...
    def not_judged(self, reason: str) -> None: ...
    def submit(self, observation: Observation) -> None: ...
    def replayed_inputs(self, key: tuple[Any, ...]) -> dict[str, Tensor] | None: ...
    def backward_begins(self, call: "LiveCall") -> None: ...
    def backward_ends(self, call: "LiveCall", owed: Owed | None) -> None: ...


class LiveCall:
    """Between forward and backward this holds only an alias of each input, and a few FP8 scales."""

    def __init__(self, watcher: Watcher, arguments: Arguments, step: int, judged: bool) -> None:
        self.watcher, self.judged = watcher, judged
        module, inputs = watcher.module, arguments.inputs
        x = next(iter([*inputs.values(), *module.buffers()]), torch.empty(0))
        self.spec = spec = arguments.spec
        self.delays = getattr(spec, "delay_wgrad_compute", False)
        self.parameters: dict[str, Any] = {name: attrgetter(name)(module) for name in spec.parameters}
        self.parameters |= arguments.passed
        self._foreign = foreign_of(module) or Foreign(type(spec))
        sharding = arguments.sharding
        self._link = watcher.links.of(module.tp_group) if sharding and judged else None
        self._number = watcher.entries
        rows = x.numel() // spec.width if spec.has_rows else spec.own_rows
        if sharding and sharding.sequence and sharding.has_every_feature("input"):
            rows *= sharding.size
        splits = arguments.others["m_splits"] if spec.grouped else [rows]
        first = arguments.others.get("is_first_microbatch")
        self.context = Context(
            layer=watcher.name,
            source=f"{type(module).__module__}.{type(module).__qualname__}",
            spec=spec,
            phase="forward",
            step=step,
            dtype="fp32",
            splits=[int(rows) for rows in (splits.tolist() if isinstance(splits, Tensor) else splits)],
            device=str(x.device),
            autocast=torch.is_autocast_enabled(x.device.type),
            is_first_microbatch=None if first is None else bool(first),
            sharding=sharding,
        )
        tensors = self._followed(inputs)
        wanted = {name: t for name, t in tensors.items() if t.requires_grad and torch.is_grad_enabled()}
        self.context.trainable = list(wanted)
        self.weights = [
            name for name in wanted if name not in inputs and spec.parameters[name].role == "weight"
        ]
        self.fused = self.weights if getattr(spec, "fuse_wgrad_accumulation", False) else []
        self._overwrites = {n: bool(getattr(tensors[n], "overwrite_main_grad", False)) for n in self.fused}
        self._edges = taps.edges_of(wanted)
        self._inputs = {name: tensor.detach() for name, tensor in inputs.items()}
        self._snapshots = {name: tensor.clone() for name, tensor in self._inputs.items() if judged}
        self._constants = {name: one.detach().clone() for name, one in arguments.constants.items() if judged}
        self._fingerprint = fingerprint(*inputs.values()) if judged and taps.checkpoint_pass() else None
        self._quantizes_results = bool(arguments.others.get("fp8_output") or arguments.others.get("fp8_grad"))
        self._scales: dict[str, Tensor] = {}  # the delayed scales that the call used
        self._versions: list[int] = []
        self._exits = self._left = 0
        self._differentiable = False  # a backward with create_graph has run
        self._open: Observation | None = None
        self._incoming: dict[str, Tensor] = {}
        self._nested = ExitStack()
        self.place = 0  # among all forward calls
        self.recomputed = taps.backward_id() != -1

    def _followed(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors whose gradients are judged."""
        return inputs | self.parameters

    def overwrites(self, name: str) -> bool:
        return bool(self.context.is_first_microbatch) or self._overwrites[name]

    def give_up(self, reason: str = "") -> None:
        if self.judged and reason:
            self.watcher.not_judged(reason)
        self.judged, self._open, self._inputs, self._incoming = False, None, {}, {}
        self._nested.close()

    # Forward

    def after_forward(self, result: Any) -> Any:
        """Judges the outputs, and returns `result` with taps on them."""
        try:
            require_form(self.spec, result)
        except Malformed as error:  # a subclass may pack its results in its own way
            if not (isinstance(result, tuple) and len(result) >= len(self.spec.outputs)):
                raise UnsupportedLayer(f"its result has another form: {error}") from error
        parts = list(result) if isinstance(result, tuple) else [result]
        others = self.spec.outputs[1:]
        first_other = len(parts) - len(self.spec.extras) - len(others)
        places = {"output": 0} | {name: place for place, name in enumerate(others, first_other)}
        outputs = {name: parts[place] for name, place in places.items()}
        if getattr(self.watcher.module, "fp8", False):
            self.watcher.guarded(self._note_fp8, self)()
        if not all(type(tensor) is Tensor for tensor in outputs.values()):
            raise UnsupportedLayer("its result is not a plain tensor")
        if outputs["output"].dtype not in forward.DTYPE_NAMES:
            self.give_up(f"it computes in {outputs['output'].dtype}")
        guard = self.watcher.guarded
        observation = guard(self._observe_forward, self)(outputs, parts[1:first_other])
        if observation := self._shared("forward", observation):
            guard(self._submit_forward, self)(observation)
        edges, self._edges, self._snapshots = self._edges, {}, {}
        if len(edges) != len(self.context.trainable):
            self.give_up("two of its parameters are one tensor, so their gradients cannot be told apart")
        if self._fingerprint or not self.judged:
            self._inputs = {}
        if not edges or not (self.judged or self.fused or self.delays or self._link):
            return result
        self._versions = self._current_versions()
        module = self.watcher.module
        cached_casts = self.context.autocast and (
            isinstance(module, TORCH_LAYERS) or bool(foreign_of(module))
        )
        self._exits = taps.tap_exits(list(outputs.values()), edges, cached_casts, guard(self._leave, self))
        for name, place in places.items():
            if outputs[name].requires_grad:
                parts[place] = taps.tap_output(outputs[name], guard(self._enter, self, f"grad_{name}"))
        return tuple(parts) if isinstance(result, tuple) else parts[0]

    def _note_fp8(self) -> None:
        watcher, first = self.watcher, self.context.is_first_microbatch
        if self.recomputed or self._quantizes_results:
            self.give_up("it recomputed in FP8" if self.recomputed else "it returns FP8 tensors")
            return
        setting = self.context.fp8 = live_fp8.setting_of(watcher.module)
        weight_scales = None
        if setting.kind.delayed:
            self._scales["scaling_fwd"] = live_fp8.scales(watcher.module, self.spec, "scaling_fwd").clone()
            weight_scales = live_fp8.weight_scales(self._scales["scaling_fwd"])
        if first is None or any(map(stored.is_stored, self.parameters.values())):
            return
        weights = [
            fingerprint(self.parameters[n]) for n, one in self.spec.parameters.items() if one.role == "weight"
        ]
        if first:
            watcher.fp8_cache = (setting, weights), weight_scales
        elif watcher.fp8_cache is None or watcher.fp8_cache[0] != (setting, weights):
            self.give_up("its FP8 weights were cached before the block, or before the weights changed")
        elif weight_scales is not None:
            weight_scales.copy_(watcher.fp8_cache[1])

    def _observe_forward(self, outputs: dict[str, Tensor], biases: list[Any]) -> Observation | None:
        if not self.judged:
            return None
        module, x = self.watcher.module, next(iter(self._snapshots.values()), outputs["output"])
        forward.note_precision(self.context, module, self.watcher.declared, x, outputs["output"])
        given = self._snapshots | self._constants | self._scales | self._given_parameters()
        observation = Observation(replace(self.context, breaches=[]), given)
        forward.check(observation, module, self._inputs, outputs, biases)
        if self._is_cut_off(list(outputs.values())):
            observation.context.breaches.append(Violation("GRAD-1", "output.grad_fn", "a backward", "none"))
        self.judged = not observation.context.breaches
        return observation

    def _is_cut_off(self, outputs: list[Tensor]) -> bool:
        """Gradients are due, but no backward will come to show that they are missing."""
        parameters, returned = self.spec.parameters, self.spec.returned_bias
        due = any(n not in parameters or parameters[n].whole != returned for n in self.context.trainable)
        return due and outputs[0].numel() > 0 and not any(taps.reaches(y, self._edges) for y in outputs)

    def _given_parameters(self) -> dict[str, Tensor]:
        given: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            if stored.is_stored(parameter):
                given |= stored.decoded(name, parameter)
            else:
                given[name] = self._foreign.operand(name, parameter.detach())
        return given

    def _shared(self, phase: Phase, observation: Observation | None) -> Observation | None:
        """With what the other ranks have, or None if that cannot be had. They need this call in any case."""
        if self._link is None:
            return observation
        try:
            tensor_parallel.complete(
                self._link, self._number, replace(self.context, phase=phase), observation
            )
        except UnsupportedLayer as reason:
            self.give_up(str(reason))
            if observation is not None and observation.context.breaches:  # these need no other rank
                self.watcher.submit(observation.alone())
            return None
        return observation

    def _submit_forward(self, observation: Observation) -> None:
        self.watcher.submit(observation)

    def _current_versions(self) -> list[int]:
        return [tensor._version for tensor in (*self._inputs.values(), *self.parameters.values())]

    # Backward

    def _enter(self, name: str, grad: Tensor) -> None:
        if not self._left:
            self._begin_backward()
        if self._open is not None:
            self._incoming[name] = grad.detach()
            self._open.given[name] = grad.detach().clone()

    def _begin_backward(self) -> None:
        self._left = self._exits
        if self._differentiable:
            self.give_up("a second derivative passes through it")
        self._differentiable |= torch.is_grad_enabled()
        self.watcher.backward_begins(self)
        taps.after_backward(self.watcher.guarded(self.end_backward, self))
        if self.judged and self._versions != self._current_versions():
            self.give_up("its input or a parameter was changed in place between forward and backward")
        if not self.judged:
            return
        if self._scales:
            self._scales["scaling_bwd"] = live_fp8.scales(
                self.watcher.module, self.spec, "scaling_bwd"
            ).clone()
        self._open = Observation(replace(self.context, phase="backward", handoffs={}, breaches=[]), {})
        self._open.given |= self._scales | self._given_parameters()
        self._open.given |= self._constants | {name: x.clone() for name, x in self._inputs.items()}
        followed = {name: one for name, one in self.parameters.items() if name in self.context.trainable}
        self._nested = taps.tap_nested(followed, self.watcher.guarded(self._note_gradients, self))
        for name in self.fused:
            weight = self.parameters[name]
            zeros = bool(getattr(weight, "zero_out_wgrad", False))
            self._open.context.handoffs[name] = Handoff(self._overwrites[name], hasattr(weight, FLAG), zeros)
            if not self.delays:
                self._note_before(self._open, f"{name}.main_grad")

    def _accumulator(self, name: str) -> Tensor | None:
        owner, _, attribute = name.rpartition(".")
        tensor = getattr(self.parameters[owner], attribute, None)
        return None if tensor is None else tensor.detach().clone()

    def _note_before(self, observation: Observation, name: str) -> None:
        owner, _, attribute = name.rpartition(".")
        # Asking for such a buffer may allocate or clear it, so only the layer may ask.
        on_request = attribute == "main_grad" and hasattr(self.parameters[owner], "__fsdp_param__")
        if not on_request and (tensor := self._accumulator(name)) is not None:
            observation.before[name] = tensor

    def _note_after(self, observation: Observation, name: str) -> None:
        owner, _, attribute = name.rpartition(".")
        tensor = self._accumulator(name)
        if attribute == "main_grad" and name not in observation.before and not self.overwrites(owner):
            self.watcher.not_judged(f"{name} comes from get_main_grad(), so its old values are not known")
        elif tensor is not None:
            observation.found[name] = tensor
        else:
            observation.context.breaches.append(Violation("GRAD-1", name, "value", "None"))

    def _leave(self, grads: dict[str, list[Tensor | None]]) -> None:
        self._note_gradients(grads)
        if self._left == 1:
            self.end_backward(complete=True)
        elif self._left:
            self._left -= 1

    def _note_gradients(self, grads: dict[str, list[Tensor | None]]) -> None:
        for name, parts in grads.items():
            delivered = [part for part in parts if part is not None]
            if name in self.fused:
                self.watcher.mistakes.delivered(self.parameters[name], delivered)
            if self._open is None:
                continue
            if name in self.fused:
                self._note_handoff(self._open, name, delivered)
            else:
                for part in (self._foreign.oriented(name, part) for part in delivered):
                    earlier = self._open.found.get(f"{name}.grad")
                    self._open.found[f"{name}.grad"] = (
                        part.detach().clone() if earlier is None else earlier + part
                    )

    def _note_handoff(self, observation: Observation, name: str, delivered: list[Tensor]) -> None:
        handoff, breaches = observation.context.handoffs[name], observation.context.breaches
        if not self.delays:
            self._note_after(observation, f"{name}.main_grad")
            if handoff.has_flag and not getattr(self.parameters[name], FLAG):
                breaches.append(Violation("MG-2", f"{name}.{FLAG}", "True", "False"))
            if handoff.has_flag and not delivered:
                breaches.append(Violation("MG-2", f"{name}.grad", "placeholder", "None"))
        if (handoff.zero_out_wgrad or not handoff.has_flag) and any(part.any() for part in delivered):
            breaches.append(
                Violation("MG-2", f"{name}.grad", "zero" if handoff.has_flag else "None", "value")
            )

    def end_backward(self, complete: bool = False) -> None:
        """Without `complete`, autograd has left out the part of the layer that nobody asked for."""
        self._nested.close()
        if not self._left:
            return
        self._left = 0
        observation, incoming, self._open, self._incoming = self._open, self._incoming, None, {}
        inputs = (
            self._inputs if self._fingerprint is None else self.watcher.replayed_inputs(self._fingerprint)
        )
        if not taps.graph_is_retained():
            self._inputs = {}
        if observation is not None and not inputs:
            self.watcher.not_judged("a checkpoint did not recompute the same input")
        if observation is None or not inputs:
            self._shared("backward", None)
            self.watcher.backward_ends(self, None)
            return
        observation.given = inputs | observation.given
        incoming |= inputs
        for name, grad in incoming.items():
            if not same_bits(grad, observation.given[name]):
                observation.context.breaches.append(Violation("MEM-1", name, "unchanged", "changed"))
        waiting = self._sort_gradients(
            observation, complete and "grad_output" in incoming and taps.wants_all()
        )
        if not self._shared("backward", observation):
            self.watcher.backward_ends(self, None)
            return
        self.watcher.guarded(self.watcher.submit, self)(observation)
        context, given = replace(observation.context, phase="backward_dw", breaches=[]), observation.given
        ungathered = {name: tensor for name, tensor in incoming.items() if tensor.shape == given[name].shape}
        self.watcher.backward_ends(self, (Observation(context, given | ungathered), waiting))

    def _sort_gradients(self, observation: Observation, complete: bool) -> list[str]:
        """Notes the gradients that are missing, and returns those that `backward_dw` still owes."""
        spec, waiting = self.spec, []
        for name in self.context.trainable:
            parameter, key = (
                spec.parameters.get(name),
                f"{name}.{'main_grad' if name in self.fused else 'grad'}",
            )
            delayed = self.delays and parameter is not None and parameter.role in ("weight", "bias")
            if parameter and parameter.whole == spec.returned_bias:
                observation.found.pop(key, None)
            elif delayed and name in self.weights and key in observation.found:
                del observation.found[key]
                self.watcher.not_judged(f"{key} is a stand-in until backward_dw() replaces it")
            elif key in observation.found:
                continue
            elif delayed:
                waiting.append(key)
            elif complete and name not in self.fused:
                observation.context.breaches.append(Violation("GRAD-1", key, "value", "None"))
        return waiting

    # backward_dw

    def before_wgrad(self, observation: Observation, waiting: list[str]) -> None:
        for name in waiting:
            self._note_before(observation, name)

    def after_wgrad(self, observation: Observation, waiting: list[str]) -> None:
        for name in waiting:
            self._note_after(observation, name)
        self.watcher.submit(observation)
