import functools
from pathlib import Path
from types import ModuleType

import pytest

import conformance
from conformance import cases, devices, subjects
from conformance.cases.reduction import reduce, without
from conformance.engine import run_case
from conformance.runner.selection import select

EXAMPLE = Path(conformance.__path__[0]).parent / "examples" / "my_layers.py"


def reduced(case_id, why_refused):
    def checked(case):
        assert cases.parse(case.id) == case
        return why_refused(case) or None

    case = cases.parse(case_id)
    found = reduce(case, checked(case), checked)
    return found and (found.case.id, found.lacks)


def test_what_needs_an_option_goes_with_it():
    case = "Linear:fused:main-odd:attach-late:hook:micro-2"
    assert reduced(case, lambda c: c.fused and "no") == ("Linear:hook:micro-2", ["fused"])


def test_one_refusal_can_hide_another():
    def why_refused(case):
        return (case.keep_input and "first") or (case.delay != "off" and "second")

    found = reduced("Linear:keep_input:hook:delay-end:micro-2", why_refused)
    assert found == ("Linear:hook:micro-2", ["keep_input", "delay-end"])


def test_several_sizes_can_meet_one_refusal():
    def why_refused(case):
        return (case.rows % 8 or case.width % 8 or case.out % 8) and f"not {case.rows} x {case.width}"

    found = reduced("Linear:rows-7:width-24:out-13:x-strided", why_refused)
    assert found == ("Linear:width-24:x-strided", ["rows-7", "out-13"])


def test_an_option_that_a_refusal_only_quotes_is_kept():
    found = reduced("Linear:keep_input:hook", lambda c: c.keep_input and f"no kernel (hook={c.hook})")
    assert found == ("Linear:hook", ["keep_input"])


def test_an_option_is_not_blamed_for_one_that_needs_it():
    found = reduced("Linear:bias-off:also-unbiased", lambda c: c.also == "unbiased" and "no return_bias")
    assert found == ("Linear:bias-off", ["also-unbiased"])


def test_a_missing_layer_costs_one_trial():
    trials = []
    assert (
        reduce(cases.parse("Linear:fused:hook:micro-2"), "no", lambda c: trials.append(c.id) or "no") is None
    )
    assert trials == ["Linear"]


def test_a_parallel_case_keeps_its_ranks():
    case = "Linear:rows-96:out-96:data-integers:fused:ranks-2:parallel-column"
    assert reduced(case, lambda c: c.fused and "no") == (case.replace(":fused", ""), ["fused"])
    assert reduced(case, lambda c: c.parallel != "off" and "no") is None


def test_a_default_size_must_not_make_a_case_vast():
    assert without(cases.parse("Linear:rows-1000000:width-1:out-2"), ["width"]) is None


@pytest.mark.parametrize("layer", cases.CLASSES)
def test_any_one_option_of_any_layer_can_be_found(layer):
    longest = max((c for c in cases.plan("standard") if c.layer == layer), key=lambda c: c.id.count(":"))
    for part in longest.id.split(":")[1:]:
        found = reduced(longest.id, lambda c, part=part: part in c.id.split(":") and "no")
        assert found or longest.ranks
        assert not found or part not in found[0].split(":")


def example(old="", new=""):
    module, source = ModuleType("example"), EXAMPLE.read_text()
    assert old in source
    exec(source.replace(old, new), vars(module))
    return module


def runner(module):
    subject, cpu = subjects.from_module("example", module), devices.parse_device("cpu")
    return functools.cache(lambda case: run_case(case, subject, cpu))


def test_a_keyword_that_forward_lacks_is_no_error_inside_a_checkpoint():
    run = runner(example("is_first_microbatch: bool | None = None", "other=None"))
    assert run(cases.parse("Linear:first-once:recompute-checkpoint")).outcome == "unsupported"


RIGHT = "dw = rows.T @ x.flatten(0, -2).float() if needs_dw else None"
# The fused GEMM takes a transposed input's memory for rows.
WRONG = f"""if ctx.fused and x.ndim == 2 and x.T.is_contiguous():
            x = x.T.reshape(x.shape)
        {RIGHT}"""


def test_a_fault_that_only_reduced_cases_meet():
    """Every case of quick that is fused and has a transposed input needs something that the example lacks."""
    chosen = select("quick", "layer-Linear and fused and x-transposed")
    run, healthy = runner(example(RIGHT, WRONG)), runner(example())
    assert {run(case).outcome for case in chosen} <= {"pass", "unsupported"}

    def why_refused(case):
        return run(case).message if run(case).outcome == "unsupported" else None

    rest = {reduce(case, why_refused(case), why_refused).case for case in chosen if why_refused(case)}
    assert {healthy(case).outcome for case in rest} == {"pass"}
    assert "MG-1" in {clause for case in rest for clause in run(case).clauses}


def test_a_users_pytest_item_answers_for_its_reduced_case():
    keyword = "x-transposed:bias-off:fused"
    case = cases.parse("Linear:width-32:x-transposed:bias-off:fused:overwrite-true:steps-3:recipe-mx")
    rest = case.id.removesuffix(":recipe-mx")
    with pytest.raises(pytest.skip.Exception, match=f"has no FP8; the rest ran as {rest}: passed"):
        conformance.contract_tests(example(), keyword=keyword)(case, lambda *_: None)
    with pytest.raises(pytest.fail.Exception, match=f"without recipe-mx it fails\n{rest}: fail"):
        conformance.contract_tests(example(RIGHT, WRONG), keyword=keyword)(case, lambda *_: None)
