"""The figures that need no GPU. A change that misses one does not land."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import fastimpl.kernels
from conformance.bench import compiled, traffic
from conformance.cli import main
from conformance.report import attachments
from fastimpl import runtime
from fastimpl.kernels import norm


def missed(tables):
    return [row.cells for table in tables for row in table.rows if row.met is False]


def test_every_kernel_compiles_cleanly_to_its_fast_instructions():
    kernels, instructions = compiled.tables()
    assert not missed([kernels, instructions])
    assert all(row.met for row in instructions.rows)


def test_every_entry_in_the_sources_is_listed():
    listed = {compiled.family_of(kernel) for kernel in compiled.shipped()}
    for source in Path(fastimpl.kernels.__file__).parent.rglob("*.cu"):
        text = re.sub(r"__(launch_bounds|cluster_dims)__\(.*?\)", "", source.read_text())
        assert set(re.findall(r"__global__\s+void\s+(\w+)", text)) <= listed, source.name


def test_a_spill_and_a_missing_instruction_are_seen():
    kernel = next(
        kernel for kernel in compiled.shipped() if kernel.name == "norm_backward<Bf16, false, true>"
    )
    with runtime.edit_sources(
        lambda name, text: text.replace("__launch_bounds__(512, 1)", "__launch_bounds__(512, 4)")
    ):
        cramped = kernel.compile("sm_90a")
    assert "spills" in compiled.problems(cramped)[0]
    sound = next(kernel for kernel in compiled.shipped() if kernel.name == "gemm_wgmma").compile("sm_90a")
    nvdisasm = compiled.find_tool("nvdisasm")
    assert compiled.missing_instructions("gemm_wgmma", [sound, cramped, sound], nvdisasm) == ["HGMMA", "TMA"]


def test_the_command_writes_the_traffic_figures_and_they_are_met(tmp_path):
    result = CliRunner().invoke(main, ["bench", "--only", "traffic", "--out", str(tmp_path)])
    bench = attachments.read(attachments.Bench, tmp_path / "bench.json")
    assert not missed(bench.tables)
    assert sum(row.met is True for table in bench.tables for row in table.rows) > 30
    assert result.exit_code == 0
    assert "Memory traffic" in result.output


def test_norm_backward_fills_every_sm_and_too_few_blocks_are_a_miss(monkeypatch):
    assert [row.met for row in traffic.norm_blocks_table().rows] == [True] * 6
    monkeypatch.setattr(norm, "_plan_backward", norm._plan_backward.__wrapped__)
    monkeypatch.setattr(norm, "_ROWS_FOR_A_WAVE", 1025)
    assert [row.met for row in traffic.norm_blocks_table().rows] == [False] * 6


def test_a_missed_figure_fails_the_command(tmp_path, monkeypatch):
    jobs = [job for job in traffic._jobs() if job.name == "quantize both ways, MXFP8"]
    monkeypatch.setattr(traffic, "_jobs", lambda: jobs)
    monkeypatch.setattr(traffic, "_gemms", list)
    with runtime.edit_sources(lambda name, text: text.replace(" ^ row / kRunSize)", ")")):
        result = CliRunner().invoke(main, ["bench", "--only", "traffic", "--out", str(tmp_path)])
    assert (result.exit_code, "MISSED" in result.output) == (1, True)
    assert json.loads((tmp_path / "bench.json").read_text())["tables"][0]["rows"][0]["cells"][3] > 0


@pytest.mark.parametrize(("device", "reason"), [("cpu", "must be a GPU"), ("cuda:99", "no cuda:99")])
def test_only_a_gpu_is_timed(tmp_path, device, reason):
    result = CliRunner().invoke(main, ["bench", "--device", device, "--out", str(tmp_path)])
    assert (result.exit_code, reason in result.output) == (2, True)
    assert not list(tmp_path.iterdir())
