"""Cross-entropy, with the vocabulary cut into equal shards over the ranks of a group."""

import warnings
from numbers import Integral, Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastimpl.arguments import DTYPES, check_beside, check_tensor, switch
from fastimpl.cast import contiguous, with_dense_rows
from fastimpl.eager import eager
from fastimpl.function import Call, Grads
from fastimpl.kernels import cross_entropy
from fastimpl.kernels.cross_entropy import MAX_WIDTH, Options, Problem
from fastimpl.kernels.groups import MAX_ROWS
from fastimpl.quantized_tensor import dequantized
from fastimpl.sharding.tensor_parallel import Sharding


@eager
def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
    _input: Tensor | None = None,
) -> Tensor:
    """The fp32 loss of each row of `inp` [batch, sequence, classes / ranks], or their mean, of shape [1].

    The host never reads `target`, so every call can be captured in a graph. A target that is no class gives
    an infinite loss and a NaN gradient, and shards of unequal width give NaN. With `overwrite_input`,
    backward writes the gradient over the logits, and can run only once.
    """
    if _input is not None:
        warnings.warn("_input is deprecated: pass inp", FutureWarning, stacklevel=3)
        inp = _input
    inp = dequantized(inp)
    _check_tensors(inp, target)
    if not isinstance(label_smoothing, Real) or not 0 <= float(label_smoothing) <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing!r}")
    if not isinstance(ignore_idx, Integral):
        raise TypeError(f"ignore_idx must be an integer, got {ignore_idx!r}")
    switch("reduce_loss", reduce_loss)
    switch("overwrite_input", overwrite_input)
    if overwrite_input and not inp.is_contiguous():
        raise ValueError("overwrite_input=True needs inp to be contiguous")
    group = dist_process_group
    place = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
    options = Options(float(label_smoothing), int(ignore_idx), *place)
    loss: Tensor = _CrossEntropy(target, options, group, reduce_loss, overwrite_input).run(inp, [])
    return loss


def _check_tensors(inp: Tensor, target: Tensor) -> None:
    check_tensor("inp", inp, ("batch", "sequence", "classes"), DTYPES)
    rows = inp.shape[0] * inp.shape[1]
    if not 1 <= inp.shape[2] <= MAX_WIDTH or rows > MAX_ROWS:
        raise ValueError(
            f"inp must have 1 to {MAX_WIDTH} classes and at most {MAX_ROWS} rows, got shape {list(inp.shape)}"
        )
    check_beside("target", target, inp.device, (torch.int64,))
    if target.numel() != rows:
        raise ValueError(f"target must have an entry for each of the {rows} rows, got {target.numel()}")


class _CrossEntropy(Call):
    def __init__(self, target: Tensor, options: Options, group: Any, reduce: bool, overwrite: bool) -> None:
        self.operands = [target]
        self.options, self.reduce, self.overwrite = options, reduce, overwrite
        self.sharding = Sharding(group, options.ranks, column=True, sequence=options.ranks > 1)

    def forward(self, inp: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        problem = Problem(with_dense_rows(inp), contiguous(self.operands.pop(), torch.int64), self.options)
        loss, stats = cross_entropy.finish(problem, self.sharding.gather(cross_entropy.summarize(problem)))
        divisor = None
        if self.reduce:
            loss, divisor = cross_entropy.average(problem, loss)
        return loss, (problem.logits, problem.targets, stats, divisor)

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        logits, targets, stats, divisor = saved
        problem = Problem(with_dense_rows(logits), targets, self.options)
        d_losses = contiguous(grads[0], torch.float32).view(-1).expand(len(stats))
        overwrite = self.overwrite and logits.is_contiguous()
        gradient = cross_entropy.gradient(problem, stats, d_losses, divisor, overwrite)
        if (
            overwrite
        ):  # Whoever else saved the logits, this call included, now raises instead of reading them.
            torch.autograd.graph.increment_version(logits)
        return gradient.detach(), []
