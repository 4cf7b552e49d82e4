"""How a case ends. That faults are caught, and variants are not, is tested with the fault catalogue."""

import gc
import importlib
import numbers
import sys
import weakref
from types import SimpleNamespace

import filelock
import pytest
import torch

import refimpl
from conformance.cases import parse, plan
from conformance.devices import Device, default_devices, parse_device, require_match
from conformance.engine import run_case
from conformance.engine.drive import capacity
from conformance.engine.signals import Skipped
from conformance.errors import UsageError
from conformance.subjects import Subject, from_module, load
from fastimpl.simulator import CannotSimulate, KernelFault

CPU = Device("cpu")


def run(case_id, linear=refimpl.Linear, name="theirs", **declared):
    return run_case(parse(case_id), Subject(name, SimpleNamespace(Linear=linear), **declared), CPU)


def with_forward(forward):
    return type(
        "Linear",
        (refimpl.Linear,),
        {"forward": lambda self, x: forward(self, x, super(type(self), self).forward)},
    )


def test_the_reference_conforms():
    subject = load("refimpl")
    records = [run_case(case, subject, CPU) for case in plan("quick")[::3]]
    assert [(r.case, r.findings, r.message) for r in records if r.outcome != "pass"] == []


def test_a_record_says_what_was_checked_and_how_much_of_each_bound_was_used():
    record = run("Linear:dtype-fp32")
    assert 0 < record.checked["VAL-1"] < 1
    assert record.checked["MEM-1"] is None
    assert "MG-6" not in record.checked
    assert run("Linear:data-integers").checked["VAL-1"] is None


@pytest.mark.parametrize(
    "case_id", ["Linear:delay-each:recipe-block", "Linear:fused:attach-getter:flags-flag:hook"]
)
def test_a_finished_case_keeps_no_layer_alive(case_id):
    layers = weakref.WeakSet()

    def linear(*sizes, **options):
        layers.add(layer := refimpl.Linear(*sizes, **options))
        return layer

    subject = Subject("theirs", SimpleNamespace(**vars(refimpl) | {"Linear": linear}))
    with refimpl.record():  # whose hooks hold the layer, as many a subject's graph does
        assert run_case(parse(case_id), subject, CPU).outcome == "pass"
    gc.collect()
    assert not layers


def test_the_digest_follows_the_bits():
    assert run("Linear").digest == run("Linear").digest != run("Linear:seed-1").digest


class Minimal(torch.nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)


@pytest.mark.parametrize(
    ("case_id", "outcome", "reason"),
    [
        ("Linear:dtype-fp32", "pass", ""),
        ("Linear", "unsupported", "params_dtype"),
        ("Linear:dtype-fp32:first-once", "unsupported", "is_first_microbatch"),
        ("Linear:dtype-fp32:recipe-mx", "unsupported", "no autocast"),
        ("RMSNorm", "unsupported", "no RMSNorm"),
        ("Linear:dtype-fp32:stream-side", "skipped", "needs a GPU"),
    ],
)
def test_only_the_options_that_a_case_needs_are_passed(case_id, outcome, reason):
    record = run(case_id, Minimal)
    assert record.outcome == outcome
    assert reason in record.message
    assert bool(record.checked) == (outcome == "pass")


class Forgetful(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())


def pass_on(self, x, forward):
    try:
        return x & x
    except NotImplementedError:
        raise


def refuse(self, x, forward):
    raise NotImplementedError("no such option here")


@pytest.mark.parametrize(
    ("linear", "outcome"),
    [
        (with_forward(refuse), "unsupported"),
        (with_forward(lambda self, x, forward: forward(x.to("meta").cpu())), "error"),
        (with_forward(lambda self, x, forward: Forgetful.apply(forward(x))), "error"),
        (lambda *sizes, **options: Minimal(*sizes, **options), "unsupported"),
        (lambda *sizes, params_dtype, **options: Minimal(*sizes, dtpye=params_dtype), "error"),
        (with_forward(lambda self, x, forward: x & x), "error"),
        (with_forward(lambda self, x, forward: x.to_sparse().cumsum(0)), "error"),
        (with_forward(lambda self, x, forward: torch.nn.Module()(x)), "error"),
        (with_forward(lambda self, x, forward: numbers.Complex.conjugate(1)), "error"),
        (with_forward(pass_on), "error"),
        (lambda *sizes, params_dtype, device: int("params_dtype"), "error"),
    ],
)
def test_a_slip_in_the_subject_is_no_refusal(linear, outcome):
    assert run("Linear", linear).outcome == outcome


LIBRARY = """
import torch

def lacking(*args, **options):
    raise NotImplementedError("not in this release")

class Layer(torch.nn.Module):
    def forward(self, x):
        return lacking(x)
"""


