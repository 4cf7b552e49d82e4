"""The published examples, and the script that remakes them."""

import base64
import gzip
import importlib.util
import re
import struct

import pytest

from scripts import example_reports
from scripts.example_reports import GREEN, PUBLISHED, RED, Example


@pytest.mark.parametrize("example", [GREEN, RED], ids=["green", "red"])
def test_an_example_is_small_and_names_no_machine(example):
    page = (PUBLISHED / example.file).read_text(encoding="utf-8")
    assert len(page.encode()) < 600_000
    assert f": {example.verdict}</title>" in page
    assert f"conformance run {example.arguments}<" in re.sub("</?span>", "", page)
    assert f"`conformance run {example.arguments}`" in (PUBLISHED / "README.md").read_text()
    packed = re.search(r'id="records">(.*?)<', page)[1]
    text = page.replace(packed, gzip.decompress(base64.b64decode(packed)).decode())
    assert not re.findall(r"/(?:home|root|tmp|usr|opt|work)/|site-packages", text)


def test_an_example_and_its_picture_can_be_remade(tmp_path, missing):
    chromium = example_reports.find_chromium() or missing("chromium on PATH")
    if not importlib.util.find_spec("playwright"):
        missing("playwright")
    small = Example("small.html", "refimpl --case Linear --workers 1", "conforms")
    example_reports.photograph(example_reports.make(small, tmp_path), tmp_path / "top.png", chromium)
    width, height = struct.unpack(">II", (tmp_path / "top.png").read_bytes()[16:24])
    assert width == example_reports.PICTURE_WIDTH
    assert height > 400


def test_a_path_of_this_machine_is_noticed():
    assert example_reports.local_names(f'File "{example_reports.__file__}"')
    assert not example_reports.local_names("in forward, linear.py:12")
