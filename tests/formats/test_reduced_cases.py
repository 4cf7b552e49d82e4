"""The first results with reduced cases, and expectations of format 2. Never write these samples again."""

import json
from pathlib import Path

from conformance import cases
from conformance.plain_data import to_plain
from conformance.runs import expectations, results
from conformance.runs.assessment import assess
from tests.formats.test_version1 import SAMPLES, within

RESULTS = SAMPLES / "results_reduced.jsonl"
EXPECTATIONS = Path(__file__).with_name("version2") / "expectations.toml"


def test_every_field_of_the_results_is_read():
    stored = [json.loads(line) for line in RESULTS.read_bytes().splitlines()]
    run = results.read(RESULTS)
    assert within(to_plain([run.header, *run.records]), stored) == stored
    assert (len(run.header.reduced), sorted(run.originals())) == (4, run.header.reduced)
    assert assess(run).verdict == "conforms, with known failures"


def test_the_expectations_select_what_they_did():
    entries = expectations.parse(EXPECTATIONS.read_text(), "expectations.toml")
    run = results.read(RESULTS)
    assert expectations.describe(entries, []) == run.header.expectations
    for record in run.records:
        expectations.apply(entries, cases.parse(record.case), record, record.case in run.header.reduced)
    assert run == results.read(RESULTS)