@pytest.mark.parametrize(
    ("installed", "linear", "outcome"),
    [
        (True, lambda library: with_forward(lambda self, x, forward: library.lacking(x)), "error"),
        (True, lambda library: with_forward(lambda self, x, forward: library.Layer()(x)), "unsupported"),
        (True, lambda library: library.lacking, "unsupported"),
        (False, lambda library: with_forward(lambda self, x, forward: library.lacking(x)), "unsupported"),
    ],
    ids=["a dependency", "an adapted layer", "the subject itself", "the user's project"],
)
def test_only_the_subjects_own_packages_can_refuse(installed, linear, outcome, tmp_path, monkeypatch):
    (tmp_path / "some_library.py").write_text(LIBRARY)
    if installed:
        (tmp_path / "some_library-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "some_library", raising=False)
    assert run("Linear", linear(importlib.import_module("some_library"))).outcome == outcome


def test_a_missing_kernel_in_a_second_backward_is_no_refusal():
    def hooked(self, x, forward):
        output, passes = forward(x), iter([torch.clone, torch.bitwise_not])
        output.register_hook(lambda grad: next(passes)(grad))
        return output

    record = run("Linear:schedule-retain", with_forward(hooked))
    assert (record.outcome, record.message.partition(":")[0]) == ("error", "NotImplementedError")


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (KernelFault("shared-memory race", "in a kernel"), "error"),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), "error"),
        (RuntimeError("the saved input was freed"), "unsupported"),
    ],
)
def test_a_kernels_fault_in_a_second_backward_is_no_refusal(error, outcome):
    passes = []

    def only_once(grad):
        if passes:
            raise error
        passes.append(grad)

    def forward(self, x, forward):
        y = forward(x)
        y.register_hook(only_once)
        return y

    assert run("Linear:schedule-retain", with_forward(forward)).outcome == outcome


def test_what_the_simulator_lacks_is_no_verdict_on_a_subject_but_ours():
    def unknown(self, x, forward):
        raise CannotSimulate("no such instruction")

    record = run("Linear", with_forward(unknown))
    assert (record.outcome, record.clauses, "no such instruction" in record.message) == ("skipped", [], True)
    assert run("Linear", with_forward(unknown), name="fastimpl").outcome == "error"


@pytest.mark.parametrize("no", [False, (False, "needs Blackwell")])
def test_a_recipe_that_the_subject_calls_unavailable_is_unsupported(no):
    module = SimpleNamespace(**vars(refimpl), is_mxfp8_available=lambda: no, is_fp8_available=lambda: True)
    found = [run_case(parse(f"Linear:recipe-{r}"), Subject("theirs", module), CPU) for r in ("mx", "current")]
    assert [record.outcome for record in found] == ["unsupported", "pass"]
    assert "is_mxfp8_available" in found[0].message


def test_a_clause_is_not_kept_by_a_tensor_that_is_wrong_under_another():
    case = parse("Linear:delay-each:micro-2")  # the first microbatch's gradient is right
    record = run_case(case, load("fault:P05-delayed-wgrad-assigned"), CPU)
    assert (record.clauses, "VAL-3" in record.checked, "VAL-1" in record.checked) == (["DW-3"], False, True)
    assert "VAL-3" in run(case.id).checked


def test_large_cases_take_turns_on_a_shared_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(capacity.tempfile, "gettempdir", lambda: str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda name: SimpleNamespace(uuid=name))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda name: (2**40, 2**40))
    case = parse("RMSNorm:rows-17:width-32768:repeat-4096")
    with capacity.room(case, Device("cuda:0")), capacity.room(case, Device("cuda:1")):
        locks = list(tmp_path.iterdir())
        assert len(locks) == 2
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(locks[0]).acquire(timeout=0)


def test_unsupported_is_a_failure_of_our_own_subjects():
    record = run("Linear", Minimal, name="fastimpl")
    assert (record.outcome, record.clauses) == ("fail", ["RUN-1"])


def test_declared_multiples_make_other_sizes_unsupported():
    assert run("Linear", multiple=16).outcome == "pass"
    assert run("Linear:rows-33", multiple=16).outcome == "unsupported"


