"""What the FP8 casts write and the FP8 GEMM reads."""

from typing import Generic, NamedTuple, TypeVar

from fastimpl.kernels.groups import PerGroup

Block = tuple[int, int] | None
PER_LINE, PER_TILE, MX = (1, 128), (128, 128), (1, 32)

Tensors = TypeVar("Tensors", bound=PerGroup, covariant=True)


class Operand(NamedTuple, Generic[Tensors]):
    """FP8 values [R, K], with rows on multiples of 16 bytes, and what to multiply them by.

    | block      | scale_inv, with any strides and any padding |
    |------------|---------------------------------------------|
    | None       | fp32, one for each group                    |
    | (1, 128)   | fp32 [R, K / 128]                           |
    | (128, 128) | fp32 [R / 128, K / 128]                     |
    | (1, 32)    | uint8 E8M0 [R, K / 32]                      |

    Only a gradient may be E5M2. Weights have one such matrix, and one set of scales, for each group.
    """

    data: Tensors
    scale_inv: Tensors
    block: Block = None
