import pytest
import torch

from fastimpl.tensor_map import TensorMap

MATRIX = torch.empty(8, 64, dtype=torch.bfloat16)


def test_the_map_of_a_view_lists_its_dimensions_innermost_first():
    described = TensorMap.of(MATRIX[2:, 8:28], (4, 16), swizzle=32)
    assert (described.dims, described.strides, described.box) == ((20, 6), (128,), (16, 4))
    assert len(described.encode_for_simulator()) == 128
    with pytest.raises(ValueError, match="last dimension is contiguous"):
        TensorMap.of(MATRIX.T, (8, 8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dims": (1,) * 6}, "1 to 5 dimensions"),
        ({"strides": ()}, "one stride fewer"),
        ({"tensor": MATRIX[:, 1:]}, "address must be a multiple of 16"),
        ({"dims": (0, 8)}, "each dimension"),
        ({"dims": (2**32 + 1, 8)}, "each dimension"),
        ({"strides": (136,)}, "each stride"),
        ({"strides": (2**40,)}, "each stride"),
        ({"box": (64, 257)}, "each side of the box"),
        ({"box": (4, 8)}, "multiple of 16 bytes"),
        ({"swizzle": 16}, "must be 0, 32, 64 or 128"),
        ({"swizzle": 64}, "wider than the swizzle"),
    ],
)
def test_the_drivers_limits(change, message):
    valid = {"tensor": MATRIX, "dims": (2**32, 8), "strides": (2**40 - 16,), "box": (64, 256), "swizzle": 128}
    TensorMap(**valid)
    with pytest.raises(ValueError, match=message):
        TensorMap(**valid | change)
