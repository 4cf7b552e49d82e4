"""Files as the first release wrote them. Every later one must read them, so never write them again."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import pytest
import safetensors
from click.testing import CliRunner

from conformance import cases
from conformance.cli import main
from conformance.layers.registry import DESCRIPTIONS
from conformance.live import capture
from conformance.plain_data import to_plain
from conformance.report import attachments
from conformance.runner.run import saved_settings
from conformance.runs import expectations, results

SAMPLES = Path(__file__).with_name("version1")
CAPTURES = {"linear": "weight.main_grad (MG-1)", "fp8_mlp": "input.grad (FP-12)"}


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def within(read, stored):
    """`read` without the fields that it has gained. Readers ignore unknown ones, so a renamed one is None."""
    if isinstance(stored, dict) and isinstance(read, dict):
        return {key: within(read.get(key), value) for key, value in stored.items()}
    if isinstance(stored, list) and isinstance(read, list):
        return [within(*pair) for pair in zip(read, stored, strict=True)]
    return read


def test_every_field_of_the_results_is_read():
    stored = [json.loads(line) for line in (SAMPLES / "results.jsonl").read_bytes().splitlines()]
    run = results.read(SAMPLES)
    assert within(to_plain([run.header, *run.records]), stored) == stored
    assert within(to_plain(saved_settings(SAMPLES)), stored[0]["options"]) == stored[0]["options"]


def test_the_results_are_reported_compared_and_drafted_from(tmp_path):
    report = invoke("report", SAMPLES, "--out", tmp_path)
    assert report.exit_code == 1
    assert "1 passed, 1 failed, 1 raised, 1 crashed, 2 known failures, 1 unsupported, 1 skipped" in " ".join(
        report.output.split()
    )
    assert invoke("diff", SAMPLES, tmp_path).output.endswith("No change: 8 cases compared.\n")
    assert "An empty grid is launched." in invoke("expect", SAMPLES).output


def test_the_expectations_select_what_they_did():
    entries = expectations.parse((SAMPLES / "expectations.toml").read_text(), "expectations.toml")
    run = results.read(SAMPLES)
    assert expectations.describe(entries, []) == run.header.expectations
    for record in run.records:
        expectations.apply(entries, cases.parse(record.case), record)
    assert run == results.read(SAMPLES)
    assert Counter(record.outcome for record in run.records)["known"] == 2


@pytest.mark.parametrize(("name", "finding"), CAPTURES.items())
def test_a_capture_is_read_whole_and_replayed(name, finding):
    path = SAMPLES / f"{name}.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        stored = json.loads(file.metadata()["context"])
    context = capture.load(path).context
    # A description has no fields for what its layer lacks. Version 1 stored those too, at their defaults.
    defaults = {name: value for kind in DESCRIPTIONS.values() for name, value in kind.defaults().items()}
    spec = defaults | {"kind": context.spec.kind} | asdict(context.spec)
    assert within(to_plain(vars(context) | {"spec": spec}), stored) == stored
    result = invoke("replay", path, "refimpl", "--devices", "cpu")
    assert (result.exit_code, result.output.count(finding)) == (0, 1), result.output


def test_every_field_of_the_benchmark_is_read():
    stored = json.loads((SAMPLES / "bench.json").read_bytes())
    del stored["format"]
    assert within(to_plain(attachments.read(attachments.Bench, SAMPLES / "bench.json")), stored) == stored
