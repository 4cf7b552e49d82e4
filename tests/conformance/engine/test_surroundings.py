"""The checks that build or call a layer as training frameworks do, each beside a layer that it must catch."""

from types import SimpleNamespace

import pytest
import torch

import refimpl
from conformance.cases import parse
from conformance.devices import Device
from conformance.engine import run_case
from conformance.subjects import Subject


class Frozen(refimpl.Linear):
    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)
        self.bias.requires_grad_(False)


class FollowsTheDefaultDtype(refimpl.Linear):
    def forward(self, x):
        return super().forward(x) * (torch.tensor(257.0).item() - 256)  # bf16 has no 257


class DetachesWhatIsNoLeaf(refimpl.Linear):
    def forward(self, x):
        self._parameters["bias"] = self.bias if self.bias.is_leaf else self.bias.detach()
        return super().forward(x)


class RecomputesOtherwise(refimpl.Linear):
    def forward(self, x):
        return super().forward(x * (2 if torch._C._current_graph_task_id() != -1 else 1))


@pytest.mark.parametrize(
    ("check", "linear", "clause"),
    [
        ("init", Frozen, "API-10"),
        ("defaulted", FollowsTheDefaultDtype, "REL-1"),
        ("computed", DetachesWhatIsNoLeaf, "GRAD-1"),
        ("exempt", RecomputesOtherwise, "REL-4"),
    ],
)
def test_only_its_check_catches_it(check, linear, clause):
    def clauses(case_id, linear):
        module = SimpleNamespace(Linear=linear, autocast=refimpl.autocast)
        subject = Subject("theirs", module, claims=frozenset({"deterministic"}))
        record = run_case(parse(case_id), subject, Device("cpu"))
        assert record.outcome in ("pass", "fail"), record.message
        return record.clauses

    assert clauses(f"Linear:also-{check}", linear) == [clause]
    assert clauses(f"Linear:also-{check}", refimpl.Linear) == clauses("Linear:also-again", linear) == []
