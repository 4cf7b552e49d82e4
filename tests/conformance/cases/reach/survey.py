"""Finds what some cases leave unreached in refimpl, and which of its arguments they set.

`python -m tests.conformance.cases.reach.survey` writes covering.txt: those cases of `standard` that were the
first to reach something.
"""

import ast
import importlib
import inspect
import json
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import refimpl
from conformance import cases, subjects
from conformance.devices import Device
from conformance.engine import run_case
from conformance.engine.ranks.pool import POOL
from conformance.layers.recipes import RECIPES

FOLDER_VARIABLE = "MEASURED_REFIMPL"
SUBJECT = "tests.conformance.cases.reach.measured"
COVERING = Path(__file__).with_name("covering.txt")


@dataclass
class Survey:
    useful: list[str] = field(default_factory=list)
    not_passed: list[str] = field(default_factory=list)
    arguments: set = field(default_factory=set)  # of (argument, "set") and (argument, a number up to 1)
    gaps: list[str] = field(default_factory=list)  # each "file:function: the line"


def entry_points(package):
    """Of the layers, recipes and context managers: a title, and the owner and name of the function."""
    for name in package.__all__:
        value = getattr(package, name)
        if name in cases.LAYERS and inspect.isfunction(value):
            yield name, package, name
        elif name in cases.LAYERS:
            yield from ((name, value, "__init__"), (f"{name}.forward", value, "forward"))
        elif name in [recipe.class_name for recipe in RECIPES.values()] or hasattr(value, "fp8_format"):
            yield name, value, "__init__"
        elif inspect.isgeneratorfunction(inspect.unwrap(value)):
            yield name, package, name


def public_arguments(function):
    """With their defaults."""
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.name != "self"}


def survey(ids):
    """It needs a process of its own, since the measurement begins with the subject's import."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve() / "measured_refimpl"
        shutil.copytree(Path(refimpl.__file__).parent, folder, ignore=shutil.ignore_patterns("__pycache__"))
        os.environ[FOLDER_VARIABLE] = str(folder)
        subject, measured = subjects.load(SUBJECT), importlib.import_module(SUBJECT)
        found, arcs = Survey(), set()
        for case in sorted(map(cases.parse, ids), key=lambda case: case.world_size):
            record, before = run_case(case, subject, Device("cpu")), len(arcs) + len(found.arguments)
            if record.outcome != "pass":
                found.not_passed += [] if record.outcome == "skipped" else [case.id]
            for new_arcs, arguments in (
                POOL.run(case.world_size, measured.seen) if case.ranks else [measured.seen()]
            ):
                arcs |= new_arcs
                found.arguments |= arguments
            if len(arcs) + len(found.arguments) > before:
                found.useful.append(case.id)
        POOL.close()
        measured.measurement.stop()
        for file, arc in arcs - measured.seen()[0]:
            measured.measurement.get_data().add_arcs({file: [arc]})
        measured.measurement.json_report(list(map(str, folder.rglob("*.py"))), outfile=f"{scratch}/report")
        for file, report in json.loads(Path(scratch, "report").read_text())["files"].items():
            found.gaps += _gaps(Path(file).resolve().relative_to(folder), Path(file).read_text(), report)
    return found


def _gaps(file, source, report):
    lines, refusals = [line.strip() for line in source.splitlines()], _refusals(source)
    for function, region in report["functions"].items():
        missed = set(region["missing_lines"])
        yield from (f"{file}:{function}: {lines[line - 1]}" for line in sorted(missed - refusals))
        for start, end in region["missing_branches"]:
            if not {start, end} & (missed | refusals):
                yield f"{file}:{function}: {lines[start - 1]} -> {lines[end - 1] if end > 0 else 'the end'}"


def _refusals(source):
    """The lines of each block that ends by raising."""
    blocks = (getattr(node, "body", None) for node in ast.walk(ast.parse(source)))
    raising = [block for block in blocks if isinstance(block, list) and isinstance(block[-1], ast.Raise)]
    tails = [block if all(isinstance(s, ast.Assign) for s in block[:-1]) else block[-1:] for block in raising]
    return {line for block in tails for line in range(block[0].lineno, block[-1].end_lineno + 1)}


if __name__ == "__main__":
    COVERING.write_text("".join(f"{one}\n" for one in survey([c.id for c in cases.plan("standard")]).useful))
