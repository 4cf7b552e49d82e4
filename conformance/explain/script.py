"""Writes the script that repeats a failure."""

import inspect
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from conformance.cases import parse
from conformance.contract import CLAUSES
from conformance.devices import Device
from conformance.engine.drive import primitives
from conformance.engine.drive.lowering import Lowering
from conformance.engine.drive.source import SUITE, Line, statements
from conformance.engine.inputs.data import Data
from conformance.explain.demands import demand
from conformance.explain.inspection import Inspection
from conformance.explain.shrink import action_at
from conformance.runs.outcomes import word
from conformance.runs.records import Record, Target
from conformance.subjects import BUILT_IN, Subject

MOST_INLINE = 150  # numbers; more go into a file beside the script
REFERENCE_RAN = "refimpl gives"  # a script prints this before it turns to the subject
PRIMITIVES = {
    name: value
    for name, value in vars(primitives).items()
    if getattr(value, "__module__", "") == primitives.__name__
}
IMPORTS = {  # by a word that needs it
    r"\bcontextlib\.": "import contextlib",
    r"\bcopy\.": "import copy",
    r"\bgc\.": "import gc",
    r"\bimportlib\.": "import importlib.util",
    r"\bos\.": "import os",
    r"\bsys\.": "import sys",
    r"\bdeque\b": "from collections import deque",
    r"\bpartial\(": "from functools import partial",
    r"\binf\b": "from math import inf",
    r"\bnan\b": "from math import nan",
    r"\bPath\(": "from pathlib import Path",
    r": Any\b": "from typing import Any",
    r"\btorch\.": "\nimport torch",
    r"\btorch\.utils\.checkpoint": "import torch.utils.checkpoint",
    r"\bStorageWeakRef\(": "from torch.multiprocessing.reductions import StorageWeakRef",
    r"\(TorchDispatchMode\)": "from torch.utils._python_dispatch import TorchDispatchMode",
    r"\(refimpl[,)]": "\nimport refimpl",
}


@dataclass
class Script:
    text: str
    standalone: bool  # it needs only torch, refimpl and the subject
    tensors: dict[str, Tensor] = field(default_factory=dict)  # for the file beside it


def standalone(record: Record, subject: Subject, device: Device) -> list[Script]:
    """The statements that the suite ran up to the first finding, if they can run without it.

    The first script leaves out what only serves to observe other things. The second has it all, for a failure
    that needs the NaN around an input, say.
    """
    case = parse(record.case)
    if case.ranks or case.stream != "default" or case.also == "graphed":
        return []
    if record.findings:
        inspection = Inspection(record.findings[0]).run(case, subject, device)
        judge, found = inspection.judge, inspection.found
        target = found.target if found else Target('"no exception"', runs=[len(judge.runs) - 1])
        if target is None or not (found or inspection.error):
            return []
        runs = [(judge.runs[number].code, judge.runs[number].lines_run) for number in target.runs]
        result, checks = demand(runs[0][0], found or record.findings[0], target, inspection.history)
    else:  # a crash, a hang or a GPU's fault, at a step that is not known
        data = Data(case)
        code = Lowering(case, data, data.dtype)
        code.construction()
        for number in range(1, len(code.steps) + 1):
            code.step(number)
        target, runs, result, checks = Target(""), [(code, len(code.lines))], '"no crash"', []
    tensors = {name: values.cpu() for code, _ in runs for name, values in code.tensors.items()}
    observing = {line.topic for code, _ in runs for line in code.lines} - {SUITE}
    scripts = []
    for topics in (observing & set(re.findall(r"\w+", result)), observing):
        names = ["run", "run_again"][: len(runs)]
        functions = [
            _function(name, *run, topics, target, result) for name, run in zip(names, runs, strict=True)
        ]
        scripts.append(assemble(record, subject, device, [*functions, _check(names, checks)], tensors))
    return scripts


def through_the_suite(record: Record, subject: Subject, device: Device) -> Script:
    """For what only the suite can set up, such as several ranks."""
    lines = [
        _heading(record),
        "from conformance import cases, devices, engine, subjects",
        "",
        'if __name__ == "__main__":',
        f"    subject = subjects.load({_absolute(subject.name)!r})",
        f"    case = cases.parse({record.case!r})",
        f"    record = engine.run_case(case, subject, devices.Device({device.name!r}))",
        '    print(record.outcome, record.message, *record.findings[:1], sep="\\n")',
        '    assert record.outcome == "pass"',
    ]
    return Script("\n".join(lines) + "\n", False)


def _function(name: str, code: Lowering, count: int, topics: set[str], target: Target, result: str) -> str:
    """A function that runs the first `count` lines, and returns what the finding is about."""
    lines = code.lines[:count]
    if target.demand == "unchanged":
        lines.insert(code.step_start, Line(0, f"before = {target.expression}.clone()"))
    if code.in_autocast:
        lines.append(Line(0, "autocast.close()"))
    body = "\n".join([*(text for text, _ in statements(lines, topics)), "", f"return {result}"])
    return f"def {name}(layers):\n" + textwrap.indent(body.lstrip(), "    ")


