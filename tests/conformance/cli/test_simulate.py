"""`conformance simulate`, as a user runs it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.virtual_gpu import settings

PROGRAMS = Path(__file__).parents[1] / "virtual_gpu"


def simulate(*arguments, folder=None, path=()):
    folders = [*path, Path(__file__).parents[3], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return subprocess.run(
        [sys.executable, "-m", "conformance", "simulate", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )


def test_a_program_without_torch_is_left_alone_and_keeps_its_status_and_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    program = "import sys, sitecustomize; print(sitecustomize.MINE, 'torch' in sys.modules); sys.exit(7)"
    ended = simulate("--", sys.executable, "-c", program, path=[tmp_path])
    assert (ended.returncode, ended.stdout) == (7, "True False\n")
    assert "simulation of sm_90a" in ended.stderr
    assert "no kernel was checked" in ended.stderr


def test_the_gpu_outlasts_the_programs_exit_handlers_and_then_goes_quietly():
    program = (
        "import atexit, sys; atexit.register(lambda: print(torch.ones(1, device='cuda').device));"
        "import torch; sys.kept = list(sys.modules.values())"
    )
    ended = simulate("--", sys.executable, "-c", program)
    assert ended.stdout == "cuda:0\n"
    assert "Traceback" not in ended.stderr


def test_a_signal_is_reported_as_by_a_shell():
    assert simulate("--", "sh", "-c", "kill -TERM $$").returncode == 143


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "sm_100", "--", "true"], "not 'sm_100'"),
        (["--", "no-such-program"], "cannot run no-such-program"),
        (["--", sys.executable, "-m", "conformance", "run"], "would take the pretend GPU for a real one"),
        (["script.py"], 'put "python" before a script'),
        ([], "Missing argument"),
    ],
)
def test_bad_usage(arguments, message):
    ended = simulate(*arguments)
    assert ended.returncode == 2
    assert message in ended.stderr


def test_a_users_tests_under_xdist(tmp_path):
    shutil.copy(PROGRAMS / "users_tests.py", tmp_path / "test_mine.py")
    ended = simulate("--arch", "sm_80", "--", sys.executable, "-m", "pytest", "-n1", "-rs", folder=tmp_path)
    assert ended.returncode == 1, ended.stdout + ended.stderr  # although pytest is content
    assert "2 passed, 1 skipped" in ended.stdout
    assert "cannot simulate: CUDA graphs" in ended.stdout
    assert re.search(r"^ +2 +1  fill$", ended.stderr, re.MULTILINE)
    assert "fill: out of bounds" in ended.stderr
    assert "only because it caught" in ended.stderr


@pytest.mark.parametrize(
    ("heading", "options", "own_status", "status"),
    [
        ("faults", [], 0, 1),
        ("faults", [], 7, 7),
        ("faults", ["--expect-faults"], 0, 0),
        ("waived", [], 0, 0),
    ],
)
def test_a_fault_that_was_caught_is_not_green_unless_it_was_expected(heading, options, own_status, status):
    entry = f"import json, os, sys; ledger = json.loads(os.environ[{settings.VARIABLE!r}])['ledger'];"
    entry += f"print(json.dumps([{heading!r}, 'fill', 'a race']), file=open(ledger, 'a'), flush=True)"
    assert (
        simulate(*options, "--", sys.executable, "-c", f"{entry}; sys.exit({own_status})").returncode
        == status
    )


def test_torchrun_with_nccl_ddp_dtensor_and_fsdp():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ended = simulate("--", *torchrun, *rendezvous, PROGRAMS / "two_ranks.py")
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("is done") == 2
    assert 'gloo stood in for "nccl"' in ended.stderr