def test_an_exception_is_an_error_that_names_its_place_and_leaves_torch_as_it_was():
    record = run("Linear:autocast-on", with_forward(lambda self, x, forward: 1 / 0))
    assert (record.outcome, record.clauses, record.findings[0].step) == ("error", ["RUN-1"], 2)
    assert record.message.startswith("ZeroDivisionError")
    assert "test_run_case.py" in record.message
    assert not torch.is_autocast_enabled("cpu")
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("forward", "clause", "pattern"),
    [
        (lambda self, x, forward: forward(x) * 0, "VAL-1", "all zeros"),
        (lambda self, x, forward: torch.empty_like(forward(x)), "VAL-1", "unwritten"),
        (lambda self, x, forward: forward(x) / 0, "VAL-1", "an infinity where a number is due"),
        (lambda self, x, forward: forward(x) * 0 / 0, "VAL-1", "NaN where a number is due"),
        (lambda self, x, forward: forward(x) * 1.25, "VAL-1", "constant factor of 1.25"),
        (lambda self, x, forward: torch.cat([forward(x)[:-2], forward(x)[:2]]), "VAL-1", "last rows only"),
        (lambda self, x, forward: (forward(x), x.data.zero_())[0], "MEM-1", ""),
        (lambda self, x, forward: forward(x).float(), "API-11", ""),
        (lambda self, x, forward: forward(x).flatten(), "API-8", ""),
        (lambda self, x, forward: (forward(x), None), "API-8", ""),
    ],
)
def test_a_lazy_answer_fails_and_is_described(forward, clause, pattern):
    record = run("Linear", with_forward(forward))
    assert (record.outcome, record.findings[0].clause) == ("fail", clause)
    assert pattern in record.findings[0].pattern
    assert any(not line.ok for line in record.steps)


def test_one_wrong_copy_among_repeated_rows_is_found():
    def spoil(self, x, forward):
        return forward(x).index_add(0, torch.tensor([70]), torch.full((1, 32), 2048.0, dtype=x.dtype))

    case_id = "Linear:rows-3:repeat-64:data-integers"
    assert run(case_id).outcome == "pass"
    (first, *_) = run(case_id, with_forward(spoil)).findings
    assert first.wrong.cells == ["0" * 32, "9" * 32, "0" * 32]


def test_a_case_that_does_not_fit_is_skipped_with_the_reason(monkeypatch):
    monkeypatch.setattr(capacity.psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))
    record = run("Linear:rows-17:width-32768:out-16:repeat-4096")
    assert record.outcome == "skipped"
    assert "GiB of memory, and 1.0 are free" in record.message


def test_a_real_models_gemm_is_left_to_a_gpu():
    case = parse("Linear:rows-512:width-4096:out-4096:repeat-4")
    with pytest.raises(Skipped, match="multiply-adds"), capacity.room(case, Device("sim:sm_90a")):
        pass


def test_the_simulators_hazard_checks_count_towards_a_cases_memory(monkeypatch):
    monkeypatch.setattr(capacity.psutil, "virtual_memory", lambda: SimpleNamespace(available=20 * 2**30))
    case, device = parse("RMSNorm:rows-17:width-32768:repeat-4096"), Device("sim:sm_80")
    monkeypatch.setenv("FASTIMPL_SIM_CHECK", "0")
    with capacity.room(case, device):
        monkeypatch.delenv("FASTIMPL_SIM_CHECK")
    with pytest.raises(Skipped, match="FASTIMPL_SIM_CHECK=0"), capacity.room(case, device):
        pass


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"claim": []}, "unknown key 'claim'"),
        ({"claims": ["fast"]}, "unknown claim"),
        ({"multiple": 0}, "valid"),
        ([], "dict"),
    ],
)
def test_a_bad_declaration_is_named(declared, cause):
    with pytest.raises(UsageError, match=cause):
        from_module("theirs", SimpleNamespace(CONFORMANCE=declared))


def test_a_file_that_cannot_be_imported_gets_one_line(tmp_path):
    (tmp_path / "torch.py").write_text("raise ValueError('one\\ntwo')")
    with pytest.raises(UsageError, match=r"ValueError: one two$"):
        load(str(tmp_path / "torch.py"))
    with pytest.raises(UsageError, match="no such file"):
        load(str(tmp_path / "absent.py"))


def test_a_record_cannot_misstate_where_it_ran(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    fast, ref = load("fastimpl"), load("refimpl")
    assert [device.name for device in default_devices(fast)] == ["sim:sm_80", "sim:sm_90a"]
    assert default_devices(ref) == [CPU]
    for subject, device in ((fast, "cpu"), (ref, "sim:sm_80")):
        with pytest.raises(UsageError, match="simulator"):
            require_match(subject, parse_device(device))


def test_a_rejected_keyword_is_unsupported_only_if_the_case_passed_it():
    assert run("Linear:fp8_grad", with_forward(lambda self, x, forward: forward(x))).outcome == "unsupported"
    slip = with_forward(lambda self, x, forward: forward(x, fp8_grads=True))
    assert run("Linear", slip).outcome == "error"
