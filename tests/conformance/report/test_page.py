"""What the pages say, and how they look."""

import json
import random
import re
import shlex

import psutil
import pytest

from conformance import cases
from conformance.cases.configuration import in_words
from conformance.contract import CLAUSES
from conformance.layers.options import OPTIONS
from conformance.report import write_reports
from conformance.report.diff import compare, render_diff
from conformance.runs.assessment import repeat_command
from conformance.runs.outcomes import OUTCOMES
from conformance.runs.records import Record
from conformance.runs.results import DeviceInfo
from tests.conformance.report.browsing import comes_to, shows
from tests.conformance.report.sample_runs import (
    LONG_ID,
    dropped_tail,
    failing,
    make_run,
    mixed_run,
    passing,
    troubled_run,
)

OPEN_ALL = "document.querySelectorAll('details').forEach((d) => (d.open = true))"
HOSTILE = "</script><img src=x onerror=alert(1)><b id=planted>\"'&amp;{{7*7}}"
# The lowest contrast of any text with the first opaque background behind it, as WCAG defines it.
CONTRAST = """() => {
  const parts = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const light = (colour) => parts(colour).slice(0, 3).map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = (e) => {
    const colour = getComputedStyle(e).backgroundColor;
    return parts(colour)[3] === 0 ? behind(e.parentElement) : colour;
  };
  const texts = [...document.querySelectorAll("header *, main *")].filter((e) => e.innerText);
  return Math.min(...texts.map((e) => {
    const [a, b] = [light(getComputedStyle(e).color), light(behind(e))];
    return Math.max(a / b, b / a);
  }));
}"""


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    old, path = troubled_run(), tmp_path_factory.mktemp("diff") / "diff.html"
    old.records = [passing(record.case, record.device) for record in old.records]
    path.write_text(render_diff(compare(old, troubled_run())), encoding="utf-8")
    return path


def test_the_first_screen_has_the_verdict_and_what_to_do(visit, report):
    page = visit(report)
    for words in ("Does not conform", "my_layers", "from 3 causes", "Crashed", "conformance explain"):
        assert page.locator("header").get_by_text(words).first.bounding_box()["y"] < 720


def test_what_was_not_checked_is_told_by_feature(visit, troubled):
    page = visit(troubled)
    text = page.inner_text("#not-checked")
    for words in ("FP8: the subject has no FP8", "Tensor parallelism: needs", "Sharded parameters: needs"):
        assert words in text
    assert "come from the simulator" in text
    assert not re.search(r"[A-Z]-\d|no autocast", text)

    fp8 = page.locator(".gap", has_text="FP8: the")
    fp8.locator("summary").click()
    assert CLAUSES["FP-5"].title in fp8.inner_text()
    fp8.get_by_role("link", name="1 case").click()
    shows(page, 1)
    assert "Linear:hook:recipe-delayed" in page.inner_text("#list")

    # Hooks are not to blame, but that case was their only one.
    hooks = page.locator(".gap", has_text="DDP hooks:")
    hooks.locator("summary").click()
    hooks.get_by_role("link", name="1 case").click()
    assert "DDP hooks" in page.inner_text("#chosen")
    shows(page, 1)


def test_every_clause_has_its_title(visit, troubled, comparison):
    views = [(troubled, f"#case={case}") for case in ("Linear", "Linear:fused:flags-flag:frozen-weight")]
    for path, fragment in [*views, (comparison, "")]:
        page = visit(path, fragment)
        page.evaluate(OPEN_ALL)
        lines = page.inner_text("body").splitlines()
        found = [(line, id) for line in lines for id in re.findall(r"[A-Z]+-\d+", line) if id in CLAUSES]
        assert len(found) > 10
        assert [pair for pair in found if CLAUSES[pair[1]].title.replace("`", "") not in pair[0]] == []


def test_an_outcome_has_one_name_everywhere(visit, troubled):
    page = visit(troubled)
    for outcome, words in OUTCOMES.items():
        tally = page.locator(f"header a[href='#outcome={outcome}']")
        assert words.word in tally.inner_text()
        tally.click()
        shows(page, int(re.search(r"\d+", tally.inner_text())[0]))
        assert page.text_content("[name=outcome] option:checked") == words.word
        assert page.inner_text("#list .tally").startswith(f"{words.word} on ")
        page.click("#list a")
        assert f": {words.word} on " in page.inner_text("#case-title")
        page.keyboard.press("Escape")
        page.wait_for_selector("#list a:focus")
        comes_to(page, f"#outcome={outcome}")


