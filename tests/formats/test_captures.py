"""A capture of format 2, which every later release must read."""

from pathlib import Path

from conformance.live import capture
from conformance.live.judge import judge
from conformance.live.observation import Sharding


def test_a_tensor_parallel_capture_is_read_and_judged():
    saved = capture.load(Path(__file__).with_name("version2") / "tensor_parallel.safetensors")
    assert saved.context.sharding == Sharding("row", 1, 2, sequence=True)
    assert [finding.tensor for finding in judge(saved).findings] == ["output"]
