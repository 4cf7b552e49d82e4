"""Carries tensors between the ranks of a tensor-parallel group, apart from the training's own traffic.

Each group gets a private Gloo group, which only its own ranks join, and on which every wait has a deadline.
So a rank that is absent or out of step costs the others one wait, and never pairs with a collective of the
training step.
"""

import zlib
from datetime import timedelta
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from conformance.live.observation import UnsupportedLayer

PATIENCE = timedelta(seconds=60)


class Link:
    def __init__(self, group: Any) -> None:
        self.ranks, self.rank = dist.get_process_group_ranks(group), dist.get_rank(group)
        self.why_closed = ""
        self._gloo: Any = None

    def exchange(self, label: str, tensors: dict[str, Tensor] | None) -> list[dict[str, Tensor]]:
        """Every rank's tensors, on the CPU. A rank that has none gives None. Raises `UnsupportedLayer`."""
        if self.why_closed:
            raise UnsupportedLayer(self.why_closed)
        copies = {name: one.to("cpu", copy=True).contiguous() for name, one in (tensors or {}).items()}
        message = bytearray() if tensors is None else bytearray(safetensors.torch.save(copies))
        labels, sizes = self._gather(torch.tensor([zlib.crc32(label.encode()), len(message)], device="cpu")).T
        if len(set(labels.tolist())) > 1:
            raise self.close("the ranks of its tensor-parallel group do not shadow the same calls")
        if not sizes.all():
            raise UnsupportedLayer(
                f"rank {self.ranks[int(sizes.argmin())]} could not give its part of a call"
            )
        message += bytes(int(sizes.max()) - len(message))
        messages = self._gather(torch.frombuffer(message, dtype=torch.uint8))
        return [
            safetensors.torch.load(one[:size].numpy().tobytes())
            for one, size in zip(messages, sizes.tolist(), strict=True)
        ]

    def close(self, reason: str = "the block has ended") -> UnsupportedLayer:
        """The others see the connections drop, and so need not wait."""
        self.why_closed, self._gloo = reason, None
        return UnsupportedLayer(reason)

    def _gather(self, own: Tensor) -> Tensor:
        everyones = own.new_empty(len(self.ranks), len(own))
        try:
            self._gloo = self._gloo or self._connect()
            self._gloo.allgather([list(everyones)], [own]).wait()
        except RuntimeError:
            answered = False
        else:
            answered = True
        if not answered:  # outside the handler, whose traceback would keep the connections open
            raise self.close(
                "another rank of its tensor-parallel group does not shadow the same calls, "
                f"or did not answer within {PATIENCE.total_seconds():g} s"
            )
        return everyones

    def _connect(self) -> Any:
        """Each attempt has a number of its own, also if some ranks have missed earlier ones."""
        store = dist.PrefixStore(f"shadow/{self.ranks}", dist.distributed_c10d._get_default_store())
        attempt = int(store.compare_set("attempt", "", "0"))
        try:
            return dist.ProcessGroupGloo(
                dist.PrefixStore(str(attempt), store), self.rank, len(self.ranks), PATIENCE
            )
        finally:
            store.compare_set("attempt", str(attempt), str(attempt + 1))


class Links:
    """Those of one block."""

    def __init__(self) -> None:
        self._links: dict[tuple[int, ...], Link] = {}

    def of(self, group: Any) -> Link:
        return self._links.setdefault(tuple(dist.get_process_group_ranks(group)), Link(group))

    def close(self) -> None:
        for link in self._links.values():
            link.close()
