"""Captures, whole and damaged, and `conformance replay`."""

import json
import sys

import pytest
import safetensors
import safetensors.torch
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import conformance
import refimpl
from conformance.cli import main
from conformance.errors import UsageError
from conformance.layers.kinds.norm import RMSNorm
from conformance.live import capture
from conformance.live.judge import judge
from conformance.live.observation import Context, Observation
from tests.conformance.live import planted

pytestmark = pytest.mark.filterwarnings("ignore:shadow mode")
thoroughly = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def diverge(folder, fault=planted.Overwrites, **options):
    model = planted.Block(refimpl, torch.bfloat16, fuse_wgrad_accumulation=True, **options)
    model.proj.__class__ = fault
    with conformance.shadow(model, layers="proj", out=folder) as report:
        planted.train(model, torch.bfloat16)
    return report


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return diverge(tmp_path_factory.mktemp("captures")).first.capture


def replay(*arguments):
    result = CliRunner().invoke(main, ["replay", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


def rewritten(path, edit):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors, context = safetensors.torch.load_file(path), json.loads(metadata["context"])
    edit(metadata, context, tensors)
    other = path.with_name("edited.safetensors")
    safetensors.torch.save_file(tensors, other, metadata | {"context": json.dumps(context)})
    return other


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ("Overwrites", {}),
        ("Overwrites", {"delay_wgrad_compute": True}),
        ("NeverOverwrites", {}),
        ("LastRow", {}),
        ("ForgetsFlag", {}),
    ],
)
def test_replay_repeats_the_divergence_and_a_correct_subject_passes(tmp_path, fault, options):
    first = diverge(tmp_path, getattr(planted, fault), **options).first
    path, first.capture = first.capture, None
    status, output = replay(path)
    assert (status, str(first) in output) == (1, True)
    subject = tmp_path / "faulty.py"
    subject.write_text(f"from tests.conformance.live.planted import {fault} as Linear\n")
    status, output = replay(path, subject)
    assert (status, output.count(str(first))) == (1, 2)
    assert replay(path, "refimpl")[0] == 0


def test_replay_runs_kernels_in_the_simulator(saved):
    status, output = replay(saved, "fastimpl", "--devices", "sim:sm_80")
    assert (status, "fastimpl on sim:sm_80 (simulated)\nrounding" in output) == (0, True)


def test_what_the_file_names_is_only_text(saved, tmp_path, monkeypatch):
    (tmp_path / "named_in_a_capture.py").write_text("class Linear: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    edit = {"source": "named_in_a_capture.Linear", "layer": "a\x1b[2Jb", "device": "cuda:7"}
    status, output = replay(rewritten(saved, lambda _, context, __: context.update(edit)))
    assert (status, "named_in_a_capture" in sys.modules, "\x1b" in output) == (1, False, False)


def test_a_capture_never_replaces_a_file_and_a_failure_to_save_is_a_warning(tmp_path, monkeypatch):
    paths = {diverge(tmp_path).first.capture.name for _ in range(2)}
    assert paths == {"proj-step2-backward.safetensors", "proj-step2-backward-2.safetensors"}
    report = diverge(tmp_path / min(paths))
    assert (report.first.capture, "cannot write" in report.warnings[0]) == (None, True)
    monkeypatch.setattr(capture, "SIZE_LIMIT", 1000)
    assert "at most" in diverge(tmp_path).warnings[0]
    assert "at most" in replay(tmp_path / min(paths))[1]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda m, c, t: m.update(format="3"), "format '3'"),
        (lambda m, c, t: m.pop("kind"), "not a capture"),
        (lambda m, c, t: c["spec"].update(kind="os.system"), "spec.kind"),
        (lambda m, c, t: c.update(splits=[2**40]), "does not fit [1099511627776, 16]"),
        (lambda m, c, t: c["spec"].update(shape=[2**62] * 300), "context.spec: it has too many dimensions"),
        (
            lambda m, c, t: c.update(fp8={"recipe": "delayed", "format": "E4M3", "other_scales": True}),
            "no other scales",
        ),
        (lambda m, c, t: t.pop("given/weight"), "given/weight is missing"),
        (
            lambda m, c, t: t.update({"given/bias": torch.zeros(16, dtype=torch.int8)}),
            "given/bias has the dtype",
        ),
    ],
)
def test_a_bad_capture_is_refused_with_its_cause(saved, edit, cause):
    status, output = replay(rewritten(saved, edit))
    assert (status, cause in output, output.count("\n")) == (2, True, 1), output


