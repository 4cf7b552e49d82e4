"""As much of gpu-check as can run without a GPU."""

import itertools
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from click.testing import CliRunner

from conformance.bench import compiled, measuring, tables
from conformance.cases import plan
from conformance.cli import main as conformance
from conformance.devices import parse_device
from conformance.gpu_check import __main__ as gpu_check
from conformance.gpu_check import bits, parts, probe, sample
from conformance.gpu_check.plan import STAGES, Phase, phases
from conformance.gpu_check.steps import Step, cores, run_together
from conformance.runner.selection import select
from fastimpl import runtime
from fastimpl.kernels import tuning
from fastimpl.kernels.gemm import pipeline, problem, split_k
from fastimpl.kernels.groups import Tables
from fastimpl.runtime import targets

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _simulated_hopper(monkeypatch):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_90a")


def python(name, code):
    return Step(name, [sys.executable, "-c", code])


def test_the_sample_launches_every_family_of_kernels_and_writes_every_element(monkeypatch):
    monkeypatch.setenv("FASTIMPL_SIM_CHECK", "0")
    with runtime.observe_launches() as launches:
        for item in sample.items():
            if "fp16" not in item.name:
                results = bits.run(item, parse_device("sim:sm_90a"))
                assert not any(result.float().isnan().any() for result in results), item.name
    families = set(map(compiled.family_of, compiled.shipped()))
    # Tables are written by a kernel only under graph capture, which the step named streams covers.
    assert families - {compiled.family_of(launch.kernel) for launch in launches} == {"write_table"}


def test_on_an_h100_the_sample_has_every_hopper_gemm_and_blocks_that_take_several(monkeypatch):
    """The tensors stay on the CPU, and the launches are planned for the GPU."""
    monkeypatch.setattr(targets, "gpu_target", lambda index: runtime.Target("sm_90a", 132, simulated=False))
    monkeypatch.setattr(pipeline, "target", lambda device: runtime.target("cuda:0"))
    monkeypatch.setattr(tuning, "plans", {})
    with runtime.observe_launches(skip=True) as launches:
        for item in sample.items():
            bits.run(item, parse_device("sim:sm_90a"))
    hopper = [launch for launch in launches if launch.kernel.name in ("gemm_wgmma", "gemm_fp8_wgmma")]
    shipped = {kernel for kernel in compiled.shipped() if kernel.name in ("gemm_wgmma", "gemm_fp8_wgmma")}
    assert {launch.kernel for launch in hopper} == shipped
    assert max(launch.grid[0] for launch in hopper) == targets.simulated_target().sms


def steps_on(device, folder, stages=STAGES):
    return {
        step.name: step for phase in phases(parse_device(device), folder, stages, 30) for step in phase.steps
    }


def test_a_gpu_gets_the_cases_that_only_it_can_run(tmp_path):
    options = dict(itertools.pairwise(steps_on("cuda:1", tmp_path)["streams"].command))
    assert (options["--devices"], options["--out"]) == ("cuda:1", str(tmp_path / "streams"))
    wanted = [case for case in plan("full") if case.stream == "side" or case.also == "graphed"]
    assert select(options["--level"], options["-k"]) == wanted


def test_each_sanitizer_gets_every_item_and_the_commands_have_their_options(tmp_path):
    steps = steps_on("cuda:0", tmp_path)
    for tool in ("memcheck", "racecheck", "synccheck"):
        families = {step.command[-1] for step in steps.values() if f"--tool={tool}" in step.command}
        assert families == {item.family for item in sample.items()}
    compared = [word for name in steps if name.startswith("bits") for word in steps[name].command]
    assert {f"--family={family}" for family in families} <= set(compared)
    for step in steps.values():
        module, name, *arguments = step.command[step.command.index("-m") + 1 :]
        group = conformance if module == "conformance" else parts.main
        group.get_command(None, name).make_context(name, arguments)


