"""Transformer Engine's Triton kernels in the simulator: what the suite finds, and nothing false."""

import pytest

from tests.conformance.runner.harness import case_options, finish, start
from tests.peers import peer_folder

FAULTS = {
    "moe_unpermute:routes-none": ["API-8"],
    "parallel_cross_entropy:width-40000:tokens-1:logits-blocked": ["CE-1", "CE-2"],
}
SOUND = [
    "moe_permute_with_probs",
    "moe_unpermute:weighted",
    "moe_sort_chunks_by_index_with_probs",
    "parallel_cross_entropy:dtype-fp32:width-37:smoothing-1e-1:mean",
]
UNSUPPORTED = ["moe_permute:routing_as-index", "moe_permute:spare-3", "moe_permute:also-misuse"]


@pytest.fixture
def run(tmp_path, missing):
    def finished(*arguments):
        peers = {"LAYER_CONFORMANCE_PEERS": str(peer_folder("transformer-engine", missing).parent)}
        common = ("--expect", "transformer_engine", "--workers", 1, "--out", tmp_path / "out")
        process = start(
            "conformance", tmp_path, "run", "transformer_engine_triton", *common, *arguments, env=peers
        )
        ended = finish(process, tmp_path / "out", patience=3600)
        assert ended.status == 0, ended.out + ended.err
        return ended.run.records

    return finished


def test_its_faults_are_known_and_its_sound_kernels_pass(run):
    records = {record.case: record for record in run(*case_options([*FAULTS, *SOUND, *UNSUPPORTED]))}
    outcomes = {"known": FAULTS, "pass": SOUND, "unsupported": UNSUPPORTED}
    assert {case: record.outcome for case, record in records.items()} == {
        case: outcome for outcome, cases in outcomes.items() for case in cases
    }
    assert {case: records[case].clauses for case in FAULTS} == FAULTS
    assert all(records[case].simulated for case in SOUND)


@pytest.mark.soak
def test_the_standard_level_reports_nothing_else(run):
    records = run("--level", "standard", "-k", "moe_ or parallel_cross_entropy")
    known = {clause for record in records if record.outcome == "known" for clause in record.clauses}
    assert known == {"API-8", "CE-1", "CE-2", "CE-4"}
