import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastimpl
from fastimpl import runtime
from fastimpl.runtime import CompileError, Kernel

SCALE = """#include "factor.cuh"
extern "C" __global__ void scale(float* x) { x[threadIdx.x] *= FACTOR; }
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "factor.cuh").write_text("#define FACTOR 3.0f\n")
    (tmp_path / "scale.cu").write_text(SCALE)
    return tmp_path / "scale.cu"


def test_one_compilation_gives_ptx_cubin_and_report(source):
    binary = Kernel(source, "scale").compile("sm_90a")
    assert ".target sm_90a" in binary.ptx
    assert '"scale.cu"' in binary.ptx
    assert ".ftz" not in binary.ptx
    assert binary.cubin.startswith(b"\x7fELF")
    assert binary.registers > 0
    assert (binary.spills, binary.stack, binary.static_shared) == (0, 0, 0)


def test_the_report_shows_a_stack_and_shared_memory():
    text = """template <int N> __global__ void pick(float* x, int i) {
      __shared__ float seen[N];
      float mine[N];
      for (int j = 0; j < N; ++j) mine[j] = x[j * i];
      seen[threadIdx.x] = mine[i];
      __syncthreads();
      x[0] = seen[i];
    }"""
    binary = Kernel(text, "pick<256>").compile("sm_80")
    assert (binary.stack, binary.static_shared) == (1024, 1024)


def test_a_changed_header_is_compiled_again(source):
    kernel = Kernel(source, "scale")
    assert "0f40400000" in kernel.compile("sm_80").ptx
    source.with_name("factor.cuh").write_text("#define FACTOR 5.0f\n")
    assert "0f40A00000" in kernel.compile("sm_80").ptx


def test_edits_reach_headers_and_end_with_their_block(source):
    kernel, seen = Kernel(source, "scale"), []
    with runtime.edit_sources(lambda name, text: seen.append(name) or text.replace("3.0f", "5.0f")):
        assert "0f40A00000" in kernel.compile("sm_80").ptx
    assert seen == ["scale.cu", "factor.cuh"]
    assert "0f40400000" in kernel.compile("sm_80").ptx


def test_cuda_headers_are_found():
    text = "#include <cuda_bf16.h>\n__global__ void narrow(__nv_bfloat16* y, float x) { *y = x; }"
    assert "cvt.rn.bf16.f32" in Kernel(text, "narrow").compile("sm_80").ptx


def test_the_usual_c_headers_and_cooperative_groups_can_be_included():
    text = """#include <cfloat>
#include <cstdint>
#include <math.h>
#include <stdint.h>
#include <cuda_runtime.h>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
namespace cg = cooperative_groups;
__global__ void greatest(float* x, std::int64_t n) {
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  const uint32_t i = threadIdx.x;
  const float most = cg::reduce(warp, i < n ? x[i] : -INFINITY, cg::greater<float>());
  if (i < n) x[i] = i == 1 ? FLT_MAX : i == 2 ? NAN : most;
}"""
    x = -torch.arange(1.0, 5.0)
    Kernel(text, "greatest")(1, 32, (x, 4))
    assert x.nan_to_num(7).tolist() == [-1, torch.finfo().max, 7, -1]


def test_a_compile_error_names_the_line(source):
    source.write_text(SCALE.replace("FACTOR;", "FACTR;"))
    with pytest.raises(CompileError, match=r"scale\.cu\(2\).*FACTR"):
        Kernel(source, "scale").compile("sm_80")


def test_a_warm_cache_needs_no_cupy_and_a_cold_one_says_what_to_install(source):
    Kernel(source, "scale").compile("sm_80")
    script = (
        "import sys; sys.modules['cupy'] = None\n"
        "from fastimpl.runtime import Kernel\n"
        "print(Kernel(sys.argv[1], 'scale').compile('sm_80').entry)\n"
        "Kernel(sys.argv[1], 'scale', {'NEVER_COMPILED': 1}).compile('sm_80')"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(fastimpl.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-c", script, source], capture_output=True, text=True, env=environment
    )
    assert done.stdout == "scale\n"
    assert "pip install cupy" in done.stderr


def test_the_simulated_architecture_is_read_each_time(monkeypatch):
    monkeypatch.delenv("FASTIMPL_SIM_ARCH", raising=False)
    assert runtime.target("cpu") == runtime.Target("sm_80", 4, simulated=True)
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_90a")
    assert runtime.target(torch.device("cpu")).arch == "sm_90a"
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "hopper")
    with pytest.raises(ValueError, match="FASTIMPL_SIM_ARCH"):
        runtime.target("cpu")


def test_skipped_launches_are_listed_and_not_compiled():
    kernel = Kernel("not C++", "nothing")
    with runtime.observe_launches(skip=True) as launches:
        kernel((2, 3), 32, [torch.zeros(1)], shared_mem=16)
        kernel((2, 0), 32, [torch.zeros(1)])
    assert launches == [runtime.Launch(kernel, (2, 3, 1), (32, 1, 1), 16)]


@pytest.mark.parametrize(
    ("given", "defines", "error", "words"),
    [
        (Path("scale.ptx"), {}, ValueError, "scale.ptx is PTX"),
        ("scale.ptx", {}, ValueError, "scale.ptx is PTX"),
        (SCALE.encode(), {}, TypeError, "or the path of a file, not bytes"),
        (SCALE, {"T": torch.bfloat16}, TypeError, "the macro T is torch.bfloat16"),
    ],
    ids=["a Path to PTX", "a name of PTX", "bytes", "a dtype"],
)
def test_what_is_not_cuda_source_is_named(given, defines, error, words):
    with pytest.raises(error, match=words):
        Kernel(given, "scale", defines)
