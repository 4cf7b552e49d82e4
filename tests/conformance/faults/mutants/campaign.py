"""Tries the sample, and saves each result as it comes."""

import functools
import gc
import json
from dataclasses import asdict

from conformance.cases import parse, plan
from conformance.devices import Device
from conformance.engine import run_case
from conformance.subjects import load
from fastimpl.runtime import compiler
from tests.conformance.faults.mutants.choice import choose
from tests.conformance.faults.mutants.figures import labels, read
from tests.conformance.faults.mutants.generate import cuda_mutants, python_mutants
from tests.conformance.faults.mutants.survey import observe, plant, survey
from tests.conformance.faults.mutants.trial import NO_MUTANT, UNCHANGED, attempt

SAMPLE = {"python": 400, "cuda": 100}
MUTANTS = {"python": python_mutants, "cuda": cuda_mutants}
WARMING = (
    "LayerNormMLP:recompute-checkpoint:also-freed",
    "GroupedLinear:fused:made-meta",
    "Linear:recipe-delayed:stored-on:life-train+copy+resume",
)


def search(language, folder, usual=False):
    """Each sampled mutant with its row. The rows that `folder` holds are not tried again."""
    path = folder / f"{language}-{'allclose' if usual else 'standard'}.jsonl"
    rows, sample = read(path), []
    trials = [trial for trial in survey(language, folder) if (trial.expected is not None) == usual]
    mutants = [mutant for mutant, _ in search(language, folder)] if usual else MUTANTS[language]()
    _warm(language)
    for mutant in mutants:
        if len(sample) == SAMPLE[language]:
            break
        if mutant.id not in rows:
            kill = attempt(mutant, choose(mutant, trials))
            rows[mutant.id] = {"id": mutant.id, "mutant": str(mutant)} | asdict(kill)
            with path.open("a") as file:
                print(json.dumps(rows[mutant.id]), file=file)
        if rows[mutant.id]["how"] != NO_MUTANT:
            sample.append((mutant, rows[mutant.id]))
    return sample


def second_look(mutant, case_id, device):
    """A survivor meets the case that its label names."""
    trial = observe(case_id, device)
    if not trial.passes or parse(case_id) not in _plan("standard"):
        raise ValueError(f"{case_id} must be a case of standard that passes without {mutant}")
    return attempt(mutant, [trial]).how


def measure(language, folder):
    """A row for each sampled mutant, as results.jsonl has them."""
    named = labels()["named"] | labels()["new"]
    usual = {mutant.id: bool(row["how"]) for mutant, row in search(language, folder, usual=True)}
    for mutant, row in search(language, folder):
        second = second_look(mutant, *named[mutant.id]) if mutant.id in named and not row["how"] else ""
        found = {"first": row["how"], "case": row["case"], "second": second, "allclose": usual.get(mutant.id)}
        yield {"id": mutant.id, "language": language, "mutant": str(mutant)} | found


_plan = functools.cache(plan)


@functools.cache
def _warm(language):
    """Pays once for the imports and first calls that every fork would otherwise pay for."""
    if language == "cuda":
        compiler._nvrtc()
    subject = load("fastimpl") if language == "cuda" else plant("unchanged", (UNCHANGED,))
    for case in WARMING:
        run_case(parse(case), subject, Device("sim:sm_80" if language == "cuda" else "cpu"))
    gc.freeze()
