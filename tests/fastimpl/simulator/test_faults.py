"""The faults that are found even with the hazard checks off, the launch limits, and bad arguments."""

import os
import signal
import threading

import numpy as np
import pytest
import torch

from fastimpl import simulator
from fastimpl.simulator import KernelFault
from fastimpl.tensor_map import TensorMap
from tests.fastimpl.simulator.compilers import cuda_kernel, cuda_ptx, marked_lines


def launch(name, n, x=None, **options):
    x = torch.zeros(64, dtype=torch.uint8) if x is None else x
    args = (x, torch.zeros(1, dtype=torch.int32), np.int64(n))
    cuda_kernel("faults.cu", name, **options)((1,), (1,), args, shared_mem=64)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    ("name", "good", "bad", "kind", "detail"),
    [
        ("global_read", 60, 64, "out of bounds", "thread 0 reads 4 bytes at byte 64 of args[0] (uint8[64])"),
        ("global_read", 0, 2**50, "out of bounds", "far from every tensor"),
        ("global_read", 4, 2, "misaligned", "which is not a multiple of 4"),
        ("global_write", 48, 8, "misaligned", "thread 0 writes 16 bytes at byte 8 of args[0]"),
        ("shared_write", 60, 64, "out of bounds", "byte 64 of the 64 of shared memory"),
        ("shared_write", 0, -4, "out of bounds", "byte -4 of the 64 of shared memory"),
        ("shared_write", 4, 6, "misaligned", "byte 6 of the 64 of shared memory"),
        ("local_read", 15, 16, "out of bounds", "of local memory"),
        ("async_copy", 60, 64, "out of bounds", "byte 64 of args[0]"),
        ("async_copy", 4, 2, "misaligned", "not a multiple of 4"),
        ("assertion", 4, 5, "trap", 'thread 0 failed an assertion: n < 5 && "#1# @2@"'),
        ("spin", 0, 1, "endless loop", "FASTIMPL_SIM_MAX_STEPS"),
        ("short_barrier", 32, 64, "deadlock", "thread 0: faults.cu"),
        ("short_barrier", 32, 33, "invalid operand", "they count whole warps"),
    ],
)
def test_a_fault_names_the_kernel_and_the_line(monkeypatch, name, good, bad, kind, detail, check):
    monkeypatch.setenv("FASTIMPL_SIM_MAX_STEPS", "100000")
    with pytest.raises(KernelFault) as fault:
        launch(name, bad, check=check)
    (line,) = marked_lines("faults.cu", name)
    assert fault.value.kind == kind
    assert str(fault.value).startswith(f"{name}: {kind} at ")
    assert f"{line} (PTX line " in str(fault.value)
    assert detail in str(fault.value)
    launch(name, good, check=check)


@pytest.mark.parametrize(("name", "detail"), [("unknown", "vabsdiff4.u32"), ("recursive", "no recursion")])
def test_what_the_simulator_lacks_is_refused_by_name_and_spoils_no_other_kernel(name, detail):
    module = simulator.load(cuda_ptx("faults.cu"))
    (line,) = marked_lines("faults.cu", name)
    with pytest.raises(KernelFault, match=rf"^{name}: unknown instruction at {line}\b.*{detail}"):
        module.get_function(name)
    assert module.get_function("spin").name == "spin"


def test_bounds_are_those_of_the_view():
    view = torch.zeros(8, 64, dtype=torch.uint8)[2:5, 16:32]
    for offset in (0, 64, 128):
        launch("global_write", offset, view)
    for offset in (-16, 16, 48, 144):
        with pytest.raises(
            KernelFault, match=rf"byte {offset} of args\[0\] \(uint8\[3, 16\], strides \[64, 1\]\)"
        ):
            launch("global_write", offset, view)


def test_null_empty_and_freed_tensors_cannot_be_touched():
    kernel, out = cuda_kernel("faults.cu", "global_read"), torch.zeros(1)
    for nothing in (None, torch.empty(0), np.uint64(out.data_ptr() + 4)):
        with pytest.raises(KernelFault, match="out of bounds"):
            kernel((1,), (1,), (nothing, out, np.int64(0)))
    shrunk = torch.zeros(64)
    shrunk.untyped_storage().resize_(4)
    with pytest.raises(ValueError, match="beyond its storage"):
        kernel((1,), (1,), (shrunk, out, np.int64(0)))


