"""One block of shadow mode, and what the hooks on all of its modules have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from conformance.errors import UsageError
from conformance.live import capture, taps
from conformance.live.links import Links
from conformance.live.mistakes import Mistakes
from conformance.live.observation import Judgement, Observation, UnsupportedLayer
from conformance.live.shadow_report import Divergence, LayerReport, ShadowReport

MOST_CAPTURES = 4


class Session:
    def __init__(
        self, model: nn.Module, steps: Container[int] | None, out: Path | None, memory: int | None
    ) -> None:
        self.steps, self.out, self.memory = steps, out, memory
        self.report = ShadowReport()
        self.mistakes = Mistakes(model, self.report.warnings)
        self.links = Links()
        self.step = 0
        self.open = True

    def count_step(self, is_the_model: bool) -> None:
        self.step += is_the_model and self.open and taps.backward_id() == -1

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The hooks ignore whatever runs inside."""
        self.open = False
        try:
            yield
        finally:
            self.open = True

    def close(self) -> None:
        self.open = False
        self.mistakes.close()
        self.links.close()

    def save(self, observation: Observation, divergence: Divergence) -> None:
        if self.out is not None and len(self.report.divergences) <= MOST_CAPTURES:
            try:
                divergence.capture = capture.save(observation, self.out)
            except UsageError as error:
                self.report.warnings.append(f"the divergence of {divergence.layer} was not saved: {error}")


class BaseWatcher(ABC):
    """Hooks one module's forward, and keeps its line of the report."""

    def __init__(self, session: Session, name: str, module: Any) -> None:
        self.session, self.name, self.module = session, name, module
        self.report = session.report.layers[name] = LayerReport(name)
        self._calls = 0

    def attach(self, cleanup: ExitStack) -> None:
        module = self.module
        cleanup.enter_context(module.register_forward_pre_hook(self.guarded(self._before), with_kwargs=True))
        cleanup.enter_context(module.register_forward_hook(self.guarded(self._after), prepend=True))

    @abstractmethod
    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    @abstractmethod
    def _after(self, module: nn.Module, args: object, result: Any) -> Any: ...

    def count_call(self, shared: bool = False) -> tuple[int, bool]:
        """The step of a call that begins, and whether to follow it. Other ranks need a `shared` one."""
        self._calls += taps.backward_id() == -1
        step, steps = self.session.step or self._calls, self.session.steps
        return step, (steps is None or step in steps) and (shared or not self.report.divergence)

    def guarded(self, function: Callable[..., Any], call: Any = None, *first: Any) -> Any:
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

    def record(self, judgement: Judgement, step: int, phase: str) -> Divergence | None:
        report = self.report
        report.judged += 1
        for name, share in judgement.resolution.items():
            report.resolution[name] = max(share, report.resolution.get(name, 0.0))
        if not judgement.findings:
            return None
        report.divergence = Divergence(self.name, step, phase, judgement.findings)
        self.session.report.divergences.append(report.divergence)
        return report.divergence
