"""The bounds of attention are tight enough to be of use, and are centred on the reference."""

import pytest
import torch

from conformance import subjects
from conformance.cases import parse
from conformance.devices import Device
from conformance.engine.finding_log import FindingLog
from conformance.engine.run import judge_case, new_judge

CPU = Device("cpu")


class Intervals(FindingLog):
    def __init__(self):
        super().__init__()
        self.allowed = {}

    def compared(self, name, observed, allowed, accumulates):
        self.allowed[name] = allowed


def intervals(case):
    judge_case(new_judge(parse(case), subjects.load("refimpl"), CPU, log := Intervals()), CPU)
    assert not log.findings
    return log.allowed


@pytest.mark.parametrize(
    "case",
    [
        "DotProductAttention:heads-6:groups-2:softcap-2:softmax-learnable:score_bias-pre:dropout-0.5",
        "DotProductAttention:queries-9+4:keys-3+11:padding-mask:mask-none:behind-2:score_bias-alibi",
        "DotProductAttention:layout-thd:queries-5+0+9:keys-2:gap-1:mask-bottom_right:poison",
        "apply_rotary_pos_emb:layout-thd:queries-6+2:starts-4+1:cp_size-2:cp_rank-1:rotated-8:interleaved",
    ],
)
def test_the_bound_has_a_formula_of_its_own_that_agrees_with_the_reference(case):
    for allowed in intervals(case).values():
        torch.testing.assert_close(allowed.total.mid, allowed.exact)


def test_each_gradient_is_bounded_within_a_few_dozen_roundings_of_its_size():
    unit = torch.finfo(torch.bfloat16).eps / 2
    most = {
        "output": 4,
        "query.grad": 12,
        "key.grad": 30,
        "value.grad": 10,
    }  # docs/internals/attention-checks.md
    for name, allowed in intervals("DotProductAttention:queries-128:heads-1").items():
        assert allowed.error.norm() < most[name] * unit * allowed.exact.norm()


def test_the_mask_probe_allows_only_zero_where_a_key_is_hidden():
    found = intervals("DotProductAttention:queries-16:heads-1:behind-2:scores-mask")
    seen = [1, 2, *[3] * 14]
    for name, columns, counts in (
        ("output", slice(63), seen),
        ("value.grad", slice(63), seen[::-1]),
        ("query.grad", slice(None), seen),
        ("key.grad", slice(None), seen[::-1]),
    ):
        may_differ = (found[name].high != found[name].low).reshape(16, 64)[:, columns]
        assert may_differ.sum(1).tolist() == counts, name
