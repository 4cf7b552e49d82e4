"""Flash Linear Attention's Triton attention against the contract. It runs under `conformance simulate`."""

import conformance

test_contract = conformance.contract_tests(
    "fla_attention", keyword="layer-DotProductAttention", expect="fla_attention"
)
