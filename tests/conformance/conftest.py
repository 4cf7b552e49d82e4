import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MEGATRON = Path(os.environ.get("LAYER_CONFORMANCE_PEERS") or ROOT / ".peers") / "megatron-core"


@pytest.fixture(scope="session")
def megatron(missing):
    """Runs a script on so many ranks under `conformance simulate`, with Megatron-Core importable."""
    if not MEGATRON.is_dir():
        missing("megatron-core, from `make peers`")

    def run(implementation, ranks, script, *arguments, compiling=False):
        stand_in = ["--transformer-engine", implementation] if implementation else []
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        program = [sys.executable, *torchrun, f"--nproc-per-node={ranks}", "--", script, *arguments]
        variables = {"PYTHONPATH": f"{ROOT}{os.pathsep}{MEGATRON}", "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(
            [sys.executable, "-m", "conformance", "simulate", *stand_in, "--", *program],
            env=os.environ | variables | ({} if compiling else {"TORCH_COMPILE_DISABLE": "1"}),
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr[-6000:]
        return done

    return run
