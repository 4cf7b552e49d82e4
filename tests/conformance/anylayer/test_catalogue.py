"""The catch rate and the false alarms of `check`. The soak test prints the manual's figures."""

import contextlib
import itertools

import pytest
import torch

import conformance
from tests.conformance.anylayer.catalogue import DTYPES, FAMILIES, applies

SOAK_SEEDS = 4


def verdicts(name, dtype, seed, subjects):
    # Edge inputs give only notes here, and take as long as all the rest.
    family, check = FAMILIES[name], conformance.Checker(edge_inputs="skip").check
    for title, subject in subjects.items():
        if applies(title, dtype):
            arguments = family.arguments(DTYPES[dtype], seed)
            yield title, check(subject, family.reference, *arguments, seed=seed)


@pytest.mark.parametrize(("name", "dtype"), list(zip(FAMILIES, itertools.cycle(DTYPES))))
def test_correct_variants_conform(name, dtype):
    # The first of each rounds most differently from its reference.
    subjects = dict(itertools.islice(FAMILIES[name].correct.items(), 1))
    for title, verdict in verdicts(name, dtype, 0, subjects):
        assert verdict.conforms, f"{title}: {verdict}"
        assert not verdict.not_concluded


@pytest.mark.parametrize("name", FAMILIES)
def test_faults_are_caught(name):
    for title, subject in FAMILIES[name].faulty.items():
        dtype = "fp32" if title.endswith("fp32") else "bf16"
        ((_, verdict),) = verdicts(name, dtype, 2, {title: subject})
        assert {problem.aspect for problem in verdict.problems} in (
            {"value"},
            {"accumulation"},
            {"value", "accumulation"},
        ), f"{title}: {verdict}"


def allclose_catches(subject, reference, arguments):
    """The usual test: `sum().backward()`, and 1e-2 in 16 bits or 1e-4 in fp32."""
    tolerance = 1e-4 if arguments[0].dtype == torch.float32 else 1e-2
    results = []
    for function in (subject, reference):
        output = function(*arguments)
        results.append(
            [output, *torch.autograd.grad(output.sum(), [a for a in arguments if a.requires_grad])]
        )
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
        return False
    return True


@pytest.mark.soak
def test_many_seeds():
    alarms, missed, shares, faults, usual = [], [], [], 0, [0, 0]
    for (name, family), dtype, seed in itertools.product(FAMILIES.items(), DTYPES, range(SOAK_SEEDS)):
        arguments = family.arguments(DTYPES[dtype], seed)
        for title, verdict in verdicts(name, dtype, seed, family.correct):
            shares.append((max(verdict.used.values()), name, title, dtype))
            alarms += [] if verdict.conforms else [(name, title, dtype, seed, verdict)]
            usual[0] += allclose_catches(family.correct[title], family.reference, arguments)
        for title, verdict in verdicts(name, dtype, seed, family.faulty):
            faults += 1
            missed += [] if verdict.problems else [(name, title, dtype, seed)]
            usual[1] += allclose_catches(family.faulty[title], family.reference, arguments)
    print(
        f"\nFalse alarms: {len(alarms)} of {len(shares)}; allclose {usual[0]}. Nearest: {sorted(shares)[-3:]}"
    )
    print(f"Caught: {faults - len(missed)} of {faults}; allclose {usual[1]}. Missed: {missed}")
    assert not alarms
    assert not missed
