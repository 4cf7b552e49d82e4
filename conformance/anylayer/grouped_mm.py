"""torch's grouped product, which mixtures of experts use, as ordinary products. Its kernel has no float64."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`offs` ends each group in the operands that are matrices. What lies past the last group is zero."""
    if offs is None:
        return torch.bmm(a, b).to(out_dtype or a.dtype)
    ends = [0, *offs.tolist()]
    groups = [slice(start, end) for start, end in pairwise(ends)]
    if b.dim() == 3:
        rows = torch.cat([a[group] @ matrix for group, matrix in zip(groups, b, strict=True)])
        product = F.pad(rows, (0, 0, 0, len(a) - ends[-1]))
    elif a.dim() == 3:
        columns = torch.cat([matrix @ b[:, group] for group, matrix in zip(groups, a, strict=True)], 1)
        product = F.pad(columns, (0, b.shape[1] - ends[-1]))
    else:
        product = torch.stack([a[:, group] @ b[group] for group in groups])
    return product.to(out_dtype or a.dtype)
