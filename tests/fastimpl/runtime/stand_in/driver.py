"""Runs a test in a process whose libcuda.so.1 is the stand-in, with CPU tensors as the GPUs' memory.

CuPy and `fastimpl.runtime.gpu` are the real ones. Only torch's answers about devices and streams are
replaced. The simulator runs what reaches `cuLaunchKernel`, with the parameters that the stand-in copied.
"""

import atexit
import contextlib
import ctypes
import functools
import importlib
import inspect
import os
import shlex
import subprocess
import threading
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from cuda.pathfinder import find_nvidia_header_directory
from cupy.cuda import driver

from conformance.process.child import Child
from fastimpl import cache
from fastimpl.runtime import Kernel, simulated, targets
from fastimpl.runtime import kernel as launcher
from fastimpl.tensor_map import TensorMap

ARCHS = ("sm_80", "sm_90a")  # by device index
_SECONDS = 1200
_place_of = launcher.place_of


class _Launch(ctypes.Structure):  # as in libcuda.cpp
    _fields_ = (
        ("image", ctypes.c_void_p),
        ("image_size", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_uint * 3) for name in ("grid", "block")),
        *((name, ctypes.c_uint) for name in ("shared", "registers", "static_shared")),
        ("stream", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
        ("sizes", ctypes.POINTER(ctypes.c_size_t)),
    )


_Run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Launch))


class _Settings(ctypes.Structure):  # as in libcuda.cpp
    _fields_ = (
        ("run", _Run),
        ("version", ctypes.c_int),
        ("sets_bit_85", ctypes.c_bool),
        ("needs_nesting", ctypes.c_bool),
        ("capturing", ctypes.c_void_p),
        ("maps_encoded", ctypes.c_uint),
    )


class Arrival(NamedTuple):
    """A launch, as the driver got it."""

    kernel: Kernel
    arch: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int
    stream: int
    parameters: list[bytes]