def test_a_vast_layer_with_no_rows_is_refused_before_memory_is_taken(tmp_path):
    empty = torch.zeros(0, 2**50)
    context = Context("norm", "", RMSNorm([2**50], affine=False), "forward", 1, "fp32", [0])
    status, output = replay(capture.save(Observation(context, {"input": empty}, {"output": empty}), tmp_path))
    assert (status, "GiB of memory" in output, output.count("\n")) == (2, True, 2), output


def test_replay_builds_a_layer_that_takes_no_device(tmp_path):
    layer = planted.LastRow(4, 4, device="cpu")
    with conformance.shadow(layer, out=tmp_path) as report:
        layer(torch.ones(6, 4))
    subject = tmp_path / "plain.py"
    subject.write_text("import torch\ndef Linear(width, out):\n    return torch.nn.Linear(width, out)\n")
    status, output = replay(report.first.capture, subject, "--devices", "cpu")
    assert status == 0, output


class NarrowNorm(refimpl.RMSNorm):
    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype) * self.weight


def test_a_declared_rounding_is_no_divergence(tmp_path, monkeypatch):
    torch.manual_seed(0)
    layer, x = NarrowNorm(32, params_dtype=torch.bfloat16, device="cpu"), torch.randn(8, 32).bfloat16()
    layer.weight.data.normal_()
    with conformance.shadow(layer, out=tmp_path) as undeclared:
        layer(x)
    subject = tmp_path / "narrow.py"
    subject.write_text(
        "from tests.conformance.live.test_capture import NarrowNorm as RMSNorm\n"
        "CONFORMANCE = {'narrow_affine': True}\n"
    )
    assert replay(undeclared.first.capture, subject, "--devices", "cpu")[0] == 0
    monkeypatch.setattr(sys.modules[__name__], "CONFORMANCE", {"narrow_affine": True}, raising=False)
    with conformance.shadow(layer, out=None) as declared:
        layer(x.requires_grad_()).backward(torch.randn_like(x))
    assert declared.ok, declared


def test_bad_arguments(saved, tmp_path):
    torch.save({"a": 1}, tmp_path / "pickle.pt")
    for arguments, cause in [
        ([tmp_path / "pickle.pt"], "not a readable safetensors file"),
        ([tmp_path / "absent"], "No such file"),
        ([tmp_path], "not a regular file"),
        ([saved, "--devices", "cpu"], "name a subject"),
        ([saved, "refimpl", "--devices", "cuda:999"], "there is no cuda:999"),
        ([saved, "torch_nn"], "rejects an option"),
    ]:
        status, output = replay(*arguments)
        assert (status, cause in output) == (2, True), output


def judged_or_refused(path):
    try:
        observation = capture.load(path)
    except UsageError as error:
        return str(path) in str(error)
    judgement = judge(observation)
    return bool(judgement.findings or judgement.resolution)


@thoroughly
@given(data=st.data())
def test_damaged_bytes_are_judged_or_refused(saved, data):
    content = bytearray(saved.read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    cut = data.draw(st.none() | st.integers(0, len(content) - 1))
    path = saved.with_name("damaged.safetensors")
    path.write_bytes(content[:cut])
    assert judged_or_refused(path)


WORDS = ["forward", "backward_dw", "GroupedLinear", "LayerNorm", "LayerNormMLP", "weight", "input", "fp32"]
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.sampled_from(WORDS)
)
VALUES = (
    SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.sampled_from(WORDS), SCALARS, max_size=2)
)


@thoroughly
@given(data=st.data())
def test_changed_fields_and_tensors_are_judged_or_refused(saved, data):
    def edit(_metadata, context, tensors):
        target = data.draw(st.sampled_from([context, context["spec"], context["handoffs"], tensors]))
        key = data.draw(st.sampled_from(sorted(target)))
        if data.draw(st.integers(0, 4)) == 0:
            del target[key]
        elif target is tensors:
            target[key] = torch.ones(data.draw(st.lists(st.sampled_from([0, 1, 6, 16, 96]), max_size=3)))
        else:
            target[key] = data.draw(VALUES)

    assert judged_or_refused(rewritten(saved, edit))
