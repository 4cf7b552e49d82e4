"""Which cases the page lists."""

import re

import pytest

from conformance import cases
from tests.conformance.report.browsing import address, listed, shows
from tests.conformance.report.sample_runs import troubled_run

IDS = [case for case, _ in troubled_run().header.planned]


@pytest.mark.parametrize(
    ("fragment", "found"),
    [
        ("layer=GroupedLinear&outcome=broken&q=bf16", ["GroupedLinear:splits-4+0+8:frozen-weight"]),
        # fp32 is also the default of another option, the dtype of main_grad.
        ("layer=GroupedLinear&q=fp32", ["GroupedLinear:dtype-fp32:frozen-weight"]),
        ("q=fuse_wgrad_accumulation%20BF16", ["Linear:fused:flags-flag:frozen-weight"]),
        ("with=splits-4+0+8", ["GroupedLinear:splits-4+0+8:frozen-weight"]),
        ("with=frozen-bias", ["Linear:frozen-bias", "Linear:dtype-fp16:rows-7:frozen-weight+bias"]),
        ("with=fused&with=dtype-bf16", ["Linear:fused:flags-flag:frozen-weight"]),
        ("feature=FP8", ["Linear:hook:recipe-delayed"]),
        ("q=sigsegv&device=cuda:1", ["Linear:rows-0"]),
    ],
)
def test_a_link_lists_its_cases(visit, troubled, fragment, found):
    assert listed(visit(troubled, f"#{fragment}")) == found


@pytest.mark.parametrize(("name", "value"), [("dtype", "bf16"), ("fused", "false"), ("rows", "32")])
def test_an_option_can_be_chosen_at_its_default(visit, troubled, name, value):
    expected = [id for id in IDS if cases.parse(id).options().get(name) == value]
    page = visit(troubled)
    page.select_option("[name=option]", name)
    page.select_option("[name=value]", value)
    assert page.text_content("[name=value] option:checked").endswith(f"the default ({len(expected)})")
    assert sorted(listed(page)) == sorted(expected)
    assert address(page) == f"#with={name}-{value}"

    page.click(".chip")
    shows(page, len(IDS))


def test_an_unknown_value_says_so_and_lists_nothing(visit, troubled):
    names = ("layer", "outcome", "clause", "device", "cause", "feature", "with")
    page = visit(troubled)
    for fragment in (*(f"{name}=nonsense" for name in names), "with=dtype-nonsense", "nonsense=Linear"):
        page.goto(f"{troubled.as_uri()}#{fragment}")
        assert "“nonsense”" in page.inner_text("#shown .note")
        assert not listed(page)
        page.click(".chip")
        shows(page, len(IDS))
    assert page.text_content("[name=layer] option:checked") == "All"

    assert "no such case" in visit(troubled, "#case=nonsense").inner_text("dialog")
    assert "did not run on “cuda:7”" in visit(troubled, "#case=Linear&on=cuda:7").inner_text("dialog")
    assert "“cause-0”" in visit(troubled, "#cause-0").inner_text("#lost:visible")


def test_a_cell_lists_the_cases_that_it_counts_smallest_first(visit, troubled):
    page = visit(troubled)
    cells = page.locator("[open] .matrix :is(.wrong, .excused) a").all()
    assert len(cells) == 4
    for cell in cells:
        cell.click()
        shows(page, int(re.search(r"\d+", cell.inner_text())[0]))
        sizes = [cases.parse(id).size for id in listed(page)]
        assert sizes == sorted(sizes)

    # The smallest raised an exception, and the others only failed.
    page.get_by_role("link", name=re.compile("^Linear, GRAD-1 .*: broken in 3 of 6 cases")).click()
    assert listed(page)[0] == "Linear:frozen-bias"