class StandIn:
    """What a test sees of the driver. `library` has the raw calls."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.settings = _Settings.in_dll(self.library, "stand_in_settings")
        self._callback = _Run(self._receive)
        self._images = {}
        self._thread = threading.local()
        self.reset()
        self._replace_torch()

    def reset(self):
        self.settings.__init__(self._callback, 13000, True, False, None, 0)
        self.arrivals, self.faults, self.streams = [], [], [0] * len(ARCHS)
        self._captured = []
        self.use("sm_90a")

    def use(self, arch):
        """Puts every CPU tensor on the device of this architecture."""
        os.environ["FASTIMPL_SIM_ARCH"] = arch

    @property
    def device(self):
        return ARCHS.index(targets.simulated_target().arch)

    def allow(self, *operands):
        """Names the memory that this thread's next launch may touch, which a driver is never told."""
        tensors = [operand.tensor if isinstance(operand, TensorMap) else operand for operand in operands]
        self._thread.memory = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]

    def call(self, name, *arguments):
        """A raw call, whose error is raised as CuPy raises it."""
        driver.check_status(getattr(self.library, name)(*arguments))

    def output(self, name, *arguments):
        """The handle that a raw call writes to its first argument."""
        handle = ctypes.c_void_p()
        self.call(name, ctypes.byref(handle), *arguments)
        return handle

    @contextlib.contextmanager
    def context(self, device):
        self.call("cuInit", 0)
        previous = self.output("cuCtxGetCurrent")
        self.call("cuCtxSetCurrent", self.output("cuDevicePrimaryCtxRetain", device))
        try:
            yield
        finally:
            self.call("cuCtxSetCurrent", previous)

    def new_stream(self, device):
        with self.context(device):
            return self.output("cuStreamCreate", 0).value

    @contextlib.contextmanager
    def capture(self):
        """Launches inside the block go to a stream of their own, and run only at the replay that it gives."""
        self._captured = captured = []
        outer = self.streams[self.device]
        self.settings.capturing = self.streams[self.device] = self.new_stream(self.device)
        try:
            yield lambda: [run() for run in captured]
        finally:
            self.settings.capturing, self.streams[self.device] = None, outer

    @contextlib.contextmanager
    def bypassed(self):
        """Inside the block, launches go straight to the simulator, as they do without a GPU."""
        with (
            mock.patch.object(launcher, "place_of", _place_of),
            mock.patch.object(torch.Tensor, "get_device", torch._C.TensorBase.get_device),
        ):
            yield

    def _replace_torch(self):
        compile_kernel = Kernel.compile

        def compile_and_note(kernel, arch):
            binary = compile_kernel(kernel, arch)
            self._images[binary.cubin.rstrip(b"\0")] = kernel, binary
            return binary

        def place_of(args, buffers, name):
            self.allow(*args, *buffers)
            return self.device

        def properties(index):
            major, sms = (8, 9)[index], targets.simulated_target().sms
            return types.SimpleNamespace(name="stand-in", major=major, minor=0, multi_processor_count=sms)

        Kernel.compile, launcher.place_of = compile_and_note, place_of
        torch.Tensor.get_device = lambda tensor: self.device
        torch.cuda.get_device_properties = properties
        torch._C._cuda_getCurrentRawStream = lambda index: self.streams[index]

    def _receive(self, pointer):
        try:
            self._accept(pointer.contents)
        except Exception as fault:  # It cannot pass through C, which reports a failed launch instead.
            self.faults.append(fault)
            return 1
        return 0

    def _accept(self, launch):
        kernel, binary = self._images[ctypes.string_at(launch.image, launch.image_size).rstrip(b"\0")]
        read = (launch.name.decode(), launch.registers, launch.static_shared)
        assert read[:2] == (binary.entry, binary.registers), f"the cubin of {kernel} says {read}"
        # Dynamic shared memory begins at its alignment, which the cubin counts and ptxas may not.
        assert 0 <= launch.static_shared - binary.static_shared < 1024, f"the cubin of {kernel} says {read}"
        parameters = [ctypes.string_at(launch.parameters[i], launch.sizes[i]) for i in range(launch.count)]
        grid, block, shared = tuple(launch.grid), tuple(launch.block), launch.shared
        self.arrivals.append(
            Arrival(kernel, binary.arch, grid, block, shared, launch.stream or 0, parameters)
        )

        memory = self._thread.memory
        check = os.environ.get("FASTIMPL_SIM_CHECK") != "0"
        function = simulated._load(binary.ptx, binary.entry, kernel.name, binary.registers, check)
        run = functools.partial(function, grid, block, list(map(np.void, parameters)), shared, buffers=memory)
        if launch.stream and launch.stream == self.settings.capturing:
            self._captured.append(run)
        else:
            run()


def on_stand_in(test):
    """Makes `test(stand_in, **parameters)` a test that runs in the stand-in's process."""

    def outside(**parameters):
        if not _child().alive:
            _child.cache_clear()
        _child().ask(_inside, test.__module__, test.__name__, parameters, seconds=_SECONDS)

    signature = inspect.signature(test)
    functools.update_wrapper(outside, test)
    outside.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return outside


def _inside(module, name, parameters):
    stand_in = _stand_in()
    stand_in.reset()
    try:
        with mock.patch.dict(os.environ):
            getattr(importlib.import_module(module), name).__wrapped__(stand_in, **parameters)
    except (Exception, pytest.fail.Exception) as error:
        raise AssertionError(f"{error}\nFaults in launches: {stand_in.faults or 'none'}") from error


_stand_in = functools.cache(StandIn)


@functools.cache
def _child():
    folders = filter(None, (str(build()), os.environ.get("LD_LIBRARY_PATH")))
    child = Child("the stand-in driver's process", {"LD_LIBRARY_PATH": os.pathsep.join(folders)})
    atexit.register(child.close)
    return child


def build():
    """The folder that holds libcuda.so.1."""
    here, headers = Path(__file__).parent, Path(find_nvidia_header_directory("cudart"))
    command = [
        *shlex.split(os.environ.get("CXX", "g++")),
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-Wall",
        "-Werror",
    ]
    command += ["-isystem", str(headers), "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    key = [*command, *(path.read_bytes() for path in (headers / "cuda.h", *sorted(here.glob("*.?pp"))))]
    return cache.entry(
        "stand-in-driver",
        key,
        lambda folder: subprocess.run([*command, here / "libcuda.cpp"], cwd=folder, check=True),
    )
