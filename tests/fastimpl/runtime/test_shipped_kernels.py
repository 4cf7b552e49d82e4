"""Every kernel that fastimpl ships, and a sample of the suite's cases, through the stand-in driver."""

import functools
import os
from unittest import mock

import pytest
import torch

from conformance import cases, subjects
from conformance.bench import compiled
from conformance.devices import Device
from conformance.engine import run_case
from conformance.gpu_check import sample
from fastimpl import runtime
from fastimpl.kernels import bias_grad, groups, quantize, tuning
from fastimpl.kernels.gemm import fp8
from tests.fastimpl.runtime.stand_in.driver import on_stand_in

CPU = torch.device("cpu")
HOPPER = ("sm_90a",)

# Cases of the quick level. The first ones are run in each variant that a tuning table could choose.
TUNABLE_CASES = (
    "Linear:pieces-equal",
    "GroupedLinear:dtype-fp16",
    "Linear:recipe-current:format-E4M3",
    "Linear:steps-3:recipe-delayed",
    "Linear:data-striped:recipe-block",
    "Linear:recipe-block:format-HYBRID",
)
# These write results that TMA cannot: rows that are not aligned, or fp16 from FP8.
OTHER_CASES = (
    "Linear:out-129:data-zeros",
    "Linear:rows-1:width-13:out-1",
    "GroupedLinear:fused:main-odd",
    "Linear:dtype-fp16:rows-1:width-65:out-1:dims-3:data-positive:x-strided:bias-off",
    "Linear:dtype-fp16:rows-160:width-160:data-select:steps-3:recipe-current",
    "Linear:dtype-fp16:rows-160:width-160:data-select:steps-3:recipe-block",
    "Linear:dtype-fp16:recipe-block:format-HYBRID",
)
# No case asks for fast accumulation, so these run with it switched on. Their sums are exact either way.
FAST_CASES = (
    "Linear:dtype-fp32:data-select:steps-3:recipe-current",
    "Linear:dtype-fp16:rows-160:width-160:data-select:steps-3:recipe-current",
)


def tables_under_capture(device):
    """A captured launch gets its tables from a kernel."""
    with mock.patch.object(groups, "ordering_stream", return_value=None):
        splits = groups.Splits([1, 0, 2] * 200, 600, device)
        return [bias_grad.bias_grad(torch.arange(4800.0).view(600, 8), torch.float32, splits)]


def fp16_casts(device):
    x = torch.linspace(-3, 3, 32 * 48, dtype=torch.float16).view(32, 48)
    rowwise = quantize.quantize(x, quantize.Quantizer(torch.float8_e4m3fn)).rowwise
    return [rowwise.data, quantize.dequantize(rowwise, x.dtype)]


def in_each_variant(run):
    """Calls `run` with the launchers' own choices, and then with each variant that they offered."""
    with tuning.observe_choices() as choices:
        run()
    for variant in dict.fromkeys(variant for choice in choices for variant in choice.variants):
        if any(variant != choice.chosen for choice in choices):
            with tuning.forced(variant):
                run()


def bits(tensors):
    return [
        None if t is None else t.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for t in tensors
    ]


@functools.cache
def hopper_gemms():
    return {
        kernel for kernel, archs in compiled.shipped().items() if archs == HOPPER and "gemm" in kernel.name
    }


def arrived(stand_in):
    return {arrival.kernel for arrival in stand_in.arrivals}


def assert_all_arrived(stand_in, kernels):
    assert kernels
    assert not (missed := kernels - arrived(stand_in)), f"never launched: {missed}"


@on_stand_in
def test_cases_that_reach_every_hopper_gemm_pass_through_the_driver(stand_in):
    subject, device = subjects.load("fastimpl"), Device("sim:sm_90a")
    quick = {case.id: case for case in cases.plan("quick")}
    os.environ["FASTIMPL_SIM_CHECK"] = "1"

    def passes(case_id):
        record = run_case(quick[case_id], subject, device)
        assert record.outcome == "pass", f"{case_id}: {record.message or record.findings}"

    def fast_fprop(*args, fprop=fp8.fprop, **keywords):
        return fprop(*args, **keywords | {"fast_accumulation": True})

    with runtime.observe_launches() as launches:
        for case_id in TUNABLE_CASES:
            in_each_variant(functools.partial(passes, case_id))
        for case_id in OTHER_CASES:
            passes(case_id)
        with mock.patch.object(fp8, "fprop", fast_fprop):
            for case_id in FAST_CASES:
                in_each_variant(functools.partial(passes, case_id))
    assert len(stand_in.arrivals) == len(launches)
    assert_all_arrived(stand_in, hopper_gemms())


@pytest.mark.parametrize(
    ("arch", "with_hopper"),
    [
        ("sm_90a", False),  # The test above has the others.
        pytest.param("sm_90a", True, marks=pytest.mark.soak),
        pytest.param("sm_80", True, marks=pytest.mark.soak),
    ],
)
@on_stand_in
def test_every_shipped_kernel_gives_the_simulators_bits_through_the_driver(stand_in, arch, with_hopper):
    """A kernel that this misses belongs in gpu-check's sample."""
    stand_in.use(arch)
    os.environ["FASTIMPL_SIM_CHECK"] = "0"
    shipped = [kernel for kernel, archs in compiled.shipped().items() if arch in archs]
    wanted = {kernel for kernel in shipped if with_hopper or kernel not in hopper_gemms()}

    work = []
    for launch in (*(item.run for item in sample.items()), tables_under_capture, fp16_casts):
        with runtime.observe_launches(skip=True) as planned:
            size = sum(result.numel() for result in launch(CPU) if result is not None)
        work.append((size, launch, {each.kernel for each in planned}))
    for _, launch, kernels in sorted(work, key=lambda entry: entry[0]):
        if (kernels & wanted) - arrived(stand_in):
            through_driver = bits(launch(CPU))
            with stand_in.bypassed():
                assert through_driver == bits(launch(CPU)), launch
    assert_all_arrived(stand_in, wanted)
