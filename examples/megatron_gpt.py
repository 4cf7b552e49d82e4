"""Trains a small GPT with Megatron-Core and Transformer Engine, as one would on a GPU.

With no GPU, and with our layers in Transformer Engine's place:

    conformance simulate --transformer-engine fastimpl -- torchrun --nproc-per-node 2 examples/megatron_gpt.py
"""

import argparse
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_batch_on_this_cp_rank

VOCABULARY, LENGTH, BATCH, MICROBATCHES = 128, 32, 2, 2


def arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--experts", type=int)
    parser.add_argument("--fp8", choices=["delayed", "tensorwise", "blockwise", "mxfp8"])
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--no-sequence-parallel", action="store_true")
    parser.add_argument("--no-grouped-gemm", action="store_true")
    for kind in ("tensor", "context", "expert"):
        parser.add_argument(f"--{kind}-parallel", type=int, default=1)
    parser.add_argument("--save", type=Path, help="a folder for a checkpoint after the last step")
    parser.add_argument("--load", type=Path, help="a checkpoint to go on from")
    return parser.parse_args(words)


def build(args: argparse.Namespace) -> DistributedDataParallel:
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        num_query_groups=2,
        ffn_hidden_size=128,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        fp8=args.fp8 and "hybrid",
        fp8_recipe=args.fp8 or "delayed",
        fp8_amax_history_len=8,
        num_moe_experts=args.experts,
        moe_ffn_hidden_size=args.experts and 64,
        moe_grouped_gemm=not args.no_grouped_gemm,
        moe_permute_fusion=True,
        moe_token_dispatcher_type="alltoall",
        apply_rope_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
        gradient_accumulation_fusion=True,
        tensor_model_parallel_size=args.tensor_parallel,
        sequence_parallel=args.tensor_parallel > 1 and not args.no_sequence_parallel,
        context_parallel_size=args.context_parallel,
        expert_model_parallel_size=args.expert_parallel,
        finalize_model_grads_func=finalize_model_grads,
        recompute_granularity="full" if args.recompute else None,
        recompute_method="uniform",
        recompute_num_layers=1,
    )
    spec = get_gpt_layer_with_transformer_engine_spec(args.experts, config.moe_grouped_gemm)
    model = GPTModel(config, spec, VOCABULARY, LENGTH, position_embedding_type="rope").cuda()
    return DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model)


def microbatches(step: int) -> Iterator[dict[str, torch.Tensor]]:
    """Sequences that count upwards. The ranks share out one global batch, whatever their number."""
    starts = torch.randint(
        VOCABULARY, (MICROBATCHES, BATCH, 1), generator=torch.Generator().manual_seed(step)
    )
    rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    for start in starts:
        tokens = (start.chunk(ranks)[rank] + torch.arange(LENGTH + 1)).cuda() % VOCABULARY
        yield get_batch_on_this_cp_rank({"tokens": tokens[:, :-1], "labels": tokens[:, 1:]})


def forward_step(batches: Iterator[dict[str, torch.Tensor]], model: torch.nn.Module) -> Any:
    def mean(losses: torch.Tensor) -> Any:
        return losses.sum(), torch.tensor(losses.numel(), device="cuda"), losses.detach().mean()

    batch = next(batches)
    return model(batch["tokens"], None, None, labels=batch["labels"]), mean


def train(args: argparse.Namespace) -> list[float]:
    parallel_state.initialize_model_parallel(
        args.tensor_parallel,
        context_parallel_size=args.context_parallel,
        expert_model_parallel_size=args.expert_parallel,
    )
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    model = build(args)
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=3e-3, bf16=True, params_dtype=torch.bfloat16), [model]
    )
    run = functools.partial(get_forward_backward_func(), forward_step_func=forward_step, model=model)

    def state(loading: bool) -> dict[str, Any]:
        weights = model.module.sharded_state_dict()
        return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights, is_loading=loading)}

    first, losses = 0, []
    if args.load:
        saved = dist_checkpointing.load(state(loading=True), str(args.load))
        model.module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["steps"]
    for step in range(first, args.steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        sizes = {"num_microbatches": MICROBATCHES, "seq_length": LENGTH, "micro_batch_size": BATCH}
        loss = torch.stack(run(data_iterator=microbatches(step), **sizes)).mean()
        optimizer.step()
        torch.distributed.all_reduce(loss)
        losses.append(loss.item() / torch.distributed.get_world_size())
        if torch.distributed.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]!r}")
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save({**state(loading=False), "steps": args.steps}, str(args.save))
    parallel_state.destroy_model_parallel()
    return losses


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    train(arguments())
    torch.distributed.destroy_process_group()
