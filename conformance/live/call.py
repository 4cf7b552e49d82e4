"""Follows one live call through forward, backward and `backward_dw`, and hands on what it observes."""

from dataclasses import replace
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from conformance.engine.drive.param_grad_state import FLAG
from conformance.engine.drive.primitives import same_bits
from conformance.engine.drive.results import require_form, require_shape
from conformance.engine.finding_log import FindingLog
from conformance.engine.floats import DTYPES
from conformance.engine.judge.values import ValueJudge
from conformance.engine.signals import Malformed
from conformance.live import fp8 as live_fp8
from conformance.live import taps
from conformance.live.arguments import Arguments, fingerprint
from conformance.live.mistakes import Mistakes
from conformance.live.observation import Context, Handoff, Observation, UnsupportedLayer, Violation
from conformance.live.recognition import TORCH_LAYERS

DTYPE_NAMES: dict[torch.dtype, Any] = {dtype: name for name, dtype in DTYPES.items()}
Owed = tuple[Observation, list[str]]  # a call's operands, and the gradients that backward_dw must write


class Watcher(Protocol):
    """What a call needs of the hooks on its layer."""

    name: str
    module: Any
    declared: set[str]
    mistakes: Mistakes
    fp8_cache: Any

    def guarded(self, function: Any, call: "LiveCall | None" = None, *first: Any) -> Any: ...
    def not_judged(self, reason: str) -> None: ...
    def submit(self, observation: Observation) -> None: ...
    def replayed_inputs(self, key: tuple[Any, ...]) -> dict[str, Tensor] | None: ...
    def backward_begins(self, call: "LiveCall") -> None: ...
    def backward_ends(self, call: "LiveCall", owed: Owed | None) -> None: ...


class _Violations(FindingLog):
    """Keeps state verdicts in the form that a capture stores."""

    def __init__(self, found: list[Violation]) -> None:
        super().__init__()
        self.found = found

    def require(
        self, clause: str, tensor: str, expected: object, observed: object, *_: Any, **__: Any
    ) -> bool:
        if expected != observed:
            self.found.append(Violation(clause, tensor, str(expected), str(observed)))
        return expected == observed


class LiveCall:
    """Between forward and backward this holds only an alias of each input, and a few FP8 scales."""

    def __init__(self, watcher: Watcher, arguments: Arguments, step: int, judged: bool) -> None:
        self.watcher, self.judged = watcher, judged
        module, inputs = watcher.module, arguments.inputs
        x = next(iter([*inputs.values(), *module.buffers()]), torch.empty(0))
        self.spec = spec = arguments.spec
        self.delays = getattr(spec, "delay_wgrad_compute", False)
        self.parameters: dict[str, Any] = {name: attrgetter(name)(module) for name in spec.parameters}
        rows = x.numel() // spec.width if spec.has_rows else spec.own_rows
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
        if outputs["output"].dtype not in DTYPE_NAMES:
            self.give_up(f"it computes in {outputs['output'].dtype}")
        if self.judged:
            self._judge_forward(outputs, parts[1:first_other])
        edges, self._edges, self._snapshots = self._edges, {}, {}
        if len(edges) != len(self.context.trainable):
            self.give_up("two of its parameters are one tensor, so their gradients cannot be told apart")
        if self._fingerprint or not self.judged:
            self._inputs = {}
        if not edges or not (self.judged or self.fused or self.delays):
            return result
        self._versions = self._current_versions()
        cached_casts = self.context.autocast and isinstance(self.watcher.module, TORCH_LAYERS)
        guard = self.watcher.guarded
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
        if first is None:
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

    def _judge_forward(self, outputs: dict[str, Tensor], biases: list[Any]) -> None:
        context, spec, module = self.context, self.spec, self.watcher.module
        x = next(iter(self._snapshots.values()), outputs["output"])
        dtype = (x if "output" in spec.dtypes else outputs["output"]).dtype
        context.dtype = DTYPE_NAMES[dtype]
        if dtype == torch.float32 and any(stage.multiplies for stage in spec.stages):
            context.tf32 = "tf32" in self.watcher.declared or (x.is_cuda and _cublas_may_use_tf32(module))
        context.narrow_affine = "narrow_affine" in self.watcher.declared
        context.narrow_scores = "narrow_scores" in self.watcher.declared
        observation = Observation(
            replace(context, breaches=[]), self._snapshots | self._constants | self._scales
        )
        observation.given |= {name: parameter.detach() for name, parameter in self.parameters.items()}
        log, shapes = _Violations(observation.context.breaches), observation.shapes()
        for name, tensor in outputs.items():
            trailing = spec.shape if shapes[name][-1] == spec.width else [shapes[name][-1]]
            shape = [*x.shape[: -len(spec.shape)], *trailing] if spec.has_rows else shapes[name]
            try:
                require_shape(name, tensor, shape)
                observation.found[name] = tensor.detach()
            except Malformed as error:
                log.malformed(error)
        for name, snapshot in self._snapshots.items():
            log.require(
                "MEM-1",
                name,
                "unchanged",
                "unchanged" if same_bits(snapshot, self._inputs[name]) else "changed",
            )
        # torch's norms return fp32 under autocast, and a router or a head may compute in it on purpose.
        if spec.projections and not (isinstance(module, TORCH_LAYERS) and dtype == torch.float32):
            values = ValueJudge(
                log, spec, torch.get_autocast_dtype(x.device.type) if context.autocast else x.dtype
            )
            for name, tensor in outputs.items():
                values.judge_dtype(name, tensor)
            if parts := [
                self.parameters[n] for n, p in spec.parameters.items() if p.whole == spec.returned_bias
            ]:
                exact = torch.cat([part.detach().flatten() for part in parts]).to(values.dtype)
                values.judge_returned_biases(
                    list(biases[0]) if spec.grouped else biases, exact.chunk(spec.groups)
                )
        self.judged = not log.found
        self._submit_forward(observation)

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
        self._open.given |= self._scales | {
            name: parameter.detach() for name, parameter in self.parameters.items()
        }
        self._open.given |= self._constants | {name: x.clone() for name, x in self._inputs.items()}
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
        for name, parts in grads.items():
            delivered = [part for part in parts if part is not None]
            if name in self.fused:
                self.watcher.mistakes.delivered(self.parameters[name], delivered)
            if self._open is None:
                continue
            if name in self.fused:
                self._note_handoff(self._open, name, delivered)
            else:
                for part in delivered:
                    earlier = self._open.found.get(f"{name}.grad")
                    self._open.found[f"{name}.grad"] = (
                        part.detach().clone() if earlier is None else earlier + part
                    )
        if self._left == 1:
            self.end_backward(complete=True)
        elif self._left:
            self._left -= 1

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
        self.watcher.submit(observation)
        context = replace(observation.context, phase="backward_dw", breaches=[])
        self.watcher.backward_ends(self, (Observation(context, observation.given | incoming), waiting))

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


def _cublas_may_use_tf32(module: nn.Module) -> bool:
    packages = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
    return "transformer_engine" in packages or torch.backends.cuda.matmul.fp32_precision == "tf32"
