"""The only code that needs a GPU to run: loading a cubin, encoding a tensor map, and the launch.

Launches go through CuPy's driver bindings, not its `RawKernel`, which costs several times as much per call.
The few calls that CuPy does not wrap use ctypes.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from cupy.cuda import driver

from fastimpl.runtime.compiler import Binary
from fastimpl.runtime.packing import Packer
from fastimpl.runtime.signature import Signature
from fastimpl.tensor_map import TensorMap

# From cuda.h. A reduction adds in the map's type. Types that TMA can only move go as unsigned integers.
_MAP_DATA_TYPES = {
    torch.int32: 3,
    torch.int64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}
_MAP_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_MAP_INTERLEAVE_NONE, _MAP_L2_PROMOTION_128B, _MAP_FILL_ZEROS = 0, 2, 0
_MAP_BYTES = 128
_CAPTURE_MODE_RELAXED = 2

# Some drivers set this bit in the map of a small tensor that is not dense, and Blackwell then faults now and
# then. NVIDIA's notes for driver 595.71.05 say to clear it. It has been reported up to CUDA 13.3.
_FAULTY_MAP_BIT, _SMALL_TENSOR_BYTES, _LAST_FAULTY_DRIVER = 85, 128 * 1024, 13030


class GpuFunction:
    """A kernel loaded into one device's primary context, which is the one that torch uses."""

    def __init__(self, binary: Binary, signature: Signature, device: int) -> None:
        self._signature = signature
        self._device = device
        self._context = _primary_context(device)
        self._packers: dict[tuple[object, ...], Packer] = {}
        self._shared_allowed = 0
        self._lock = threading.Lock()
        with _setting_up(device):  # never unloaded: a captured graph may launch it at any later time
            self._handle = driver.moduleGetFunction(driver.moduleLoadData(binary.cubin), binary.entry)

    def __call__(
        self, grid: Sequence[int], block: Sequence[int], args: Sequence[Any], shared_mem: int, buffers: object
    ) -> None:
        key = (threading.get_ident(), *map(type, args))  # the launch releases the GIL, so no buffer is shared
        packer = self._packers.get(key)
        if packer is None:
            packer = self._packers[key] = Packer(self._signature, args)
        pointers = packer.pack(args, self._device, encode_tensor_map)
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        # Another device may be current, and autograd's thread may have no context at all.
        previous = driver.ctxGetCurrent()
        if previous != self._context:
            driver.ctxSetCurrent(self._context)
        try:
            if shared_mem > self._shared_allowed:
                self._allow_shared(shared_mem)
            driver.launchKernel(self._handle, *grid, *block, shared_mem, stream, pointers, 0)
        except driver.CUDADriverError as error:
            raise RuntimeError(
                f"cannot launch {self._signature.name} on cuda:{self._device} with grid {grid}, "
                f"block {block} and {shared_mem} bytes of shared memory: {error}"
            ) from error
        finally:
            if previous != self._context:
                driver.ctxSetCurrent(previous)

    def _allow_shared(self, size: int) -> None:
        with self._lock:  # or else a thread that needs less could lower what another has just raised
            if size > self._shared_allowed:
                attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.funcSetAttribute(self._handle, attribute, size)
                self._shared_allowed = size


def encode_tensor_map(description: TensorMap) -> bytes:
    tensor = description.tensor
    return _encode(
        tensor.get_device(),
        tensor.data_ptr(),
        tensor.dtype,
        description.dims,
        description.strides,
        description.box,
        description.swizzle,
    )


@functools.lru_cache(maxsize=16384)  # the allocator hands out the same addresses step after step
def _encode(
    device: int,
    address: int,
    dtype: torch.dtype,
    dims: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
) -> bytes:
    rank = len(dims)
    space = ctypes.create_string_buffer(2 * _MAP_BYTES)
    aligned = ctypes.addressof(space) + -ctypes.addressof(space) % _MAP_BYTES
    with _setting_up(device):
        status = _libcuda().cuTensorMapEncodeTiled(
            ctypes.c_void_p(aligned),
            _MAP_DATA_TYPES.get(dtype, _MAP_UNSIGNED_TYPES[dtype.itemsize]),
            rank,
            ctypes.c_void_p(address),
            (ctypes.c_uint64 * rank)(*dims),
            (ctypes.c_uint64 * rank)(*strides),  # in bytes, for all dimensions but the first
            (ctypes.c_uint32 * rank)(*box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            _MAP_INTERLEAVE_NONE,
            _MAP_SWIZZLES[swizzle],
            _MAP_L2_PROMOTION_128B,
            _MAP_FILL_ZEROS,
        )
    if status:
        raise RuntimeError(
            f"the driver of cuda:{device} refuses a tensor map of {dtype} (dims {dims}, strides {strides}, "
            f"box {box}, swizzle {swizzle}): {driver.CUDADriverError(status)}"
        )
    encoded = bytearray(ctypes.string_at(aligned, _MAP_BYTES))
    last_element = sum((dim - 1) * step for dim, step in zip(dims, (dtype.itemsize, *strides), strict=True))
    if last_element + dtype.itemsize < _SMALL_TENSOR_BYTES and _driver_version() <= _LAST_FAULTY_DRIVER:
        encoded[_FAULTY_MAP_BIT // 8] &= ~(1 << _FAULTY_MAP_BIT % 8)
    return bytes(encoded)


@contextlib.contextmanager
def _setting_up(device: int) -> Iterator[None]:
    """For driver calls that queue no work, and so need not be part of a graph that is being captured.

    A kernel's first use can fall inside a capture, which by default any call that might synchronise ends.
    """
    context, mode = _primary_context(device), ctypes.c_int(_CAPTURE_MODE_RELAXED)
    previous = driver.ctxGetCurrent()
    driver.ctxSetCurrent(context)
    try:
        driver.check_status(_libcuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)))
        try:
            yield
        finally:
            _libcuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    finally:
        driver.ctxSetCurrent(previous)


@functools.cache
def _primary_context(index: int) -> int:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    driver.check_status(_libcuda().cuDeviceGet(ctypes.byref(device), index))
    driver.check_status(_libcuda().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return context.value or 0


def _driver_version() -> int:
    version = ctypes.c_int()
    driver.check_status(_libcuda().cuDriverGetVersion(ctypes.byref(version)))
    return version.value


@functools.cache
def _libcuda() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    driver.check_status(library.cuInit(0))
    return library