def test_crashes_and_timeouts_show_on_their_devices(visit, troubled):
    page = visit(troubled)
    assert "--resume" in page.inner_text("#next")
    first, second, simulated = page.locator("#clauses summary").all_inner_texts()
    assert "crashed" not in first
    assert "1 case crashed" in second
    assert re.search(r"(?s)✕.*sim:sm_80 simulated.*1 case timed out", simulated)
    cause = page.locator(".cause", has_text="Timed out").text_content()
    assert "Linear on sim:sm_80 (simulated)" in cause
    assert "no result after 300 s" in cause


def test_a_bound_leads_to_its_own_figure(visit, troubled):
    page = visit(troubled)
    assert "100% can be healthy" in page.inner_text("#bounds")
    # The case of VAL-1 ran on two devices, and used more of another bound.
    for clause, figure, device in (("VAL-1", "50%", "cuda:1"), ("VAL-2", "100%", "cuda:1")):
        link = page.locator(".bounds > div", has_text=clause).get_by_role("link")
        assert link.inner_text() == figure
        link.click()
        assert page.inner_text("#case-title").endswith(device)
        assert re.fullmatch(f"This case used {figure} of .* {clause}", page.inner_text("dialog .note"))
        page.keyboard.press("Escape")
        comes_to(page, "")


def test_a_case_shows_its_whole_configuration(visit, troubled):
    page = visit(troubled, f"#case={LONG_ID}")
    terms, values = (page.locator(f".settings {tag}").all_inner_texts() for tag in ("dt", "dd"))
    shown, settings = dict(zip(terms, values, strict=True)), in_words(cases.parse(LONG_ID))
    assert len(terms) == len(settings)
    for setting in settings:
        assert setting.meaning.replace("`", "") in shown[setting.title.replace("`", "")]
    assert "row 64, every column" in page.inner_text("dialog figcaption")


def test_a_reduced_case_and_its_original_lead_to_each_other(visit, troubled):
    page = visit(troubled, "#case=Linear:rows-9:keep_input")
    page.click("dt:text('Checked without it as') + dd a")
    assert page.text_content("#case-id") == "Linear:rows-9"
    page.click("dt:text('Reduced from') + dd a")
    assert OPTIONS["keep_input"].title in page.inner_text("dt:text('The subject lacks') + dd")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_legible_on_a_narrow_screen(visit, troubled, comparison, scheme):
    for path in (troubled, comparison):
        page = visit(path, width=340, scheme=scheme)
        page.evaluate(OPEN_ALL)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        assert page.evaluate(CONTRAST) >= 4.5
        red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
        assert (red < 128) == (scheme == "dark")
        assert all("✕" in text for text in page.locator(".wrong").all_text_contents())


def test_a_phone_shows_row_names_observed_values_and_whole_options(visit, troubled, comparison):
    page = visit(troubled, "#clauses", width=390)
    assert page.eval_on_selector(".tall", "(e) => { e.scrollLeft = 9999; return e.scrollLeft; }") > 100
    assert 0 <= page.locator(".matrix tbody th").first.bounding_box()["x"] < 30

    for path, fragment in ((troubled, f"#case={LONG_ID}"), (comparison, "")):
        page = visit(path, fragment, width=390)
        page.evaluate(OPEN_ALL)
        overflows = "(all) => all.map((e) => e.scrollWidth - e.clientWidth)"
        assert set(page.eval_on_selector_all(".steps, dialog", overflows)) == {0}
        tops = "(all) => all.map((e) => new Set([...e.children].map((part) => part.offsetTop)).size)"
        lines = page.locator("code.unbroken").filter(has_text=re.compile(f"^{LONG_ID}$"))
        assert 1 < max(lines.evaluate_all(tops)) <= 4


