"""A call that is judged in chunks gets the verdict that it would get whole."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import conformance
import refimpl
from conformance.live import watcher
from conformance.live.chunks import Chunks, memory_for
from conformance.live.judge import judge
from tests.conformance.live.test_shadow_cases import shadowed
from tests.conformance.runner.harness import environment

pytestmark = pytest.mark.filterwarnings("ignore:shadow mode")

CASES = [
    "Linear:rows-70:width-16:out-72:pieces-uneven:fused:micro-2",
    "Linear:dtype-fp32:rows-70:width-16:out-72:delay-end",
    "LayerNormLinear:rows-64:width-32:out-72:ln_out-on",
    "LayerNormMLP:rows-64:width-32:ffn-64:activation-swiglu",
    "GroupedLinear:splits-40+0+8:width-16:out-72:splits_as-tensor:single-weight",
    "LayerNorm:rows-70:width-16",
    "Linear:rows-256:width-32:out-256:recipe-mx:stored-on",
    "LayerNormLinear:rows-256:width-32:out-160:recipe-delayed",
    "GroupedLinear:splits-16+0+32:width-32:recipe-current",
]


def observations(case, monkeypatch):
    """The last of each phase."""
    seen = {}

    def keep(observation, memory):
        given = {name: tensor.clone() for name, tensor in observation.given.items()}
        seen[observation.context.phase] = replace(observation, given=given)
        return judge(observation, memory)

    monkeypatch.setattr(watcher, "judge", keep)
    assert shadowed("refimpl", case).ok
    return seen.values()


def least_memory(observation):
    least = Chunks(observation, 1).needed
    assert least < memory_for(observation.context.spec, sum(observation.context.splits))
    return least


def with_found(observation, change):
    return replace(observation, found={name: change(one.clone()) for name, one in observation.found.items()})


def spoil_the_last(tensor):
    tensor.view(-1)[-1] += 64 * (1 + tensor.abs().max())
    return tensor


def summary(judgement):
    """A sum in another order may change the last digits of what is expected."""
    return [(f.tensor, f.clause, f.message.split(" expected")[0], f.pattern) for f in judgement.findings]


@pytest.mark.parametrize("case", CASES)
def test_chunks_give_the_same_verdicts(case, monkeypatch):
    for observation in observations(case, monkeypatch):
        memory = least_memory(observation)
        whole, chunked = judge(observation), judge(observation, memory)
        assert not chunked.findings
        assert chunked.resolution.keys() == whole.resolution.keys()
        assert all(chunked.resolution[name] <= 1.2 * share for name, share in whole.resolution.items())

        spoilt = with_found(observation, spoil_the_last)
        whole = judge(spoilt)
        assert len(whole.findings) == len(observation.found)
        assert summary(judge(spoilt, memory)) == summary(whole)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda tensor: 1.5 * tensor, "off by a constant factor of 1.5"),
        (lambda tensor: tensor.index_fill(-2, torch.tensor(69), torch.nan), "the last rows only"),
    ],
)
def test_chunks_together_show_what_the_error_looks_like(change, pattern, monkeypatch):
    forward, *_ = observations(CASES[1], monkeypatch)
    spoilt = with_found(forward, change)
    chunked = judge(spoilt, least_memory(forward))
    assert summary(chunked) == summary(judge(spoilt))
    assert chunked.findings[0].pattern.endswith(pattern)


def test_chunks_get_the_statistical_verdict(monkeypatch):
    forward, _ = observations("LayerNormMLP:rows-64:width-256:ffn-256", monkeypatch)
    spoilt = with_found(forward, lambda tensor: 1.02 * tensor)
    for judgement in (judge(spoilt), judge(spoilt, least_memory(forward))):
        assert [finding.kind for finding in judgement.findings] == ["statistical"]


def test_what_cannot_be_cut_small_enough_is_not_judged_and_says_its_size():
    layer = refimpl.Linear(256, 256, device="cpu")
    with (
        conformance.shadow(layer, memory=2**24, out=None) as report,
        refimpl.autocast(recipe=refimpl.Float8CurrentScaling()),
    ):
        layer(torch.randn(32, 256))
    assert not report.ok
    assert "would need about 0.0245 GiB of memory at once, and `memory` allows 0.0156 GiB" in str(report)


def measure_a_head(vocabulary, width, rows, memory):
    """Prints the verdict, and how much the process's peak memory grew beyond that of the plain step."""
    import resource

    def step():
        head.zero_grad()
        head(x).backward(dy)
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    torch.manual_seed(0)
    head = nn.Linear(width, vocabulary, bias=False)
    x, dy = torch.randn(rows, width, requires_grad=True), torch.randn(rows, vocabulary)
    plain = step()
    with conformance.shadow(head, memory=memory, out=None) as report:
        print(json.dumps([step() - plain, report.ok]))


@pytest.mark.soak
def test_a_language_models_head_is_judged_under_the_cap():
    vocabulary, width, rows, memory = 49152, 576, 256, 2**29
    code = f"from {__name__} import measure_a_head; measure_a_head({vocabulary}, {width}, {rows}, {memory})"
    done = subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True, check=True)
    grown, ok = json.loads(done.stdout)
    copies = 4 * vocabulary * (width + rows)  # of the weight's and the output's gradients
    assert ok
    assert grown < memory + copies
