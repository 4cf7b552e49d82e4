"""torch's FullyShardedDataParallel, with the four operations of a sharding wrapper."""

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

__version__ = torch.__version__
CONFORMANCE = {"note": "FullyShardedDataParallel with use_orig_params=True, as one unit."}


class ShardedModule(FullyShardedDataParallel):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, use_orig_params=True, device_id=next(module.parameters()).device)

    def full_gradients(self) -> dict[str, Tensor | None]:
        with self.summon_full_params(self, with_grads=True):
            return {name: None if p.grad is None else p.grad.clone() for name, p in self.named_parameters()}
