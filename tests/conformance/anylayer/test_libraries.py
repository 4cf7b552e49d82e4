"""Other people's ops go through `check` on the pretend GPU. `-s -m soak` prints the manual's table."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.peers import peer_folder

ROOT = Path(__file__).parents[3]
# For each file of ops: its peer, and the folder in it that holds the package.
LIBRARIES = {
    "liger_ops.py": ("liger-kernel", "src"),
    "fla_ops.py": ("fla-core", ""),
    "transformer_engine_ops.py": ("transformer-engine", ""),
}


def run(files, missing, *options):
    folders = [peer_folder(peer, missing) / inner for peer, inner in map(LIBRARIES.get, files)]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *folders])), "NVTE_PROJECT_BUILDING": "1"}
    paths = [Path(__file__).with_name("libraries") / file for file in files]
    command = [sys.executable, "-m", "conformance", "simulate", "--", sys.executable, "-m", "pytest"]
    command += ["-sv", "-p", "no:cacheprovider", *paths, *options]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode == 0


def test_a_sample(missing):
    run(["liger_ops.py"], missing, "-k", "swiglu or frozen")


@pytest.mark.soak
@pytest.mark.parametrize("file", LIBRARIES)
def test_every_op(file, missing):
    run([file], missing)
