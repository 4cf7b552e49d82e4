"""Hugging Face's norms and projections are held to the formulas in the table."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import conformance
from conformance import subjects
from conformance.devices import Device
from conformance.live import capture
from conformance.live.foreign import TABLES
from conformance.live.judge import judge
from conformance.live.replay import run_again

pytestmark = pytest.mark.filterwarnings("ignore:shadow mode")

WIDTH = 64
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FAMILIES = {
    "Conv1D": "gpt2",
    "LlamaRMSNorm": "llama",
    "Llama4TextRMSNorm": "llama4",
    "T5LayerNorm": "t5",
    "GemmaRMSNorm": "gemma",
    "Olmo2RMSNorm": "olmo2",
    "OlmoLayerNorm": "olmo",
    "CohereLayerNorm": "cohere",
    "NemotronLayerNorm1P": "nemotron",
}


@pytest.fixture(scope="module")
def models(missing):
    try:
        import transformers
    except ImportError:
        missing("transformers")
    return Path(transformers.__file__).with_name("models")


@pytest.fixture(scope="module")
def sources(models):
    """The text of each class in the table, with its file."""
    found = []
    for path in sorted(models.glob("*/modeling_*.py")):
        text = path.read_text(encoding="utf-8")
        for match in re.finditer(r"(?m)^class (\w+Norm(?:1P)?)\(.*\n(?:(?: .*)?\n)+", text):
            if match[1] in TABLES["transformers"]:
                found.append((match[1], path, match[0]))
    return found


def imported(name, model, stem=None):
    return getattr(
        importlib.import_module(f"transformers.models.{model}.{stem or f'modeling_{model}'}"), name
    )


def build(cls):
    torch.manual_seed(0)
    arguments = list(inspect.signature(cls).parameters)
    if cls.__name__ == "Conv1D":
        layer = cls(WIDTH // 2, WIDTH)
    elif arguments[0] == "config":
        layer = cls(type("Config", (), {"hidden_size": WIDTH, "eps": 1e-3}))
    else:
        layer = cls(WIDTH, **({"eps": 1e-3} if "eps" in arguments else {}))
    for parameter in layer.parameters():
        parameter.data.add_(torch.randn_like(parameter) / 4)
    return layer


def step(layer, weights, inputs, autocast=False, out=None):
    """Some rows are small enough for eps to matter, and in one the two terms of dX nearly cancel."""
    layer = copy.deepcopy(layer).to(weights)
    x = ((torch.randn(2, 4, WIDTH) + 0.5) * torch.logspace(-2, 1, 4)[:, None]).to(inputs).requires_grad_()
    with conformance.shadow(layer, out=out) as report:
        with torch.autocast("cpu", BF16, autocast):
            y = layer(x)
        dy = torch.randn_like(y)
        dy[0] = y[0].detach()
        # On a CPU, backward of torch's own 16-bit LayerNorm works in 16 bits, which is a finding.
        if y.dtype == FP32 or not isinstance(layer, nn.LayerNorm):
            y.backward(dy)
    return report


def assert_rounding(report, name):
    assert (report.ok, report.layers[""].not_judged) == (True, []), f"{name}: {report}"
    assert max(report.layers[""].resolution.values()) < 0.1, f"{name}: {report}"


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_rounding_in_every_precision(name, models):
    layer = build(imported(name, FAMILIES[name]))
    assert_rounding(step(layer, FP32, FP32), name)
    settings = [(BF16, BF16, False), (FP16, FP16, False), (FP32, BF16, True), (FP32, FP32, True)]
    if not isinstance(layer, nn.LayerNorm):  # which refuses this
        settings.append((BF16, FP32, True))
    for setting in settings:
        assert_rounding(step(layer, *setting), f"{name} {setting}")


def test_every_class_in_the_table_has_its_formula(sources):
    """Importing two hundred models takes minutes, so each distinct text is run by itself."""
    assert {name for name, *_ in sources} >= FAMILIES.keys() - {"Conv1D"}
    seen = set()
    for name, path, text in sources:
        key = TABLES["transformers"][name], re.sub(r'"""[\s\S]*?"""|#.*|\s', "", text.replace(name, ""))
        if key in seen or name in FAMILIES:
            continue
        seen.add(key)
        scope = {"__name__": "transformers.copy", "torch": torch, "nn": nn, "F": nn.functional}
        exec(compile(f"from __future__ import annotations\n{text}", path, "exec"), scope)
        layer = build(scope[name])
        assert_rounding(step(layer, FP32, FP32), name)
        assert_rounding(step(layer, BF16, BF16), name)


@pytest.mark.soak
def test_every_class_in_the_table_as_it_is_imported(sources):
    assert {name for name, *_ in sources} == TABLES["transformers"].keys() - {"Conv1D"}
    for name, path, _ in sources:
        layer = build(imported(name, path.parent.name, path.stem))
        assert_rounding(step(layer, FP32, FP32), name)
        assert_rounding(step(layer, BF16, BF16), name)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_patched_class_is_a_bug_whose_capture_replays(name, models, monkeypatch, tmp_path):
    cls = imported(name, FAMILIES[name])
    forward = cls.forward
    monkeypatch.setattr(cls, "forward", lambda self, x: 1.5 * forward(self, x))
    first = step(build(cls), BF16, BF16, out=tmp_path).first
    assert first.findings[0].pattern.startswith(
        ("off by a constant factor of 1.5", "off by a constant factor of 1.49")
    )
    saved = capture.load(first.capture)
    assert judge(saved).findings == first.findings
    if name not in (
        "OlmoLayerNorm",
        "CohereLayerNorm",
    ):  # the reference's LayerNorm always has both parameters
        assert run_again(saved, subjects.load("refimpl"), Device("cpu")).ok


@pytest.mark.parametrize("name", ["Conv1D", "LlamaRMSNorm", "T5LayerNorm"])
def test_a_subclass_with_a_wrong_gradient_is_a_bug(name, models):
    class Halves(imported(name, FAMILIES[name])):
        def forward(self, x):
            return super().forward(x / 2 + x.detach() / 2)

    Halves.__name__ = name
    assert [finding.tensor for finding in step(build(Halves), BF16, BF16).first.findings] == ["input.grad"]


def test_a_class_that_is_not_in_the_table_is_not_guessed_at(models):
    class LlamaRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.variance_epsilon = nn.Parameter(torch.ones(4)), 1e-6

    model = nn.ModuleList(
        [
            LlamaRMSNorm(),
            imported("ConvNextLayerNorm", "convnext")(4, data_format="channels_first"),
            imported("CohereLayerNorm", "cohere")((2, 4)),
        ]
    )
    with conformance.shadow(model, out=None) as report:
        model[1](torch.randn(2, 4, 4, 4))
    assert (list(report.layers), list(report.skipped)) == ([], ["0", "1", "2"])


def test_a_subclass_whose_forward_has_its_bases_formula_is_judged():
    torch.manual_seed(0)
    model = nn.Sequential(
        imported("FalconLinear", "falcon")(4, 8), imported("ConvNextLayerNorm", "convnext")(8)
    )
    with conformance.shadow(model, out=None) as report:
        model(torch.randn(3, 4)).sin().sum().backward()
    assert [layer.verdict for layer in report.layers.values()] == ["rounding", "rounding"]
