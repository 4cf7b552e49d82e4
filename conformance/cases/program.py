"""A case unrolled into the steps that the subject and the reference both take."""

from dataclasses import dataclass, replace
from typing import Literal

from conformance.cases.case import Case
from conformance.layers.recipes import PASSES, RECIPES

Action = Literal["start", "evaluate", "forward", "backward", "backward_dw"]
EVENT_TITLES = {
    "save": "saving the state dict",
    "load": "loading the saved state dict",
    "cast": "casting to fp32 and back",
    "resume": "a new layer loads the state dict",
    "copy": "a deep copy takes over",
    "plain": "forward in high precision",
    "calibrate": "calibration",
}


@dataclass(frozen=True)
class Call:
    """One call of one module, on an input of its own."""

    index: int
    module: int
    first: bool | None  # is_first_microbatch
    splits: tuple[int, ...]
    iteration: int = 0


@dataclass(frozen=True)
class Step:
    action: Action
    iteration: int  # the optimizer step, from 0
    microbatch: int = 0
    calls: tuple[Call, ...] = ()
    retain: bool = False  # keep the graph for another backward
    repeated: bool = False  # this is that other backward
    event: str = ""  # of the case's life. A start with one keeps the parameters that the event leaves
    recipe: str = ""  # if the life has changed it

    def __str__(self) -> str:
        if self.event in EVENT_TITLES:
            return EVENT_TITLES[self.event]
        if self.action == "start":
            return f"start of optimizer step {self.iteration + 1}"
        if self.action == "evaluate":
            return "forward without gradients"
        if not self.calls:
            return "backward_dw with nothing queued"
        return f"{'second ' * self.repeated}{self.action} of microbatch {self.microbatch + 1}"


def module_count(case: Case) -> int:
    return 2 if case.graph in ("tied", "pair", "skipped") else 1


def program(case: Case) -> list[Step]:
    steps = [Step("start", 0)] if case.life and case.life[0] != "train" else []
    count, held, saved, recipe = len(steps), 0, 0, ""  # `held` is the iteration whose parameters it has
    for position, event in enumerate([*case.life, *["train"] * case.steps]):
        if event in RECIPES:
            recipe = event
        elif event == "train":
            steps += [replace(step, recipe=recipe) for step in _optimizer_step(case, count)]
            held, count = count, count + 1
        elif event in PASSES:
            call = Call(-100 - position, 0, None, case.m_splits, held)
            steps.append(Step("evaluate", held, calls=(call,), event=event, recipe=recipe))
        else:
            held, saved = saved if event == "load" else held, held if event == "save" else saved
            steps.append(Step("start", held, event=event))
    return steps


def _optimizer_step(case: Case, iteration: int) -> list[Step]:
    steps = [Step("start", iteration)]
    if case.evaluate != "off":
        call = Call(-1 - iteration, 0, case.first == "warmed" or None, case.m_splits, iteration)
        steps.append(Step("evaluate", iteration, calls=(call,)))
    forwards = [Step("forward", iteration, m, _calls(case, iteration, m)) for m in range(case.micro)]
    batches = [forwards] if case.schedule in ("fifo", "lifo") else [[forward] for forward in forwards]
    queued: list[Step] = []
    for batch in batches:
        steps += batch
        for forward in reversed(batch) if case.schedule == "lifo" else batch:
            backwards = [replace(forward, action="backward", retain=case.schedule == "retain")]
            if case.schedule == "retain":
                backwards.append(replace(forward, action="backward", repeated=True))
            for backward in backwards:
                steps.append(backward)
                if case.delay != "off":
                    (steps if case.delay == "each" else queued).append(
                        replace(backward, action="backward_dw")
                    )
    if case.delay == "end":
        queued.append(Step("backward_dw", iteration))
    return steps + queued


def _calls(case: Case, iteration: int, microbatch: int) -> tuple[Call, ...]:
    modules = [0, 0] if case.graph == "twice" else list(range(module_count(case)))
    start = (iteration * case.micro + microbatch) * len(modules)
    if case.graph == "skipped" and iteration % 2:
        modules = [0]
    calls = []
    for use, module in enumerate(modules):
        # With `once`, the use that backward visits first is the one that may overwrite.
        visited_first = use == len(modules) - 1 or case.graph in ("pair", "skipped")
        opening = microbatch == (case.micro - 1 if case.schedule == "lifo" else 0)
        once = opening and visited_first
        mixed = once or (None if microbatch % 2 else False)
        first = {"none": None, "once": once, "always": True, "mixed": mixed}.get(case.first, False)
        calls.append(Call(start + use, module, first, _splits(case, start + use), iteration))
    return tuple(calls)


def _splits(case: Case, index: int) -> tuple[int, ...]:
    """Calls differ in shape, so that a layer cannot get by on what it kept from the last one."""
    if case.ranks:
        return case.m_splits
    if not case.description.has_rows:
        return (case.description.for_call(index).own_rows,)
    if case.description.grouped:
        turn = index % len(case.splits)
        return case.splits[turn:] + case.splits[:turn]
    return (case.rows * 2,) if index % 2 and case.rows <= 32 and case.repeat == 1 else (case.rows,)