def _check(functions: list[str], checks: list[str]) -> str:
    lines = [
        'torch.set_deterministic_debug_mode("warn")  # unwritten memory then shows as NaN',
        f"expected = {', '.join(f'{name}(refimpl)' for name in functions)}",
        f'print("{REFERENCE_RAN}", expected, sep="\\n", flush=True)',
        f"found = {', '.join(f'{name}(layers)' for name in functions)}",
        'print("the subject gives", found, sep="\\n")',
        *checks,
    ]
    return "def check(layers):\n" + textwrap.indent("\n".join(lines), "    ")


def _settings(device: Device) -> str:
    lines = [f'DEVICE = torch.device("{device.torch_device}")']
    if device.simulated:
        arch = device.name.removeprefix("sim:")
        lines.append(f'os.environ["FASTIMPL_SIM_ARCH"] = "{arch}"  # kernels on CPU tensors are simulated')
    if device.is_gpu:
        lines.append("torch.cuda.set_device(DEVICE)")
        lines += [
            f"torch.backends.cuda.matmul.allow_{n}_reduced_precision_reduction = False"
            for n in ("fp16", "bf16")
        ]
    return "\n".join(lines)


def _given(dtype: torch.dtype, tensors: dict[str, Tensor], inline: bool) -> str:
    head = f"def given(name, dtype={dtype}):\n    return DATA[name].to(DEVICE, dtype, copy=True)\n\n\n"
    if not inline:
        return head + 'DATA = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)'
    entries = [
        textwrap.fill(
            f'"{name}": {_literal(tensor)},',
            110,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
            break_on_hyphens=False,
        )
        for name, tensor in tensors.items()
    ]
    return head + "\n".join(["DATA = {", *entries, "}"])


def _literal(tensor: Tensor) -> str:
    if not tensor.numel():
        return f"torch.zeros({list(tensor.shape)})"
    # Every input fits fp32, whose shortest decimal form is exact.
    digits = [str(value) for value in tensor.flatten().float().numpy()]
    for size in reversed(tensor.shape):
        digits = [f"[{', '.join(digits[start : start + size])}]" for start in range(0, len(digits), size)]
    return f"torch.tensor({digits[0]})"


def _absolute(name: str) -> str:
    return str(Path(name).resolve()) if name.endswith(".py") else name


def _main(subject: Subject) -> list[str]:
    name = subject.name
    if name.startswith(("fault:", "variant:")):
        load = ["from conformance import subjects", "", f"planted = subjects.load({name!r})"]
        return [*load, "with planted.context():", "    check(planted.module)"]
    if name.endswith(".py"):
        lines = [
            f"path = Path({_absolute(name)!r})",
            "sys.path.append(str(path.parent))",
            'spec = importlib.util.spec_from_file_location("subject", path)',
            'subject = sys.modules["subject"] = importlib.util.module_from_spec(spec)',
            "spec.loader.exec_module(subject)",
        ]
    else:
        local = Path(getattr(subject.module, "__file__", None) or "/").is_relative_to(Path.cwd())
        lines = [f"sys.path.append({str(Path.cwd())!r})"] if local and not subject.ours else []
        lines.append(f"subject = importlib.import_module({BUILT_IN.get(name, name)!r})")
    return [*lines, "check(subject)"]


def _heading(record: Record) -> str:
    """Only the suite's own words go here. A subject's text could end the docstring."""
    summary = f"It {word(record.outcome)}, at a step that is not known."
    if record.findings:
        first = record.findings[0]
        step = f"step {first.step} ({action_at(record, first.step)[1]})"
        summary = f"It breaks {first.clause} at {step}. {CLAUSES[first.clause].text}"
    return f'"""{record.case}\n\n{textwrap.fill(summary, 110)}\n"""\n'


def _primitives(code: str) -> list[str]:
    """The source of those that the code needs. Each needs only earlier ones."""
    found: list[str] = []
    for name, primitive in reversed(PRIMITIVES.items()):
        if re.search(rf"(?<![.\w]){name}[()]", "".join([code, *found])):
            found.insert(0, inspect.getsource(primitive).rstrip())
    return found


def assemble(
    record: Record, subject: Subject, device: Device, functions: list[str], given: dict[str, Tensor]
) -> Script:
    """The functions, with the primitives, the data and the imports that they turn out to need."""
    code = "\n\n\n".join(functions)
    tensors = {name: values.clone() for name, values in given.items() if f'given("{name}"' in code}
    inline = sum(tensor.numel() for tensor in tensors.values()) <= MOST_INLINE
    parts = [_settings(device), code, *_primitives(code)]
    if tensors:
        parts.append(_given(Data(parse(record.case)).dtype, tensors, inline))
    parts.append('if __name__ == "__main__":\n' + textwrap.indent("\n".join(_main(subject)), "    "))
    body = "\n\n\n".join(parts)
    imports = "\n".join(line for word, line in IMPORTS.items() if re.search(word, body)).lstrip()
    return Script(f"{_heading(record)}\n{imports}\n\n{body}\n", True, {} if inline else tensors)