def test_the_suites_need_both_hopper_kernels_and_the_benchmark_only_the_16_bit_one(tmp_path):
    steps = steps_on("cuda:0", tmp_path)
    assert {name: set(step.probes) for name, step in steps.items() if step.probes} == {
        **{name: {"probe", "probe-fp8"} for name in ("suite", "streams")},
        **{f"bench-{part}": {"probe"} for part in measuring.PARTS},
    }
    assert {"probe", "probe-fp8"} <= steps.keys()


def test_what_is_timed_runs_alone(tmp_path):
    together = [phase.steps for phase in phases(parse_device("cuda:0"), tmp_path, STAGES, 30)]
    assert [len(steps) for steps in together if any("bench" in step.command for step in steps)] == [1] * 5


def test_one_wrong_bit_is_found(monkeypatch):
    device, run, calls = parse_device("sim:sm_90a"), bits.run, []
    assert bits._compare("norms 300 x 72, bf16", device) == "the same bits"

    def first_run_differs(item, device):
        results = run(item, device)
        if not calls:
            results[1].view(torch.int32)[7, 3] ^= 1
        calls.append(device)
        return results

    monkeypatch.setattr(bits, "run", first_run_differs)
    verdict = bits._compare("norms 300 x 72, fp32", device)
    bits._results.cache_clear()
    assert verdict.startswith("DIFFERENT: result 1, in 1 of 21600 elements; at [7, 3]")


def test_approximate_results_may_differ_by_ulps_and_no_more():
    x = torch.linspace(-3, 3, 50)
    assert bits.difference([x.nextafter(x + 1)], [x], approximate=True) is None
    assert bits.difference([x * 1.0001], [x], approximate=True)
    assert bits.difference([x * torch.nan], [x], approximate=True)


@pytest.mark.parametrize("name", probe.PROBES)
def test_a_probe_runs_a_hopper_kernel_and_sees_a_wrong_result(name, monkeypatch):
    monkeypatch.setenv("FASTIMPL_GEMM", "mma")
    monkeypatch.setenv("FASTIMPL_SIM_CHECK", "0")
    with runtime.observe_launches() as launches:
        assert probe.attempt(name, parse_device("sim:sm_90a")) is None
    assert all("wgmma" in launch.kernel.name for launch in launches)
    with runtime.observe_launches(skip=True):
        assert probe.attempt(name, parse_device("sim:sm_90a")).startswith("wrong in ")


def test_the_probes_experts_lie_far_enough_apart_to_use_the_last_dimension_of_a_map():
    matrices = list(torch.randn(4, 3, 8))
    first, *_, last = scattered = probe._scattered(matrices)
    assert all(map(torch.equal, scattered, matrices))
    operand = problem.matrices("weight", [first, last], 2, Tables(first.device))
    assert pipeline.matrix_map(operand)[0][-1] == 2


@pytest.mark.parametrize("log", ["", "wgmma.mma_async instructions are serialized"])
def test_compile_fails_if_this_machines_compiler_spoils_a_kernel(log, monkeypatch):
    binary = SimpleNamespace(arch="sm_90a", spills=0, stack=0, log=log)
    monkeypatch.setattr(compiled, "compile_all", lambda archs: {(split_k.SUM_SLICES, "sm_90a"): binary})
    result = CliRunner().invoke(parts.main, ["compile", "sim:sm_90a"])
    assert (result.exit_code, "wgmma is serialised" in result.output) == (int(bool(log)), bool(log))


def test_an_unlisted_architecture_compiles_the_portable_kernels(monkeypatch):
    monkeypatch.setattr(runtime.Kernel, "compile", lambda kernel, arch: arch)
    ada, ampere = ({kernel for kernel, _ in compiled.compile_all([arch])} for arch in ("sm_89", "sm_80"))
    assert ada == ampere != set()


