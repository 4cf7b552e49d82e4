"""`with shadow(model):` judges each supported layer of a live training step."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from conformance.errors import UsageError
from conformance.layers.kinds.composite.base import Composite
from conformance.live import capture, taps
from conformance.live.arguments import arguments_of, fingerprint
from conformance.live.call import LiveCall, Owed
from conformance.live.composite import CompositeCall
from conformance.live.functions import stand_ins
from conformance.live.judge import judge
from conformance.live.mistakes import Mistakes
from conformance.live.observation import Observation, UnsupportedLayer
from conformance.live.recognition import declared_roundings, select
from conformance.live.shadow_report import Divergence, LayerReport, ShadowReport

MOST_CAPTURES = 4


@contextmanager
def shadow(
    model: nn.Module,
    *,
    layers: str | list[str] | None = None,
    steps: Container[int] | None = None,
    out: str | os.PathLike[str] | None = "reports/shadow",
) -> Iterator[ShadowReport]:
    """Judges every call of a supported layer against the reference, and changes no result.

    `layers` are shell-style patterns for the names of layers or their parents. `steps` are the calls of
    `model` to judge, counted from 1. A layer's first divergence is saved in the folder `out`, unless that
    is None. Whatever is wrong becomes a warning as the block ends.
    """
    if not isinstance(steps, Container | None) or isinstance(steps, str):
        raise TypeError(f"steps must be a collection of numbers, such as range(1, 4), not {steps!r}")
    with ExitStack() as cleanup:
        chosen = select(model, layers)
        functions = stand_ins(model, cleanup) if layers is None else {}
        with watching(model, chosen | functions, steps, None if out is None else Path(out)) as report:
            yield report
    for name in functions:  # a module may hold a function that the model never calls
        if not (report.layers[name].judged or report.layers[name].not_judged):
            del report.layers[name]
    messages = [str(report.first), *report.warnings] if report.first else report.warnings
    if not messages and not report.ok:
        messages = [f"no layer was judged\n{report}"]
    for message in messages:
        warnings.warn(f"shadow mode: {message}", stacklevel=3)


@contextmanager
def watching(
    model: nn.Module,
    layers: dict[str, nn.Module],
    steps: Container[int] | None,
    out: Path | None,
    declared: Collection[str] = (),
) -> Iterator[ShadowReport]:
    """`declared` are roundings that every layer may make, beside those that its own module declares."""
    session = Session(model, steps, out)
    with ExitStack() as cleanup:
        cleanup.callback(session.close)
        cleanup.enter_context(
            model.register_forward_pre_hook(lambda called, _: session.count_step(called is model))
        )
        for name, module in layers.items():
            Watcher(session, name, module, {*declared, *declared_roundings(module)}).attach(cleanup)
        yield session.report


class Session:
    def __init__(self, model: nn.Module, steps: Container[int] | None, out: Path | None) -> None:
        self.steps, self.out = steps, out
        self.report = ShadowReport()
        self.mistakes = Mistakes(model, self.report.warnings)
        self.step = 0
        self.open = True

    def count_step(self, is_the_model: bool) -> None:
        self.step += is_the_model and taps.backward_id() == -1

    def close(self) -> None:
        self.open = False
        self.mistakes.close()

    def diverged(self, observation: Observation, divergence: Divergence) -> None:
        self.report.divergences.append(divergence)
        if self.out is not None and len(self.report.divergences) <= MOST_CAPTURES:
            try:
                divergence.capture = capture.save(observation, self.out)
            except UsageError as error:
                self.report.warnings.append(f"the divergence of {divergence.layer} was not saved: {error}")


class Watcher:
    """The hooks on one layer."""

    def __init__(self, session: Session, name: str, module: Any, declared: set[str]) -> None:
        self.session, self.name, self.module, self.mistakes = session, name, module, session.mistakes
        self.report = session.report.layers[name] = LayerReport(name)
        self.declared = declared
        self.fp8_cache: Any = None  # what the layer's cached weights were made from, and their scales
        self._calls = 0
        self._current: LiveCall | None = None
        self._inside = ExitStack()  # the hooks on a composite's children, during its forward
        self._replayed: dict[tuple[Any, ...], dict[str, Tensor]] = {}
        self._queue: deque[tuple[LiveCall, Owed | None]] = deque()

    def attach(self, cleanup: ExitStack) -> None:
        module = self.module
        cleanup.enter_context(module.register_forward_pre_hook(self.guarded(self._before), with_kwargs=True))
        cleanup.enter_context(module.register_forward_hook(self.guarded(self._after), prepend=True))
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

    def guarded(self, function: Callable[..., Any], call: LiveCall | None = None, *first: Any) -> Any:
        """`function`, such that nothing that goes wrong in it can end the training step."""

        def run(*args: Any) -> Any:
            if not self.session.open:
                return None
            try:
                with _disable_current_modes():
                    return function(*first, *args)
            except Exception as error:
                self.not_judged(
                    str(error) if isinstance(error, UnsupportedLayer) else f"judging it raised {error!r}"
                )
                if call is not None:
                    call.give_up()
                return None

        return run

    def not_judged(self, reason: str) -> None:
        if reason not in self.report.not_judged:
            self.report.not_judged.append(reason)

    def submit(self, observation: Observation) -> None:
        context, report = observation.context, self.report
        if report.divergence or not (observation.found or context.breaches):
            return
        judgement = judge(observation)
        report.judged += 1
        for name, share in judgement.resolution.items():
            report.resolution[name] = max(share, report.resolution.get(name, 0.0))
        if judgement.findings:
            report.divergence = Divergence(self.name, context.step, context.phase, judgement.findings)
            self.session.diverged(observation, report.divergence)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._current = None
        self._inside.close()  # if the last call raised
        if module is not self.module:  # a copy that was made inside the block has the hooks too
            return
        arguments = arguments_of(module, args, kwargs)
        if taps.checkpoint_pass() == "replay":  # only its saved tensors are used, not its graph
            if not self._replayed and taps.backward_id() != -1:
                taps.after_backward(self._replayed.clear)
            inputs = {name: x.detach() for name, x in arguments.inputs.items()}
            self._replayed[fingerprint(*inputs.values())] = inputs
            return
        self._calls += taps.backward_id() == -1
        step, steps = self.session.step or self._calls, self.session.steps
        judged = (steps is None or step in steps) and not self.report.divergence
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
