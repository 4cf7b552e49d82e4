import math

import numpy as np
import pytest
import torch

from tests.fastimpl.simulator.compilers import cuda_kernel, marked_lines


def strided(global_stride, shared_stride, threads=32, **options):
    args = (torch.zeros(2048), torch.empty(threads), np.int32(global_stride), np.int32(shared_stride))
    return cuda_kernel("faults.cu", "strided", **options)((1,), (threads,), args)


@pytest.mark.parametrize(("stride", "sectors"), [(0, 1), (1, 4), (2, 8), (8, 32), (33, 32)])
def test_bytes_and_sectors(stride, sectors):
    counters = strided(stride, 1)
    assert (counters.global_bytes_read, counters.global_sectors_read) == (128, sectors)
    assert (counters.global_bytes_written, counters.global_sectors_written) == (128, 4)


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 24, 32, 33])
def test_bank_conflicts_of_words(stride):
    assert strided(1, stride).bank_conflicts == 2 * (math.gcd(stride, 32) - 1)  # a store and a load


@pytest.mark.parametrize("stride", [1, 2, 3, 8])
def test_vectors_conflict_only_within_a_quarter_warp_and_broadcasts_never(stride):
    args = (torch.zeros(128), torch.empty(128), np.int32(stride))
    counters = cuda_kernel("faults.cu", "strided_vectors")((1,), (32,), args)
    assert counters.bank_conflicts == 4 * (math.gcd(stride, 8) - 1)


def test_instructions_are_counted_for_each_warp_and_can_be_broken_down():
    counters = strided(1, 2)
    assert strided(1, 2, threads=33).instructions == 2 * counters.instructions
    assert sum(part.instructions for part in counters.by_line().values()) == counters.instructions
    (line,) = marked_lines("faults.cu", "strided")
    assert counters.by_line()[line].bank_conflicts == 1
    assert counters.by_line()[line].by_opcode()["ld.global.f32"].global_bytes_read == 128


def test_there_are_none_without_the_checks():
    assert strided(1, 1, check=False) is None
