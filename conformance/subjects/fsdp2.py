"""torch's `fully_shard`, with the four operations of a sharding wrapper."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

__version__ = torch.__version__
CONFORMANCE = {"note": "fully_shard with reshard_after_forward=True, as one unit."}


class ShardedModule(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        mesh = init_device_mesh(next(module.parameters()).device.type, (dist.get_world_size(),))
        self.module: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self.module.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self.module.set_requires_gradient_sync(True)

    def full_gradients(self) -> dict[str, Tensor | None]:
        return {name: _gather(parameter) for name, parameter in self.module.named_parameters()}


def _gather(parameter: Any) -> Tensor | None:
    """Every rank has to join the collective, even one whose own `.grad` is None."""
    holders = torch.tensor(int(parameter.grad is not None), device=parameter.device)
    dist.all_reduce(holders)
    grad: Any = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return grad.full_tensor() if holders else None
