"""The manual's examples run, its links lead somewhere, and its generated pages are current.

Fences of `python` and `sh` run as they stand, and must succeed. Commands in `text` and `yaml` take minutes,
or need the reader's files, a GPU or other hosts, so they run in a short form.
"""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from conformance.cli import main
from conformance.runner.selection import select
from fastimpl import cache
from scripts import contract_page
from tests import forked
from tests.peers import peer_folder

ROOT = Path(__file__).parent.parent
README, INDEX = ROOT / "README.md", ROOT / "docs/README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
GUIDE = sorted((ROOT / "docs/guide").glob("*.md"))
GUIDE_WORDS = 5000
FEW_CASES = "layer-Linear and rows-0 and fused"
ONE_CASE = "layer-Linear and Linear:rows-0:data-integers:fused:flags-flag"  # the reader's layer fails it
READS_A_RUN = ("report", "expect", "diff", "replay")


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def workflow_steps(page):
    jobs = (job for block in blocks(page, "yaml") for job in yaml.safe_load(block)["jobs"].values())
    return [step for job in jobs for step in job["steps"]]


def whole_commands(page):
    lines = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    assert all(line[0] == "conformance" for line in lines), "fence other commands as text"
    return [[sys.executable if word == "python" else word for word in line[1:]] for line in lines]


def long_commands(page):
    scripts = [*blocks(page, "text"), *(step.get("run", "") for step in workflow_steps(page))]
    lines = (line.removeprefix("$ ") for script in scripts for line in script.splitlines())
    parts = (part for line in lines if line.startswith("conformance ") for part in line.split(" && "))
    return [shlex.split(part, comments=True)[1:] for part in parts]


def own(arguments):
    """Those that are not another program's."""
    return arguments[: arguments.index("--")] if "--" in arguments else arguments


def split_off(flag, arguments, default):
    """The flag's value, and the other arguments."""
    if flag not in arguments:
        return default, list(arguments)
    at = arguments.index(flag)
    return arguments[at + 1], [*arguments[:at], *arguments[at + 2 :]]


def shortened(name, *arguments):
    """The command on a few cases or one fault, or None if it cannot run here."""
    needs_more = {"CASE", "--host"} & set(arguments) or any("cuda:" in word for word in arguments)
    if name in ("replay", "compare") or needs_more or arguments[:1] == ("transformer_engine",):
        return None
    if name == "simulate":
        return [name, *own(arguments), "--", sys.executable, "-m", "pytest", "--version"]
    if name == "faults":
        return [name, *arguments, "P17"]
    if name == "bench":
        return [name, *arguments, "--device", "sim:sm_90a"]
    if name == "run":
        keyword, others = split_off("-k", arguments, "")
        assert not keyword or select(split_off("--level", others, "quick")[0], keyword), keyword
        few = "ranks-1 and story-frozen" if keyword == "ShardedModule" else FEW_CASES
        return [name, *others, "-k", ONE_CASE if "my_layers.py" in others else few, "--workers", "1"]
    return [name, *arguments]


def run(arguments, folder, statuses=(0,)):
    """In a process and a folder of its own, since examples patch imports and write files."""
    done = forked.python(arguments, folder, os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.returncode in statuses, f"{arguments}\n{done.stdout}{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode


class Reader:
    """Has the files that the manual names, and runs a command once however many pages show it."""

    def __init__(self, home):
        self.home, self.files, self.done = home, home / "files", {}
        self.files.mkdir()
        (self.files / "examples").symlink_to(ROOT / "examples")
        source = (ROOT / "examples/my_layers.py").read_text()
        assert "weight.main_grad + dw" in source
        (self.files / "my_layers.py").write_text(source.replace("weight.main_grad + dw", "dw"))
        self.command(shortened("run", "my_layers.py"), self.files, statuses=(1,))
        for name in ("before", "after"):
            shutil.copytree(self.files / "reports/latest", self.files / "reports" / name)

    def command(self, arguments, folder, statuses):
        """A repeated `run` only gets the first one's results, in the folder that it names."""
        is_run = arguments[0] == "run"
        out, others = split_off("--out", arguments, "reports/latest") if is_run else (None, arguments)
        key = (
            *others,
            *((folder / word).read_text() for word in others if is_run and word.endswith(".toml")),
        )
        if key not in self.done or arguments[0] in READS_A_RUN:
            status = run(["-m", "conformance", *arguments], folder, statuses)
            kept = shutil.copytree(folder / out, self.home / str(len(self.done))) if is_run else None
            self.done[key] = status, kept
            return
        status, kept = self.done[key]
        assert status in statuses, arguments
        if kept:
            shutil.copytree(kept, folder / out, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return Reader(tmp_path_factory.mktemp("reader"))


def has_examples(page):
    return blocks(page, "python") or blocks(page, "sh") or long_commands(page)


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=name_of)
def test_examples_run(page, reader, tmp_path, missing):
    shutil.copytree(reader.files, tmp_path, symlinks=True, dirs_exist_ok=True)
    if source := "\n".join(blocks(page, "python")):
        if "transformer_engine" in source:
            peer_folder("transformer-engine", missing)
        (tmp_path / "example.py").write_text(source)
        run(["example.py"], tmp_path)
    for command in whole_commands(page):
        reader.command(command, tmp_path, statuses=(0,))
    for name, *arguments in long_commands(page):
        flags = {flag for parameter in main.get_command(None, name).params for flag in parameter.opts}
        assert {word for word in own(arguments) if word.startswith("-")} <= flags, arguments
        if {"transformer_engine_cpu", "transformer_engine_triton"} & set(arguments):
            peer_folder("transformer-engine", missing)
        if name == "replay" and page in GUIDE:  # the page's own example has saved that capture
            reader.command([name, *arguments], tmp_path, statuses=(0, 1))
        elif command := shortened(name, *arguments):
            reader.command(command, tmp_path, statuses=(0, 1))


def test_a_failing_example_is_noticed(tmp_path):
    (tmp_path / "example.py").write_text("assert 1 + 1 == 3, 'a wrong example'")
    with pytest.raises(AssertionError, match="AssertionError: a wrong example"):
        run(["example.py"], tmp_path)


def test_the_workflow_caches_the_folders_that_are_really_used(monkeypatch):
    from triton import knobs

    for variable in ("LAYER_CONFORMANCE_CACHE", "XDG_CACHE_HOME", "TRITON_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(variable, raising=False)
    steps = workflow_steps(ROOT / "docs/guide/ci.md")
    (inputs,) = (step["with"] for step in steps if step.get("uses", "").startswith("actions/cache@"))
    cached = {Path(line).expanduser() for line in inputs["path"].splitlines()}
    assert cached == {cache.root(), Path(knobs.cache.dir)}
    assert inputs["key"].startswith(inputs["restore-keys"])


def test_the_guide_is_short():
    assert len(GUIDE) == 4
    assert sum(len(page.read_text().split()) for page in GUIDE) <= GUIDE_WORDS


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Each link's file and anchor."""
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


@pytest.mark.parametrize(
    ("table", "pages"), [(README, [*GUIDE, INDEX]), (INDEX, set(PAGES) - {INDEX})], ids=["readme", "index"]
)
def test_every_page_is_listed(table, pages):
    listed = {target for target, _ in links(table)}
    assert [name_of(page) for page in pages if page.resolve() not in listed] == []


def test_the_generated_pages_are_current():
    for path, text in contract_page.pages().items():
        assert path.read_text() == text, "run python scripts/contract_page.py"