@pytest.mark.parametrize(
    ("arch", "good", "bad", "detail"),
    [
        ("sm_80", {"grid": (1, 2, 2)}, {"grid": (1, 65536)}, "the grid is"),
        ("sm_80", {}, {"grid": (0,)}, "the grid is"),
        ("sm_80", {"block": (1, 1, 64)}, {"block": (1, 1, 65)}, "the block is"),
        ("sm_80", {}, {"block": (64, 32)}, "at most 1024 threads"),
        ("sm_80", {"block": (64, 2)}, {"block": (129,)}, "launch bounds allow 128"),
        ("sm_80", {"shared_mem": 163 * 1024}, {"shared_mem": 163 * 1024 + 1}, "on sm_80 can have 166912"),
        ("sm_90a", {"shared_mem": 227 * 1024}, {"shared_mem": 227 * 1024 + 1}, "on sm_90 can have 232448"),
    ],
)
def test_launch_limits(arch, good, bad, detail):
    kernel, usual = (
        cuda_kernel("faults.cu", "bounded", arch),
        {"grid": (1,), "block": (1,), "args": [np.float32(0)]},
    )
    kernel(**usual | good)
    with pytest.raises(KernelFault, match=f"^bounded: launch limit: .*{detail}"):
        kernel(**usual | bad)


def test_the_register_limit():
    module, args = simulator.load(cuda_ptx("faults.cu")), (None, None, np.int64(0))
    module.get_function("assertion", registers=64)((1,), (1024,), args)
    with pytest.raises(KernelFault, match="1024 threads of 72 registers"):
        module.get_function("assertion", registers=65)((1,), (1024,), args)


@pytest.mark.parametrize(
    ("args", "detail"),
    [
        ((), "takes 1 arguments, and was given 0"),
        ((1.0,), "of type float, which does not fit"),
        ((np.float64(1),), "of type float64, which does not fit a .f32 parameter of 4 bytes"),
        ((np.int32(1),), "of type int32"),
        ((torch.zeros(1),), "of type Tensor"),
    ],
)
def test_arguments_must_fit_the_signature(args, detail):
    with pytest.raises(TypeError, match=detail):
        cuda_kernel("faults.cu", "bounded")((1,), (1,), args)


def test_other_mistakes_in_a_call():
    with pytest.raises(LookupError, match=r"no kernel named 'absent'; it has: .*global_read"):
        cuda_kernel("faults.cu", "absent")
    with pytest.raises(TypeError, match=r"args\[0\] must be a strided CPU tensor"):
        launch("global_read", 0, torch.empty(4, device="meta"))
    with pytest.raises(TypeError, match="the grid must be a tuple"):
        cuda_kernel("faults.cu", "bounded")(1, (1,), [np.float32(0)])


def test_a_signal_interrupts_a_long_launch():
    kernel = cuda_kernel("faults.cu", "bounded", check=False)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with pytest.raises(KeyboardInterrupt):
            kernel((2**31 - 1, 65535), (1,), [np.float32(0)])
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_tensor_map_in_global_memory_is_checked_where_it_is_used():
    x, out = torch.arange(64, dtype=torch.int32).view(8, 8), torch.empty(4, 8, dtype=torch.int32)
    kernel = cuda_kernel("faults.cu", "box", "sm_90a")

    def load(encoded, column=4, shared_offset=0):
        stored = torch.tensor(list(encoded), dtype=torch.uint8)
        kernel((1,), (1,), (stored, out, np.int32(column), np.int32(shared_offset)), buffers=[x])

    whole = TensorMap.of(x, (4, 8)).encode_for_simulator()
    load(whole)
    assert torch.equal(out, torch.nn.functional.pad(x[1:5, 4:], (0, 4)))
    for kind, arguments in [
        ("invalid tensor map", (bytes(128),)),
        ("invalid tensor map", (TensorMap.of(x.view(-1), (32,)).encode_for_simulator(),)),
        ("out of bounds", (TensorMap(x, (8, 8), (64,), (8, 4)).encode_for_simulator(),)),
        ("misaligned", (whole, 1)),
        ("misaligned", (whole, 4, 4)),
    ]:
        with pytest.raises(KernelFault, match=f"^box: {kind}"):
            load(*arguments)
