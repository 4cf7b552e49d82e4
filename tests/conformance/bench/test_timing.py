"""The timed suites, shrunk to run in the simulator, with a timer that makes its figures up."""

import itertools

import pytest
import torch
from torch._functorch import config

from conformance.bench import (
    attention_suites,
    bandwidth_suites,
    gemm_suites,
    measuring,
    peers,
    step_suites,
    timing,
)
from conformance.bench.timing import OURS, Entry, Suite, Timing, Work


@pytest.fixture(autouse=True)
def _restored_compiler_setting():
    with config.patch(donated_buffer=True):
        yield


def twice_as_fast(runs):
    for run in runs.values():
        run()
    return {name: Timing(1e-3 if name == OURS else 2e-3, 1e-5) for name in runs}


def measure(part, gpu, monkeypatch, timer=twice_as_fast):
    """The finished tables, and whether a row failed."""
    monkeypatch.setattr(timing, "device_times", timer)
    monkeypatch.setattr(timing, "wall_times", timer)
    progress = list(measuring.tables(part, gpu, "", []))
    return list({table.title: table for table, _ in progress}.values()), any(bad for _, bad in progress)


def addmm_as_on_cuda(old, a, b, out_dtype, *, out):
    """Torch has this overload only for CUDA, where it takes no part in autograd."""
    assert (old.dtype, out.dtype, out_dtype, b.dtype) == (*[torch.float32] * 3, a.dtype)
    return torch.add(old, a.float() @ b.float(), out=out)


def scaled_mm_as_on_cuda(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
    """With the layouts that torch 2.11 demands for per-tensor scales, and for 1x128 by 128x128."""
    assert a.stride(1) == b.stride(0) == 1
    if not scale_a.numel() == scale_b.numel() == 1:
        (m, k), n = a.shape, b.shape[1]
        assert (scale_a.shape, scale_b.shape) == ((m, -(-k // 128)), (-(-k // 128), -(-n // 128)))
        assert scale_a.T.is_contiguous()
        assert scale_b.T.is_contiguous()
        scale_a = scale_a.repeat_interleave(128, 1)[:, :k]
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:k, :n]
    return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)


@pytest.mark.parametrize("part", measuring.PARTS)
def test_every_work_passes_its_check_beside_every_peer(part, pretend_gpu, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch, "addmm", addmm_as_on_cuda)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm_as_on_cuda)
    monkeypatch.setattr(bandwidth_suites, "_NORM_SHAPES", ((32, 48),))
    for name in ("cuDNN", "efficient"):  # which the CPU lacks
        monkeypatch.setitem(attention_suites.BACKENDS, name, attention_suites.BACKENDS["math"])
    for module in (step_suites, bandwidth_suites):
        monkeypatch.setattr(module, "transformer_engine", lambda: __import__("refimpl"))

    tables, failed = measure(measuring.PARTS[part], pretend_gpu, monkeypatch)
    assert not failed, [row for table in tables for row in table.rows if row.met is False]
    for table in tables:
        assert "did not run" not in table.note
        assert all(row.met or row.cells[-1] is None for row in table.rows)
        for index, column in enumerate(table.columns):
            if column.startswith("x ") and (table.title, column) != ("Norms backward, bf16", "x TE"):
                assert 2.0 in [row.cells[index] for row in table.rows], (table.title, column)


@pytest.mark.parametrize("mode", ["per tensor", "fast accumulation", "blockwise"])
def test_an_fp8_peer_multiplies_what_we_do(mode, pretend_gpu, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm_as_on_cuda)
    (entry,) = gemm_suites.fp8_suite(torch.device("cpu"), mode, [(16, 256, 384)]).entries
    work = entry.build(*entry.shape)
    (build,) = work.peers.values()
    assert timing.check([(work.ours(), build()())], work.precision) is None


def one_table(*results, **changes):
    """A part with a row for each result, which may be an error to raise."""

    def build(index):
        if isinstance(results[index], Exception):
            raise results[index]
        fields = {"peers": {"peer": lambda: list}, "amount": 2e9, "targets": {"peer": 2.5}} | changes
        return Work(list, lambda: [(torch.tensor([results[index]]), torch.ones(1))], **fields)

    entries = [Entry("work", (i,), lambda _, i=i: build(i)) for i in range(len(results))]
    return lambda device: [Suite("title", "TB/s", ["peer"], entries)]


def test_a_row_has_the_ratio_and_says_whether_it_is_enough(pretend_gpu, monkeypatch):
    (table,), failed = measure(one_table(1.0), pretend_gpu, monkeypatch)
    assert table.rows[0].cells == ["work 0", 1000.0, 2.0, 10, 2.0, ">= 2.5 x peer"]
    assert (table.rows[0].met, failed) == (False, False)


@pytest.mark.parametrize("result", [1.1, torch.nan, RuntimeError("an illegal address")])
def test_a_wrong_kernel_is_not_timed_and_the_next_is(result, pretend_gpu, monkeypatch):
    (table,), failed = measure(one_table(result, 1.0), pretend_gpu, monkeypatch)
    assert failed
    assert table.rows[0].cells[1:-1] == [None] * 4
    assert "NOT TIMED" in table.rows[0].cells[-1]
    assert table.rows[1].cells[1] == 1000.0


def test_kernels_that_keep_failing_are_given_up_and_it_is_said(pretend_gpu, monkeypatch):
    (table,), _ = measure(one_table(OSError("first"), OSError("second"), 1.0), pretend_gpu, monkeypatch)
    assert [row.cells[-1].removeprefix("NOT TIMED: ") for row in table.rows] == [
        "OSError: first",
        "OSError: second",
        "not run, since the same kernels have failed before",
    ]


def test_a_missing_peer_is_named_and_meets_no_target(pretend_gpu, monkeypatch):
    part = one_table(1.0, peers={"peer": lambda: __import__("no_such_peer")})
    (table,), _ = measure(part, pretend_gpu, monkeypatch)
    assert table.rows[0].met is None
    assert "peer did not run: ModuleNotFoundError" in table.note


def test_a_compiled_peer_can_repeat_its_backward_pass(monkeypatch):
    compile_for_real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile_for_real(f, backend="aot_eager", **options)
    )

    x = torch.ones(3, requires_grad=True)
    y = peers.compiled(lambda x: (2 * x).square())(x)
    assert [torch.autograd.grad(y, x, x, retain_graph=True)[0].tolist() for _ in range(2)] == [[8, 8, 8]] * 2


def test_the_gpu_timer_takes_the_median_between_its_events(monkeypatch):
    clock, durations = [0.0], iter([0] * 3 + [900] + [2] * 99)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = clock[0]

        def elapsed_time(self, end):
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: clock.append(clock.pop() + 50))
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: torch.zeros(1))
    timings = timing.device_times({"run": lambda: clock.append(clock.pop() + next(durations))})
    assert timings["run"].seconds == 2e-3


def test_wall_time_includes_the_wait_for_the_device(monkeypatch):
    clock, durations = [0.0], itertools.chain([900], itertools.repeat(2))
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: clock.append(clock.pop() + 30))
    timings = timing.wall_times({"run": lambda: clock.append(clock.pop() + next(durations))})
    assert timings["run"] == Timing(seconds=2 + 30 / 10, host=2)
