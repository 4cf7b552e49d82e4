"""What each rank runs in the tests of context parallelism. A function raises if its check fails."""

import importlib
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import fastimpl
import refimpl
from tests.both.attention import blocks
from tests.both.attention.blocks import totals
from tests.fastimpl.test_costs import TorchCalls
from tests.refimpl.builders import noise


def own_rows(spans, tail=0):
    """This rank's rows of sequences that take `spans` rows each, and are followed by `tail` for each rank."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    chunks = [
        rows.view(2 * ranks, len(rows) // (2 * ranks)) for rows in torch.arange(sum(spans)).split(spans)
    ]
    own = [rows[[rank, -1 - rank]].flatten() for rows in chunks]
    return torch.cat([*own, sum(spans) + torch.arange(tail)])


def summed(tensor):
    dist.all_reduce(tensor := tensor.clone())
    return tensor


def settings(comm_type, ranks):
    """The format, the padded lengths of queries and of keys, the constructor's options and the call's."""
    unit = 2 * ranks
    yield "sbhd", [3 * unit], [3 * unit], {"softmax_type": "learnable", "return_max_logit": True}, {}
    window = {"attn_mask_type": "no_mask", "window_size": (3, 1), "softcap": 2.0}
    yield "bshd", [unit], [2 * unit], window, {"core_attention_bias_type": "alibi"}
    lengths = {"cu_seqlens_q": totals(unit + 1, 2), "cu_seqlens_kv": totals(3, 2 * unit)}
    yield "bshd", [2 * unit], [2 * unit], {"attn_mask_type": "padding_causal_bottom_right"}, lengths
    spans, real = [2 * unit, 0, unit, 3 * unit], totals(2 * unit - 1, 0, 1, 2 * unit + 1)
    packed = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_kv"], real)
    packed |= dict.fromkeys(["cu_seqlens_q_padded", "cu_seqlens_kv_padded"], totals(*spans))
    yield "thd", spans, spans, {"attn_mask_type": "padding_causal"}, packed
    if comm_type != "a2a":
        yield "sbhd", [2 * unit], [2 * unit], {}, {"core_attention_bias_type": "post_scale_bias"}


def attention_equals_one_rank(name, comm_type, batched):
    package, ranks = importlib.import_module(name), dist.get_world_size()
    heads, groups = 2 * ranks, ranks
    for format, query_spans, key_spans, options, arguments in settings(comm_type, ranks):
        dim, tail = format.index("t" if format == "thd" else "s"), int(format == "thd")

        def drawn(spans, *rest, seed, format=format, tail=tail):
            tokens = sum(spans) + tail * ranks
            leading = {"sbhd": (tokens, 2), "bshd": (2, tokens), "thd": (tokens,)}[format]
            return noise(*leading, *rest, dtype=torch.float32, seed=seed)

        queries, keys = own_rows(query_spans, tail), own_rows(key_spans, tail)
        wholes = {
            "query_layer": (drawn(query_spans, heads, 8, seed=1), dim, queries),
            "key_layer": (drawn(key_spans, groups, 8, seed=2), dim, keys),
            "value_layer": (drawn(key_spans, groups, 16, seed=3), dim, keys),
        }
        if arguments.get("core_attention_bias_type") == "post_scale_bias":
            bias = noise(1, heads, sum(query_spans), sum(key_spans), dtype=torch.float32)
            wholes["core_attention_bias"] = bias, 2, queries
        if tail:
            for whole, _, _ in wholes.values():
                whole[-tail * ranks - 1 :] = math.nan
        dout = drawn(query_spans, heads * 16, seed=4)

        one, shared = (
            each.DotProductAttention(heads, (8, 16), groups, qkv_format=format, device="cpu", **options)
            for each in (refimpl, package)
        )
        shared.set_context_parallel_group(dist.group.WORLD, list(range(ranks)), None, comm_type)
        leaves = {key: whole.clone().requires_grad_() for key, (whole, _, _) in wholes.items()}
        parts = {key: whole.index_select(*own).requires_grad_() for key, (whole, *own) in wholes.items()}
        with mock.patch.dict(os.environ, NVTE_BATCH_MHA_P2P_COMM=str(int(batched))):
            expected, found = one(**leaves, **arguments), shared(**parts, **arguments)
            if options.get("return_max_logit"):
                assert_close(found[1], expected[1])
                expected, found = expected[0], found[0]
            expected.backward(dout)
            found.backward(dout.index_select(dim, queries))
        assert_close(found, expected.index_select(dim, queries))
        for key, (_, *own) in wholes.items():
            assert_close(parts[key].grad, leaves[key].grad.index_select(*own))
        for ours, theirs in zip(shared.parameters(), one.parameters(), strict=True):
            assert_close(summed(ours.grad), theirs.grad)


def dropout_is_the_same_in_backward(name, comm_type):
    """With Q = K = 0 and V = dO = I, O and dV both show the mask."""
    package, ranks = importlib.import_module(name), dist.get_world_size()
    layer = package.DotProductAttention(
        ranks, 24, attention_dropout=0.5, attn_mask_type="no_mask", device="cpu"
    )
    layer.set_context_parallel_group(dist.group.WORLD, None, None, comm_type)
    own = own_rows([24])
    identity = torch.eye(24)[own, None, None].repeat(1, 1, ranks, 1).requires_grad_()
    torch.manual_seed(0)
    out = layer(identity.detach() * 0, identity.detach() * 0, identity, checkpoint_core_attention=True)
    out.backward(identity.detach().flatten(2))
    forward, backward = (
        summed(torch.zeros(24, ranks, 24).index_copy(0, own, x.detach().view(-1, ranks, 24)))
        for x in (out, identity.grad)
    )
    assert_close(forward, backward.transpose(0, 2))
    rows = (forward != 0).flatten(0, 1)
    assert len(rows.unique(dim=0)) == len(rows), "ranks with one seed drew the same mask"


def shared_attention(package, comm_type, heads=2, **options):
    return package.DotProductAttention(
        heads, 8, cp_group=dist.group.WORLD, cp_comm_type=comm_type, device="cpu", **options
    )


def bad_arguments_are_named(name):
    package, x = importlib.import_module(name), torch.zeros(4, 1, 2, 8)
    bias = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": torch.zeros(4, 8)}
    hidden = {"attn_mask_type": "arbitrary", "attention_mask": torch.zeros(4, 8, dtype=torch.bool)}
    mistakes = {
        "cp_comm_type": lambda: shared_attention(package, "ring"),
        "cp_global_ranks": lambda: shared_attention(package, "p2p", cp_global_ranks=[1, 2]),
        "query_layer": lambda: shared_attention(package, "p2p")(x[:3], x, x),
        "num_gqa_groups": lambda: shared_attention(package, "a2a", heads=1)(*[x[:, :, :1]] * 3),
        "core_attention_bias": lambda: shared_attention(package, "a2a")(x, x, x, **bias),
        "arbitrary": lambda: shared_attention(package, "all_gather")(x, x, x, **hidden),
    }
    for argument, mistake in mistakes.items():
        with pytest.raises((ValueError, NotImplementedError), match=argument):
            mistake()


def lengths_that_cannot_be_cut_are_noticed(comm_type):
    """The reference raises. fastimpl does not read them back, gives NaN, and lets torch compute nothing."""
    x = torch.ones(6, 2, 8, requires_grad=True)
    lengths = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_kv"], totals(6, 6))
    options = {"qkv_format": "thd", "attn_mask_type": "padding", "softmax_type": "learnable"}
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        shared_attention(refimpl, comm_type, **options)(x, x, x, **lengths)
    layer, dout = shared_attention(fastimpl, comm_type, **options), torch.ones(6, 16)
    with TorchCalls() as calls:
        out = layer(x, x.detach(), x.detach(), **lengths)
        dq, _ = torch.autograd.grad(out, [x, layer.softmax_offset], dout)
    assert out.isnan().all()
    assert dq.isnan().all()
    work = {operation for operation in calls.work if operation.namespace != "c10d"}
    assert work <= {torch.ops.aten.copy_.default}, work  # gloo ends its reduce-scatter with a copy


def block_equals_one_rank(name, comm_type):
    """Through RoPE, in packed sequences with gaps."""
    package, spans = importlib.import_module(name), [4, 8]
    real, own = totals(3, 6), own_rows(spans)
    arguments = blocks.ROPE | {"cu_seqlens_q": real, "cu_seqlens_q_padded": totals(*spans)}
    one, shared = blocks.block(refimpl, "packed"), blocks.block(package, "packed")
    shared.set_context_parallel_group(dist.group.WORLD, None, None, comm_type)
    x, dout = (noise(12, blocks.HIDDEN, dtype=torch.float32, seed=seed) / 4 for seed in (1, 2))
    whole, part = x.clone().requires_grad_(), x[own].requires_grad_()
    expected, found = one(whole, **arguments), shared(part, **arguments)
    expected.backward(dout)
    found.backward(dout[own])
    assert_close([found, part.grad], [expected[own], whole.grad[own]])
    assert_close([summed(p.grad) for p in shared.parameters()], [p.grad for p in one.parameters()])


def tensor_parallel_block_equals_one_rank(name, sequence_parallel):
    package, rank, ranks = importlib.import_module(name), dist.get_rank(), dist.get_world_size()
    options = {"fuse_qkv_params": True, "num_gqa_groups": 2, "qk_norm_type": "RMSNorm"}
    sharding = {"tp_size": ranks, "set_parallel_mode": True, "sequence_parallel": sequence_parallel}
    one, shared = (
        blocks.block(refimpl, "layer", **options),
        blocks.block(package, "layer", **options, **sharding),
    )
    shared.set_tensor_parallel_group(dist.group.WORLD)

    def shard(whole, parameter):
        cut = getattr(parameter, "tensor_model_parallel", False)
        return whole.chunk(ranks, parameter.partition_dim)[rank] if cut else whole

    pairs = list(zip(shared.parameters(), one.parameters(), strict=True))
    for ours, theirs in pairs:
        ours.data.copy_(shard(theirs, ours))
    own = slice(3 * rank, 3 * rank + 3) if sequence_parallel else slice(None)
    x, dout = (noise(6, 2, blocks.HIDDEN, dtype=torch.float32, seed=seed) / 4 for seed in (1, 2))
    whole, part = x.clone().requires_grad_(), x[own].clone().requires_grad_()
    expected, found = one(whole, **blocks.ROPE), shared(part, **blocks.ROPE)
    expected.backward(dout)
    found.backward(dout[own])
    assert_close([found, part.grad], [expected[own], whole.grad[own]])
    for ours, theirs in pairs:
        grad = summed(ours.grad) if getattr(ours, "sequence_parallel", False) else ours.grad
        assert_close(grad, shard(theirs.grad, ours))
