"""Records a small language model under torch's own kinds of parallelism, in the folder that is given."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import conformance


def network():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(37, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.Linear(16, 37)
    )
    model[4].weight = model[0].weight
    return model.bfloat16()


def record(name, model, tokens, **groups):
    def step():
        model(tokens).float().logsumexp(-1).mean().backward()

    conformance.record_step(step, model, Path(sys.argv[1], name), **groups)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    batch = torch.randint(37, (4, 16), generator=torch.Generator().manual_seed(0))
    share = batch.chunk(2)[dist.get_rank()]
    record("whole", network(), batch)

    record("ddp", nn.parallel.DistributedDataParallel(network()), share)
    with (unreduced := nn.parallel.DistributedDataParallel(network())).no_sync():
        record("unreduced", unreduced, share)

    fully_shard(sharded := network(), mesh=mesh)
    with torch.no_grad():
        sharded(share)  # An evaluation leaves the parameters gathered.
    record("fsdp2", sharded, share)

    parallelize_module(cut := network(), mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
    record("dtensor", cut, batch, tensor_group=mesh.get_group())

    try:
        record("flat", FullyShardedDataParallel(network(), device_id=torch.device("cpu")), share)
    except NotImplementedError as error:
        print(error)
    dist.destroy_process_group()
