"""Follows each call of a module that has a twin, through forward and backward."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map

from conformance.anylayer.execution import named_results
from conformance.anylayer.isolation import graph_below, same_bits
from conformance.anylayer.rounding import Precision
from conformance.live import taps
from conformance.live.session import BaseWatcher, Session
from conformance.live.twins.choice import Twin
from conformance.live.twins.judge import TwinObservation, judge
from conformance.live.twins.replica import PLAIN, FrozenCall
from conformance.virtual_gpu.operations import resumed


class TwinWatcher(BaseWatcher):
    def __init__(self, session: Session, name: str, module: nn.Module, twin: Twin) -> None:
        super().__init__(session, name, module)
        self.twin = twin
        self.report.against = "its own code" if isinstance(twin, str) else "its twin"
        self._current: _Call | None = None

    def guarded(self, function: Callable[..., Any], call: Any = None, *first: Any) -> Any:
        def on_its_device(*args: Any) -> Any:
            with resumed():  # under `conformance simulate`, a twin's tensors must be where the module's are
                return function(*args)

        return super().guarded(on_its_device, call, *first)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._current = None
        if module is self.module and taps.checkpoint_pass() != "replay":
            step, judged = self.count_call()
            self._current = _Call(self, step, args, kwargs) if judged else None

    def _after(self, _module: nn.Module, _args: object, result: Any) -> Any:
        call, self._current = self._current, None
        return None if call is None else call.after_forward(result)

    def submit(self, observation: TwinObservation) -> None:
        if self.report.divergence:
            return
        with self.session.paused():  # a twin may call a function that is itself watched
            judgement = judge(observation, self.session.memory)
        for reason in observation.left_out:
            self.not_judged(reason)
        if judgement.findings and (hooked := _hooked_children(self.module)):
            judgement.findings[0].message += f" (the twin ran without the hooks on {hooked[0]})"
        if judgement.findings and observation.changed:
            judgement.findings[0].message += (
                f" (it changed {observation.changed[0]} in place, so this is no bug if the caller uses that"
                " tensor again)"
            )
        self.record(judgement, observation.step, "backward" if observation.grad_outputs else "forward")


class _Call:
    """Holds copies of the module's inputs and parameters from forward to backward."""

    def __init__(
        self, watcher: TwinWatcher, step: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.watcher = watcher
        call = FrozenCall(watcher.module, watcher.twin, args, kwargs)
        wanted = {
            name: one for name, one in call.tensors.items() if one.requires_grad and torch.is_grad_enabled()
        }
        self.start: TwinObservation | None = TwinObservation(
            call,
            own_code=isinstance(watcher.twin, str),
            step=step,
            precision=_precision(watcher.module, list(call.tensors.values())),
            given={name: tensor.detach().clone() for name, tensor in call.tensors.items()},
            trainable=frozenset(wanted),
        )
        self._edges = taps.edges_of(wanted)
        self._parameters: dict[str, Any] = {
            n: one for n, one in wanted.items() if isinstance(one, nn.Parameter)
        }
        self._versions = [parameter._version for parameter in self._parameters.values()]
        self._input_versions = {name: one._version for name, one in wanted.items() if name in call.inputs}
        self._first_microbatch = bool(kwargs.get("is_first_microbatch"))
        self._exits = self._left = 0
        self._open: TwinObservation | None = None
        self._main_grads: dict[str, Tensor] = {}  # as backward began
        self._nested = ExitStack()

    def give_up(self, reason: str = "") -> None:
        if reason:
            self.watcher.not_judged(reason)
        self.start = self._open = None
        self._nested.close()

    def after_forward(self, result: Any) -> Any:
        assert self.start
        outputs = dict(named_results(result, "output"))
        found = {name: one.detach() if isinstance(one, Tensor) else one for name, one in outputs.items()}
        edges, self._edges = self._edges, {}
        floats = {n: one for n, one in outputs.items() if isinstance(one, Tensor) and one.is_floating_point()}
        cut_off = [name for name, one in floats.items() if edges and not taps.reaches(one, edges)]
        self.watcher.submit(replace(self.start, found=found, cut_off=cut_off, left_out=[]))
        live = self.start.call.tensors
        self.start.changed = [n for n, version in self._input_versions.items() if live[n]._version != version]
        live.clear()  # the live inputs would keep the graph above them alive
        # An input that is returned as it came has no part in the module's backward.
        made = {
            id(one): (name, one)
            for name, one in reversed(outputs.items())
            if isinstance(one, Tensor) and one.requires_grad and get_gradient_edge(one)[:2] not in edges
        }
        if not (made and edges) or self.watcher.report.divergence:
            return result
        if not all(isinstance(leaf, PLAIN) for leaf in tree_leaves(result)):
            self.give_up("its result is not made of tuples, lists and dicts, so only forward is judged")
            return result
        roots = [tensor for _, tensor in made.values()]
        if self.start.own_code and any(
            map(_is_hand_written, graph_below(roots, {node for node, _ in edges}))
        ):
            self.watcher.not_judged("its backward is hand-written, so only a twin can show that it is right")
        guard, autocast = self.watcher.guarded, torch.is_autocast_enabled(roots[0].device.type)
        self._exits = taps.tap_exits(roots, edges, autocast, guard(self._leave, self))
        tapped = {
            key: taps.tap_output(one, guard(self._enter, self, name)) for key, (name, one) in made.items()
        }
        return tree_map(lambda leaf: tapped.get(id(leaf), leaf), result)

    def _enter(self, name: str, grad: Tensor) -> None:
        if self.start and not self._left:
            self._begin_backward(self.start)
        if self._open:
            self._open.grad_outputs[name] = grad.detach().clone()

    def _begin_backward(self, start: TwinObservation) -> None:
        if torch.is_grad_enabled():
            self.give_up("a second derivative passes through it")
        elif self._versions != [parameter._version for parameter in self._parameters.values()]:
            self.give_up("a parameter was changed in place between forward and backward")
        else:
            self._left = self._exits
            self._open = replace(start, grad_outputs={}, found={}, before={}, left_out=[])
            held = {
                name: getattr(parameter, "main_grad", None) for name, parameter in self._parameters.items()
            }
            self._main_grads = {name: one.clone() for name, one in held.items() if isinstance(one, Tensor)}
            self._nested = taps.tap_nested(self._parameters, self.watcher.guarded(self._note_gradients, self))
            taps.after_backward(self.watcher.guarded(self._end_backward, self))

    def _leave(self, grads: dict[str, list[Tensor | None]]) -> None:
        if not self._open:
            return
        self._note_gradients(grads)
        self._left -= 1
        if not self._left:
            self._end_backward()

    def _note_gradients(self, grads: dict[str, list[Tensor | None]]) -> None:
        if not self._open:
            return
        found = self._open.found
        for name, parts in grads.items():
            if self._note_main_grad(self._open, name):
                continue  # `parts` are placeholders
            for part in (part.detach().to_dense().double() for part in parts if part is not None):
                found[f"{name}.grad"] = found.get(f"{name}.grad", 0) + part

    def _note_main_grad(self, observation: TwinObservation, name: str) -> bool:
        """Whether the module has written it. A wrapper does so only after the gradient has left."""
        before, parameter = self._main_grads.get(name), self._parameters.get(name)
        if before is None or parameter is None or same_bits(before, parameter.main_grad):
            return False
        observation.found[f"{name}.main_grad"] = parameter.main_grad.clone().view(parameter.shape)
        if not (self._first_microbatch or getattr(parameter, "overwrite_main_grad", False)):
            observation.before[f"{name}.main_grad"] = before.view(parameter.shape)
        return True

    def _end_backward(self) -> None:
        observation, self._open, self._left, self._main_grads = self._open, None, 0, {}
        self._nested.close()
        if not taps.graph_is_retained():
            self.start = None
        if observation is None:
            return
        delays = any(getattr(part, "delay_wgrad_compute", False) for part in self.watcher.module.modules())
        for name in sorted(observation.trainable):
            grad, main_grad = f"{name}.grad", f"{name}.main_grad"
            delivered = observation.found.get(grad)
            if main_grad in observation.found:
                observation.found.pop(grad, None)
            elif delays and name in self._parameters and (delivered is None or not delivered.any()):
                observation.found.pop(grad, None)
                observation.left_out.append(f"{grad} waits for backward_dw()")
            elif taps.wants_all():
                observation.found.setdefault(grad, None)
        self.watcher.submit(observation)


def _precision(module: nn.Module, tensors: list[Tensor]) -> Precision:
    """That of `torch.autocast`, or else TF32 where torch's settings allow it."""
    backends: Any = torch.backends
    convolves = any(isinstance(part, nn.modules.conv._ConvNd | nn.RNNBase) for part in module.modules())
    tf32 = backends.cuda.matmul.fp32_precision == "tf32" or (
        convolves and backends.cudnn.conv.fp32_precision == "tf32"
    )
    autocast = Precision.declared(None)
    return (
        Precision.declared("tf32")
        if tf32 and not autocast.everywhere and any(t.is_cuda for t in tensors)
        else autocast
    )


def _is_hand_written(node: Any) -> bool:
    function = getattr(node, "_forward_cls", None)
    return function is not None and function.__module__.partition(".")[0] not in ("torch", "conformance")


def _hooked_children(module: nn.Module) -> list[str]:
    return [
        name
        for name, part in module.named_modules()
        for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
        if name and not getattr(hook, "__module__", "").startswith("conformance.")
    ]
