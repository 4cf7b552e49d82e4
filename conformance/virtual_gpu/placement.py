"""Which pretend GPU a tensor is on. `None` stands for the CPU throughout.

The mark is on the storage, so views, `.data`, `detach` and `Parameter` keep it without being told.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from conformance.virtual_gpu import settings

CPU = torch.device("cpu")
_FIRST_DISGUISE = 64  # the number of the CPU that a fake tensor on cuda:0 is said to be on
_ALLOCATION_UNIT = 512  # as in torch's caching allocator


class Place(NamedTuple):
    """`guessed` is for a tensor that torch's C++ made to go with another, without saying which.

    Such a tensor takes the place of the first operation that writes it, and is never a mixing of devices.
    """

    gpu: int | None
    guessed: bool = False


HOST = Place(None)


class _Thread(threading.local):
    device = 0
    destination: Place | None = None
    in_operation = False
    latest: int | None = None  # where the last operation ran


thread = _Thread()

allocated: collections.Counter[int] = collections.Counter()
peak: collections.Counter[int] = collections.Counter()
_live: dict[int, tuple[weakref.ref[UntypedStorage], int, int]] = {}  # by id: the storage, its GPU, its bytes


def device_of(gpu: int | None) -> torch.device:
    return CPU if gpu is None else torch.device("cuda", gpu)


def as_device(device: Any) -> torch.device:
    """A bare number is a GPU's. A CPU build of torch would refuse it."""
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def gpu_named(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    return checked(thread.device if device.index is None else device.index)


def disguised(device: torch.device) -> torch.device:
    """The device of a fake tensor, as torch's C++ must see it. See `fakes`."""
    return device if (gpu := gpu_named(device)) is None else torch.device("cpu", _FIRST_DISGUISE + gpu)


def undisguised(device: torch.device) -> torch.device:
    if device.type == "cpu" and (device.index or 0) >= _FIRST_DISGUISE:
        return device_of(device.index - _FIRST_DISGUISE)
    return device


def checked(gpu: int) -> int:
    if not 0 <= gpu < (count := settings.current().device_count()):
        raise RuntimeError(
            f"CUDA error: invalid device ordinal: cuda:{gpu}, and the number of simulated GPUs is {count}. "
            "Ask for more with `conformance simulate --gpus`"
        )
    return gpu


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        if torch._C._has_storage(tensor):
            return torch._C.TensorBase.untyped_storage(tensor)
        if tensor.is_mkldnn:
            return None
        with torch._C._DisableTorchDispatch():
            return (tensor._values() if tensor.is_sparse else tensor.values()).untyped_storage()


def place_of(thing: Tensor | UntypedStorage) -> Place:
    storage = storage_of(thing) if isinstance(thing, Tensor) else thing
    if (place := getattr(storage, "_simulated_place", None)) is not None:
        return place
    if hasattr(thing, "__tensor_flatten__"):  # a wrapper, such as a DTensor, is where its contents are
        inner = (getattr(thing, name) for name in thing.__tensor_flatten__()[0])
        return next((place_of(tensor) for tensor in inner if isinstance(tensor, Tensor)), HOST)
    return HOST


def gpu_of(thing: Tensor | UntypedStorage) -> int | None:
    return place_of(thing).gpu


def put(thing: Tensor | UntypedStorage, place: Place) -> None:
    storage: Any = storage_of(thing) if isinstance(thing, Tensor) else thing
    if storage is None or torch._C.StorageBase.device.__get__(storage) != CPU:  # type: ignore[attr-defined]
        return
    storage._simulated_place = place
    key = id(storage)
    _release(key)
    if place.gpu is not None:
        size = -(-storage.nbytes() // _ALLOCATION_UNIT) * _ALLOCATION_UNIT
        _live[key] = weakref.ref(storage, lambda _, release=_release: release(key)), place.gpu, size  # type: ignore[misc]
        allocated[place.gpu] += size
        peak[place.gpu] = max(peak[place.gpu], allocated[place.gpu])


def settle_guesses(values: Iterable[Any]) -> None:
    """The program has these in hand and sees no GPU on them, as with `torch.FloatTensor(3)`: so be it."""
    if thread.in_operation or in_backward():  # the caller may be torch's C++
        return
    for value in values:
        if isinstance(value, list | tuple):
            settle_guesses(value)
        elif type(value) in (Tensor, torch.nn.Parameter) and place_of(value) == Place(None, guessed=True):
            put(value, HOST)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _release(key: int) -> None:
    if entry := _live.pop(key, None):
        allocated[entry[1]] -= entry[2]


def gpu_storages() -> list[UntypedStorage]:
    return [storage for entry in list(_live.values()) if (storage := entry[0]()) is not None]


@contextlib.contextmanager
def making_on(gpu: int | None) -> Iterator[None]:
    """Every tensor that is made inside the block is on `gpu`, wherever its inputs are."""
    before, thread.destination = thread.destination, Place(gpu)
    try:
        yield
    finally:
        thread.destination = before
