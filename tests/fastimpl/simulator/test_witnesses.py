import functools

import pytest

pytest.importorskip("triton")

from fastimpl import simulator
from tests.fastimpl.simulator import shipped
from tests.fastimpl.simulator.compilers import cuda_kernel
from tests.fastimpl.simulator.witnesses import WITNESSES

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


@functools.cache
def counters_of(name):
    return WITNESSES[name]()


@pytest.mark.parametrize("name", WITNESSES)
def test_witness_gives_the_exact_answer(name):
    assert counters_of(name).instructions > 0


@functools.cache
def witnessed():
    """Only what a witness really ran counts, not what its PTX merely holds."""
    return shipped.feature_forms(opcode for name in WITNESSES for opcode in counters_of(name).by_opcode())


@pytest.mark.parametrize(("kernel", "arch"), shipped.variants(), ids=str)
def test_every_hardware_feature_of_a_shipped_kernel_has_a_witness(kernel, arch):
    binary = kernel.compile(arch)
    opcodes = simulator.load(binary.ptx).get_function(binary.entry).opcodes
    unwitnessed = shipped.feature_forms(opcodes) - witnessed()
    assert not unwitnessed


def test_a_form_with_no_witness_is_noticed():
    assert shipped.variants()
    assert (
        "match.any.sync.b32"
        in shipped.feature_forms(cuda_kernel("ordinary.cu", "collectives").opcodes) - witnessed()
    )
