"""Shadows Megatron's own column- and row-parallel layers and a tied head, and writes each rank's findings."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel
from torch import nn

import conformance


class Model(nn.Module):
    def __init__(self, sequence_parallel):
        super().__init__()
        config = ModelParallelConfig(tensor_model_parallel_size=2, sequence_parallel=sequence_parallel)
        shared = {"config": config, "init_method": nn.init.normal_}
        self.up = tensor_parallel.ColumnParallelLinear(16, 32, **shared)
        self.down = tensor_parallel.RowParallelLinear(
            32, 16, bias=True, input_is_parallel=True, skip_bias_add=False, **shared
        )
        self.head = tensor_parallel.ColumnParallelLinear(
            16, 32, bias=False, skip_weight_param_allocation=True, **shared
        )
        nn.init.constant_(self.down.bias, 0.5)

    def forward(self, x):
        hidden = self.down(self.up(x)[0].tanh())[0]
        return self.head(hidden, weight=self.up.weight)[0]


def plant_faults(model):
    """`down` adds its bias twice, and `head` gives its tied weight a gradient that is 10% too large."""
    down, head = model.down.forward, model.head.forward
    model.down.forward = lambda x: (down(x)[0] + model.down.bias.detach(), None)
    model.head.forward = lambda x, weight: head(x, weight=weight + 0.1 * (weight - weight.detach()))


def findings(sequence_parallel, faulty):
    model = Model(sequence_parallel).cuda()
    if faulty:
        plant_faults(model)
    with conformance.shadow(model, out=None) as report:
        model(torch.randn(8, 2, 16, device="cuda", requires_grad=True)).square().sum().backward()
    print(report, file=sys.stderr)
    return {
        name: [one.tensor for one in layer.divergence.findings]
        if layer.divergence
        else [layer.verdict, "weight.grad" in layer.resolution, *layer.not_judged]
        for name, layer in report.layers.items()
    }


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "shadow mode")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(2)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    found = [findings(sequence, faulty) for sequence in (False, True) for faulty in (False, True)]
    Path(sys.argv[1], f"{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()