def test_a_subject_s_text_stays_text(visit, tmp_path):
    bad = failing(HOSTILE, HOSTILE, HOSTILE, HOSTILE, device=HOSTILE)
    good = passing(f"Linear:{HOSTILE}", checked={HOSTILE: 0.5})
    records = [bad, good, Record("Linear", "cpu", "error", message=HOSTILE)]
    run = make_run(records, subject=HOSTILE, note=HOSTILE, versions={HOSTILE: HOSTILE})
    run.header.devices = [DeviceInfo(HOSTILE, kind=HOSTILE)]
    faults = [{"id": HOSTILE, "title": HOSTILE, "outcome": "missed"}]
    (tmp_path / "faults.json").write_text(json.dumps({"format": 1, "faults": faults}))
    write_reports(run, tmp_path)
    (tmp_path / "diff.html").write_text(render_diff(compare(make_run([]), run)), encoding="utf-8")
    assert not visit(tmp_path / "diff.html").locator("img, #planted").count()

    page = visit(tmp_path / "index.html")
    assert page.inner_text(".lede b") == HOSTILE
    for index, record in ((1, bad), (2, good)):
        page.locator("#list a").nth(index).click()
        page.wait_for_selector("dialog[open]")
        assert page.text_content("#case-id") == record.case
        command = page.inner_text("dialog .command code")
        assert shlex.split(command) == shlex.split(repeat_command(run.header, record))
        assert not page.locator("img, #planted").count()
        page.keyboard.press("Escape")
        comes_to(page, "")


def large_run():
    """50,000 records of which half fail, each with a long message of its own that hardly compresses."""
    rng, run = random.Random(0), mixed_run(25_000)
    for n in range(50_000 - len(run.records)):
        record = dropped_tail(f"Linear:dtype-fp32:rows-{n}:width-{rng.randrange(9999)}:x-transposed:fused")
        record.findings[0].message = rng.randbytes(150).hex()
        run.records.append(record)
    return run


def test_an_option_of_another_version_is_shown_and_can_be_chosen(visit, tmp_path):
    write_reports(make_run([passing("Linear:dtype-fp4:novel-3"), passing("Linear")]), tmp_path)
    page = visit(tmp_path / "index.html", "#case=Linear:dtype-fp4:novel-3")
    page.click("dt:has-text('novel') + dd a")
    shows(page, 1)
    assert "fp4" in page.inner_text("#list")


def test_a_pass_that_took_several_gpus_is_repeated_with_them_all(visit, tmp_path):
    write_reports(make_run([passing("Linear:ranks-2", "cuda:0")], multi_device=["Linear:ranks-2"]), tmp_path)
    command = visit(tmp_path / "index.html", "#case=Linear:ranks-2").inner_text("dialog .command code")
    assert command == "conformance run my_layers --case Linear:ranks-2 --out reports/repeat"


@pytest.mark.soak
def test_fifty_thousand_records(visit, tmp_path):
    write_reports(large_run(), tmp_path)
    assert (tmp_path / "index.html").stat().st_size < 10_000_000
    page = visit(tmp_path / "index.html")
    shows(page, 50_000)
    assert page.locator("*").count() < 5000  # the page builds only the rows that it shows
    page.fill("[name=q]", "fp32:rows-24000:")
    shows(page, 1)


def run_of_every_case():
    """The ids of the full level, of which every tenth fails."""
    ids = [case.id for case in cases.plan("full")]
    return make_run([(passing if n % 10 else dropped_tail)(id) for n, id in enumerate(ids)])


def test_the_largest_level_makes_a_light_page(visit, tmp_path):
    run = run_of_every_case()
    write_reports(run, tmp_path)
    assert (tmp_path / "index.html").stat().st_size < 1_000_000
    page = visit(tmp_path / "index.html")
    shows(page, len(run.records))
    assert page.locator("#list a").count() == 50


@pytest.mark.soak
@pytest.mark.parametrize("make", [run_of_every_case, large_run])
def test_time_to_open_and_to_search(visit, tmp_path, make):
    def browser_seconds():
        return sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))

    run = make()
    write_reports(run, tmp_path)
    print(f"\n{len(run.records):,} records, {(tmp_path / 'index.html').stat().st_size / 1e6:.1f} MB")
    for _ in range(3):
        start = browser_seconds()
        page = visit(tmp_path / "index.html")
        opened = browser_seconds()
        page.fill("[name=q]", "fp32 fused")
        assert 0 < int(page.inner_text("#shown").split()[0].replace(",", "")) < len(run.records)
        print(f"browser CPU: {opened - start:.2f} s to open, {browser_seconds() - opened:.2f} s to search")
