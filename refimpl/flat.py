"""A module's parameters in one flat buffer, of which each rank keeps an equal shard.

The caller's own Parameter objects become 1-D *pieces* of this rank's shard, and so do their gradients. An
optimizer sees nothing else. Forward and backward run on *stand-ins*: views of the gathered buffer, which
take the pieces' places in the module while it computes.

    forward     all-gather the shards
    backward    add the stand-ins' gradients to the flat gradient, which is fp32 and local to the rank
    sync        reduce-scatter it, and add the mean over the ranks to the pieces' gradients

A flat gradient cannot say None, so `has_grad` says it for each parameter.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils._pytree import tree_map_only

from .arguments import check_dtype
from .parallel import Group, all_gather, all_reduce, reduce_scatter
from .precision import round_to, wide_dtype
from .tracing import never_compiled

# What another wrapper may have left on a parameter. A stand-in inherits every other attribute.
_HAND_OFF = ("main_grad", "grad_added_to_main_grad", "overwrite_main_grad")


class ShardedModule(Module):
    """Shards `module`'s parameters over `group`, and computes with them in `compute_dtype`."""

    def __init__(self, module: Module, group: Group = None, compute_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        named = dict(module.named_parameters())
        _check_parameters(named)
        self.module = module
        self.names, self.pieces = list(named), list(named.values())
        self.dtype, self.device = self.pieces[0].dtype, self.pieces[0].device
        self.compute_dtype = self.dtype if compute_dtype is None else compute_dtype
        check_dtype("compute_dtype", self.compute_dtype)
        self.ranks = _Ranks(group, self.device)
        self.shapes = [parameter.shape for parameter in self.pieces]
        self.ranks.require_same(repr((self.names, self.shapes, self.dtype, self.compute_dtype)))

        self.spans = list(pairwise(accumulate((shape.numel() for shape in self.shapes), initial=0)))
        self.shard_size = -(-self.spans[-1][1] // self.ranks.size)
        index = {parameter: i for i, parameter in enumerate(self.pieces)}
        self.slots = [
            (owner, name, index[parameter])
            for owner in module.modules()
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self.stand_ins = [self._make_stand_in(i) for i in range(len(self.pieces))]

        self.shard: Tensor
        self.shard_grad: Tensor  # zeros where `has_grad` is False
        self.has_grad: list[bool]
        self.flat: Tensor | None = None  # the gathered parameters, from forward until sync
        self.flat_grad: Tensor | None = None  # from backward until sync
        self._syncing, self._in_backward, self._whole = True, False, False
        self._cut()
        for name, piece in named.items():
            trainable = piece.requires_grad
            piece.requires_grad_().register_hook(partial(self._refuse_gradient, name))
            piece.requires_grad_(trainable)
            vars(piece)["_is_piece"] = True

    # The four operations

    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare("forward")
        needed_later = torch.is_grad_enabled() or self.flat is not None
        if not self._in_backward:  # as it is when a checkpoint recomputes
            self._gather()
        self._install(self.stand_ins)
        try:
            return tree_map_only(Tensor, self._watch, self.module(*args, **kwargs))
        finally:
            if not self._in_backward:
                self._install(self.pieces)
            if not needed_later:
                self._release()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward in this block only adds to the rank's flat gradient."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As `Module.zero_grad`. What has not been synchronised is dropped too."""
        self._abandon_backward()
        self.flat_grad = None
        super().zero_grad(set_to_none)

    def full_gradients(self) -> dict[str, Tensor | None]:
        """Each parameter's whole gradient, or None if no rank has one. All ranks call this together."""
        self._prepare("full_gradients")
        if self.ranks.any([self.flat_grad is not None])[0]:
            self.sync()
        self._write_back_gradients()
        anywhere = self.ranks.any(self.has_grad)
        whole = self._unflatten(self.ranks.gather(self.shard_grad))
        return {name: whole[i] if anywhere[i] else None for i, name in enumerate(self.names)}

    # For checkpoints and delayed weight gradients

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """In this block the parameters and their `.grad` are whole. Each rank keeps its part of any edit."""
        self._prepare("gathered")
        gradients = self.full_gradients()
        self._write_back_parameters()
        whole = self._unflatten(self.ranks.gather(self.shard))
        for parameter, value, grad in zip(self.pieces, whole, gradients.values(), strict=True):
            parameter.data = value
            parameter.grad = grad
        shown = [(grad, _stamp(grad)) for grad in gradients.values()]
        self._whole = True
        try:
            yield
        finally:
            self._whole = False
            # Only to look at the other ranks' gradient does not give this rank one.
            for parameter, had_grad, (grad, stamp) in zip(self.pieces, self.has_grad, shown, strict=True):
                if not had_grad and parameter.grad is grad and _stamp(grad) == stamp:
                    parameter.grad = None
            self._cut()

    def sync(self) -> None:
        """Add the mean of the ranks' flat gradients to each `.grad`. All ranks call this together."""
        self._prepare("sync")
        flat_grad = self._open_flat_grad()
        self._collect()
        self.has_grad = self.ranks.any(self.has_grad)
        self.shard_grad.copy_(self.shard_grad + self.ranks.scatter_sum(flat_grad) / self.ranks.size)
        self.flat_grad = None
        self._show_gradients()
        self._release()

    # Layout

    def _unflatten(self, flat: Tensor) -> list[Tensor]:
        # `.data` gives each view a version counter of its own, as separate tensors would have.
        return [flat[a:b].view(shape).data for (a, b), shape in zip(self.spans, self.shapes, strict=True)]

    def _piece_of(self, shard: Tensor, index: int) -> Tensor:
        """The parameter's elements in this rank's shard. There may be none."""
        first = self.ranks.rank * self.shard_size
        start, stop = (max(edge - first, 0) for edge in self.spans[index])
        return shard[start:stop].data

    def _pack(self, pieces: Sequence[Tensor | None]) -> Tensor:
        """A new shard with these pieces in it, and zeros elsewhere. The old one may be among the sources."""
        shard = torch.zeros(self.shard_size, dtype=self.dtype, device=self.device)
        for index, piece in enumerate(pieces):
            if piece is not None:
                self._piece_of(shard, index).copy_(piece.detach())
        return shard

    def _cut(self) -> None:
        """Turn whole parameters and gradients into this rank's pieces."""
        first = self.ranks.rank * self.shard_size
        for parameter, (start, _) in zip(self.pieces, self.spans, strict=True):
            own = slice(max(first - start, 0), max(first + self.shard_size - start, 0))
            grad, parameter.grad = parameter.grad, None
            parameter.data = parameter.data.reshape(-1)[own]
            parameter.grad = None if grad is None else grad.detach().reshape(-1)[own]
        self._pack_parameters()
        self._pack_gradients()

    # Parameters

    def _pack_parameters(self) -> None:
        self.shard = self._pack(self.pieces)
        for index, piece in enumerate(self.pieces):
            piece.data = self._piece_of(self.shard, index)

    def _write_back_parameters(self) -> None:
        """Take in every piece whose `.data` the caller has rebound."""
        moved = False
        for index, piece in enumerate(self.pieces):
            home = self._piece_of(self.shard, index)
            if (piece.shape, piece.dtype, piece.device) != (home.shape, home.dtype, home.device):
                raise RuntimeError(f"{self.names[index]} changed its shape, dtype or device after sharding")
            moved |= piece.data_ptr() != home.data_ptr()
        if moved:
            self._pack_parameters()

    def _make_stand_in(self, index: int) -> Parameter:
        stand_in = Parameter(torch.empty(0, dtype=self.compute_dtype, device=self.device))
        vars(stand_in).update({k: v for k, v in vars(self.pieces[index]).items() if k not in _HAND_OFF})
        # MG-5: a fused layer asks for the buffer, which is how its use is seen. With no flag to set, it
        # gives autograd None, so whatever reaches `.grad` (from a tied embedding, say) is real.
        vars(stand_in).update(__fsdp_param__=True, get_main_grad=partial(self._main_grad, index))
        stand_in.register_hook(self._begin_backward)
        return stand_in

    @torch.inference_mode(False)
    def _gather(self) -> None:
        self._write_back_parameters()
        self.flat = self.ranks.gather(round_to(self.shard, self.compute_dtype))
        for stand_in, piece, value in zip(
            self.stand_ins, self.pieces, self._unflatten(self.flat), strict=True
        ):
            stand_in.data = value
            stand_in.requires_grad = piece.requires_grad

    @torch.inference_mode(False)
    def _release(self) -> None:
        self.flat = None
        for stand_in in self.stand_ins:
            stand_in.data = stand_in.new_empty(0)
            vars(stand_in).pop("main_grad", None)

    def _install(self, parameters: Sequence[Parameter]) -> None:
        for owner, name, index in self.slots:
            held = owner._parameters.get(name)
            if held is not self.pieces[index] and held is not self.stand_ins[index]:
                raise RuntimeError(f"{self.names[index]} was replaced after sharding: copy into it instead")
            owner._parameters[name] = parameters[index]

    def _prepare(self, action: str) -> None:
        if self._whole:
            raise RuntimeError(f"{action} cannot be called inside gathered()")
        if self._in_backward and not _backward_is_running():  # it raised
            self._abandon_backward()

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedModule cannot be copied or pickled: use state_dict() inside gathered()")

    # Gradients

    def _pack_gradients(self) -> None:
        self.has_grad = [piece.grad is not None for piece in self.pieces]
        self.shard_grad = self._pack([piece.grad for piece in self.pieces])
        self._show_gradients()

    def _show_gradients(self) -> None:
        for index, piece in enumerate(self.pieces):
            piece.grad = self._piece_of(self.shard_grad, index) if self.has_grad[index] else None
        self._shown = [(piece.grad, _stamp(piece.grad)) for piece in self.pieces]

    def _edited(self, index: int) -> bool:
        grad, (shown, stamp) = self.pieces[index].grad, self._shown[index]
        return self.has_grad[index] if grad is None else grad is not shown or _stamp(grad) != stamp

    def _write_back_gradients(self) -> None:
        """Take in what the caller did to `.grad`. An edit also replaces the part that is not synchronised."""
        edited = [index for index in range(len(self.pieces)) if self._edited(index)]
        if self.flat_grad is not None:
            for start, stop in (self.spans[index] for index in edited):
                self.flat_grad[start:stop] = 0
        if edited:
            self._pack_gradients()

    def _open_flat_grad(self) -> Tensor:
        self._write_back_gradients()
        if self.flat_grad is None:
            size, dtype = self.shard_size * self.ranks.size, wide_dtype(self.dtype)
            self.flat_grad = torch.zeros(size, dtype=dtype, device=self.device)
        return self.flat_grad

    def _region(self, index: int) -> Tensor:
        """The parameter's view of the flat gradient. Whoever asks for it is about to add a gradient."""
        assert self.flat_grad is not None
        self.has_grad[index] = True
        start, stop = self.spans[index]
        return self.flat_grad[start:stop].view(self.shapes[index])

    def _main_grad(self, index: int) -> Tensor:
        self._begin_backward()
        return self._region(index)

    def _collect(self) -> None:
        """Move what autograd left on the stand-ins into the flat gradient."""
        for index, stand_in in enumerate(self.stand_ins):
            if stand_in.grad is not None:
                self._region(index).add_(stand_in.grad.detach())
                stand_in.grad = None
        self._show_gradients()

    def _watch(self, output: Tensor) -> Tensor:
        """Have backward announce itself as it reaches `output`."""
        if isinstance(output, Parameter):  # a returned bias: the stand-in itself will be emptied
            output = output.view_as(output)
        # A view loses its hooks if the caller modifies it in place. Its base does not.
        for tensor in (output, output._base):
            if tensor is not None and not tensor.is_leaf:
                tensor.register_hook(self._begin_backward)
        return output

    def _begin_backward(self, _grad: Tensor | None = None) -> None:
        if self._in_backward:
            return
        self._prepare("backward")
        if self._syncing and any(hasattr(p, "skip_backward_post_hook") for p in self.stand_ins):
            raise RuntimeError(
                "delayed weight gradients would miss the reduction: run backward inside no_sync(), "
                "then call backward_dw() and sync()"
            )
        torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        self._in_backward = True
        if self.flat is None:
            self._gather()
        self._open_flat_grad()
        self._install(self.stand_ins)  # for a checkpoint that recomputes

    def _end_backward(self) -> None:
        self._in_backward = False
        self._install(self.pieces)
        self._collect()
        if self._syncing:
            self.sync()

    def _abandon_backward(self) -> None:
        self._in_backward = False
        self._install(self.pieces)
        for stand_in in self.stand_ins:
            stand_in.grad = None

    def _refuse_gradient(self, name: str, _grad: Tensor) -> None:
        if not self._whole:
            raise RuntimeError(
                f"{name} is sharded, so it can get a gradient only through the wrapper's forward"
            )


class _Ranks:
    """The collectives of a group. Without torch.distributed there is one rank, and nothing travels."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device
        self.alone = not (dist.is_available() and dist.is_initialized())
        self.rank, self.size = (0, 1) if self.alone else (dist.get_rank(group), dist.get_world_size(group))
        if self.rank < 0:
            raise ValueError("this rank is not in group")

    def gather(self, shard: Tensor) -> Tensor:
        return shard.clone() if self.alone else all_gather(shard, self.group)

    def scatter_sum(self, flat: Tensor) -> Tensor:
        return flat if self.alone else reduce_scatter(flat, self.group)

    def any(self, mask: Sequence[bool]) -> list[bool]:
        votes = torch.tensor(mask, dtype=torch.int32, device=self.device)
        return (votes if self.alone else all_reduce(votes, self.group)).bool().tolist()

    def require_same(self, description: str) -> None:
        checksum = torch.tensor([zlib.crc32(description.encode())], device=self.device)
        if len(set(self.gather(checksum).tolist())) > 1:
            raise ValueError("the ranks' modules differ in their parameters' names, shapes or dtypes")


def _check_parameters(named: dict[str, Parameter]) -> None:
    if not named:
        raise ValueError("module has no parameters to shard")
    first_name, first = next(iter(named.items()))
    for name, parameter in named.items():
        if type(parameter) is not Parameter or parameter.is_meta:
            raise TypeError(f"{name} must be a plain Parameter with memory: not quantized, sharded or meta")
        if hasattr(parameter, "_is_piece"):
            raise ValueError(f"{name} is sharded already: wrappers neither nest nor share a parameter")
        check_dtype(f"the dtype of {name}", parameter.dtype)
        if (parameter.dtype, parameter.device) != (first.dtype, first.device):
            raise ValueError(
                f"one flat buffer has one dtype and device, but {name} is {parameter.dtype} on "
                f"{parameter.device} and {first_name} is {first.dtype} on {first.device}"
            )


def _stamp(grad: Tensor | None) -> tuple[int, int] | None:
    """Changes when the tensor is rebound or written to."""
    return None if grad is None else (grad.data_ptr(), grad._version)


def _backward_is_running() -> bool:
    return torch._C._current_graph_task_id() != -1