def test_a_summary_says_when_no_case_was_judged(tmp_path):
    for stage in STAGES:
        steps = list(steps_on("cuda:0", tmp_path, [stage]).values())
        verdict = gpu_check.summary(parse_device("cuda:0"), steps, passed=True).splitlines()[-1]
        assert ("no case was judged" in verdict) == (stage != "check")


def test_a_step_that_fails_hangs_or_is_missing_costs_only_itself(tmp_path):
    hang = "import subprocess as s; p = s.Popen(['sleep', '600'], process_group=0); print(p.pid); p.wait()"
    steps = [
        python("hangs", hang),
        python("fails", "exit('no')"),
        Step("absent", ["/no/such"]),
        Step("silent", ["true"], must_print="done"),
        python("works", ""),
    ]
    steps[0].most_seconds = 4
    run_together(steps, tmp_path, 600)
    assert [step.outcome for step in steps] == [
        "FAILED: out of time",
        "FAILED: it exited with status 1",
        "FAILED: cannot start /no/such: No such file or directory",
        "FAILED: it stopped early",
        "passed",
    ]
    assert (tmp_path / "fails.log").read_text() == "no\n"
    grandchild, deadline = int((tmp_path / "hangs.log").read_text()), time.monotonic() + 30
    while any(p.pid == grandchild and p.info["status"] != "zombie" for p in psutil.process_iter(["status"])):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_steps_end_at_the_deadline_and_those_that_never_started_have_not_passed(tmp_path):
    steps = [Step(f"sleeps{index}", ["sleep", "600"]) for index in range(cores() + 2)]
    run_together(steps, tmp_path, 8)
    assert (steps[0].outcome, steps[-1].outcome) == ("FAILED: out of time", "not run")


@pytest.mark.parametrize("status", [0, 3])
def test_after_a_failed_probe_the_rest_runs_on_mma_and_the_check_still_fails(tmp_path, monkeypatch, status):
    monkeypatch.delenv("FASTIMPL_GEMM", raising=False)
    later = python("later", "import os; print(os.environ.get('FASTIMPL_GEMM'))")
    later.probes = ["probe"]
    steps = [Phase(1, [python("probe", f"exit({status})")]), Phase(1, [later])]
    monkeypatch.setattr(gpu_check.plan, "phases", lambda *arguments: steps)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *arguments: None)
    result = CliRunner().invoke(gpu_check.main, ["--device", "sim:sm_90a", "--archive", "--out", tmp_path])

    assert result.exit_code == min(status, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gpu-check-bench.tar.gz", "summary.txt"]
    summary = (tmp_path / "summary.txt").read_text()
    assert ["NOT passed" in summary, "FASTIMPL_GEMM=mma" in summary] == [status != 0] * 2
    assert "rehearsal" in summary.splitlines()[-1]
    with tarfile.open(tmp_path / "gpu-check-bench.tar.gz") as archive:
        assert archive.extractfile("gpu-check-bench/later.log").read() == (b"mma\n" if status else b"None\n")


def test_an_earlier_benchmark_is_not_shown_for_one_that_failed_to_start(tmp_path):
    (tmp_path / "bench-gemm").mkdir()
    for folder in (tmp_path, tmp_path / "bench-gemm"):
        tables.write(tables.Bench([tables.Table("earlier", [], [])]), folder)
    steps = [Phase(1, [Step("bench-gemm", ["false"])])]
    assert not gpu_check.check(parse_device("sim:sm_90a"), steps, tmp_path, 600, lambda: None)
    assert "earlier" not in (tmp_path / "bench.json").read_text()


def test_the_make_target_installs_nothing_and_says_that_it_needs_a_gpu(tmp_path):
    command = ["make", "ARGS=", "-s", "gpu-check", f"PYTHON={sys.executable}", f"OUT={tmp_path / 'a folder'}"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PIP_NO_INDEX": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode != 0
    assert "needs a GPU" in done.stderr
    assert "needs a GPU" in (tmp_path / "a folder" / "summary.txt").read_text()
