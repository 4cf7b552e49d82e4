"""The manual's examples run, its links lead somewhere, and its generated page is current."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.cli import main
from scripts import contract_page

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


def run(arguments, folder):
    """In a process and a folder of its own, since examples patch imports and write files."""
    if not (folder / "examples").exists():
        (folder / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, tmp_path, missing):
    source = "\n".join(blocks(page, "python"))
    peers = Path(os.environ.get("LAYER_CONFORMANCE_PEERS", ROOT / ".peers"))
    if "transformer_engine" in source and not (peers / "transformer-engine").is_dir():
        missing("Transformer Engine (make peers)")
    (tmp_path / "example.py").write_text(source)
    run(["example.py"], tmp_path)


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_run(page, tmp_path):
    commands = [
        shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()
    ]
    assert {command[0] for command in commands} == {"conformance"}, "fence other commands as text"
    for command in commands:
        run(["-m", *command], tmp_path)


@pytest.mark.parametrize("page", pages_with("text"))
def test_commands_that_need_a_gpu_or_the_readers_files_have_real_flags(page):
    lines = (line.removeprefix("$ ") for block in blocks(page, "text") for line in block.splitlines())
    for line in (part for text in lines if text.startswith("conformance ") for part in text.split(" && ")):
        _, name, *arguments = shlex.split(line, comments=True)
        command = main.get_command(None, name)
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert {word for word in arguments if word.startswith("-")} <= flags, line


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_contract_page_is_current():
    assert contract_page.PAGE.read_text() == contract_page.page(), "run python scripts/contract_page.py"
