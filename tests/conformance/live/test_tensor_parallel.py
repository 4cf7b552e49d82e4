"""Shadow mode on two ranks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from conformance import subjects
from conformance.devices import Device
from conformance.errors import UsageError
from conformance.live import capture
from conformance.live.judge import judge
from conformance.live.replay import run_again
from tests.conformance.runner.harness import environment
from tests.peers import peer_folder

SOUND = {name: ["rounding"] for name in ("qkv", "proj", "mlp", "head", "experts")}


def run_ranks(folder, *names, **variables):
    """What each rank found."""
    variables = environment() | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    script = [sys.executable, Path(__file__).with_name("two_ranks.py")]
    ranks = [
        subprocess.Popen([*script, rank, folder, *names], env=variables, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def assert_sound(ranks, name):
    for found in ranks:
        assert found[name] == dict.fromkeys({"replicated", "sequence", *found[name]}, SOUND)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_ranks(folder, "refimpl", "swapped", "trouble")


def scene(ranks, name):
    return [found["trouble"][name] for found in ranks]


def test_the_reference_is_rounding_on_each_rank(ranks):
    assert_sound(ranks, "refimpl")


def test_a_swapped_layer_keeps_its_group(ranks):
    assert [set(found["swapped"]) for found in ranks] == [{True}, {True}]


@pytest.mark.soak
def test_fp8_the_kernels_and_transformer_engine_are_rounding_on_each_rank(tmp_path, missing):
    peers = peer_folder("transformer-engine", missing).parent
    names = ("refimpl+", "fastimpl+", "transformer_engine_cpu")
    found = run_ranks(tmp_path, *names, LAYER_CONFORMANCE_PEERS=str(peers))
    for name in names:
        assert_sound(found, name)


@pytest.mark.parametrize("name", ["no sum", "no scatter"])
def test_a_missing_collective_is_named_in_each_layer_that_needs_it(ranks, name):
    for lines in scene(ranks, name):
        assert lines["proj"] == lines["mlp"] == ["bug", "output"]
        assert lines["head"] == ["bug", "input.grad"]
        assert "input.grad" in lines["qkv"]
        assert lines["experts"] == ["rounding"]


@pytest.mark.usefixtures("ranks")
def test_a_ranks_capture_replays_in_one_process(folder):
    paths = sorted(folder.glob("no */*.safetensors"))
    assert len(paths) == 16
    for path in paths:
        saved = capture.load(path)
        assert judge(saved).findings
        assert run_again(saved, subjects.load("refimpl"), Device("cpu")).ok


@pytest.mark.usefixtures("ranks")
def test_a_capture_without_the_other_ranks_part_is_refused(folder, tmp_path):
    saved = capture.load(next(folder.glob("no sum/proj*")))
    saved.given = {name: tensor for name, tensor in saved.given.items() if not name.endswith("/weight")}
    with pytest.raises(UsageError, match=r"given/rank\d/weight is missing"):
        capture.load(capture.save(saved, tmp_path))


def test_a_rank_that_has_diverged_or_cannot_judge_still_serves_the_other(ranks):
    assert scene(ranks, "one rank diverges") == [SOUND, SOUND | {"proj": ["bug", "output"]}]
    assert scene(ranks, "one rank raises") == [
        {"mlp": ["rounding", "rank 1 could not give its part of a call"]},
        {"mlp": ["not judged", "judging it raised MemoryError()"]},
    ]


def test_ranks_that_are_out_of_step_say_so_and_meet_again_in_the_next_block(ranks):
    first, second = scene(ranks, "other layers")
    for verdict, reason in (first["mlp"], second["proj"], scene(ranks, "one rank alone")[0]["mlp"]):
        assert (verdict, "shadow the same calls" in reason) == ("not judged", True)
    assert scene(ranks, "together again") == [{"mlp": ["rounding"]}] * 2
