"""torch's DDP, FSDP2 and DTensor on two ranks."""

import os
import subprocess
import sys
from pathlib import Path

from conformance.layouts.comparison import compare


def test_each_kind_agrees_with_the_whole_model_and_a_missing_reduction_is_named(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = subprocess.run(
        [sys.executable, *torchrun, Path(__file__).with_name("torch_steps.py"), tmp_path],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    for kind in ("ddp", "fsdp2", "dtensor"):
        result = compare(tmp_path / "whole", tmp_path / kind)
        assert result.verdict == "6 gradients agree to within rounding", kind
        assert not any(row.look for row in result.rows), kind
    assert "their mean is right" in compare(tmp_path / "whole", tmp_path / "unreduced").culprit.look
    assert "is part of a flat parameter" in done.stdout
