"""`with shadow(model):` judges each supported layer of a live training step."""

import logging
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
from conformance.live.twins.call import TwinWatcher
from conformance.live.twins.choice import Twin, Twins, twins_by_name
from conformance.live.watcher import Watcher


@contextmanager
def shadow(
    model: nn.Module,
    *,
    layers: str | list[str] | None = None,
    steps: Container[int] | None = None,
    out: str | os.PathLike[str] | None = "reports/shadow",
    twins: Twins | None = None,
    memory: int | None = None,
) -> Iterator[ShadowReport]:
    """Judges every call of a supported layer against the reference, and changes no result.

    `layers` are shell-style patterns for the names of layers or their parents. `steps` are the calls of
    `model` to judge, counted from 1. A layer's first divergence is saved in the folder `out`, unless that
    is None. `twins` maps patterns or classes to what any other module is judged against: a function
    `twin(module, *inputs)`, a module with the same parameters, or "float64" for its own code. Judging one
    call takes at most about `memory` bytes. Without it, a call is cut into chunks of 4 GiB, and one that
    cannot be cut may take what is free.

    As the block ends, whatever is wrong becomes a Python warning, and whatever was not judged is logged.
    """
    if not isinstance(steps, Container | None) or isinstance(steps, str):
        raise TypeError(f"steps must be a collection of numbers, such as range(1, 4), not {steps!r}")
    if memory is not None and not (isinstance(memory, int | float) and memory > 0):
        raise ValueError(f"memory must be a positive number of bytes, such as 8 * 2**30, not {memory!r}")
    chosen = select(model, layers)
    twinned = twins_by_name(model, {} if twins is None else twins)
    with ExitStack() as cleanup:
        functions = stand_ins(model, cleanup) if layers is None else {}
        folder = None if out is None else Path(out)
        with watching(model, chosen | functions, steps, folder, twins=twinned, memory=memory) as report:
            report.skipped = _unwatched(model, chosen, twinned)
            yield report
    for name in functions:  # a module may hold a function that the model never calls
        if not (report.layers[name].judged or report.layers[name].not_judged):
            del report.layers[name]
    messages = [str(report.first), *report.warnings] if report.first else report.warnings
    if not messages and not report.ok:
        messages = [f"no layer was judged\n{report}"]
    elif gaps := report.gaps(with_skipped=layers is None):
        # Not a Python warning: those mean that `ok` is false, and callers turn them into errors.
        logging.getLogger("conformance").warning("shadow mode: not judged: %s", gaps)
    for message in messages:
        warnings.warn(f"shadow mode: {message}", stacklevel=3)


def _unwatched(model: nn.Module, layers: Container[str], twinned: Collection[str]) -> dict[str, str]:
    """The class of each module that has parameters, and that no line of the report covers."""
    covered = {id(part) for name in twinned for part in model.get_submodule(name).modules()}
    return {
        name: type(module).__name__
        for name, module in model.named_modules()
        if name not in layers and id(module) not in covered and list(module.parameters(recurse=False))
    }


@contextmanager
def watching(
    model: nn.Module,
    layers: dict[str, nn.Module],
    steps: Container[int] | None,
    out: Path | None,
    declared: Collection[str] = (),
    twins: dict[str, Twin] | None = None,
    memory: int | None = None,
) -> Iterator[ShadowReport]:
    """`declared` are roundings that every layer may make, beside those that its own module declares."""
    session, twins = Session(model, steps, out, memory), twins or {}
    with ExitStack() as cleanup:
        cleanup.callback(session.close)
        cleanup.enter_context(
            model.register_forward_pre_hook(lambda called, _: session.count_step(called is model))
        )
        for name, module in layers.items():
            if name not in twins:
                Watcher(session, name, module, {*declared, *declared_roundings(module)}).attach(cleanup)
        for name, twin in twins.items():
            TwinWatcher(session, name, model.get_submodule(name), twin).attach(cleanup)
        yield session.report
