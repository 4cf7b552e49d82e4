"""The timed suites, shrunk to run in the simulator, with a timer that makes its figures up."""

import pytest
import torch
from torch._functorch import config

from conformance.bench import bandwidth_suites, gemm_suites, peers, timing
from conformance.bench.timing import OURS, Measurement, Suite, Timing, Work


@pytest.fixture(autouse=True)
def _restored_compiler_setting():
    with config.patch(donated_buffer=True):
        yield


def twice_as_fast(runs):
    for run in runs.values():
        run()
    return {name: Timing(1e-3 if name == OURS else 2e-3, 1e-5) for name in runs}


@pytest.mark.parametrize("module", [gemm_suites, bandwidth_suites])
def test_every_work_passes_its_check_beside_every_peer(module, monkeypatch):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_90a")
    monkeypatch.setenv("FASTIMPL_SIM_CHECK", "0")
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(module, "transformer_engine", lambda: __import__("refimpl"))

    for suite in module.suites(
        torch.device("cpu"), lambda size: 3 if size == 64 else 16 * (1 + size // 4096 % 3)
    ):
        measurement = Measurement(suite, twice_as_fast)
        table = measurement.table
        assert not measurement.wrong, table.rows
        assert "did not run" not in table.note
        assert all(row.met or row.cells[-1] is None for row in table.rows)
        for peer in suite.peers:
            assert 2.0 in [row.cells[table.columns.index(f"x {peer}")] for row in table.rows]


def work(result, **changes):
    fields = {"peers": {"peer": lambda: list}, "amount": 2e9, "targets": {"peer": 2.5}} | changes
    return Work("work", list, lambda: [(torch.tensor([result]), torch.ones(1))], **fields)


def measure(work, timer=twice_as_fast):
    return Measurement(Suite("title", "TB/s", ["peer"], [work]), timer)


def test_a_row_has_the_ratio_and_says_whether_it_is_enough():
    (row,) = measure(work(1.0)).table.rows
    assert (row.cells, row.met) == (["work", 1000.0, 2.0, 10, 2.0, ">= 2.5 x peer"], False)


@pytest.mark.parametrize("result", [1.1, torch.nan])
def test_a_wrong_kernel_is_not_timed(result):
    measurement = measure(work(result), timer=None)
    assert measurement.wrong
    assert "NOT TIMED" in measurement.table.rows[0].cells[-1]


def test_a_missing_peer_is_named_and_meets_no_target():
    table = measure(work(1.0, peers={"peer": lambda: __import__("no_such_peer")})).table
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
    timings = timing.time_on_gpu({"run": lambda: clock.append(clock.pop() + next(durations))})
    assert timings["run"].device == 2e-3
