"""Runs cases without a mutant, to learn that they pass and which lines they reach."""

import ast
import functools
import pickle
import re
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from conformance import subjects
from conformance.cases import parse
from conformance.devices import SIMULATED, Device
from conformance.engine import run_case
from conformance.engine.ranks.pool import POOL
from conformance.faults import usual_test
from conformance.faults.order import ordered
from conformance.layers.options import takes
from conformance.subjects import planting
from conformance.subjects.entries import Fault
from fastimpl.runtime import observe_launches, sources
from tests.conformance.faults.mutants.generate import COVERED

LAYERS = COVERED["layers"]
CLASSES = LAYERS + COVERED["wrappers"]

# The pool: so many of each level's own cases, for each layer with and without FP8, in the catalogue's order.
POOLS = {"python": {"quick": None, "standard": 40}, "cuda": {"quick": 30, "standard": 4}}
ON_RANKS = 25  # for each layer

REACHED = set()  # of (file, line)
_on_rank = {}


@dataclass
class Trial:
    """A case on a device, or with `expected` one configuration of the usual test."""

    case: str
    device: str
    passes: bool = True
    lines: frozenset = frozenset()
    kernels: dict = field(default_factory=dict)  # the files of each kernel that it launches
    expected: dict | None = None


@dataclass(frozen=True)
class Probes:
    """An edit after which each statement of a function notes that it ran."""

    file: str
    in_cuda = False

    def apply(self, source):
        module = ast.parse(source)
        functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]
        for node in {node for function in functions for node in ast.walk(function)}:
            for name in ("body", "orelse", "finalbody"):
                if isinstance(block := getattr(node, name, None), list):
                    block[:] = [new for old in block for new in (self._probe(old.lineno), old)]
        return f"from {__name__} import REACHED as _REACHED\n{ast.unparse(module)}"

    def _probe(self, line):
        return ast.parse(f"_REACHED.add(({self.file!r}, {line}))").body[0]


def plant(name, edits):
    """A subject that the ranks can load by its name, once they have planted it too."""
    subject = planting.plant(Fault(name, "", tuple(edits), "", "", ""))
    return subject if edits[0].in_cuda else replace(subject, name=subject.module.__name__)


def plant_on_rank(name, edits):
    """It stays in force for as long as the rank lives."""
    if _on_rank.get(name, (None,))[0] != edits:
        _on_rank[name] = edits, (context := plant(name, edits).context())
        context.__enter__()


def drain():
    lines = frozenset(REACHED)
    REACHED.clear()
    return lines


@functools.cache
def _probed():
    """The edits, the subject, and the lines that its import runs."""
    edits = tuple(map(Probes, COVERED["python"]))
    return edits, plant("probed", edits), drain()


def lines_of_import():
    return _probed()[2]


def observe(case_id, device, usual=False):
    case, trial = parse(case_id), Trial(case_id, device)
    edits, subject, _ = _probed() if device == "cpu" else ((), subjects.load("fastimpl"), ())
    if case.ranks and edits:
        POOL.run(case.world_size, plant_on_rank, "probed", edits)
    with observe_launches() as launches:
        if usual:
            trial.expected = usual_test.step(subject, case, Device(device))
        else:
            trial.passes = run_case(case, subject, Device(device)).outcome == "pass"
    trial.lines = drain().union(*POOL.run(case.world_size, drain) if case.ranks else ())
    for launch in launches:
        name = f"{launch.kernel!r} on {device}"
        trial.kernels[name] = _files(launch.kernel)
        trial.lines |= _lines_run(name, launch.counters)
    return trial


@functools.cache
def _files(kernel):
    return frozenset(
        name.rpartition("/")[2] for name in sources.gather(kernel.source, kernel._include_dirs, ())
    )


_places = {}  # of each kernel: the instructions that each (file, line) has a part in


def _lines_run(name, counters):
    """As `Counters.by_line`, which is too slow for every launch."""
    if name not in _places:
        places = _places[name] = {}
        for row in range(len(counters._counts)):
            for file, line in re.findall(r"([\w.]+):(\d+)", counters._describe(row)[0]):
                places[file, int(line)] = places.get((file, int(line)), 0) | 1 << row
    ran = int.from_bytes(np.packbits(counters._counts[:, 0] > 0, bitorder="little").tobytes(), "little")
    return {place for place, rows in _places[name].items() if rows & ran}


def _wanted(language):
    devices = ("cpu",) if language == "python" else SIMULATED
    for layer in LAYERS:
        for fp8 in (False, True) if takes(layer, "fused") else (False,):
            yield from (
                (c.id, device, True) for c in usual_test.configurations(layer, fp8) for device in devices
            )
    cases = []
    for (level, most), layer, kind in product(POOLS[language].items(), LAYERS, ("plain", "fp8")):
        cases += ordered(level, layer, kind)[:most]
    if language == "python":
        on_ranks = [case for layer in CLASSES for case in ordered("standard", layer, "ranks")[:ON_RANKS]]
        cases += sorted(on_ranks, key=lambda case: case.world_size)
    # The architectures take turns.
    yield from ((case.id, devices[at % len(devices)], False) for at, case in enumerate(dict.fromkeys(cases)))


@functools.cache
def survey(language, folder):
    """The pool of trials that pass. It is saved as it grows, and resumed."""
    path, finished, trials = folder / f"{language}.survey", folder / f"{language}.surveyed", {}
    with path.open("a+b") as file:
        file.seek(0)
        while file.peek(1):
            key, trials[key] = pickle.load(file)
        for key in () if finished.exists() else _wanted(language):
            if key not in trials:
                trials[key] = observe(*key)
                file.write(pickle.dumps((key, trials[key])))
                file.flush()
    finished.touch()
    return [trial for trial in trials.values() if trial.passes]
