"""An xdist scheduler for (case, device) items.

xdist's own cannot serve: `load` knows nothing of devices, and `each` drops the rest of a worker's cases when
its replacement crashes too. Here every device has a queue, and a dead worker's items go back into it.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from xdist.workermanage import WorkerController

from conformance.runner.planning import Item

# A worker starts an item only once it knows the next. One more hides the round trip to the controller.
_LOOKAHEAD = 3


class DeviceScheduling:
    def __init__(self, items: list[Item]) -> None:
        self._items = items
        self._queues: dict[str, deque[int]] = defaultdict(deque)
        for index, (_, device) in enumerate(items):
            self._queues[device].append(index)
        self._devices: dict[WorkerController, list[str]] = {}
        self._assigned: dict[WorkerController, list[int]] = {}

    def pin(self, node: WorkerController, devices: list[str]) -> None:
        """The node takes items of the first device, then of the others."""
        self._devices[node] = devices

    def has_work(self, devices: list[str]) -> bool:
        return any(self._queues[device] for device in devices)

    def holder(self, index: int) -> WorkerController:
        return next(node for node, indices in self._assigned.items() if index in indices)

    def settle(self, node: WorkerController, index: int) -> None:
        """The item has its record, and must not run again even if the node dies now."""
        self._assigned[node].remove(index)

    def abandon(self, device: str) -> None:
        self._queues[device].clear()

    def release(self, node: WorkerController) -> None:
        for index in reversed(self._assigned.pop(node, [])):
            self._queues[self._items[index][1]].appendleft(index)

    def _feed(self, node: WorkerController) -> None:
        if node.shutting_down:
            return
        queues = [self._queues[device] for device in self._devices[node]]
        batch: list[int] = []
        for queue in queues:
            while queue and len(self._assigned[node]) + len(batch) < _LOOKAHEAD:
                batch.append(queue.popleft())
        self._assigned[node] += batch
        with suppress(OSError):  # it has just died, and xdist is about to say so
            if batch:
                node.send_runtest_some(batch)
        if not any(queues):
            node.shutdown()

    # The rest is xdist's `Scheduling` protocol.

    @property
    def nodes(self) -> list[WorkerController]:
        return list(self._assigned)

    @property
    def collection_is_completed(self) -> bool:
        return True  # no worker waits for another

    @property
    def has_pending(self) -> bool:
        return any(self._queues.values()) or any(self._assigned.values())

    @property
    def tests_finished(self) -> bool:
        return not self.has_pending

    def add_node(self, node: WorkerController) -> None:
        self._assigned[node] = []

    def add_node_collection(self, node: WorkerController, collection: Sequence[str], *_: Any) -> None:
        if collection:
            self._feed(node)
        else:
            node.shutdown()

    def mark_test_complete(self, node: WorkerController, item_index: int, duration: float = 0) -> None:
        self._feed(node)

    def remove_node(self, node: WorkerController) -> None:
        """Blames no item: the controller has already given the one that was running its record."""
        self.release(node)

    def schedule(self) -> None:
        """Each node was fed when it had collected."""
