"""The memory that a check takes. `pytest -s -m soak` prints the figures of docs/reference/check.md."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# In a process of its own, since a peak cannot be reset.
MEASURE = """
import resource, sys, psutil, torch, conformance
from tests.conformance.anylayer.catalogue import FAMILIES

family = FAMILIES[sys.argv[1]]
subject, count = family.correct["fused"], int(sys.argv[2])
for rows in (2, 384):
    inputs = [torch.randn(rows, 512).bfloat16().requires_grad_() for _ in range(count)]
    before = psutil.Process().memory_info().rss
    assert conformance.check(subject, family.reference, *inputs)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print((peak - before) // (inputs[0].numel() * (count + 1)))
"""


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "inputs", "allocator", "limit"),
    [("swiglu", 2, {"MALLOC_MMAP_THRESHOLD_": "65536"}, 250), ("softmax", 1, {}, 400)],
    ids=["what is held", "with the freed memory that glibc keeps"],
)
def test_bytes_an_element(name, inputs, allocator, limit):
    command = [sys.executable, "-c", MEASURE, name, str(inputs)]
    found = int(
        subprocess.check_output(command, cwd=Path(__file__).parents[3], env=os.environ | allocator, text=True)
    )
    print(f"\n{name}, {allocator}: {found} bytes for each element of the output and the gradients")
    assert found <= limit
