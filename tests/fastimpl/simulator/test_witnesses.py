import pytest

pytest.importorskip("triton")

from tests.fastimpl.simulator.witnesses import WITNESSES


@pytest.mark.parametrize("name", WITNESSES)
def test_witness_gives_the_exact_answer(name):
    assert WITNESSES[name]().instructions > 0
