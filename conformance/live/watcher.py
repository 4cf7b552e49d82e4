"""Hooks a described layer, and follows each of its calls."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

from torch import Tensor, nn

from conformance.layers.kinds.composite.base import Composite
from conformance.live import taps
from conformance.live.arguments import arguments_of, fingerprint
from conformance.live.call import LiveCall, Owed
from conformance.live.composite import CompositeCall
from conformance.live.judge import judge
from conformance.live.observation import Context, Observation
from conformance.live.session import BaseWatcher, Session


class Watcher(BaseWatcher):
    """The hooks on one described layer."""

    def __init__(self, session: Session, name: str, module: Any, declared: set[str]) -> None:
        super().__init__(session, name, module)
        self.mistakes, self.links, self.declared = session.mistakes, session.links, declared
        self.fp8_cache: Any = None  # what the layer's cached weights were made from, and their scales
        self.entries = 0  # how often forward has begun, recomputations included
        self._current: LiveCall | None = None
        self._inside = ExitStack()  # the hooks on a composite's children, during its forward
        self._replayed: dict[tuple[Any, ...], dict[str, Tensor]] = {}
        self._queue: deque[tuple[LiveCall, Owed | None]] = deque()

    def attach(self, cleanup: ExitStack) -> None:
        super().attach(cleanup)
        module = self.module
        cleanup.callback(self._queue.clear)
        cleanup.callback(self._inside.close)
        if hasattr(module, "backward_dw"):
            own = {key: value for key, value in vars(module).items() if key == "backward_dw"}
            cleanup.callback(vars(module).update, own)
            cleanup.callback(vars(module).pop, "backward_dw", None)
            original = module.backward_dw

            def backward_dw(owner: Any, *args: Any, **kwargs: Any) -> Any:
                if owner is module:
                    return self._backward_dw(original, args, kwargs)
                return type(owner).backward_dw(owner, *args, **kwargs)

            vars(module)["backward_dw"] = MethodType(backward_dw, module)  # deepcopy rebinds a method

    def submit(self, observation: Observation) -> None:
        context, report = observation.context, self.report
        if report.divergence or not (observation.found or context.breaches):
            return
        judgement = judge(observation, self.session.memory)
        if judgement.findings and _is_torchs_narrow_layer_norm(self.module, context):
            judgement.findings[0].message += (
                " (on a CPU, torch's own LayerNorm computes its gradients in 16 bits:"
                ' twins={torch.nn.LayerNorm: "float64"} allows for that)'
            )
        if divergence := self.record(judgement, context.step, context.phase):
            self.session.save(observation, divergence)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._current = None
        self._inside.close()  # if the last call raised
        if module is not self.module:  # a copy that was made inside the block has the hooks too
            return
        self.entries += 1
        arguments = arguments_of(module, args, kwargs)
        if taps.checkpoint_pass() == "replay":  # only its saved tensors are used, not its graph
            if not self._replayed and taps.backward_id() != -1:
                taps.after_backward(self._replayed.clear)
            inputs = {name: x.detach() for name, x in arguments.inputs.items()}
            self._replayed[fingerprint(*inputs.values())] = inputs
            return
        step, judged = self.count_call(shared=arguments.sharding is not None)
        kind = CompositeCall if isinstance(arguments.spec, Composite) else LiveCall
        call = self._current = kind(self, arguments, step, judged)
        if isinstance(call, CompositeCall):
            self._inside.enter_context(call.taps)
        prefix = f"{self.name}." if self.name else ""
        call.place = self.mistakes.forward({prefix + name: call.parameters[name] for name in call.fused})

    def _after(self, _module: nn.Module, _args: object, result: Any) -> Any:
        call, self._current = self._current, None
        self._inside.close()
        return None if call is None else call.after_forward(result)

    def replayed_inputs(self, key: tuple[Any, ...]) -> dict[str, Tensor] | None:
        return self._replayed.pop(key, None)

    def backward_begins(self, call: LiveCall) -> None:
        first = bool(call.context.is_first_microbatch)
        for name in call.fused:
            self.mistakes.writes(
                call.parameters[name], call.place, first, call.overwrites(name), call.recomputed
            )

    def backward_ends(self, call: LiveCall, owed: Owed | None) -> None:
        if call.delays and call.weights:
            self._queue.append((call, owed))

    def _backward_dw(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call, owed = self._queue.popleft() if self._queue else (None, None)
        if call is None or owed is None:
            return original(*args, **kwargs)
        self.guarded(call.before_wgrad, call)(*owed)
        once = [self.guarded(call.after_wgrad, call, *owed)]

        def finish() -> None:
            if once:
                once.pop()()

        # A wrapper's hooks take the gradients away, so ours goes first.
        hooks = getattr(self.module, "wgrad_accumulation_and_reduce_hooks", [])
        hooks.insert(0, finish)
        try:
            result = original(*args, **kwargs)
        finally:
            hooks.remove(finish)
        finish()
        return result


def _is_torchs_narrow_layer_norm(module: nn.Module, context: Context) -> bool:
    unchanged = getattr(module.forward, "__func__", None) is nn.LayerNorm.forward
    return unchanged and (context.phase, context.device) == ("backward", "cpu") and context.dtype != "fp32"
