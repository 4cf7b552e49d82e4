"""Exact operands in poisoned memory, and comparisons with float64."""

import torch

NAN = float("nan")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def integers(*shape, limit=4):
    """Small enough that every order of summation is exact in fp32."""
    return torch.randint(-limit, limit + 1, shape).double()


def placed(values, dtype, device, aligned=True):
    """A view of `values` amid NaN. Aligned, its rows begin on 16 bytes; else at odd elements."""
    *outer, cols = values.shape
    offset, ld = (16, -(-cols // 16) * 16 + 16) if aligned else (1, (cols + 2) | 1)
    rows = torch.Size(outer).numel()
    memory = torch.full((offset + (rows + 1) * ld,), NAN, dtype=dtype, device=device)
    view = memory[offset : offset + rows * ld].view(*outer, ld)[..., :cols]
    return view.copy_(values.to(dtype))


def unwritten(shape, dtype, device, aligned=True):
    return placed(torch.full(shape, NAN), dtype, device, aligned)


def assert_equals(view, exact):
    """`view` holds `exact`, rounded once, and the NaN around it are untouched."""
    assert torch.equal(exact.float().double(), exact), "the case must be exact in fp32"
    wrong = view.cpu() != exact.float().to(view.dtype)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} are wrong, first {wrong.nonzero()[0].tolist()}"
    )
    memory = view.new_empty(0).set_(view.untyped_storage())
    assert int((~memory.isnan()).sum()) == view.numel(), "memory outside the result was written"


def row_ranges(sizes):
    ends = torch.tensor(sizes).cumsum(0).tolist()
    return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]


def names(launches):
    return [launch.kernel.name for launch in launches]
