"""Attention and the block on several ranks, against the reference on one."""

import pytest

from conformance.engine.ranks.pool import POOL
from tests.both.attention import context_ranks

PACKAGES = ["refimpl", "fastimpl"]
COMM_TYPES = ["p2p", "all_gather", "a2a"]


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize(("comm_type", "batched"), [("p2p", True), *((kind, False) for kind in COMM_TYPES)])
@pytest.mark.parametrize("ranks", [3, 2])
def test_attention_equals_one_rank(ranks, comm_type, batched, package):
    POOL.run(ranks, context_ranks.attention_equals_one_rank, package, comm_type, batched)


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_each_rank_draws_its_own_dropout_and_backward_has_the_same(comm_type, package):
    POOL.run(2, context_ranks.dropout_is_the_same_in_backward, package, comm_type)


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_the_block_equals_one_rank(comm_type, package):
    POOL.run(2, context_ranks.block_equals_one_rank, package, comm_type)


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_tensor_parallel_block_equals_one_rank(sequence_parallel, package):
    POOL.run(2, context_ranks.tensor_parallel_block_equals_one_rank, package, sequence_parallel)


@pytest.mark.parametrize("package", PACKAGES)
def test_bad_arguments_are_named(package):
    POOL.run(2, context_ranks.bad_arguments_are_named, package)


@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_lengths_that_cannot_be_cut_are_noticed(comm_type):
    POOL.run(2, context_ranks.lengths_that_cannot_be_cut_are_noticed, comm_type)
