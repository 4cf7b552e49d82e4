"""Records steps of the example's GPT. Arguments: a folder, and for each record `NAME|OPTIONS|SEED|FAULT`."""

import functools
import itertools
import os
import sys
import zlib
from pathlib import Path

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.pipeline_parallel import get_forward_backward_func

import conformance

sys.path.append(str(Path(__file__).parents[3] / "examples"))
import megatron_gpt as gpt


@torch.no_grad()
def fill(model, seed):
    """As a checkpoint would: by Megatron's own account of the shards, which the record never sees."""
    state = model.module.sharded_state_dict()
    apply_factories(state)
    for shard in nested_values(state):
        if isinstance(shard, ShardedTensor):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {shard.key}".encode()))
            whole = 0.1 * torch.randn(shard.global_shape, generator=generator) + ("norm" in shard.key)
            shard.data.copy_(whole[shard.global_slice()])


def set_on(path, **values):
    return lambda model: vars(functools.reduce(getattr, path.split("."), model.module)).update(values)


def halve_experts(model):
    for bucket in (bucket for group in model.expert_parallel_bucket_groups for bucket in group.buckets):
        bucket.gradient_scaling_factor /= 2


def leave_unreduced(model):
    main_grad, finish = model.module.decoder.layers[0].mlp.linear_fc2.weight.main_grad, model.finish_grad_sync

    def finish_but_one(*args, **kwargs):
        local = main_grad.clone()
        finish(*args, **kwargs)
        main_grad.copy_(local)

    model.finish_grad_sync = finish_but_one


def swap_shards(model):
    weight, finish = model.module.decoder.layers[0].self_attention.linear_qkv.weight, model.finish_grad_sync

    def finish_and_swap(*args, **kwargs):
        finish(*args, **kwargs)
        total = weight.main_grad.clone()
        torch.distributed.all_reduce(total)
        weight.main_grad.copy_(total - weight.main_grad)

    model.finish_grad_sync = finish_and_swap


def restart_positions(model):
    rope = model.module.rotary_pos_emb
    rope.forward = lambda length, *args, **kwargs: rope.get_emb(length // 2)


FAULTS = {
    "": lambda model: None,
    "unmarked-norm": set_on("decoder.layers.1.mlp.linear_fc1.layer_norm_weight", sequence_parallel=False),
    "unmarked-router": set_on("decoder.layers.0.mlp.router.weight", sequence_parallel=False),
    "unreduced-input-gradient": set_on("decoder.layers.1.mlp.linear_fc1", tp_size=1),
    "unreduced-output": set_on("decoder.layers.0.self_attention.linear_proj", tp_size=1),
    "unreduced-logits-gradient": set_on("output_layer", allreduce_dgrad=False, disable_grad_reduce=True),
    "overwritten-accumulator": set_on(
        "decoder.layers.1.self_attention.linear_proj.weight", overwrite_main_grad=True
    ),
    "lost-keys": lambda model: model.module.decoder.layers[
        1
    ].self_attention.core_attention.set_context_parallel_group(None, None, None),
    "restarted-positions": restart_positions,
    "halved-experts": halve_experts,
    "unreduced-buffer": leave_unreduced,
    "swapped-shards": swap_shards,
}


def record(folder, options, seed, fault):
    args = gpt.arguments(options.replace("--distributed-optimizer", "").split())
    model = gpt.build(args)
    if "--distributed-optimizer" in options:
        settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        model = DistributedDataParallel(model.config, settings, model.module)
    fill(model, seed)
    FAULTS[fault](model)

    def step():
        model.zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=gpt.forward_step,
            data_iterator=gpt.microbatches(int(seed)),
            model=model,
            num_microbatches=gpt.MICROBATCHES,
            seq_length=gpt.LENGTH,
            micro_batch_size=gpt.BATCH,
        )

    conformance.record_step(step, model, folder)


def layout_of(job):
    args = gpt.arguments(job[1].replace("--distributed-optimizer", "").split())
    return args.tensor_parallel, args.context_parallel, args.expert_parallel


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    jobs = sorted((job.split("|") for job in sys.argv[2:]), key=layout_of)
    for (tensor, context, expert), alike in itertools.groupby(jobs, layout_of):
        parallel_state.initialize_model_parallel(
            tensor,
            context_parallel_size=context,
            expert_model_parallel_size=expert,
            create_gloo_process_groups=False,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        for name, *job in alike:
            record(Path(sys.argv[1], name), *job)
        parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()
