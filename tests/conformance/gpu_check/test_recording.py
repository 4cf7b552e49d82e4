"""The simulator is held to every recording in reports/published/."""

from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import conformance
from conformance.errors import UsageError
from conformance.gpu_check import recording
from conformance.gpu_check.assumptions import EXPERIMENTS
from conformance.gpu_check.recording import Recording

ROOT = Path(__file__).parents[3]
REPORTS = ROOT / "reports"


@pytest.fixture(autouse=True)
def _restored_architecture(monkeypatch):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_90a")


def objections_in(folder):
    paths = sorted(folder.rglob("*.safetensors"))
    return {path: recording.objections(recording.read(path)) for path in paths}


def test_the_simulator_agrees_with_every_published_recording():
    found = objections_in(REPORTS / "published")
    assert {path: objections for path, objections in found.items() if objections} == {}
    assert found


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    result = CliRunner(env={"FASTIMPL_SIM_ARCH": "sm_90a"}).invoke(
        recording.main, ["sim:sm_90a", str(folder)]
    )
    assert result.exit_code == 0, result.output
    return recording.read(folder / "rehearsal.safetensors")


def relabelled(rehearsal):
    tensors = {key: tensor.clone() for key, tensor in rehearsal.tensors.items()}
    return Recording(tensors, rehearsal.metadata | {"source": recording.GPU})


def as_from_a_gpu(rehearsal):
    """Made up: a GPU's `tanh.approx` is not correctly rounded."""
    made_up = relabelled(rehearsal)
    made_up.tensors["tanh.approx/out"][100:] *= 1 + 2**-13
    return made_up


def published(made_up, folder):
    (folder / "h100").mkdir(exist_ok=True)
    made_up.write(folder / "h100" / "recording.safetensors")
    (objections,) = objections_in(folder).values()
    return objections


def test_the_experiments_reach_what_they_are_about(rehearsal):
    assert sorted(rehearsal.experiments) == sorted(EXPERIMENTS)
    tiny = torch.finfo(torch.float32).tiny
    for name in EXPERIMENTS:
        first, out = rehearsal.tensors[f"{name}/0"], rehearsal.tensors[f"{name}/out"]
        if name.endswith("overflow"):
            assert 0.1 < out.isinf().float().mean() < 0.9
        elif name.endswith("underflow"):
            assert ((out != 0) & (out.abs() < tiny)).float().mean() > 0.5
        elif name.endswith("accumulator"):
            assert first.all()
        elif name.endswith("subnormals"):
            assert ((first.abs() < tiny) | (out.abs() < tiny)).float().mean() > 0.5


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if "mma" in name])
def test_a_tensor_core_experiment_computes_its_product(name, rehearsal):
    c, a, b, out = (rehearsal.tensors[f"{name}/{key}"] for key in (0, 1, 2, "out"))
    types = {
        "e4m3": torch.float8_e4m3fn,
        "e5m2": torch.float8_e5m2,
        "f16": torch.float16,
        "tf32": torch.float32,
    }
    a_type, b_type = (types.get(word, torch.bfloat16) for word in name.split()[1].split("."))
    a, b = a.view(a_type).double(), b.view(b_type).double().mT
    error = (out - (c + a @ b)).abs() / (c.abs() + a.abs() @ b.abs())
    assert error[out.isfinite()].max() < torch.finfo(torch.bfloat16).eps


def test_a_recording_within_the_documented_errors_passes(rehearsal, tmp_path):
    assert published(as_from_a_gpu(rehearsal), tmp_path) == []


@pytest.mark.parametrize(
    ("name", "ulps"),
    [
        ("wgmma e4m3.e4m3 with an accumulator", 1),
        ("mma bf16.bf16 overflow", -1),
        ("bulk reduction of subnormals", 1),
        ("rcp.approx.ftz", 4),
    ],
)
def test_one_doctored_value_fails(name, ulps, rehearsal, tmp_path):
    doctored = as_from_a_gpu(rehearsal)
    doctored.tensors[f"{name}/out"].view(torch.int32).view(-1)[77] += ulps
    (objection,) = published(doctored, tmp_path)
    assert objection.startswith(f"{name}: in 1 of")


def test_a_finite_value_for_an_infinite_one_fails(rehearsal, tmp_path):
    doctored = as_from_a_gpu(rehearsal)
    doctored.tensors["ex2.approx/out"].nan_to_num_(nan=torch.nan)
    assert published(doctored, tmp_path)[0].startswith("ex2.approx: in ")


def test_a_rehearsal_never_passes_for_a_gpu(rehearsal, tmp_path):
    assert "it is a rehearsal" in published(rehearsal, tmp_path)[0]
    assert "nothing shows that a GPU made it" in published(relabelled(rehearsal), tmp_path)[0]
    assert "nothing shows" in published(Recording({}, relabelled(rehearsal).metadata), tmp_path)[0]


@pytest.mark.parametrize(
    ("tensors", "metadata", "reason"),
    [
        ({}, {"format": "2"}, "newer than this release"),
        ({}, {"format": "one"}, "invalid literal"),
        ({"frobnicate/out": torch.ones(1)}, {}, "no experiment 'frobnicate'"),
    ],
)
def test_what_cannot_be_replayed_is_refused(tensors, metadata, reason, rehearsal, tmp_path):
    with pytest.raises(UsageError, match=reason):
        published(Recording(tensors, rehearsal.metadata | metadata), tmp_path)


def test_a_gpu_that_is_only_simulated_is_not_recorded(tmp_path):
    with conformance.simulate(), pytest.raises(UsageError, match="only simulated"):
        recording.main(["cuda:0", str(tmp_path)])
    assert not list(tmp_path.iterdir())


def test_the_stored_sample_of_version_1_replays():
    sample = recording.read(ROOT / "tests" / "formats" / "version1" / "rehearsal.safetensors")
    assert [sample.disagreement(name) for name in sample.experiments] == [None]
