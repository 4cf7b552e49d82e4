"""`with shadow(model):` judges each supported layer of a live training step."""

import os
import warnings
from collections.abc import Collection, Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import nn

from conformance.live.functions import stand_ins
from conformance.live.recognition import declared_roundings, select
from conformance.live.session import Session
from conformance.live.shadow_report import ShadowReport
from conformance.live.watcher import Watcher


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
