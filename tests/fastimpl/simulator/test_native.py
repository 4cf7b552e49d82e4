import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from fastimpl.simulator import BuildError, native
from tests.fastimpl.simulator.compilers import cuda_kernel


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYER_CONFORMANCE_CACHE", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)


@pytest.mark.usefixtures("empty_cache")
def test_with_no_compiler_the_message_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match=r"needs a C\+\+ compiler.*apt install g\+\+"):
        native.build()


@pytest.mark.usefixtures("empty_cache")
def test_a_compiler_that_fails_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(BuildError, match=r"false could not build the simulator.*C\+\+20"):
        native.build()


def test_a_cached_engine_needs_no_compiler(monkeypatch, tmp_path):
    built = native.build()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert native.build() == built


def test_threads_can_launch_one_function_at_once():
    kernel = cuda_kernel("ordinary.cu", "tree_sum")

    def total(n):
        result = torch.zeros(1)
        kernel((8,), (256,), (torch.ones(n), np.int32(n), result), shared_mem=1024)
        return result.item()

    sizes = range(50_000, 50_016)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, sizes)) == list(sizes)


@pytest.mark.soak
@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors have one vector width")
@pytest.mark.parametrize("processor", ["x86-64", "haswell"])
def test_narrower_vector_units_give_the_same_bits(processor):
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in ("tensor_core", "instructions")]
    environment = os.environ | {"CXX": f"g++ -march={processor}"}
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", *files], env=environment).returncode == 0
