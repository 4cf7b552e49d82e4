"""Cross-entropy, with the vocabulary cut into equal shards over the ranks of a group."""

import warnings
from numbers import Integral, Real

import torch
import torch.distributed as dist
from torch import Tensor

from .arguments import check_floats, check_switch
from .eager import eager
from .precision import round_to, widen
from .sharding.tensor_parallel import Group, Sharding, all_gather


@eager
def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Group = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
    _input: Tensor | None = None,
) -> Tensor:
    """loss = -(1 - s) * log p[target] - s * mean(log p), for p = softmax(logits) and s = `label_smoothing`.

    `inp` is this rank's [batch, sequence, classes / ranks], and `target` has a class of the whole vocabulary
    for each row. A row whose target is `ignore_idx` has no loss and no gradient, whatever its logits are.
    With `reduce_loss` the result is the mean over the other rows, of shape [1], and 0 if there are none.

    All is computed in the wide dtype. The loss is at least fp32, and the logits' gradient is rounded once.
    `overwrite_input` only permits what the reference never does. `is_cg_capturable` changes nothing, and
    `_input` is an older name of `inp`.
    """
    if _input is not None:
        warnings.warn("_input is deprecated; pass inp", FutureWarning, stacklevel=3)
        inp = _input
    _check(inp, target, label_smoothing, ignore_idx, overwrite_input)
    check_switch("reduce_loss", reduce_loss)
    vocabulary = _Vocabulary(inp, dist_process_group)
    target = target.reshape(inp.shape[:2])
    counted = target != ignore_idx
    if (wrong := target[counted & ((target < 0) | (target >= vocabulary.classes))]).numel():
        raise ValueError(
            f"target holds {int(wrong[0])}, which is neither ignore_idx ({ignore_idx}) "
            f"nor one of the {vocabulary.classes} classes"
        )

    logits = torch.where(counted[..., None], widen(inp), 0)
    shifted = logits - vocabulary.max(logits.detach())[..., None]
    log_total = vocabulary.sum(shifted.exp()).log()
    loss = log_total - vocabulary.sum(torch.where(vocabulary.mine == target[..., None], shifted, 0))
    if label_smoothing > 0:  # Otherwise a logit of -inf would make it 0 * inf.
        uniform_loss = log_total - vocabulary.sum(shifted) / vocabulary.classes
        loss = (1 - label_smoothing) * loss + label_smoothing * uniform_loss
    loss = torch.where(counted, loss, 0)
    if reduce_loss:
        loss = loss.sum().reshape(1) / counted.sum().clamp(min=1)
    return round_to(loss, torch.promote_types(inp.dtype, torch.float32))


class _Vocabulary:
    """Reductions over the last dimension of all ranks. Every rank gets the result."""

    def __init__(self, inp: Tensor, group: Group) -> None:
        rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        width = inp.shape[-1]
        self.group = group if ranks > 1 else None
        self.classes = ranks * width
        self.mine = torch.arange(rank * width, (rank + 1) * width, device=inp.device)
        widths = self._of_each_rank(self.mine.new_tensor(width)).tolist()
        if len(set(widths)) > 1:
            raise ValueError(f"inp must have as many classes on every rank, but has {widths}")

    def _of_each_rank(self, x: Tensor) -> Tensor:
        return x[None] if self.group is None else all_gather(x[None], self.group)

    def max(self, x: Tensor) -> Tensor:
        return self._of_each_rank(x.amax(-1)).amax(0)

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(-1) if self.group is None else Sharding("row", self.group).after(x.sum(-1))


def _check(
    inp: Tensor, target: Tensor, label_smoothing: float, ignore_idx: int, overwrite_input: bool
) -> None:
    check_floats("inp", inp, ("batch", "sequence", "classes"))
    if inp.shape[2] == 0:
        raise ValueError("inp has no classes")
    if not isinstance(target, Tensor) or target.dtype != torch.int64:
        raise TypeError(f"target must be an int64 tensor, not {getattr(target, 'dtype', type(target))}")
    if target.device != inp.device:
        raise ValueError(f"target is on device {target.device}, but inp is on {inp.device}")
    if target.numel() != inp.shape[:2].numel():
        raise ValueError(f"target has {target.numel()} entries, but inp has {inp.shape[:2].numel()} rows")
    if not isinstance(label_smoothing, Real) or not 0 <= float(label_smoothing) <= 1:
        raise ValueError(f"label_smoothing must be a number from 0 to 1, not {label_smoothing!r}")
    if not isinstance(ignore_idx, Integral):
        raise TypeError(f"ignore_idx must be an integer, not {ignore_idx!r}")
    check_switch("overwrite_input", overwrite_input)
    if overwrite_input and not inp.is_contiguous():
        raise ValueError("overwrite_input needs a contiguous inp")
