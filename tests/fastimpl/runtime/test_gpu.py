"""The GPU's launch path, against a stand-in for the driver that reads arguments as the real one does."""

import ctypes
import re
import struct
import types

import numpy as np
import pytest
import torch
from cupy.cuda import driver

from fastimpl.runtime import Kernel, gpu
from fastimpl.runtime.signature import Signature
from fastimpl.tensor_map import TensorMap

SOURCE = """struct Pair { int a, b; };
struct alignas(64) Map { char bytes[128]; };
extern "C" __global__ void mixed(float* x, float* y, bool flag, unsigned n, float a, double d, Pair pair,
                                 long long offset, const __grid_constant__ Map map) {}
"""
SIZES = [8, 8, 1, 4, 4, 8, 8, 8, 128]
CPU = -1  # what `get_device()` gives for the tensors that stand in for a GPU's
OURS, STREAM = 0x1000, 0x77
GLOBAL, RELAXED = 0, 2  # modes of capture


class Driver:
    CUDADriverError = driver.CUDADriverError
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check_status = staticmethod(driver.check_status)

    def __init__(self):
        self.context, self.shared_limit, self.launches, self.encoded = 0, 48 * 1024, [], []
        self.capture_mode = GLOBAL

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.capture_mode, mode._obj.value = mode._obj.value, self.capture_mode
        return 0

    def ctxGetCurrent(self):
        return self.context

    def ctxSetCurrent(self, context):
        self.context = context

    def moduleLoadData(self, image):
        assert self.context == OURS
        assert self.capture_mode == RELAXED
        assert image.startswith(b"\x7fELF")
        return 1

    def moduleGetFunction(self, module, name):
        return 2

    def funcSetAttribute(self, function, attribute, value):
        assert attribute == 8
        self.shared_limit = value

    def launchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, pointers, extra):
        assert self.context == OURS
        assert shared <= self.shared_limit
        addresses = (ctypes.c_void_p * len(SIZES)).from_address(pointers)
        values = [ctypes.string_at(address, size) for address, size in zip(addresses, SIZES, strict=True)]
        self.launches.append(((gx, gy, gz), (bx, by, bz), stream, values))

    def cuTensorMapEncodeTiled(self, out, data_type, rank, address, dims, strides, box, steps, *modes):
        assert self.context == OURS
        assert out.value % 64 == 0
        self.encoded.append((data_type, address.value, dims[:], strides[: rank - 1], box[:], steps[:], modes))
        ctypes.memmove(out, bytes(range(128)), 128)
        return 0


@pytest.fixture
def stand_in(monkeypatch):
    fake = Driver()
    monkeypatch.setattr(gpu, "driver", fake)
    monkeypatch.setattr(gpu, "_libcuda", lambda: fake)
    monkeypatch.setattr(gpu, "_primary_context", lambda index: OURS)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    binary = Kernel(SOURCE, "mixed").compile("sm_90a")
    function = gpu.GpuFunction(binary, Signature(binary.ptx, binary.entry, "mixed"), CPU)
    x = torch.zeros(16, 72, dtype=torch.bfloat16)
    args = [
        x,
        None,
        True,
        7,
        2,
        0.1,
        np.void(struct.pack("ii", 1, -2)),
        -(2**40),
        TensorMap.of(x, (8, 64), 128),
    ]
    yield types.SimpleNamespace(driver=fake, function=function, args=args)
    gpu._encode.cache_clear()


def test_the_stand_in_has_the_real_drivers_calls():
    for name in [
        "ctxGetCurrent",
        "ctxSetCurrent",
        "moduleLoadData",
        "moduleGetFunction",
        "funcSetAttribute",
        "launchKernel",
    ]:
        declared = re.match(rf"{name}\((.*?)\)", getattr(driver, name).__doc__)[1]
        assert len(declared.split(",") if declared else []) == getattr(Driver, name).__code__.co_argcount - 1


@pytest.mark.parametrize("count", [7, 2**32 - 1, np.int64(7)])
def test_each_argument_arrives_in_its_parameters_type(stand_in, count):
    stand_in.args[3] = count
    stand_in.function((3, 2, 1), (128, 1, 1), stand_in.args, 100_000, ())
    formats = ["Q", "Q", "?", "I", "f", "d", "8s", "q", "128s"]
    values = [stand_in.args[0].data_ptr(), 0, True, count, 2.0, 0.1, struct.pack("ii", 1, -2), -(2**40)]
    expected = [struct.pack(f, v) for f, v in zip(formats, [*values, bytes(range(128))], strict=True)]
    assert stand_in.driver.launches == [((3, 2, 1), (128, 1, 1), STREAM, expected)]


def test_a_tensor_map_is_encoded_once(stand_in):
    for _ in range(2):
        stand_in.function((1, 1, 1), (32, 1, 1), stand_in.args, 0, ())
    address = stand_in.args[0].data_ptr()
    assert stand_in.driver.encoded == [(1, address, [72, 16], [144], [64, 8], [1, 1], (0, 3, 2, 0))]


@pytest.mark.parametrize("context", [0, 0x2000, OURS])
def test_the_callers_context_and_capture_mode_are_left_as_they_were(stand_in, context):
    stand_in.driver.context = context
    stand_in.function((1, 1, 1), (32, 1, 1), stand_in.args, 0, ())
    assert (stand_in.driver.context, stand_in.driver.capture_mode) == (context, GLOBAL)


@pytest.mark.parametrize(
    ("position", "value", "error"),
    [
        (3, 2**32, OverflowError),
        (3, 1.0, TypeError),
        (3, None, TypeError),
        (4, torch.zeros(1), TypeError),
        (4, 1e300, OverflowError),
        (6, b"short", TypeError),
        (1, "text", TypeError),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_launched(stand_in, position, value, error):
    stand_in.args[position] = value
    with pytest.raises(error, match=rf"args\[{position}\] of mixed"):
        stand_in.function((1, 1, 1), (32, 1, 1), stand_in.args, 0, ())
    assert not stand_in.driver.launches


def test_a_missing_argument_is_counted(stand_in):
    with pytest.raises(TypeError, match="takes 9 arguments, but got 8"):
        stand_in.function((1, 1, 1), (32, 1, 1), stand_in.args[:-1], 0, ())
