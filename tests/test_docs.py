"""The manual's examples run, its links lead somewhere, and its generated page is current."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.cli import main
from scripts import contract_page
from tests.peers import peer_folder

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return [pytest.param(page, id=name_of(page)) for page in PAGES if blocks(page, language)]


def run(arguments, folder, statuses=(0,)):
    """In a process and a folder of its own, since examples patch imports and write files."""
    if not (folder / "examples").exists():
        (folder / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode in statuses, f"{arguments}\n{done.stdout}{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, tmp_path, missing):
    source = "\n".join(blocks(page, "python"))
    if "transformer_engine" in source:
        peer_folder("transformer-engine", missing)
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


def long_commands(page):
    """Those fenced as text: they take minutes, or need the reader's files, a GPU or other hosts."""
    lines = (line.removeprefix("$ ") for block in blocks(page, "text") for line in block.splitlines())
    parts = (part for line in lines if line.startswith("conformance ") for part in line.split(" && "))
    return [shlex.split(part, comments=True)[1:] for part in parts]


def own(arguments):
    """Those that are not another program's."""
    return arguments[: arguments.index("--")] if "--" in arguments else arguments


def shortened(name, *arguments):
    """The command on a few cases or one fault, or None if it cannot run here."""
    if (
        name in ("replay", "compare")
        or {"CASE", "--host"} & set(arguments)
        or arguments[:1] == ("transformer_engine",)
    ):
        return None
    if name == "simulate":
        return [name, *own(arguments), "--", sys.executable, "-m", "pytest", "--version"]
    if name == "faults":
        return [name, *arguments, "P17"]
    if name == "run":  # the last -k counts
        few = (
            "ranks-1 and story-frozen"
            if "ShardedModule" in arguments
            else "layer-Linear and rows-0 and fused"
        )
        return [name, *arguments, "-k", few, "--workers", "1"]
    return [name, *arguments]


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """A subject that overwrites `main_grad`, and the runs that the manual names."""
    folder = tmp_path_factory.mktemp("reader")
    source = (ROOT / "examples" / "my_layers.py").read_text()
    (folder / "my_layers.py").write_text(source.replace("weight.main_grad + dw", "dw"))
    run(["-m", "conformance", *shortened("run", "my_layers.py")], folder, statuses=(1,))
    for name in ("before", "after"):
        shutil.copytree(folder / "reports" / "latest", folder / "reports" / name)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if long_commands(page)], ids=name_of)
def test_long_commands_run_in_short(page, readers_files, tmp_path, missing):
    shutil.copytree(readers_files, tmp_path, symlinks=True, dirs_exist_ok=True)
    for name, *arguments in long_commands(page):
        flags = {flag for parameter in main.get_command(None, name).params for flag in parameter.opts}
        assert {word for word in own(arguments) if word.startswith("-")} <= flags, arguments
        if {"transformer_engine_cpu", "transformer_engine_triton"} & set(arguments):
            peer_folder("transformer-engine", missing)
        if command := shortened(name, *arguments):
            run(["-m", "conformance", *command], tmp_path, statuses=(0, 1))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()
    ] == []


def test_the_generated_pages_are_current():
    for path, text in contract_page.pages().items():
        assert path.read_text() == text, "run python scripts/contract_page.py"
